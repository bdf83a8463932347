"""Bit counts outside a kernel. They do not branch, so they serve Python integers and host code's values alike."""

from typing import Any

from cutlass import Int32, Uint32, Uint64

from cula_core.dsl import scalars
from cula_core.spec import Form


def popc(form: Form, x: Any) -> Any:
    return _result(_ones(_bits(form, x)), x)


def clz(form: Form, x: Any) -> Any:
    return _result(form.operands["x"].dtype.width - _length(_bits(form, x)), x)


def bfind(form: Form, x: Any, shiftamt: bool) -> Any:
    dtype = form.operands["x"].dtype
    may_be_negative = x < 0 if type(x) is int else dtype.signed
    length = _result(_length(_bits(form, x ^ x >> dtype.width - 1 if may_be_negative else x)), x)
    none_found = (length - 1) >> 31
    return (dtype.width - length) | none_found if shiftamt else length - 1


def _bits(form: Form, x: Any) -> Any:
    """The bits of `x`, with zeros above: as an `int` if it is one, and else as a `Uint64`."""
    width = form.operands["x"].dtype.width
    if type(x) is int:
        scalars.constant(x, form.operands["x"].dtype)
        return x % (1 << width)
    bits = Uint64(scalars.numeric(x))
    return bits if width == 64 else bits & Uint64(0xFFFFFFFF)


def _length(bits: Any) -> Any:
    for shift in (1, 2, 4, 8, 16, 32):
        bits |= bits >> _like(bits, shift)
    return _ones(bits)


def _ones(bits: Any) -> Any:
    for shift in (1, 2, 4, 8, 16, 32):
        mask = _like(bits, ((1 << 64) - 1) // ((1 << shift) + 1))
        bits = (bits & mask) + (bits >> _like(bits, shift) & mask)
    return bits


def _like(bits: Any, constant: int) -> Any:
    return type(bits)(constant)


def _result(count: Any, x: Any) -> Any:
    return count if type(x) is int else Int32(Uint32(count))
