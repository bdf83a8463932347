"""Scalar arithmetic and casts. Where Python's operator emits the same operation, it is used."""

import ast
from dataclasses import replace
from functools import partial

from cula_core.source.migrate.code import Loose, tight
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import WIDTHS, Stays, Value, is_float, signed, unsigned

_OPERATORS = {
    "addi": "+",
    "subi": "-",
    "muli": "*",
    "andi": "&",
    "ori": "|",
    "xori": "^",
    "shli": "<<",
    "shrsi": ">>",
    "shrui": ">>",
    "divui": "//",
    "remui": "%",
    "floordivsi": "//",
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
# `cute.math` offers these functions of `_mlir_helpers.math` under the same names.
_MATH = """
    abs acos add asin atan atan2 ceil clamp copysign cos div erf exp exp2 floor fma log log10 log2 max min mul
    neg pow rcp rem round rsqrt sin sqrt sub tan tanh trunc
"""


def _shared_class(site: Site, *nodes: ast.expr) -> str | None:
    """The class of scalar operands that have one MLIR type."""
    values = map(site.value, nodes)
    return next((signed(value.dtype) for value in values if value.kind == "scalar" and value.dtype), None)


def _operator(name: str, site: Site) -> Value:
    left, right = site.arguments("lhs rhs").values()
    dtype = _shared_class(site, left, right)
    if dtype is None:
        raise Stays("the source does not show that its operands are scalars, and of which type")
    if WIDTHS[dtype] < 32:
        raise Stays("CuTeDSL's operators may widen operands of fewer than 32 bits")
    site.require_current_place()
    dtype = unsigned(dtype) if name.endswith("ui") else dtype
    first, second = site.cast(left, dtype), site.cast(right, dtype)
    if is_float(dtype) and not any(
        each.converted and not each.static for each in map(site.value, (left, right))
    ):
        first = f"{site.dsl(dtype)}({site.same(left)})"  # or Python would fold two constants, in 64 bits
    return site.scalar(Loose(f"{tight(first)} {_OPERATORS[name]} {tight(second)}"), dtype)


def _helper(name: str, site: Site) -> Value:
    left, right = site.arguments("lhs rhs").values()
    function, nan = _HELPERS[name]
    code = site.call(f"compat.{function}", site.operand(left), site.operand(right), nan=nan)
    dtype = _shared_class(site, left, right)
    return site.scalar(code, dtype, "scalar" if dtype else "elements")


def number_of(site: Site) -> ast.expr:
    """The Python number that a call of `arith.constant` is given."""
    node: ast.expr = site.arguments("result value")["value"]
    if site.rewriter.references.get(getattr(node, "func", site.node)) == "ir.IntegerAttr.get":
        node = Site(site.rewriter, node).arguments("type value")["value"]
    if any(each in site.rewriter.references for each in ast.walk(node)):
        raise Stays("its value is an MLIR attribute")
    return node


def _constant(site: Site) -> Value:
    dtype, node = site.preferred(site.dtype(site.arguments("result value")["result"])), number_of(site)
    site.require_current_place()
    number = site.value(node).static
    value = site.scalar(f"{site.dsl(dtype)}({site.same(node)})", dtype)
    return replace(value, static=number if isinstance(number, str) else None)


def _select(site: Site) -> Value:
    condition, *choices = site.arguments("condition true_value false_value").values()
    site.require_current_place()
    code = site.layout(site.public("cutlass.select_"), [site.same(each) for each in (condition, *choices)])
    dtype = _shared_class(site, *choices)
    if dtype:
        return site.scalar(code, dtype, exact=False)
    # It gives a raw value in some releases and a DSL one in others, so only a DSL class can take it.
    is_scalar = site.want is not None and (is_float(site.want) or site.want == signed(site.want))
    wrapped = f"{site.dsl(site.want or '')}({code})" if is_scalar else code
    return Value(
        wrapped, None, "scalar" if is_scalar else "unknown", site.want, is_scalar, converted=is_scalar
    )


def _extended(is_signed: bool, site: Site) -> Value:
    result, node = site.arguments("out/res in_/arg").values()
    dtype, source = site.dtype(result), site.value(node).dtype
    if source is None or (is_signed and source == "Boolean"):
        raise Stays("the source does not show the width of the integer that it extends")
    site.require_current_place()
    sign = signed if is_signed else unsigned
    return site.scalar(f"{site.dsl(sign(dtype))}({site.cast(node, sign(source))})", sign(dtype))


def _narrowed(site: Site) -> Value:
    """`trunci`, `truncf` and `extf`, which a DSL class does by itself."""
    result, node = site.arguments("out/res in_/arg").values()
    dtype = site.preferred(site.dtype(result))
    site.require_current_place()
    if dtype == "Boolean":
        return site.scalar(Loose(f"({site.dsl('Int32')}({site.operand(node)}) & 1) != 0"), dtype)
    if is_float(dtype) and site.value(node).dtype is None:
        raise Stays("the source does not show which float type it converts from")
    return site.scalar(
        f"{site.dsl(dtype)}({site.same(node) if is_float(dtype) else site.operand(node)})", dtype
    )


def _bitcast(site: Site) -> Value:
    result, node = site.arguments("out/res/result in_/arg/source").values()
    to = site.type(result, "scalar", "vector")
    if to.kind == "vector":
        code = site.call("compat.bitcast", site.operand(node), site.element(to), shape=f"({to.count},)")
        return site.vector(code, to.dtype)
    dtype = to.dtype and site.preferred(to.dtype)
    is_scalar = site.name == "arith.bitcast" or site.value(node).kind == "scalar"
    element = to.computed or site.dsl(dtype or "")
    code = site.call("compat.bitcast", site.operand(node), element, shape=None if is_scalar else "()")
    return site.scalar(code, dtype)


def _elementwise_bitcast(site: Site) -> Value:
    node, result = site.arguments("src res_elem_type").values()
    dtype, is_scalar = site.dtype(result), site.value(node).kind == "scalar"
    code = site.call("compat.bitcast", site.operand(node), site.dsl(dtype))
    return site.scalar(code, dtype, "scalar" if is_scalar else "elements")


def _leading_zeros(site: Site) -> Value:
    node = site.arguments("in_ is_zero_poison", typed=True)["in_"]
    if _shared_class(site, node) != "Int32":
        raise Stays("the source does not show that its operand has 32 bits")
    return site.scalar(site.call("ops.clz", site.operand(node)), "Int32", exact=False)


def _math(site: Site) -> Value:
    call: ast.Call = site.node  # type: ignore[assignment]
    function = f"{site.public('cutlass.cute')}.math.{site.name.rpartition('.')[2]}"
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    code = site.rewriter.source.piece(call, [(call.func, function), *((a, site.same(a)) for a in arguments)])
    return Value(code, code, converted=True)


RULES = {
    **{f"arith.{name}": partial(_operator, name) for name in _OPERATORS},
    **{f"arith.{name}": partial(_helper, name) for name in _HELPERS},
    **{f"_mlir_helpers.math.{name}": _math for name in _MATH.split()},
    **dict.fromkeys(("arith.extui", "llvm.zext"), partial(_extended, False)),
    **dict.fromkeys(("arith.extsi", "llvm.sext"), partial(_extended, True)),
    **dict.fromkeys(("arith.trunci", "arith.truncf", "arith.extf", "llvm.trunc"), _narrowed),
    **dict.fromkeys(("arith.bitcast", "llvm.bitcast", "vector.bitcast"), _bitcast),
    "_mlir_helpers.arith.bitcast": _elementwise_bitcast,
    "arith.constant": _constant,
    "arith.select": _select,
    "llvm.intr_ctlz": _leading_zeros,
}
