"""MLIR's types. A converted consumer reads them from the source, and needs no code."""

import ast
import re
from dataclasses import replace

from cula_core.source.editing.code import Code, fill, join, plain
from cula_core.source.migrate.rewriter import Rewriter
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import Stays, Type, Value, rewritten

_SCALARS = {
    **{f"i{width}": f"Int{width}" for width in (8, 16, 32, 64)},
    **{f"f{width}": f"Float{width}" for width in (16, 32, 64)},
    "bf16": "BFloat16",
    "i1": "Boolean",
}
# The functions that take nothing and give a scalar type.
NAMED = {
    **{f"extras.types.{'bool' if name == 'i1' else name}": dtype for name, dtype in _SCALARS.items()},
    **{
        f"{module}.{name.upper()}Type.get": _SCALARS[name]
        for module in ("ir", "extras.types")
        for name in ("f16", "bf16", "f32", "f64")
    },
}
_SPACES = {0: "generic", 1: "global", 3: "shared", 6: "tmem", 7: "shared::cluster"}
_CUTE_SPACES = {"generic": 0, "gmem": 1, "smem": 3, "tmem": 6, "dsmem": 7}


def question(rewriter: Rewriter, node: ast.expr) -> Value | None:
    """What is asked of a type or of a raw value: `.element_type`, `.shape[0]` or `isinstance`."""
    match node:
        case ast.Attribute(attr="element_type", value=owner):
            if isinstance(of := rewriter.value(owner).static, Type) and of.kind == "vector":
                same = of.computed and fill("{}.mlir_type", of.computed)
                element = replace(of, kind="scalar", shape=())
                return Value(same or rewriter.untouched(node), same, converted=True, static=element)
        case ast.Subscript(value=ast.Attribute(attr="shape", value=owner), slice=ast.Constant(value=0)):
            if isinstance(of := rewriter.value(owner).static, Type) and of.shape:
                return rewritten(of.shape[0])
        case ast.Call(func=ast.Name(id="isinstance"), args=[value, kind]):
            if rewriter.references.get(kind) == "ir.Value":
                return rewritten(Site(rewriter, kind).helper("is_raw", rewriter.same(value)))
    return None


def _scalar(site: Site, dtype: str) -> Value:
    return site.static(Type("scalar", dtype), fill("{}.mlir_type", site.dsl(dtype)))


def _named(site: Site) -> Value:
    site.arguments("")
    return _scalar(site, NAMED[site.name])


def _signless(site: Site) -> Value:
    name = f"i{site.strings.constant(site.arguments('width')['width'])}"
    if name not in _SCALARS:
        raise Stays("its width is computed, or is that of no DSL class")
    return _scalar(site, _SCALARS[name])


def _vector(site: Site) -> Value:
    shape, element = site.arguments("shape element_type").values()
    is_length = site.name.endswith(".vector")
    listed = fill("[{}]", site.same(shape)) if is_length else site.same(shape)
    same = site.helper("vector_type", listed, site.same(element))
    try:
        extents = tuple(map(site.same, [shape] if is_length else site.items(shape)))
        return site.static(replace(site.type(element, "scalar"), kind="vector", shape=extents), same)
    except Stays:
        return rewritten(same)


def _vector_of(site: Site) -> Value:
    """`ir.VectorType(x.type)`."""
    node = site.arguments("cast_from_type")["cast_from_type"]
    if not (isinstance(node, ast.Attribute) and node.attr == "type"):
        return site.static(site.type(node, "vector"))
    flat = site.helper("flat", site.same(node.value))
    return site.static(Type("vector", computed=fill("{}.dtype", flat), shape=(fill("{}.shape[0]", flat),)))


def _struct(site: Site) -> Value:
    node, times = site.arguments("elements")["elements"], None
    same = site.helper("struct_type", site.same(node))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        times, node = site.same(node.right).tight, node.left
    try:
        members = tuple(site.type(each, "scalar") for each in site.items(node))
    except Stays:
        return rewritten(same)
    return site.static(Type("struct", members=members, times=times), same)


def _address_space(site: Site, node: ast.expr) -> object:
    """The number of an address space."""
    named = re.fullmatch(
        r"(?:cutlass|cula_core)\..*AddressSpace\.(\w+)(\.value)?", site.module.path(node) or ""
    )
    return _CUTE_SPACES.get(named[1]) if named else site.strings.constant(node)


def _pointer(site: Site) -> Value:
    call: ast.Call = site.node  # type: ignore[assignment]
    node = site.arguments("address_space")["address_space"] if call.args or call.keywords else None
    number = 0 if node is None else _address_space(site, node)
    if not isinstance(number, int) or number not in _SPACES:
        raise Stays("its address space is computed")
    return site.static(Type("pointer", space=_SPACES[number]))


def _parsed(site: Site) -> Value:
    def classes(names: list[str]) -> Code:
        return join(", ", (site.dsl(_SCALARS[name]) for name in names))

    text = str(site.strings.constant(site.arguments("asm")["asm"])).replace(" ", "")
    if text in _SCALARS:
        return _scalar(site, _SCALARS[text])
    if struct := re.fullmatch(r"!llvm\.(?:void|struct<\((.*)\)>)", text):
        names = struct[1].split(",") if struct[1] else []
        if set(names) <= _SCALARS.keys():
            same = site.helper("struct_type", fill("[{}]", classes(names))) if names else None
            return site.static(
                Type("struct", members=tuple(Type("scalar", _SCALARS[n]) for n in names)), same
            )
    if (vector := re.fullmatch(r"vector<(\d+)x(\w+)>", text)) and vector[2] in _SCALARS:
        same = site.helper("vector_type", f"[{vector[1]}]", classes([vector[2]]))
        return site.static(Type("vector", _SCALARS[vector[2]], shape=(plain(vector[1]),)), same)
    if (pointer := re.fullmatch(r"!llvm\.ptr(?:<(\d)>)?", text)) and int(pointer[1] or 0) in _SPACES:
        return site.static(Type("pointer", space=_SPACES[int(pointer[1] or 0)]))
    if found := re.fullmatch(r"!cute\.ptr<!cute_nvgpu\.tma_descriptor_tiled,generic,align<(\d+)>>", text):
        return site.static(Type("tensor map", space="generic", align=plain(found[1])))
    raise Stays("the type that it parses is computed, or has no public counterpart")


def _tensor_map(site: Site) -> Value:
    """A pointer to a tensor map: a generic one, or one in the address space of the pointer `computed`."""
    pointee, space, alignment = site.arguments("value_type address_space alignment").values()
    if site.inner(pointee, "cute_nvgpu.TmaDescriptorTiledType.get"):
        if isinstance(space, ast.Attribute) and space.attr == "memspace":
            return site.static(
                Type("tensor map", computed=site.same(space.value), align=site.same(alignment))
            )
        if _address_space(site, space) == 0:
            return site.static(Type("tensor map", space="generic", align=site.same(alignment)))
    raise Stays("only the type of a pointer to a tensor map is converted")


RULES = {
    **dict.fromkeys(NAMED, _named),
    **dict.fromkeys(("ir.IntegerType.get_signless", "extras.types.IntegerType.get_signless"), _signless),
    **dict.fromkeys(("ir.VectorType.get", "extras.types.vector"), _vector),
    "ir.VectorType": _vector_of,
    "ir.Type.parse": _parsed,
    "llvm.StructType.get_literal": _struct,
    "llvm.PointerType.get": _pointer,
    "cute.PtrType.get": _tensor_map,
}
