"""The gate and its derivatives, on squares with a row a channel."""

import math

from cutlass import Float32, Int32, Int64

from cula_core import ops
from cula_kernels.chunked.squares import Square, zeros
from cula_kernels.chunked.work import Work, parameters
from cula_kernels.kda.prefill import Kda
from cula_kernels.recurrent.functions import exp, sigmoid, softplus

_LOG2_E = math.log2(math.e)


class Gate:
    """The gate of a lane's two channels, the first of which is `channel`."""

    def __init__(self, kda: Kda, work: Work, channel: Int32, lower_bound: Float32) -> None:
        problem, first = work.problem, Int64(work.head) * kda.shape.key_size + channel
        self.kind, self.lower_bound = kda.gate, lower_bound
        self.rate = exp(parameters(problem.rates, Int64(work.head), 1)[0])
        self.biases = [parameters(problem.dt_bias, first + offset, 1)[0] for offset in (0, 8)]

    def decay(self, g: Square) -> Square:
        if self.kind == "ready":
            return tuple(map(exp, g))
        factor, shape = (-self.rate, softplus) if self.kind == "softplus" else (self.lower_bound, self._share)
        return tuple(ops.ex2(_LOG2_E * factor * shape(x), ftz=True) for x in self._biased(g))

    def gradients(self, g: Square, of_log_decay: Square) -> tuple[Square, Square]:
        """The gradient of g, and each element's term in that of `A_log`."""
        if self.kind == "ready":
            return of_log_decay, zeros()
        by_input, by_rate = [], []
        for x, gradient in zip(self._biased(g), of_log_decay, strict=True):
            if self.kind == "softplus":
                by_input.append(-self.rate * gradient * sigmoid(x))
                by_rate.append(-self.rate * gradient * softplus(x))
            else:
                share = self._share(x)
                by_input.append(self.lower_bound * self.rate * gradient * (share - share * share))
                by_rate.append(by_input[-1] * x)
        return tuple(by_input), tuple(by_rate)

    def _biased(self, g: Square) -> list[Float32]:
        return [x + self.biases[e // 2 % 2] for e, x in enumerate(g)]

    def _share(self, x: Float32) -> Float32:
        """How much of the lower bound the log-decay is."""
        return ops.rcp(1.0 + ops.ex2(-_LOG2_E * self.rate * x, ftz=True), ftz=True)
