"""The gate and its derivatives, on squares with a row a channel."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from cula_kernels.chunked.squares import Square
from cula_kernels.chunked.work import Work, parameters
from cula_kernels.kda.prefill import Kda
from cula_kernels.recurrent.functions import exp, sigmoid, softplus


class Gated(NamedTuple):
    """One log-decay, and its derivatives by the gate's input and by `A_log`."""

    log_decay: Float32
    by_input: Float32
    by_rate: Float32


class Gate:
    """The gate of a lane's two channels, the first of which is `channel`."""

    def __init__(self, kda: Kda, work: Work, channel: Int32, lower_bound: Float32) -> None:
        problem, first = work.problem, Int64(work.head) * kda.shape.key_size + channel
        self.kind, self.lower_bound = kda.gate, lower_bound
        self.rate = exp(parameters(problem.rates, Int64(work.head), 1)[0])
        self.biases = [parameters(problem.dt_bias, first + offset, 1)[0] for offset in (0, 8)]

    def __call__(self, g: Square) -> list[Gated]:
        return [self._one(x, self.biases[e // 2 % 2]) for e, x in enumerate(g)]

    def _one(self, g: Float32, bias: Float32) -> Gated:
        if self.kind == "ready":
            return Gated(g, Float32(1), Float32(0))
        x = g + bias
        if self.kind == "softplus":
            log_decay = -self.rate * softplus(x)
            return Gated(log_decay, -self.rate * sigmoid(x), log_decay)
        share = sigmoid(self.rate * x)
        slope = self.lower_bound * self.rate * (share - share * share)
        return Gated(self.lower_bound * share, slope, slope * x)
