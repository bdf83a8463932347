"""Logic, shifts, bit counts and bit fields.

The instruction's type is that of the first operand, and counts and positions are 32-bit integers. `popc`, `clz` and
`bfind` also run outside a kernel: on a Python `int`, which counts as 32 bits, and on the values of host code.
"""

from dataclasses import replace
from typing import Any, Literal

from cutlass import Boolean, Int16, Int32, Int64, Uint32, Uint64

from cula_core.ops import _host
from cula_core.ops._hooks import hooked_operation
from cula_core.ops._types import INTEGERS, WORDS_AND_LONGS, common_type, exact_constants, ptx_type, pure
from cula_core.spec import Form, Operand, Sample, mnemonic, operation, scalar, words

__all__ = [
    "and_",
    "bfe",
    "bfi",
    "bfind",
    "bit_reverse",
    "bmsk",
    "clz",
    "dp4a",
    "fns",
    "not_",
    "or_",
    "popc",
    "shf",
    "shl",
    "shr",
    "szext",
    "xor",
]

Overflow = Literal["clamp", "wrap"]
Bytes = Literal["s8", "u8"]

_LOGIC = (Sample(Int32, Int32), Sample(Int64, Int64))
_COUNTS = (Sample(Int32), Sample(Int64))
_FIELD = scalar(Int32, range(256))
_EXACT = exact_constants("x")


@operation(*_LOGIC)
def and_(a: Operand, b: Operand) -> Form:
    """Return `a & b`, for two integers or two `Boolean`."""
    return _logic("and", a=a, b=b)


@operation(*_LOGIC)
def or_(a: Operand, b: Operand) -> Form:
    """Return `a | b`, for two integers or two `Boolean`."""
    return _logic("or", a=a, b=b)


@operation(*_LOGIC)
def xor(a: Operand, b: Operand) -> Form:
    """Return `a ^ b`, for two integers or two `Boolean`."""
    return _logic("xor", a=a, b=b)


@operation(*_COUNTS)
def not_(x: Operand) -> Form:
    """Invert every bit of an integer, or a `Boolean`."""
    return _logic("not", x=x)


@operation(Sample(Int32, Int32), Sample(Int16, Int32), Sample(Int64, Int32))
def shl(x: Operand, count: Operand) -> Form:
    """Shift an integer left. `count` is unsigned, and one past the width gives zero, where `<<` is undefined."""
    dtype = common_type((x,), INTEGERS)
    return pure(f"shl.b{dtype.width}", dtype, x=dtype, count=Int32)


@hooked_operation(Sample(Uint32, Int32), Sample(Int32, Int32), Sample(Uint64, Int32), settle=_EXACT)
def shr(x: Operand, count: Operand) -> Form:
    """Shift an integer right, filling with its sign if it is signed. A `count` past the width leaves only the fill."""
    dtype = common_type((x,), INTEGERS)
    form = pure(f"shr.{ptx_type(dtype)}", dtype, x=dtype, count=Int32)
    return form if dtype.signed else replace(form, also=(form.ptx.replace("shr.u", "shr.b"),))


@operation(
    Sample(Int32, Int32, Int32, direction="r"), Sample(Int32, Int32, Int32, direction="l", mode="clamp")
)
def shf(
    lo: Operand, hi: Operand, count: Operand, *, direction: Literal["l", "r"], mode: Overflow = "wrap"
) -> Form:
    """Shift the 64 bits of two words, and return an `Int32`: the upper word for `l`, and the lower for `r`.

    `wrap` takes `count` modulo 32, and `clamp` limits it to 32. One word given twice is rotated.
    """
    return pure(f"shf.{direction}.{mode}.b32", Int32, lo=words(), hi=words(), count=Int32)


@hooked_operation(*_COUNTS, on_host=_host.popc)
def popc(x: Operand) -> Form:
    """Count the set bits of a 32- or 64-bit integer, as an `Int32`."""
    return _count("popc", x)


@hooked_operation(*_COUNTS, on_host=_host.clz)
def clz(x: Operand) -> Form:
    """Count the leading zeros of a 32- or 64-bit integer, as an `Int32`. Zero gives the width."""
    return _count("clz", x)


@hooked_operation(
    Sample(Uint32), Sample(Int32, shiftamt=True), Sample(Uint64), settle=_EXACT, on_host=_host.bfind
)
def bfind(x: Operand, *, shiftamt: bool = False) -> Form:
    """Return the position of the highest set bit as an `Int32`, or -1 if there is none.

    In a negative number it finds the highest clear bit. `shiftamt` counts from the top instead.
    """
    dtype = common_type((x,), WORDS_AND_LONGS)
    return pure(mnemonic("bfind", shiftamt and "shiftamt", ptx_type(dtype)), Int32, x=dtype)


@operation(Sample(Int32, Int32, Int32))
def fns(mask: Operand, base: Operand, offset: Operand) -> Form:
    """Return the position of the `offset`th set bit of `mask` as an `Int32`, or -1 if there is none.

    The search starts at bit `base`, and goes down if `offset` is negative. An `offset` of 0 tests only that bit.
    """
    return pure("fns.b32", Int32, mask=Int32, base=scalar(Int32, range(32)), offset=Int32)


@operation(*_COUNTS)
def bit_reverse(x: Operand) -> Form:
    """Reverse the bits of a 32- or 64-bit integer: PTX's `brev`."""
    dtype = common_type((x,), WORDS_AND_LONGS)
    return pure(f"brev.b{dtype.width}", dtype, x=dtype)


@hooked_operation(
    Sample(Uint32, Int32, Int32), Sample(Int32, Int32, Int32), Sample(Uint64, Int32, Int32), settle=_EXACT
)
def bfe(x: Operand, start: Operand, length: Operand) -> Form:
    """Extract `length` bits of `x` from bit `start` on. The field of a signed `x` is extended with its sign."""
    dtype = common_type((x,), WORDS_AND_LONGS)
    return pure(f"bfe.{ptx_type(dtype)}", dtype, x=dtype, start=_FIELD, length=_FIELD)


@operation(Sample(Int32, Int32, Int32, Int32), Sample(Int64, Int64, Int32, Int32))
def bfi(field: Operand, into: Operand, start: Operand, length: Operand) -> Form:
    """Return `into` with the lowest `length` bits of `field` in place of those from bit `start` on."""
    dtype = common_type((into, field), WORDS_AND_LONGS)
    return pure(f"bfi.b{dtype.width}", dtype, field=dtype, into=dtype, start=_FIELD, length=_FIELD)


@operation(Sample(Int32, Int32), Sample(Int32, Int32, mode="wrap"))
def bmsk(start: Operand, length: Operand, *, mode: Overflow = "clamp") -> Form:
    """Return an `Int32` with `length` bits set from bit `start` on. `wrap` takes both modulo 32."""
    return pure(f"bmsk.{mode}.b32", Int32, start=Int32, length=Int32)


@hooked_operation(Sample(Int32, Int32), Sample(Uint32, Int32, mode="wrap"), settle=_EXACT)
def szext(x: Operand, length: Operand, *, mode: Overflow = "clamp") -> Form:
    """Extend the lowest `length` bits: an `Int32`'s with their sign, a `Uint32`'s with zeros.

    `wrap` takes `length` modulo 32.
    """
    dtype = common_type((x,), (Int32, Uint32))
    return pure(f"szext.{mode}.{ptx_type(dtype)}", dtype, x=dtype, length=Int32)


@operation(Sample(Int32, Int32, Int32, atype="s8"), Sample(Int32, Int32, Int32, atype="u8", btype="s8"))
def dp4a(a: Operand, b: Operand, c: Operand, *, atype: Bytes, btype: Bytes | None = None) -> Form:
    """Add the dot product of the four bytes of `a` and of `b` to `c`, as an `Int32`. `btype` defaults to `atype`."""
    return pure(f"dp4a.{atype[0]}32.{(btype or atype)[0]}32", Int32, a=words(), b=words(), c=Int32)


def _logic(name: str, **operands: Any) -> Form:
    dtype = common_type(tuple(operands.values()), (Boolean, *INTEGERS))
    suffix = "pred" if dtype is Boolean else f"b{dtype.width}"
    return pure(f"{name}.{suffix}", dtype, **dict.fromkeys(operands, dtype))


def _count(name: str, x: Any) -> Form:
    dtype = common_type((x,), WORDS_AND_LONGS)
    return pure(f"{name}.b{dtype.width}", Int32, x=dtype)
