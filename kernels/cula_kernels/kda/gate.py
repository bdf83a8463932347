"""KDA's gate, which turns the argument `g` into a log-decay, and its derivatives.

With `x = g + dt_bias` for each channel, and `rate = exp(A_log)` for each head:

    ready       g
    softplus    -rate * softplus(x)
    bounded     lower_bound * sigmoid(rate * x)
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from cutlass import Float32

from cula_core import ops
from cula_kernels.device.flow import pick
from cula_kernels.device.math import LOG2_E, Floats, binary_softplus, sigmoid, softplus

GateKind = Literal["ready", "softplus", "bounded"]


def gate_kind(use_gate_in_kernel: bool, lower_bound: float | None) -> GateKind:
    return "ready" if not use_gate_in_kernel else "softplus" if lower_bound is None else "bounded"


class Gate(NamedTuple):
    """One head's gate, for the entries of g that a lane holds."""

    kind: GateKind
    rate: Float32 | float
    biases: Floats | None
    """One for each entry."""
    lower_bound: Float32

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

    def amounts(self, g: Floats, step: float) -> Floats:
        """How many times each entry decays by `step` bits."""
        if self.kind == "bounded":
            unit = ops.rcp(self.lower_bound * (-LOG2_E / step), ftz=True)
            return tuple(ops.rcp(unit * power + unit, ftz=True) for power in self._powers(g))
        if self.kind == "softplus":
            pairs, rate = zip(g, self.biases or (0.0,) * len(g), strict=True), self.rate * (1 / step)
            return tuple(rate * binary_softplus(x * LOG2_E + bias * LOG2_E) for x, bias in pairs)
        return tuple(x * (-LOG2_E / step) for x in g)

    def gradients(self, g: Floats, of_log_decay: Floats) -> tuple[Floats, Floats]:
        """The gradient of g, which is also each entry's term in that of `dt_bias`; and its term in that of `A_log`."""
        if self.kind == "ready":
            return of_log_decay, (Float32(0),) * len(g)
        by_input, by_rate = [], []
        if self.kind == "softplus":
            for x, gradient in zip(self._biased(g), of_log_decay, strict=True):
                by_input.append(-self.rate * gradient * sigmoid(x))
                by_rate.append(-self.rate * gradient * softplus(x))
        else:
            for x, fraction, gradient in zip(self._biased(g), self._fractions(g), of_log_decay, strict=True):
                by_input.append(self.lower_bound * self.rate * gradient * (fraction - fraction * fraction))
                by_rate.append(by_input[-1] * x)
        return tuple(by_input), tuple(by_rate)

    def _biased(self, g: Floats) -> Floats:
        return g if self.biases is None else tuple(x + bias for x, bias in zip(g, self.biases, strict=True))

    def _fractions(self, g: Floats) -> Iterator[Float32]:
        """`sigmoid(rate * x)`"""
        return (ops.rcp(1.0 + power, ftz=True) for power in self._powers(g))

    def _powers(self, g: Floats) -> list[Float32]:
        """`exp(-rate * x)`. The bias is scaled apart from g, which leaves one multiply-add for each token."""
        slope, biases = -LOG2_E * self.rate, self.biases or (0.0,) * len(g)
        return [ops.ex2(x * slope + bias * slope, ftz=True) for x, bias in zip(g, biases, strict=True)]
