"""Arithmetic through `cute.math` and `cute.arch`."""

import inspect
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

from cutlass import Float32, Int32, cute, select_

from cula_backends.cute._common import backend, lacks, needs
from cula_core.plugin import Call, here, raw, vectorizing

_MATH = {"ex2": "exp2", "lg2": "log2", "rcp": "rcp", "rsqrt": "rsqrt", "tanh": "tanh"}

backend.declines(
    "packed_min", "packed_max", because="cute.math compares and selects halves in several instructions"
)
backend.declines("packed_ex2", "packed_tanh", because="cute.math does not name the packed instruction")
backend.declines("prmt", because="cute.arch.prmt is marked as having side effects, so an unused one stays")


def _given(**modifiers: Any) -> dict[str, Any]:
    """The modifiers that are set: the others are missing from some builds' signatures."""
    return {name: value for name, value in modifiers.items() if value}


def _lacks_keywords(module: Any, name: str, keywords: Iterable[str]) -> str | None:
    if reason := lacks(module, name):
        return reason
    parameters = inspect.signature(getattr(module, name)).parameters
    missing = [keyword for keyword in keywords if keyword not in parameters]
    return (
        f"this build's {module.__name__.removeprefix('cutlass.')}.{name} has no `{missing[0]}`"
        if missing
        else None
    )


def _packed_name(op: str, fmt: str) -> str:
    return f"{op.removeprefix('packed_')}_packed_{fmt}"


def _no_packed(call: Call) -> str | None:
    name = _packed_name(call.op, call.modifiers["fmt"])
    if reason := lacks(cute.arch, name):
        return reason
    if (
        call.op in ("packed_add", "packed_sub")
        and call.modifiers["fmt"] != "f32x2"
        and call.build.before("4.9")
    ):
        return "in 4.8, CuTe's packed 16-bit add and sub give PTX that does not assemble"
    return None


def _packed(op: str, operands: tuple[Any, ...], fmt: str, **modifiers: Any) -> Any:
    result = getattr(cute.arch, _packed_name(op, fmt))(*operands, **_given(**modifiers), loc=here())
    return tuple(result) if fmt == "f32x2" else raw.reinterpret(result, Int32)


def _packed_binary(op: str) -> None:
    @backend.implements(op, refuse=_no_packed)
    def binary(a: Any, b: Any, *, fmt: str, rnd: str, ftz: bool) -> Any:
        return _packed(op, (a, b), fmt, rnd=rnd, ftz=ftz)


for _op in ("packed_add", "packed_sub", "packed_mul"):
    _packed_binary(_op)


@backend.implements(refuse=_no_packed)
def packed_fma(a: Any, b: Any, c: Any, *, fmt: str, rnd: str, ftz: bool, relu: bool) -> Any:
    return _packed("packed_fma", (a, b, c), fmt, rnd=rnd, ftz=ftz, relu=relu)


def _extremum_keywords(ftz: bool, nan: bool, abs: bool, xorsign_abs: bool) -> dict[str, Any]:
    """With two operands, CuTe's `abs` is PTX's `xorsign.abs`."""
    return _given(ftz=ftz, nan=nan, abs=abs or xorsign_abs)


def _no_extremum(call: Call) -> str | None:
    if call.vectorized:
        others = [name for name, value in call.modifiers.items() if value and name != "nan"]
        return f"in a vectorised loop, CuTe has no `{others[0]}`" if others else None
    keywords = [*_extremum_keywords(**call.modifiers), *(["c"] if "c" in call.types else [])]
    return _lacks_keywords(cute.arch, call.op, keywords)


def _selected(name: str, nan: bool, a: Any, b: Any) -> Any:
    """The value of `min` or `max` from comparisons, which CuTeDSL vectorises. As in PTX, -0 is below +0."""
    x, y = raw.reinterpret(a, Int32), raw.reinterpret(b, Int32)
    wins, tie = (a < b, x | y) if name == "min" else (a > b, x & y)
    decides = a if nan else b  # if this one is a NaN, the result is `a`
    result = Int32(select_(wins, x, Int32(select_(a == b, tie, y))))
    return raw.reinterpret(Int32(select_(decides == decides, result, x)), Float32)


def _extremum(name: str) -> None:
    @backend.implements(f"f{name}", refuse=_no_extremum)
    def extremum(a: Any, b: Any, c: Any, *, ftz: bool, nan: bool, abs: bool, xorsign_abs: bool) -> Any:
        operands = (a, b) if c is None else (a, b, c)
        if vectorizing():
            return reduce(partial(_selected, name, nan), operands)
        return getattr(cute.arch, f"f{name}")(
            *operands, **_extremum_keywords(ftz, nan, abs, xorsign_abs), loc=here()
        )


for _name in ("min", "max"):
    _extremum(_name)


@backend.implements(refuse=needs(cute.arch, "lop3"))
def lop3(a: Any, b: Any, c: Any, *, lut: int) -> Any:
    return cute.arch.lop3(a, b, c, lut, loc=here())


def _no_approx(call: Call) -> str | None:
    name = _MATH[call.op]
    if reason := lacks(cute.math, name):
        return reason
    modern = "approx" in inspect.signature(getattr(cute.math, name)).parameters
    if call.vectorized:  # only `fastmath` vectorises, and it picks these instructions
        if not call.modifiers.get("ftz", True):
            return "in a vectorised loop, CuTe has it only with ftz=True"
        modern = modern or call.op in ("ex2", "lg2")
    if not modern:
        return (
            f"this build's cute.math.{name} has only `fastmath`, under which the compiler chooses the instruction "
            "and folds constants without flushing them"
        )
    return None


def _approximation(name: str, x: Any, **modifiers: bool) -> Any:
    keywords = {"fastmath": True} if vectorizing() else {"approx": True, **modifiers, "loc": here()}
    return Float32(getattr(cute.math, name)(x, **keywords))


def _approximate(op: str) -> None:
    @backend.implements(op, refuse=_no_approx)
    def approximate(x: Any, *, ftz: bool) -> Any:
        return _approximation(_MATH[op], x, ftz=ftz)


for _op in ("ex2", "lg2", "rsqrt"):
    _approximate(_op)


@backend.implements(refuse=lambda call: None if call.modifiers["ftz"] else _no_approx(call))
def rcp(x: Any, *, ftz: bool) -> Any:
    if ftz:
        return cute.arch.rcp_approx(x, loc=here())
    return Float32(cute.math.rcp(x, approx=True, loc=here()))


@backend.implements(refuse=_no_approx)
def tanh(x: Any) -> Any:
    return _approximation("tanh", x)
