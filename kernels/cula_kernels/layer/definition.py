"""What the convolution and the norm compute. With x a channel, and o a head's output:

x_t <- silu(bias + sum_i weight_i x_{t-W+1+i})
o   <- (o / sqrt(mean(o^2) + eps) * weight + bias) * activation(gate)
"""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, Final, Literal

from cutlass import Float32, Numeric

from cula_core import ops
from cula_kernels.device.fakes import Dtype
from cula_kernels.device.math import LARGEST_FLOAT, Floats, clamp, sigmoid, silu, times

Activation = Literal["sigmoid", "silu"]

WIDEST_CONVOLUTION: Final = 8


@dataclass(frozen=True)
class ConvolutionForm:
    width: int
    history: int
    """The inputs that a state keeps of each channel, oldest first: `width` or one fewer."""
    state_dtype: Dtype
    weight_dtype: type[Numeric]
    bias_dtype: Dtype = None

    @property
    def parameters(self) -> int:
        """Of one channel."""
        return self.width + (self.bias_dtype is not None)


@dataclass(frozen=True)
class NormForm:
    activation: Activation
    gate_dtype: Dtype
    weight_dtype: Dtype
    weight_size: int
    """V, or HV * V for a weight that differs between heads."""


def filtered(window: Floats, weights: Floats, bias: Any) -> Float32:
    """The convolution of one channel, before its activation."""
    return reduce(add, times(window, weights), bias)


def inverse_rms(squares: Float32, size: int, eps: Float32) -> Float32:
    return ops.rsqrt(squares * (1 / size) + eps, ftz=True)


def activated(activation: Activation, x: Float32) -> Float32:
    return silu(x) if activation == "silu" else sigmoid(x)


def activation_slope(activation: Activation, x: Float32) -> Float32:
    s = sigmoid(x)
    return (
        s + s * (clamp(x, -LARGEST_FLOAT, LARGEST_FLOAT) * (1.0 - s)) if activation == "silu" else s - s * s
    )
