"""Scalar arithmetic through `cute.math`, and inside a vectorised loop through CuTe's operators.

Only there do operators serve: nothing else vectorises, and elsewhere the compiler may replace their instructions.
"""

import operator
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Float, Float32, cute

from cula_backends.cute._common import backend, lacks
from cula_core.plugin import Call, here, raw, vectorizing

_COMPARISONS = ("eq", "lt", "le", "gt", "ge")

backend.declines(
    "rem", "shl", "shr", because="CuTe's operator is undefined for some operands of the instruction"
)


def _no_operator(call: Call) -> str | None:
    if call.vectorized:
        return None
    return (
        "CuTe has only an operator, whose instruction the compiler may replace; it serves in vectorised loops"
    )


def _no_math(*vectorized_forms: dict[str, Any]) -> Callable[[Call], str | None]:
    """A predicate for a function of `cute.math`, which vectorises with only these modifiers."""

    def refuse(call: Call) -> str | None:
        if set(call.types.values()) != {Float32}:
            return "cute.math names the instruction only for Float32"
        if call.vectorized and not any(form.items() <= call.modifiers.items() for form in vectorized_forms):
            ways = (
                ", ".join(f"{name}={value!r}" for name, value in form.items()) for form in vectorized_forms
            )
            return f"in a vectorised loop, CuTe has it only with {' or with '.join(ways)}"
        return lacks(cute.math, "RoundingMode")

    return refuse


def _math(name: str, *operands: Any, rnd: str, ftz: bool) -> Any:
    keywords: dict[str, Any]
    if vectorizing():
        keywords = {"fastmath": rnd == "approx"}
    else:
        rounding = {rnd: True} if rnd in ("approx", "full") else {"rounding": cute.math.RoundingMode(rnd)}
        keywords = {**rounding, "ftz": ftz, "loc": here()}
    return Float32(getattr(cute.math, name)(*operands, **keywords))


def _applied(function: Callable[..., Any], *operands: Any) -> Any:
    """On constants, CuTe's operators compute in Python, which does not wrap."""
    dtype = type(operands[0])
    return raw.reinterpret(function(*(dtype(each.ir_value()) for each in operands)), dtype)


def _no_sum_or_product(call: Call) -> str | None:
    if not issubclass(call.types["a"], Float):
        return _no_operator(call)
    if not call.vectorized:
        if call.modifiers["fuse"] or call.op == "sub":
            return "cute.math names the instruction only for an add or a mul with a rounding"
        return _no_math()(call)
    if call.build.before("4.7"):
        return "before 4.7, CuTe's vectorised sums and products may round towards zero and flush subnormals"
    fusable = call.modifiers["fuse"] and not call.modifiers["ftz"]
    return None if fusable else "in a vectorised loop, CuTe has it only with fuse=True and without `ftz`"


def _sum_or_product(name: str) -> None:
    @backend.implements(name, refuse=_no_sum_or_product)
    def binary(a: Any, b: Any, *, rnd: str, fuse: bool, ftz: bool) -> Any:
        return (
            _applied(getattr(operator, name), a, b) if vectorizing() else _math(name, a, b, rnd=rnd, ftz=ftz)
        )


def _binary_operator(name: str, function: Callable[..., Any]) -> None:
    backend.implements(name, refuse=_no_operator)(lambda a, b: _applied(function, a, b))


def _trigonometric(name: str) -> None:
    @backend.implements(name, refuse=_no_math({"ftz": False}))
    def approximate(x: Any, *, ftz: bool) -> Any:
        return _math(name, x, rnd="approx", ftz=ftz)


for _name in ("add", "sub", "mul"):
    _sum_or_product(_name)
for _name in ("and_", "or_", "xor"):
    _binary_operator(_name, getattr(operator, _name))
_binary_operator("imin", lambda a, b: type(a)(cutlass.select_(a < b, a, b)))
_binary_operator("imax", lambda a, b: type(a)(cutlass.select_(a > b, a, b)))
for _name in ("sin", "cos"):
    _trigonometric(_name)

_NEAREST = {"rnd": "rn", "ftz": False}


@backend.implements(refuse=_no_math(_NEAREST))
def fma(a: Any, b: Any, c: Any, *, rnd: str, ftz: bool) -> Any:
    return _math("fma", a, b, c, rnd=rnd, ftz=ftz)


@backend.implements(refuse=_no_math(_NEAREST))
def div(a: Any, b: Any, *, rnd: str, ftz: bool) -> Any:
    return _math("div", a, b, rnd=rnd, ftz=ftz)


@backend.implements(refuse=_no_math(_NEAREST, {"rnd": "approx", "ftz": True}))
def sqrt(x: Any, *, rnd: str, ftz: bool) -> Any:
    return _math("sqrt", x, rnd=rnd, ftz=ftz)


@backend.implements(refuse=_no_operator)
def mad(a: Any, b: Any, c: Any) -> Any:
    return _applied(lambda a, b, c: a * b + c, a, b, c)


@backend.implements(refuse=_no_operator)
def not_(x: Any) -> Any:
    return _applied(operator.xor, x, ~type(x)(0))


@backend.implements(refuse=_no_operator)
def neg(x: Any) -> Any:
    return _applied(operator.neg, x)


@backend.implements(refuse=lambda call: _no_operator(call) or lacks(cute.math, "abs"))
def fabs(x: Any) -> Any:
    return _applied(cute.math.abs, x)


@backend.implements(refuse=lambda call: _no_operator(call) or lacks(cute.math, "copysign"))
def copysign(magnitude: Any, sign: Any) -> Any:
    return _applied(cute.math.copysign, magnitude, sign)


def _no_comparison(call: Call) -> str | None:
    if (cmp := call.modifiers["cmp"]) in _COMPARISONS or not issubclass(call.types["a"], Float):
        return _no_operator(call)
    return f"none of CuTe's comparisons of floats is sure to treat a NaN as {cmp} does"


@backend.implements(refuse=_no_comparison)
def setp(a: Any, b: Any, *, cmp: str) -> Any:
    return Boolean(getattr(operator, cmp)(a, b))


@backend.implements(refuse=_no_operator)
def selp(a: Any, b: Any, predicate: Any) -> Any:
    return type(a)(cutlass.select_(predicate, a, b))


def _no_cast(call: Call) -> str | None:
    source, target = call.types["x"], call.modifiers["dtype"]
    if Float32 not in (source, target) or not issubclass(target, Float):
        return "CuTe's casts are sure to be one instruction only from or to Float32, and towards a float"
    return _no_operator(call) if call.modifiers["rnd"] in (None, "rn") else "CuTe's casts round to nearest"


@backend.implements(refuse=_no_cast)
def cvt(x: Any, dtype: Any, *, rnd: str | None) -> Any:
    return dtype(type(x)(x.ir_value()))
