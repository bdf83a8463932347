"""Vectors, which become `TensorSSA`s."""

import ast
from dataclasses import replace
from functools import partial

from cula_core.source.editing.code import Code, fill, plain, sequence
from cula_core.source.migrate.rules.arithmetic import number_of
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import Number, Stays, Value, signed


def _position(site: Site, given: dict[str, ast.expr]) -> Code:
    if "position" in given:
        node = given["position"]
        if constant := site.inner(node, "arith.constant"):
            return site.same(number_of(constant))
        number = site.value(node).static
        return plain(number.text) if isinstance(number, Number) else site.operand(node)
    if site.items(given["dynamic_position"]):
        raise Stays("only a position that is known while tracing is converted")
    return site.index(given["static_position"])


def _extracted(parameters: str, site: Site) -> Value:
    given = site.arguments(parameters)
    code = site.call("compat.extract", site.operand(given["vector"]), _position(site, given))
    dtype = site.value(given["vector"]).dtype
    if "position" in given:
        return site.scalar(code, dtype and signed(dtype))
    return site.vector(code, dtype and signed(dtype), "elements")  # it is a row, if the vector has rows


def _inserted(parameters: str, site: Site) -> Value:
    given = site.arguments(parameters)
    site.keep_order(given["vector"], given.get("position") or given["static_position"], given["value"])
    arguments = (site.operand(given["vector"]), _position(site, given), site.operand(given["value"]))
    value = site.vector(site.call("compat.insert", *arguments), site.value(given["vector"]).dtype)
    return replace(value, same=None) if site.name.endswith("Op") else value


def _slice(site: Site) -> Value:
    _, vector, offsets, sizes, strides = site.arguments("result vector/source offsets sizes strides").values()
    if site.strings.constant(strides) != (1,):
        raise Stays("only a stride of 1 is converted")
    code = site.call("compat.subvector", site.operand(vector), site.index(offsets), site.index(sizes))
    return site.vector(code, site.value(vector).dtype)


def _from_elements(site: Site) -> Value:
    result, elements = site.arguments("result/dest elements").values()
    of = site.type(result, "vector")
    if len(of.shape) > 1:
        raise Stays("only one dimension is converted")
    return site.vector(site.call("compat.from_elements", site.same(elements)), of.dtype)


def _shaped(function: str, site: Site) -> Value:
    result, node = site.arguments("result/vector/aggregate source/input").values()
    of = site.type(result, "vector")
    return site.vector(site.call(f"compat.{function}", site.operand(node), sequence(of.shape)), of.dtype)


def _zeros(site: Site) -> Value:
    """An undefined vector may hold anything, so it may hold zeros."""
    of = site.type(site.arguments("res")["res"], "vector")
    return site.vector(
        site.call("compat.broadcast", fill("{}(0)", site.element(of)), sequence(of.shape)), of.dtype
    )


_AT = "dynamic_position static_position"

RULES = {
    "vector.extract": partial(_extracted, f"vector/source {_AT}"),
    **dict.fromkeys(("vector.extractelement", "llvm.extractelement"), partial(_extracted, "vector position")),
    "vector.insert": partial(_inserted, f"value/source/value_to_store vector/dest {_AT}"),
    "vector.insertelement": partial(_inserted, "value/source vector/dest position"),
    **dict.fromkeys(
        ("llvm.insertelement", "llvm.InsertElementOp"), partial(_inserted, "vector value position")
    ),
    "vector.extract_strided_slice": _slice,
    "vector.from_elements": _from_elements,
    "vector.shape_cast": partial(_shaped, "reshape"),
    **dict.fromkeys(("vector.broadcast", "vector.splat"), partial(_shaped, "broadcast")),
    **dict.fromkeys(("llvm.mlir_undef", "llvm.mlir_zero"), _zeros),
}
