"""Elementary functions on the special-function unit, accurate to a few units of fp32."""

import math

from cutlass import Float32, select_

from cula_core import ops


def exp(x: Float32) -> Float32:
    return ops.ex2(x * math.log2(math.e), ftz=True)


def sigmoid(x: Float32) -> Float32:
    return ops.rcp(1.0 + exp(-x), ftz=True)


def softplus(x: Float32) -> Float32:
    """``log(1 + e^x)``, taken as ``x`` above 20."""
    y = exp(x)
    # The error of lg2 near 1 is absolute, so it would swamp the slow decays that make up a long
    # memory. The series keeps their relative accuracy.
    series = y * (1.0 + y * (-1 / 2 + y * (1 / 3 - y * (1 / 4))))
    logarithm = ops.lg2(1.0 + y, ftz=True) * math.log(2)
    return Float32(select_(x > 20.0, x, select_(y < 1 / 32, series, logarithm)))
