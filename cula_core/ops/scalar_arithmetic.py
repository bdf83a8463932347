"""Arithmetic and comparison on one integer or float, as exactly one instruction.

The instruction's type is that of the operands, and a Python number takes the type of the others. Where
signedness decides the result, operands that differ in it are refused, and so is a constant that the type does
not hold. Integers wrap.

Floats round as `rnd` says. Only `Float32` and `Float64` have other roundings than `rn`. For `Float32` and
`Float16`, `ftz` flushes subnormals to zero and `sat` clamps the result to [0, 1].
"""

from dataclasses import replace
from typing import Any, Literal

from cutlass import BFloat16, Boolean, Float16, Float32, Float64, Int16, Int32, Int64, Uint32, Uint64

from cula_core.ops import _host
from cula_core.ops._common import Rounding
from cula_core.ops._hooks import hooked_operation
from cula_core.ops._types import (
    FLOATS,
    HALVES,
    INTEGERS,
    common_type,
    exact_constants,
    integer,
    ptx_type,
    pure,
)
from cula_core.spec import Form, Operand, Sample, mnemonic, operation, require, targets
from cula_core.spec.operands import spell

__all__ = [
    "add",
    "copysign",
    "cos",
    "div",
    "fabs",
    "fma",
    "iabs",
    "imax",
    "imin",
    "mad",
    "mul",
    "neg",
    "rem",
    "selp",
    "setp",
    "sin",
    "sqrt",
    "sub",
]

ProductPart = Literal["lo", "hi", "wide"]
Comparison = Literal[
    "eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"
]  # fmt: skip

_NUMBERS = (*INTEGERS, *FLOATS)
_SIGNED = (Int16, Int32, Int64)
_WIDE_FLOATS = (Float32, Float64)
_ORDERS = ("lt", "le", "gt", "ge")

_FLOAT_PAIRS = (
    Sample(Float32, Float32),
    Sample(Float32, Float32, fuse=True),
    Sample(Float32, Float32, rnd="rm", ftz=True),
    Sample(Float64, Float64),
    Sample(Float16, Float16, sat=True),
    Sample(BFloat16, BFloat16),
)
_SUMS = (*_FLOAT_PAIRS, Sample(Int32, Int32), Sample(Int64, Int64))
_SIGNS = (Sample(Int32, Int32), Sample(Uint32, Uint32), Sample(Int64, Int64))
_EXACT = exact_constants("a", "b")
_EXACT_PRODUCT = exact_constants("a", "b", when=lambda arguments: arguments["mode"] in ("hi", "wide"))


@operation(*_SUMS)
def add(
    a: Operand, b: Operand, *, rnd: Rounding = "rn", fuse: bool = False, ftz: bool = False, sat: bool = False
) -> Form:
    """Return `a + b`.

    `fuse` leaves the rounding out of the instruction, which lets the assembler join a `mul` and an `add` or
    `sub` into one `fma`. `sat` also keeps an `Int32` sum from wrapping.
    """
    return _sum("add", a, b, rnd, fuse, ftz, sat)


@operation(*_SUMS)
def sub(
    a: Operand, b: Operand, *, rnd: Rounding = "rn", fuse: bool = False, ftz: bool = False, sat: bool = False
) -> Form:
    """Return `a - b`. The modifiers are those of `add`."""
    return _sum("sub", a, b, rnd, fuse, ftz, sat)


@hooked_operation(
    *_FLOAT_PAIRS,
    Sample(Int32, Int32),
    Sample(Uint32, Uint32, mode="hi"),
    Sample(Int32, Int32, mode="wide"),
    Sample(Uint64, Uint64, mode="hi"),
    settle=_EXACT_PRODUCT,
)
def mul(
    a: Operand,
    b: Operand,
    *,
    mode: ProductPart = "lo",
    rnd: Rounding = "rn",
    fuse: bool = False,
    ftz: bool = False,
    sat: bool = False,
) -> Form:
    """Return `a * b`: for integers its lower half, its upper half or all of it, as `mode` says.

    The other modifiers are for floats, and are those of `add`.
    """
    dtype = common_type((a, b), _NUMBERS, sign_matters=mode != "lo")
    if dtype in FLOATS:
        require(mode == "lo", "`mode` is for integers")
        return _rounded("mul", dtype, "ab", rnd, fuse, ftz, sat)
    require(rnd == "rn" and not (fuse or ftz or sat), "integers take only `mode`")
    return _product("mul", dtype, mode)


@hooked_operation(
    Sample(Int32, Int32, Int32),
    Sample(Int32, Int32, Int32, mode="hi"),
    Sample(Uint32, Uint32, Uint64, mode="wide"),
    Sample(Int64, Int64, Int64),
    settle=_EXACT_PRODUCT,
)
def mad(a: Operand, b: Operand, c: Operand, *, mode: ProductPart = "lo") -> Form:
    """Add the integer `c` to the part of `a * b` that `mode` names, as in `mul`. For floats, use `fma`."""
    factors = (a, b) if mode == "wide" else (a, b, c)
    return _product("mad", common_type(factors, INTEGERS, sign_matters=mode != "lo"), mode)


@hooked_operation(
    Sample(Float32, Float32, Float32),
    Sample(Float32, Float32, Float32, rnd="rz", ftz=True, sat=True),
    Sample(Float64, Float64, Float64, rnd="rp"),
    Sample(Float16, Float16, Float16),
    Sample(BFloat16, BFloat16, BFloat16),
    on_host=_host.through_math("fma"),
)
def fma(
    a: Operand, b: Operand, c: Operand, *, rnd: Rounding = "rn", ftz: bool = False, sat: bool = False
) -> Form:
    """Return `a * b + c` for floats, rounding once."""
    return _rounded("fma", common_type((a, b, c), FLOATS), "abc", rnd, False, ftz, sat)


@hooked_operation(
    Sample(Float32, Float32),
    Sample(Float32, Float32, rnd="approx", ftz=True),
    Sample(Float32, Float32, rnd="full"),
    Sample(Float64, Float64, rnd="rz"),
    *_SIGNS,
    settle=_EXACT,
)
def div(
    a: Operand, b: Operand, *, rnd: Literal[Rounding, "approx", "full"] = "rn", ftz: bool = False
) -> Form:
    """Return `a / b`. Integers round towards zero, unlike Python's `//`, and a zero `b` gives any value.

    For `Float32`, `full` is within 2 ulp. So is the quicker `approx`, while `|b|` is from 2^-126 to 2^126.
    """
    dtype = common_type((a, b), (*INTEGERS, *_WIDE_FLOATS), sign_matters=True)
    if dtype in FLOATS:
        return _rounded("div", dtype, "ab", rnd, False, ftz, False)
    require(rnd == "rn" and not ftz, "integers take no modifiers")
    return pure(f"div.{ptx_type(dtype)}", dtype, a=dtype, b=dtype)


@hooked_operation(*_SIGNS, settle=_EXACT)
def rem(a: Operand, b: Operand) -> Form:
    """Return the remainder of the integer `div`."""
    return _on_integers("rem", a, b)


@hooked_operation(*_SIGNS, settle=_EXACT)
def imin(a: Operand, b: Operand) -> Form:
    """Return the smaller of two integers."""
    return _on_integers("min", a, b)


@hooked_operation(*_SIGNS, settle=_EXACT)
def imax(a: Operand, b: Operand) -> Form:
    """Return the larger of two integers."""
    return _on_integers("max", a, b)


@operation(Sample(Float32), Sample(Float32, ftz=True), Sample(BFloat16), Sample(Int32))
def neg(x: Operand, *, ftz: bool = False) -> Form:
    """Return `-x`, for a float or a signed integer."""
    return _sign("neg", common_type((x,), (*_SIGNED, *FLOATS)), ftz)


@hooked_operation(
    Sample(Float32), Sample(Float16, ftz=True), Sample(Float64), on_host=_host.through_math("absf")
)
def fabs(x: Operand, *, ftz: bool = False) -> Form:
    """Return the magnitude of a float."""
    return _sign("abs", common_type((x,), FLOATS), ftz)


@hooked_operation(
    Sample(Int32), Sample(Int64), settle=exact_constants("x"), on_host=_host.through_math("absi")
)
def iabs(x: Operand) -> Form:
    """Return the magnitude of a signed integer. The most negative one stays as it is."""
    return _sign("abs", common_type((x,), _SIGNED), ftz=False)


@hooked_operation(Sample(Float32, Float32), Sample(Float64, Float64), on_host=_host.through_math("copysign"))
def copysign(magnitude: Operand, sign: Operand) -> Form:
    """Return `magnitude` with the sign of `sign`. The order is Python's; PTX has the reverse."""
    dtype = common_type((magnitude, sign), _WIDE_FLOATS)
    return pure(f"copysign.{ptx_type(dtype)}", dtype, sign=dtype, magnitude=dtype)


@operation(Sample(Float32), Sample(Float32, rnd="approx", ftz=True), Sample(Float64, rnd="rz"))
def sqrt(x: Operand, *, rnd: Literal[Rounding, "approx"] = "rn", ftz: bool = False) -> Form:
    """Return the square root of a `Float32` or a `Float64`."""
    return _rounded("sqrt", common_type((x,), _WIDE_FLOATS), "x", rnd, False, ftz, False)


@operation(Sample(Float32), Sample(Float32, ftz=True))
def sin(x: Operand, *, ftz: bool = False) -> Form:
    """Approximate the sine of a `Float32` in radians. The error is absolute, and grows outside [-2 pi, 2 pi]."""
    return _rounded("sin", Float32, "x", "approx", False, ftz, False)


@operation(Sample(Float32), Sample(Float32, ftz=True))
def cos(x: Operand, *, ftz: bool = False) -> Form:
    """Approximate the cosine of a `Float32` in radians, with the error of `sin`."""
    return _rounded("cos", Float32, "x", "approx", False, ftz, False)


@hooked_operation(
    Sample(Int32, Int32, cmp="lt"),
    Sample(Uint32, Uint32, cmp="ge"),
    Sample(Uint64, Uint64, cmp="gt"),
    Sample(Float32, Float32, cmp="le"),
    Sample(Float32, Float32, cmp="neu", ftz=True),
    Sample(BFloat16, BFloat16, cmp="nan"),
    settle=exact_constants("a", "b", when=lambda arguments: arguments["cmp"] in _ORDERS),
)
def setp(a: Operand, b: Operand, *, cmp: Comparison, ftz: bool = False) -> Form:
    """Compare two numbers, and return a `Boolean`.

    With a NaN, the first six comparisons are false, `ne` too, and those that end in `u` are true. `num` says
    that neither float is a NaN, and `nan` that one is.
    """
    dtype = common_type((a, b), _NUMBERS, sign_matters=cmp in _ORDERS)
    require(dtype in FLOATS or cmp in ("eq", "ne", *_ORDERS), f"{cmp} compares floats")
    _check_flush(dtype, ftz)
    having = targets.SM90_UP if dtype is BFloat16 else targets.ALL
    name = mnemonic("setp", cmp, ftz and "ftz", ptx_type(dtype))
    form = pure(name, Boolean, having=having, a=dtype, b=dtype)
    return form if dtype in FLOATS or cmp in _ORDERS else _any_type(form, dtype, "sub")


@operation(Sample(Float32, Float32, Boolean), Sample(Int32, Int32, Boolean), Sample(Int64, Int64, Boolean))
def selp(a: Operand, b: Operand, predicate: Operand) -> Form:
    """Return `a` where the `Boolean` is true, and else `b`."""
    dtype = common_type((a, b), _NUMBERS)
    form = pure(f"selp.b{dtype.width}", dtype, a=dtype, b=dtype, predicate=Boolean)
    return _any_type(form, dtype, "bsuf" if dtype in _WIDE_FLOATS else "bsu")


def _sum(name: str, a: Any, b: Any, rnd: str, fuse: bool, ftz: bool, sat: bool) -> Form:
    dtype = common_type((a, b), _NUMBERS, sign_matters=sat)
    if dtype in FLOATS:
        return _rounded(name, dtype, "ab", rnd, fuse, ftz, sat)
    require(rnd == "rn" and not (fuse or ftz), "`rnd`, `fuse` and `ftz` are for floats")
    require(not sat or dtype is Int32, f"of the integers only Int32 has `sat`, not {spell(dtype)}")
    form = pure(mnemonic(name, sat and "sat", ptx_type(dtype)), dtype, a=dtype, b=dtype)
    return form if sat else _any_type(form, dtype, "su")


def _product(name: str, dtype: Any, mode: str) -> Form:
    require(mode != "wide" or dtype.width < 64, 'mode="wide" doubles 16- and 32-bit integers only')
    result = integer(2 * dtype.width, signed=dtype.signed) if mode == "wide" else dtype
    operands = {"a": dtype, "b": dtype} | ({"c": result} if name == "mad" else {})
    form = pure(f"{name}.{mode}.{ptx_type(dtype)}", result, **operands)
    return _any_type(form, dtype, "su") if mode == "lo" else form


def _on_integers(name: str, a: Any, b: Any) -> Form:
    dtype = common_type((a, b), INTEGERS, sign_matters=True)
    return pure(f"{name}.{ptx_type(dtype)}", dtype, a=dtype, b=dtype)


def _rounded(name: str, dtype: Any, operands: str, rnd: str, fuse: bool, ftz: bool, sat: bool) -> Form:
    require(rnd == "rn" or dtype not in HALVES, f"{spell(dtype)} only rounds to nearest")
    require(rnd not in ("approx", "full") or dtype is Float32, f"only Float32 has rnd={rnd!r}")
    require(rnd == "rn" or not fuse, "`fuse` leaves the rounding out, so it excludes `rnd`")
    require(not sat or dtype in (Float32, Float16), f"{spell(dtype)} has no `sat`")
    _check_flush(dtype, ftz)
    instruction = mnemonic(name, not fuse and rnd, ftz and "ftz", sat and "sat", ptx_type(dtype))
    having = targets.SM90_UP if dtype is BFloat16 and name != "fma" else targets.ALL
    return pure(instruction, dtype, having=having, **dict.fromkeys(operands, dtype))


def _sign(name: str, dtype: Any, ftz: bool) -> Form:
    _check_flush(dtype, ftz)
    return pure(mnemonic(name, ftz and "ftz", ptx_type(dtype)), dtype, x=dtype)


def _check_flush(dtype: Any, ftz: bool) -> None:
    require(not ftz or dtype in (Float32, Float16), f"{spell(dtype)} has no `ftz`")


def _any_type(form: Form, dtype: Any, letters: str) -> Form:
    """`form`, for an instruction that gives the same bits with each of these kinds of type."""
    stem, rest = form.instruction.rpartition(".")[0], form.ptx.removeprefix(form.instruction)
    spellings = [f"{stem}.{letter}{dtype.width}{rest}" for letter in letters]
    return replace(form, also=tuple(each for each in spellings if each != form.ptx))
