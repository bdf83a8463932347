"""KDA's gate, which turns the argument `g` into a log-decay, and its derivatives.

With `x = g + dt_bias` for each channel, and `rate = exp(A_log)` for each head:

    ready       g
    softplus    -rate * softplus(x)
    bounded     lower_bound * sigmoid(rate * x)

Any of these numbers may be huge or infinite. `Gate.of` exchanges a head's parameters for moderate ones that give the
same decays, so that no infinity meets a zero in the work on each token.
"""

import math
from collections.abc import Iterator
from typing import Any, Final, Literal, NamedTuple

from cutlass import Float32, Int32

from cula_core import ops
from cula_kernels.device.flow import pick
from cula_kernels.device.math import (
    LARGEST_FLOAT,
    LOG2_E,
    Floats,
    binary_softplus,
    clamp,
    exp,
    magnitude,
    sigmoid,
    softplus,
)

GateKind = Literal["ready", "softplus", "bounded"]

_LEAST_A_LOG: Final = -85.0
_MOST_A_LOG: Final = 30.0
"""Of the softplus gate. At such a rate a decay is 0 unless softplus(x) is e^x, so the excess can move to the bias."""
_MOST_SLOPE: Final = 2.0**64


def gate_kind(use_gate_in_kernel: bool, lower_bound: float | None) -> GateKind:
    return "ready" if not use_gate_in_kernel else "softplus" if lower_bound is None else "bounded"


class Gate(NamedTuple):
    """One head's gate, for the entries of g that a lane holds."""

    kind: GateKind
    rate: Float32 | float = 1.0
    """In the bounded gate it is times `LOG2_E`."""
    biases: Floats = ()
    """One for each entry."""
    lower_bound: Float32 | float = 0.0

    @classmethod
    def of(cls, kind: GateKind, a_log: Float32, biases: Floats, lower_bound: Float32) -> "Gate":
        if kind == "ready":
            return cls(kind)
        if kind == "softplus":
            excess = clamp(a_log - _MOST_A_LOG, 0.0, LARGEST_FLOAT / 4)
            return cls(kind, exp(clamp(a_log, _LEAST_A_LOG, _MOST_A_LOG)), tuple(x + excess for x in biases))
        rate = clamp(LOG2_E * exp(a_log), math.exp(_LEAST_A_LOG), _MOST_SLOPE)
        # `amounts` scales g and the bias apart. With a short rate that is exact, so the two can cancel.
        short = ops.bitcast(ops.bitcast(rate, Int32) & -(1 << 12), Float32)
        return cls(
            kind, pick(rate > 1024.0, short, rate), biases, clamp(lower_bound, -(2.0**60), -(2.0**-60))
        )

    def log_decay(self, g: Floats, *, unit: float = 1.0, is_token: Any = True) -> Floats:
        """The log-decay times `unit`, or 0 where it is no token's. With `LOG2_E` the change of base costs nothing."""
        if self.kind == "bounded":
            fractions, floor = self._fractions(g), pick(is_token, unit * self.lower_bound, 0)
            return tuple(floor * fraction for fraction in fractions)
        if self.kind == "softplus":
            logs = [-unit * self.rate * softplus(x) for x in self._biased(g)]
        else:
            logs = [x * unit for x in g]
        return tuple(pick(is_token, x, 0) for x in logs)

    def offsets(self) -> Floats:
        """The biases as `amounts` takes them, which leaves it one multiply-add an entry. Finite ones stay finite."""
        products = (x * self._slope for x in self.biases)
        return tuple(
            pick(magnitude(x) > LARGEST_FLOAT, product, clamp(product, -LARGEST_FLOAT, LARGEST_FLOAT))
            for x, product in zip(self.biases, products, strict=True)
        )

    def amounts(self, g: Floats, offsets: Floats, step: float) -> Floats:
        """How many times each entry decays by `step` bits."""
        if self.kind == "ready":
            return tuple(x * (-LOG2_E / step) for x in g)
        exponents = (x * self._slope + offset for x, offset in zip(g, offsets, strict=True))
        if self.kind == "softplus":
            rate = self.rate * (1 / step)
            return tuple(rate * binary_softplus(x) for x in exponents)
        unit = ops.rcp(self.lower_bound * (-LOG2_E / step), ftz=True)
        return tuple(ops.rcp(unit * ops.ex2(x, ftz=True) + unit, ftz=True) for x in exponents)

    def gradients(self, g: Floats, of_log_decay: Floats) -> tuple[Floats, Floats]:
        """The gradient of g, which is also each entry's term in that of `dt_bias`; and its term in that of `A_log`."""
        if self.kind == "ready":
            return of_log_decay, (Float32(0),) * len(g)
        by_input, by_rate = [], []
        if self.kind == "softplus":
            for x, gradient in zip(self._biased(g), of_log_decay, strict=True):
                by_input.append(-self.rate * gradient * sigmoid(x))
                by_rate.append(-self.rate * gradient * ops.fmin(softplus(x), LARGEST_FLOAT, nan=True))
        else:
            factor = self.lower_bound * self.rate * (1 / LOG2_E)
            for x, fraction, gradient in zip(self._biased(g), self._fractions(g), of_log_decay, strict=True):
                by_input.append(factor * (gradient * (fraction - fraction * fraction)))
                by_rate.append(by_input[-1] * clamp(x, -LARGEST_FLOAT, LARGEST_FLOAT))
        return tuple(by_input), tuple(by_rate)

    @property
    def _slope(self) -> Float32 | float:
        """What turns x into the exponent of the gate's power of two."""
        return -self.rate if self.kind == "bounded" else LOG2_E

    def _biased(self, g: Floats) -> Floats:
        return tuple(x + bias for x, bias in zip(g, self.biases, strict=True))

    def _fractions(self, g: Floats) -> Iterator[Float32]:
        """`sigmoid(rate * x)`"""
        return (ops.rcp(1.0 + ops.ex2(x * self._slope, ftz=True), ftz=True) for x in self._biased(g))
