"""Arithmetic and casts. Where the types are known and a DSL operator or class emits the same operation, it is used.

All else goes through `compat.elementwise`. That includes signed `//` and `%`, whose meaning is a compiler option.
"""

import ast
from dataclasses import replace
from functools import partial
from typing import Any

from cula_core.dsl import modifiers
from cula_core.source.editing.code import fill, sequence
from cula_core.source.migrate.site import Site, quoted
from cula_core.source.migrate.values import WIDTHS, Number, Stays, Value, signed, unsigned

_OPERATORS = {
    "addi": "+",
    "subi": "-",
    "muli": "*",
    "divui": "//",
    "remui": "%",
    "andi": "&",
    "ori": "|",
    "xori": "^",
    "shli": "<<",
    "shrsi": ">>",
    "shrui": ">>",
    "addf": "+",
    "subf": "-",
    "mulf": "*",
    "divf": "/",
}
_HELPERS = {
    "divsi": ("trunc_div", None),
    "maxnumf": ("maximum", None),
    "minnumf": ("minimum", None),
    "maximumf": ("maximum", "True"),
    "minimumf": ("minimum", "True"),
}
# The functions of the `math` dialect whose op gives the same bits, with the classes that the op takes.
_OPS = {
    "absf": ("fabs", ("Float32", "Float64")),
    "fma": ("fma", ("Float32", "Float64")),
    "copysign": ("copysign", ("Float32", "Float64")),
    "absi": ("iabs", ("Int32", "Int64")),
    "ctlz": ("clz", ("Int32",)),
    "ctpop": ("popc", ("Int32",)),
}
_PARAMETERS = {1: "operand", 2: "lhs rhs", 3: "a b c"}
# LLVM's names for some of the same operations.
_LLVM = {"zext": "extui", "sext": "extsi", "trunc": "trunci", "fpext": "extf", "fptrunc": "truncf"}


def _shared_class(site: Site, *nodes: ast.expr) -> str | None:
    """The class of scalar operands that have one MLIR type."""
    values = map(site.value, nodes)
    return next((signed(value.dtype) for value in values if value.kind == "scalar" and value.dtype), None)


def _operands(site: Site, parameters: str) -> tuple[list[ast.expr], Any]:
    """The operands, and the fast-math flags unless there are none."""
    *operands, flags = site.arguments(parameters, "fastmath").values()
    word = flags and site.member(flags)
    return operands, None if word in (None, "none") else quoted(word)


def _elementwise(site: Site, name: str, operands: list[ast.expr], **keywords: Any) -> Any:
    return site.call("compat.elementwise", quoted(name), *map(site.operand, operands), **keywords)


def _arithmetic(name: str, site: Site) -> Value:
    operands, fastmath = _operands(site, _PARAMETERS[modifiers.ELEMENTWISE[name].operands])
    dtype = _shared_class(site, *operands)
    if fastmath is None:
        if name in _HELPERS:
            function, nan = _HELPERS[name]
            return site.like(
                site.call(f"compat.{function}", *map(site.operand, operands), nan=nan), *operands
            )
        # CuTeDSL's operators may widen operands of fewer than 32 bits.
        if name in _OPERATORS and dtype and WIDTHS[dtype] >= 32 and site.is_in_place:
            return _operator(site, name, unsigned(dtype) if name.endswith("ui") else dtype, *operands)
        if name in _OPS and (value := _as_op(site, name, dtype, operands)):
            return value
    return site.like(_elementwise(site, name, operands, fastmath=fastmath), *operands)


def _operator(site: Site, name: str, dtype: str, left: ast.expr, right: ast.expr) -> Value:
    # With two Python numbers, Python would compute the result: in 64 bits, and by its own rules from then on.
    first = site.cast(left, dtype) if site.value(right).traced else site.traced(left, dtype)
    second = site.traced(right, dtype) if site.value(right).traced else site.cast(right, dtype)
    return site.scalar(fill("{} {} {}", first.tight, _OPERATORS[name], second.tight).loose, dtype)


def _as_op(site: Site, name: str, dtype: str | None, operands: list[ast.expr]) -> Value | None:
    op, classes = _OPS[name]
    if dtype in classes:
        return site.scalar(
            site.call(f"ops.{op}", *(site.traced(each, dtype) for each in operands)), dtype, exact=False
        )
    if (
        dtype is None and site.want in classes and name in ("absf", "fma")
    ):  # a scalar, and these take any float
        return site.scalar(site.call(f"ops.{op}", *map(site.same, operands)), None)
    return None


def _comparison(name: str, site: Site) -> Value:
    (predicate, *operands), fastmath = _operands(site, "predicate lhs rhs")
    code = _elementwise(site, name, operands, predicate=quoted(site.member(predicate)), fastmath=fastmath)
    return site.like(code, *operands, dtype="Boolean")


def _select(site: Site) -> Value:
    condition, *choices = site.arguments("condition true_value false_value").values()
    dtype = _shared_class(site, *choices)
    if dtype and site.is_in_place:
        code = site.layout(
            site.public("cutlass.select_"), [site.same(each) for each in (condition, *choices)]
        )
        return site.scalar(code, dtype, exact=False)  # it is a raw value in some releases
    return site.like(_elementwise(site, "select", [condition, *choices]), *choices)


def number_of(site: Site) -> ast.expr:
    """The Python number that a call of `arith.constant` is given."""
    node: ast.expr = site.arguments("result value")["value"]
    if attribute := site.inner(node, "ir.IntegerAttr.get") or site.inner(node, "ir.FloatAttr.get"):
        node = attribute.arguments("type value")["value"]
    if any(each in site.rewriter.references for each in ast.walk(node)):
        raise Stays("its value is an MLIR attribute")
    return node


def _constant(site: Site) -> Value:
    dtype, node = site.dtype(site.arguments("result value")["result"]), number_of(site)
    site.require_current_place()
    number = site.value(node).static
    value = site.scalar(fill("{}({})", site.dsl(dtype), site.same(node)), dtype)
    return replace(value, traced=False, static=number if isinstance(number, Number) else None)


def _cast(name: str, site: Site) -> Value:
    result, node = site.arguments("out/res in_/arg").values()
    to, source = site.type(result, "scalar", "vector"), _shared_class(site, node)
    if to.kind == "scalar" and to.dtype and source and site.is_in_place:
        if name in ("extui", "extsi") and source != "Boolean":
            sign = signed if name == "extsi" else unsigned
            return site.scalar(
                fill("{}({})", site.dsl(sign(to.dtype)), site.traced(node, sign(source))), sign(to.dtype)
            )
        if name in ("trunci", "truncf", "extf") and to.dtype != "Boolean":
            dtype = site.preferred(to.dtype)
            return site.scalar(fill("{}({})", site.dsl(dtype), site.traced(node, source)), dtype)
    code = _elementwise(site, name, [node], to=site.element(to))
    return site.scalar(code, to.dtype) if to.kind == "scalar" else site.vector(code, to.dtype)


def _bitcast(site: Site) -> Value:
    result, node = site.arguments("out/res/result in_/arg/source").values()
    to = site.type(result, "scalar", "vector")
    if to.kind == "vector":
        code = site.call("compat.bitcast", site.operand(node), site.element(to), shape=sequence(to.shape))
        return site.vector(code, to.dtype)
    dtype = to.dtype and site.preferred(to.dtype)
    is_scalar = site.name == "arith.bitcast" or site.value(node).kind == "scalar"
    element = to.computed or site.dsl(dtype or "")
    code = site.call("compat.bitcast", site.operand(node), element, shape=None if is_scalar else "()")
    return site.scalar(code if dtype else site.helper("typed", code), dtype)


def _elementwise_bitcast(site: Site) -> Value:
    node, result = site.arguments("src res_elem_type").values()
    dtype = site.dtype(result)
    return site.like(site.call("compat.bitcast", site.operand(node), site.dsl(dtype)), node, dtype=dtype)


def _leading_zeros(site: Site) -> Value:
    node = site.arguments("in_ is_zero_poison", typed=True)["in_"]
    value = _as_op(site, "ctlz", _shared_class(site, node), [node])
    return value or site.like(_elementwise(site, "ctlz", [node]), node)


_BY_FORM = {"plain": _arithmetic, "comparison": _comparison, "cast": _cast}

RULES = {
    **{
        f"{each.dialect}.{name}": partial(_BY_FORM[each.form], name)
        for name, each in modifiers.ELEMENTWISE.items()
    },
    **{f"llvm.{name}": partial(_cast, ours) for name, ours in _LLVM.items()},
    **dict.fromkeys(("arith.bitcast", "llvm.bitcast", "vector.bitcast"), _bitcast),
    "_mlir_helpers.arith.bitcast": _elementwise_bitcast,
    "arith.constant": _constant,
    "arith.select": _select,
    "llvm.intr_ctlz": _leading_zeros,
}
