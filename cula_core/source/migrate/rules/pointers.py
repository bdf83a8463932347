"""Casts between integers and LLVM's pointers, and the address of a TMA atom's tensor map."""

import ast

from cula_core.source.migrate.code import tight
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import Stays, Value


def _to_integer(site: Site) -> Value:
    result, node = site.arguments("res arg").values()
    dtype, pointer = site.preferred(site.dtype(result)), site.value(node)
    if pointer.kind != "pointer":
        raise Stays("the source does not show the `cute.Pointer` that it reads")
    placement = ", ".join(f"{name}={code}" for name, code in site.placement.items())
    return site.scalar(f"{site.dsl(dtype)}({tight(pointer.code)}.toint({placement}))", dtype)


def _to_pointer(site: Site) -> Value:
    result, node = site.arguments("res arg").values()
    space = site.type(result, "pointer").space
    same = site.call("compat.llvm_pointer", site.operand(node), f'"{space}"')
    if site.name == "llvm.addrspacecast":
        return Value(same, same, converted=True)
    return Value(site.operand(node), same, "address", converted=True, space=space)


def _executable_atom(site: Site) -> Value:
    match site.arguments("input")["input"]:
        case ast.Attribute(attr="value", value=ast.Attribute(attr="_trait", value=atom)):
            return Value(site.same(atom), None, "atom", converted=True)
    raise Stays("the source does not show the `CopyAtom` that it reads")


def _tensor_map(site: Site) -> Value:
    result, node = site.arguments("ptr tma_atom").values()
    align, atom = site.type(result, "tensor map").align, site.value(node)
    if atom.kind != "atom":
        raise Stays("the atom that it reads stays raw")
    code = site.call("compat.tensor_map_pointer", atom.code, align=align)
    return Value(code, code, converted=True)


RULES = {
    "llvm.ptrtoint": _to_integer,
    **dict.fromkeys(("llvm.inttoptr", "llvm.addrspacecast"), _to_pointer),
    "cute_nvgpu.atom_make_exec_tma": _executable_atom,
    "cute_nvgpu.get_tma_desc_addr": _tensor_map,
}
