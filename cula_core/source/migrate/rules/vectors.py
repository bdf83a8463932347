"""Vectors. They stay vectors, as `TensorSSA`s, so that the callers of a wrapper need not change."""

import ast
from dataclasses import replace

from cula_core.source.migrate.literals import constant
from cula_core.source.migrate.rules.arithmetic import number_of
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import Stays, Value


def _position(site: Site, given: dict[str, ast.expr]) -> str:
    if "position" in given:
        node = given["position"]
        if site.rewriter.references.get(getattr(node, "func", node)) == "arith.constant":
            return site.same(number_of(Site(site.rewriter, node)))
        number = site.value(node).static
        return number if isinstance(number, str) else site.operand(node)
    if getattr(given["dynamic_position"], "elts", None) != []:
        raise Stays("only a position that is known while tracing is converted")
    return site.index(given["static_position"])


def _element(site: Site, given: dict[str, ast.expr]) -> Value:
    site.require_current_place()
    vector = site.value(given["vector"])
    flat = f"{site.public('cula_core.compat')}.flat({site.operand(given['vector'])})"
    return site.scalar(f"{flat}[{_position(site, given)}]", vector.dtype if vector.kind == "vector" else None)


def _inserted(site: Site, given: dict[str, ast.expr]) -> Value:
    site.keep_order(given["vector"], given.get("position") or given["static_position"], given["value"])
    arguments = (site.operand(given["vector"]), _position(site, given), site.operand(given["value"]))
    value = site.vector(site.call("compat.insert", *arguments), site.value(given["vector"]).dtype)
    return replace(value, same=None) if site.name.endswith("Op") else value


def _slice(site: Site) -> Value:
    _, vector, offsets, sizes, strides = site.arguments("result vector/source offsets sizes strides").values()
    if [constant(site.flow, each) for each in getattr(strides, "elts", ())] != [1]:
        raise Stays("only a stride of 1 is converted")
    code = site.call("compat.subvector", site.operand(vector), site.index(offsets), site.index(sizes))
    return site.vector(code, site.value(vector).dtype)


def _from_elements(site: Site) -> Value:
    result, elements = site.arguments("result/dest elements").values()
    of = site.type(result, "vector")
    return site.vector(site.call("compat.from_elements", site.same(elements)), of.dtype)


def _zeros(site: Site) -> Value:
    """An undefined vector may hold anything, so it may hold zeros."""
    of = site.type(site.arguments("res")["res"], "vector")
    placement = [f"{name}={code}" for name, code in site.placement.items()]
    full = f"{site.public('cutlass.cute')}.full"
    return site.vector(site.layout(full, [f"({of.count},)", "0", site.element(of), *placement]), of.dtype)


RULES = {
    "vector.extract": lambda site: _element(
        site, site.arguments("vector/source dynamic_position static_position")
    ),
    **dict.fromkeys(
        ("vector.extractelement", "llvm.extractelement"),
        lambda site: _element(site, site.arguments("vector position")),
    ),
    "vector.insert": lambda site: _inserted(
        site, site.arguments("value/source/value_to_store vector/dest dynamic_position static_position")
    ),
    **dict.fromkeys(
        ("llvm.insertelement", "llvm.InsertElementOp"),
        lambda site: _inserted(site, site.arguments("vector value position")),
    ),
    "vector.extract_strided_slice": _slice,
    "vector.from_elements": _from_elements,
    **dict.fromkeys(("llvm.mlir_undef", "llvm.mlir_zero"), _zeros),
}
