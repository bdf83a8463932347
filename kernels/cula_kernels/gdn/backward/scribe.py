"""The work on each token's numbers, which one warp of `gradients` does. The equations head the package."""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, Final

from cutlass import Float32, Int32, Int64

from cula_core import ops
from cula_kernels.chunked.backward import BackwardProblem
from cula_kernels.chunked.problem import Work
from cula_kernels.device.flow import pick, when
from cula_kernels.device.math import LOG2_E, Floats, magnitude, plus, running_sum, sum_over_warp
from cula_kernels.device.ptxas import fresh_lane
from cula_kernels.gdn.backward.memory import SPAN_CHUNKS, SpanBuffers, SpanInputs
from cula_kernels.gdn.gate import STEEPEST_LOG, head_gate
from cula_kernels.gdn.prefill import GdnChunkRule

_LEAST_DIVISOR: Final = 2.0**-4
"""The smallest beta whose gradient comes from dv."""


@dataclass(frozen=True)
class Scribe:
    """Its lane i has a span's tokens `2 i` and `2 i + 1`."""

    rule: GdnChunkRule
    backward: BackwardProblem
    buffers: SpanBuffers
    scale: Float32
    lower_bound: Float32

    @property
    def lane(self) -> Int32:
        return fresh_lane()

    def store_ends(self, inputs: SpanInputs) -> None:
        """Sum the logs up, and write the factors of (2)."""
        tokens = 2 * self.lane, 2 * self.lane + 1
        factors = [inputs.factors(token) for token in tokens]
        _, logs = self._running([each[3] for each in factors])
        total = ops.shfl(logs[1], 31)
        for token, (n, beta, m, _), log in zip(tokens, factors, logs, strict=True):
            decay, to_end = ops.ex2(log, ftz=True), ops.ex2(total - log, ftz=True)
            ops.st_shared(inputs.fields.factors[token] + 12, log)
            ops.st_shared(
                self.buffers.fields.ends[token], (self.scale * m * decay, -n * decay, n * to_end, beta)
            )

    def store_numbers(self, inputs: SpanInputs, work: Work, span: Int32) -> None:
        """(5) and (6), and the gate's derivatives. `span` is the number of `work`."""
        backward, shared, tokens = self.backward, self.buffers.fields, (2 * self.lane, 2 * self.lane + 1)
        gate, chunk = head_gate(self.rule.gate, work, self.lower_bound), self.lane // 8
        g = [
            work.cursor(work.problem.g, 0).load_number(token, self.rule.g_dtype).to(Float32)
            for token in tokens
        ]
        ceiling, reads, writes, logs = Float32(work.problem.beta_ceiling), [], [], []

        def some(address: Int32, counts: Any) -> Float32:
            values = ops.ld_shared(address, num=SPAN_CHUNKS, dtype=Float32)
            return reduce(add, (pick(counts(i), x, 0) for i, x in enumerate(values)))

        for token in tokens:
            sums, (_, beta, _, log) = shared.sums[token], inputs.factors(token)
            read, write = (self.buffers.sum_strips(sums.channels[i][0]) for i in (0, 1))
            whole, strict = (write + some(sums.columns[i][0], lambda late: late >= chunk) for i in (0, 1))
            slope = pick(ceiling != 0, beta - beta * beta * ops.rcp(ceiling, ftz=True), 1)
            (product,) = ops.ld_shared(shared.diagonal[token], dtype=Float32)
            dbeta = pick(magnitude(beta) >= _LEAST_DIVISOR, product * ops.rcp(beta, ftz=True), whole)
            work.cursor(backward.dbeta, 0).store_number(token, dbeta * slope, self.rule.beta_dtype)
            reads.append(read)
            writes.append(beta * strict - some(sums.rows[0], lambda early: early <= chunk))
            logs.append(log)

        passing = ops.ex2(ops.shfl(logs[1], 31), ftz=True) * self.buffers.sum_strips(shared.passing[0])
        _, mirrored = self._running([ops.shfl(x, 31, mode="bfly") for x in reads[::-1]])
        after, (before, _) = [ops.shfl(x, 31, mode="bfly") for x in mirrored[::-1]], self._running(writes)
        terms = []
        for token, raw, dg in zip(tokens, g, plus(before, tuple(after)), strict=True):
            (own,) = gate.log_decay((raw,), unit=LOG2_E)
            by_input, by_rate = gate.gradients((raw,), (pick(own <= STEEPEST_LOG, Float32(0), passing + dg),))
            work.cursor(backward.dg, 0).store_number(token, by_input[0], self.rule.g_dtype)
            terms.append(tuple(pick(token < work.count, each, 0) for each in (*by_input, *by_rate)))
        if gate.kind != "ready":
            self._store_gate_sums(plus(*terms), work, span)

    def _store_gate_sums(self, terms: Floats, work: Work, span: Int32) -> None:
        """`gate_sums` is `[spans, 2, HV]`: the terms of `dt_bias`, and then those of `A_log`."""
        total = pick((lane := self.lane) == 0, *map(sum_over_warp, terms))
        index = Int64(2 * span + lane) * work.problem.heads + work.head
        when(lane < 2, lambda: ops.st_global(self.backward.gate_sums + 4 * index, total))

    def _running(self, values: list[Float32]) -> tuple[Floats, Floats]:
        """For the scribe's two tokens: the sums over the tokens before each, and those that include it."""
        last = running_sum(values[0] + values[1], self.lane, 32)
        first = pick(self.lane > 0, ops.shfl(last, 1, mode="up"), 0)
        return (first, first + values[0]), (first + values[0], last)
