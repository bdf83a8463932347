"""LLVM's pointers: casts, loads and stores. Also the address of a TMA atom's tensor map."""

import ast

from cula_core.source.editing.code import fill, join
from cula_core.source.migrate.site import Site, quoted
from cula_core.source.migrate.values import Stays, Type, Value, rewritten

_LETTERS = {"Int32": "r", "Int64": "l"}


def _to_integer(site: Site) -> Value:
    result, node = site.arguments("res arg").values()
    dtype, pointer = site.dtype(result), site.value(node)
    if pointer.kind == "pointer":
        dtype = site.preferred(dtype)
        placement = join(", ", (fill("{}={}", *each) for each in site.placement.items()))
        return site.scalar(fill("{}({}.toint({}))", site.dsl(dtype), pointer.code.tight, placement), dtype)
    if dtype not in _LETTERS:
        raise Stays("only an address of 32 or 64 bits is converted")
    return site.scalar(site.call("compat.register", site.same(node), quoted(_LETTERS[dtype])), dtype)


def _to_pointer(site: Site) -> Value:
    result, node = site.arguments("res arg").values()
    space = site.type(result, "pointer").space
    same = site.call("compat.llvm_pointer", site.operand(node), quoted(space))
    if site.name == "llvm.addrspacecast":
        return rewritten(same)
    return Value(site.operand(node), same, "address", site.value(node).dtype, converted=True, space=space)


def _load(site: Site) -> Value:
    result, address, align = site.arguments("res addr", "alignment").values()
    site.keep_order(address, result)
    code = site.call("compat.load", site.same(address), site.same(result), align=align and site.same(align))
    of = site.value(result).static
    if isinstance(of, Type) and of.kind == "scalar":
        return site.scalar(code, of.dtype)
    return site.vector(code, None, "elements")


def _store(site: Site) -> Value:
    value, address, align = site.arguments("value addr", "alignment").values()
    site.keep_order(address, value)
    operands = (site.same(address), site.operand(value))
    return site.effect(site.call("compat.store", *operands, align=align and site.same(align)))


def _executable_atom(site: Site) -> Value:
    match site.arguments("input")["input"]:
        case ast.Attribute(attr="value", value=ast.Attribute(attr="_trait", value=atom)):
            return Value(site.same(atom), None, "atom", converted=True)
    raise Stays("the source does not show the `CopyAtom` that it reads")


def _tensor_map(site: Site) -> Value:
    result, node = site.arguments("ptr tma_atom").values()
    to, atom = site.type(result, "tensor map"), site.value(node)
    if atom.kind != "atom" or to.space != "generic":
        raise Stays("the atom that it reads stays raw")
    return rewritten(site.call("compat.tensor_map_pointer", atom.code, align=to.align))


def _recast(site: Site) -> Value:
    """A `cute.Pointer` as one to a tensor map, in its own address space."""
    result, node = site.arguments("dst/result src").values()
    to = site.type(result, "tensor map")
    pointer = site.same(node.value) if isinstance(node, ast.Attribute) and node.attr == "value" else None
    if pointer is None or to.computed is None or to.computed.text != pointer.text:
        raise Stays("the source does not show that it keeps the address space of a `cute.Pointer`")
    return rewritten(site.call("compat.tensor_map_pointer", pointer, align=to.align))


RULES = {
    "llvm.load": _load,
    "llvm.store": _store,
    "llvm.ptrtoint": _to_integer,
    **dict.fromkeys(("llvm.inttoptr", "llvm.addrspacecast"), _to_pointer),
    "cute_nvgpu.atom_make_exec_tma": _executable_atom,
    "cute_nvgpu.get_tma_desc_addr": _tensor_map,
    "cute.recast_iter": _recast,
}
