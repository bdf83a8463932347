"""MLIR's types, enums and classes. A converted consumer reads them from the source, and needs no code."""

import ast
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from cula_core.source.migrate.code import Loose, tight
from cula_core.source.migrate.flow import is_annotation
from cula_core.source.migrate.literals import constant
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import Stays, Type, Value

if TYPE_CHECKING:
    from cula_core.source.migrate.rewriter import Rewriter

_SCALARS = {
    **{f"i{width}": f"Int{width}" for width in (8, 16, 32, 64)},
    **{f"f{width}": f"Float{width}" for width in (16, 32, 64)},
    "bf16": "BFloat16",
    "i1": "Boolean",
}
_NAMED = {
    **{
        f"extras.types.{name.replace('i1', 'bool') if name == 'i1' else name}": dtype
        for name, dtype in _SCALARS.items()
    },
    **{
        f"{module}.{name.upper()}Type.get": _SCALARS[name]
        for module in ("ir", "extras.types")
        for name in ("f16", "bf16", "f32", "f64")
    },
}
_SPACES = {0: "generic", 1: "global", 3: "shared", 6: "tmem", 7: "shared::cluster"}
_CUTE_SPACES = {"generic": 0, "gmem": 1, "smem": 3, "tmem": 6, "dsmem": 7}


def reference(site: Site) -> Value:
    """A private name that is not called."""
    if is_annotation(site.flow, site.node):
        # CuTeDSL checks a jit function's arguments with `isinstance`, which refuses `Any`.
        decorators = getattr(site.flow.homes[site.node][0], "decorator_list", ())
        is_checked = any(re.search(r"jit|kernel", ast.unparse(each)) for each in decorators)
        code = "object" if is_checked else site.public("typing.Any")
        return Value(code, code, converted=True)
    if site.name in _NAMED:
        code = Loose(f"lambda: {site.dsl(_NAMED[site.name])}.mlir_type")
        return Value(code, code, converted=True)
    if offered := re.fullmatch(r"nvvm\.Tcgen05MMA(Collector(?:BBuffer|Op))(\.\w+)?", site.name):
        code = f"{site.public('cula_core.compat')}.{offered[1]}{offered[2] or ''}"
        return site.static(offered[2][1:].lower(), code) if offered[2] else Value(code, code, converted=True)
    if member := re.fullmatch(r"\w+\.[A-Z]\w+\.(\w+)", site.name):
        return site.static(member[1].lower())
    raise Stays("it is used as a value, and is not called")


def member(rewriter: "Rewriter", node: ast.expr) -> Value | None:
    """What is asked of a type or of a raw value: `.element_type`, `.shape[0]` or `isinstance`."""
    match node:
        case ast.Attribute(attr="element_type", value=owner) if _is_vector(
            of := rewriter.value(owner).static
        ):
            assert isinstance(of, Type)
            same = of.computed and f"{of.computed}.mlir_type"
            element = replace(of, kind="scalar", count=None)
            return Value(same or rewriter.untouched(node), same, converted=True, static=element)
        case ast.Subscript(value=ast.Attribute(attr="shape", value=owner), slice=ast.Constant(value=0)):
            if isinstance(of := rewriter.value(owner).static, Type) and of.kind == "vector" and of.count:
                return Value(of.count, of.count, converted=True)
        case ast.Call(func=ast.Name(id="isinstance"), args=[value, kind]):
            if rewriter.references.get(kind) == "ir.Value":
                code = Site(rewriter, kind).call("compat.is_raw", rewriter.code(value))
                return Value(code, code, converted=True)
    return None


def _is_vector(static: object) -> bool:
    return isinstance(static, Type) and static.kind == "vector"


def _scalar(site: Site, dtype: str) -> Value:
    return site.static(Type("scalar", dtype), f"{site.dsl(dtype)}.mlir_type")


def _named(site: Site) -> Value:
    site.arguments("")
    return _scalar(site, _NAMED[site.name])


def _signless(site: Site) -> Value:
    name = f"i{constant(site.flow, site.arguments('width')['width'])}"
    if name not in _SCALARS:
        raise Stays("its width is computed, or is that of no DSL class")
    return _scalar(site, _SCALARS[name])


def _vector(site: Site) -> Value:
    given = site.arguments("shape element_type")
    count = site.same(given["shape"]) if site.name.endswith(".vector") else site.index(given["shape"])
    return site.static(replace(site.type(given["element_type"], "scalar"), kind="vector", count=count))


def _vector_of(site: Site) -> Value:
    """`ir.VectorType(x.type)`."""
    node = site.arguments("cast_from_type")["cast_from_type"]
    if not (isinstance(node, ast.Attribute) and node.attr == "type"):
        return site.static(site.type(node, "vector"))
    flat = site.call("compat.flat", site.same(node.value))
    return site.static(Type("vector", computed=f"{flat}.dtype", count=f"{flat}.shape[0]"))


def _struct(site: Site) -> Value:
    node, count = site.arguments("elements")["elements"], None
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        count, node = tight(site.same(node.right)), node.left
    if not isinstance(node, (ast.List, ast.Tuple)):
        raise Stays("the members of its struct are computed")
    return site.static(Type("struct", count=count, members=tuple(site.type(e, "scalar") for e in node.elts)))


def _pointer(site: Site) -> Value:
    call: ast.Call = site.node  # type: ignore[assignment]
    node = site.arguments("address_space")["address_space"] if call.args or call.keywords else None
    number = 0 if node is None else constant(site.flow, node)
    if named := node and re.fullmatch(
        r"cutlass\..*AddressSpace\.(\w+)(\.value)?", site.flow.path(node) or ""
    ):
        number = _CUTE_SPACES.get(named[1])
    if not isinstance(number, int) or number not in _SPACES:
        raise Stays("its address space is computed")
    return site.static(Type("pointer", space=_SPACES[number]))


def _parsed(site: Site) -> Value:
    text = str(constant(site.flow, site.arguments("asm")["asm"])).replace(" ", "")
    if text in _SCALARS:
        return _scalar(site, _SCALARS[text])
    if struct := re.fullmatch(r"!llvm\.(?:void|struct<\((.*)\)>)", text):
        names = struct[1].split(",") if struct[1] else []
        if set(names) <= _SCALARS.keys():
            return site.static(Type("struct", members=tuple(Type("scalar", _SCALARS[n]) for n in names)))
    if (vector := re.fullmatch(r"vector<(\d+)x(\w+)>", text)) and vector[2] in _SCALARS:
        return site.static(Type("vector", _SCALARS[vector[2]], count=vector[1]))
    if (pointer := re.fullmatch(r"!llvm\.ptr(?:<(\d)>)?", text)) and int(pointer[1] or 0) in _SPACES:
        return site.static(Type("pointer", space=_SPACES[int(pointer[1] or 0)]))
    if found := re.fullmatch(r"!cute\.ptr<!cute_nvgpu\.tma_descriptor_tiled,generic,align<(\d+)>>", text):
        return site.static(Type("tensor map", align=int(found[1])))
    raise Stays("the type that it parses is computed, or has no public counterpart")


def _tensor_map(site: Site) -> Value:
    given = site.arguments("value_type address_space alignment")
    pointee = site.rewriter.references.get(getattr(given["value_type"], "func", site.node))
    align = constant(site.flow, given["alignment"])
    is_generic = (site.flow.path(given["address_space"]) or "").endswith("AddressSpace.generic")
    if pointee != "cute_nvgpu.TmaDescriptorTiledType.get" or not is_generic or not isinstance(align, int):
        raise Stays("only the type of a generic pointer to a tensor map is converted")
    return site.static(Type("tensor map", align=align))


RULES = {
    **dict.fromkeys(_NAMED, _named),
    **dict.fromkeys(("ir.IntegerType.get_signless", "extras.types.IntegerType.get_signless"), _signless),
    **dict.fromkeys(("ir.VectorType.get", "extras.types.vector"), _vector),
    "ir.VectorType": _vector_of,
    "ir.Type.parse": _parsed,
    "llvm.StructType.get_literal": _struct,
    "llvm.PointerType.get": _pointer,
    "cute.PtrType.get": _tensor_map,
}
