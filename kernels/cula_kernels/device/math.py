"""Arithmetic on registers: on indices, on floats one by one, and across the lanes of a warp."""

import math
from collections.abc import Sequence
from operator import add, mul, sub
from typing import Any, Final, Literal

from cutlass import BFloat16, Float16, Float32, Int32, Numeric, Uint32, select_

from cula_core import inline_ptx, ops
from cula_kernels.device.flow import pick

QUAD: Final = 4
"""Neighbouring channels that one lane holds."""
WARP: Final = 32
LOG2_E: Final = math.log2(math.e)
LARGEST_FLOAT: Final = (2 - 2.0**-23) * 2.0**127

Floats = tuple[Float32, ...]

Channels = Floats
"""One lane's share of a vector of length K."""

Words = tuple[Int32, ...]
"""32-bit registers, which may hold two 16-bit floats each."""


def mod(index: Any, size: Any) -> Int32:
    """`index % size`, for an index that is not negative. CuTeDSL 4.9 warns of every signed `%`."""
    return Int32(Uint32(index) % Uint32(size))


def ceil_div(a: Int32, b: Any) -> Int32:
    return Int32((Uint32(a) + Uint32(b) - 1) // Uint32(b))


def times(a: Floats, b: Floats) -> Floats:
    """Element by element, as are `plus` and `minus`."""
    return tuple(map(mul, a, b))


def plus(a: Floats, b: Floats) -> Floats:
    return tuple(map(add, a, b))


def minus(a: Floats, b: Floats) -> Floats:
    return tuple(map(sub, a, b))


def powers_of_two(exponents: Sequence[Float32]) -> Floats:
    return tuple(ops.ex2(x, ftz=True) for x in exponents)


def exp(x: Float32) -> Float32:
    """On the special-function unit, like those below, and so accurate to a few units of fp32."""
    return ops.ex2(x * LOG2_E, ftz=True)


def sigmoid(x: Float32) -> Float32:
    return ops.rcp(1.0 + exp(-x), ftz=True)


def softplus(x: Float32) -> Float32:
    """`log(1 + e^x)`, taken as `x` above 20."""
    y = exp(x)
    # The error of lg2 near 1 is absolute, so it would swamp the slow decays that make up a long
    # memory. The series keeps their relative accuracy.
    series = y * (1.0 + y * (-1 / 2 + y * (1 / 3 - y * (1 / 4))))
    logarithm = ops.lg2(1.0 + y, ftz=True) * math.log(2)
    return Float32(select_(x > 20.0, x, select_(y < 1 / 32, series, logarithm)))


def binary_softplus(x: Float32) -> Float32:
    """`log2(1 + 2^x)`, within 6e-5 of itself. It takes half the instructions of `softplus`."""
    y = ops.ex2(-magnitude(x), ftz=True)
    ratio = 1.4426132 + y * (-0.7169873 + y * (0.44189837 + y * (-0.22711877 + y * 0.05965122)))
    return ops.fmax(x, Float32(0)) + y * ratio


def magnitude(x: Float32) -> Float32:
    """`|x|`, which costs nothing: ptxas folds it into the instruction that reads it."""
    return inline_ptx("abs.f32 $0, $1;", x, outputs=Float32, pure=True)


def clamp(x: Float32, low: float, high: float) -> Float32:
    """A NaN stays one."""
    return ops.fmin(ops.fmax(x, Float32(low), nan=True), Float32(high), nan=True)


def silu(x: Float32) -> Float32:
    """`x * sigmoid(x)`, which is 0 at minus infinity."""
    return ops.fmax(x, Float32(-LARGEST_FLOAT), nan=True) * sigmoid(x)


def inverse_norm(squared_norm: Float32) -> Float32:
    """What the l2norm multiplies a vector by. A vector of zeros stays zero."""
    return ops.rsqrt(squared_norm + 1e-6, ftz=True)


def widen(words: Sequence[Int32], dtype: type[Numeric]) -> Floats:
    """The elements of `dtype` in `words`."""
    if dtype is Float32:
        return tuple(ops.bitcast(words, Float32))
    return tuple(x for word in words for x in ops.unpack(word, fmt=_format(dtype)))


def narrow(values: Sequence[Float32], dtype: type[Numeric] = BFloat16) -> Words:
    """`values` rounded to a 16-bit `dtype`, two to a word."""
    return tuple(ops.pack(values[i], values[i + 1], fmt=_format(dtype)) for i in range(0, len(values), 2))


def remainder(values: Sequence[Float32]) -> Floats:
    """What rounding to bf16 takes from `values`."""
    return tuple(x - rounded for x, rounded in zip(values, widen(narrow(values), BFloat16), strict=True))


def running_sum(value: Float32, lane: Int32, width: Literal[16, 32]) -> Float32:
    """The sum over this lane and those before it, in groups of `width` lanes."""
    for distance in (1, 2, 4, 8, 16)[: width.bit_length() - 1]:
        value += pick(mod(lane, width) >= distance, ops.shfl(value, distance, mode="up", width=width), 0)
    return value


def sum_over_warp(value: Float32) -> Float32:
    for distance in (16, 8, 4, 2, 1):
        value += ops.shfl(value, distance, mode="bfly")
    return value


def sum_over_lanes(values: list[Float32], lane: Int32, step: int = 1) -> Float32:
    """Sum each of n values over groups of n lanes that lie `step` apart, leaving the `i`th sum in the `i`th of them.

    It takes n - 1 shuffles.
    """
    while half := len(values) // 2:
        pairs = zip(values[:half], values[half:], strict=True)
        values = [sum_over_two_lanes(low, high, lane, half * step) for low, high in pairs]
    return values[0]


def sum_over_two_lanes(low: Float32, high: Float32, lane: Int32, distance: int) -> Float32:
    """Of two lanes `distance` apart, the lower gets the sum of their `low` and the upper that of their `high`."""
    upper = (lane & distance) != 0
    return pick(upper, high, low) + ops.shfl(pick(upper, low, high), distance, mode="bfly")


def _format(dtype: type[Numeric]) -> Any:
    return "f16x2" if dtype is Float16 else "bf16x2"
