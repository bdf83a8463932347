"""The two recurrences of the backward pass, as one kernel: the state forward, and its gradient in reverse.

Both take the stages that the forward prepares, whose keys are not normalised. With n for what normalises a token's
key and `s = beta n^2`, a chunk solves for `y = r / n` and `z = x / n`, in the notation of `kda.prefill`:

    y_t + sum_{j<t} A_tj s_j y_j = v_t / n_t - S (D(-1, t) k_t)
    z_j + sum_{t>j} s_t A_tj z_t = dS (D(j, 15) k_j) + sum_{t>=j} P_tj do_t

Neither is multiplied by beta, so a token with a beta of 0 still gets its gradient.
"""

from typing import Any

from cutlass import BFloat16, Float32, Int32, Uint32

from cula_core import ops
from cula_kernels.chunked import state as states
from cula_kernels.chunked.problem import CHUNK, Tokens
from cula_kernels.chunked.recurrence import Job
from cula_kernels.chunked.ring import Ring, Stage
from cula_kernels.chunked.scan import Scan, zero_padding
from cula_kernels.chunked.squares import Operand, column, flipped, multiply
from cula_kernels.chunked.state import Columns, Rows, State, scaled
from cula_kernels.chunked.work import Work, narrow
from cula_kernels.flow import either, pick, seldom, when
from cula_kernels.indexing import mod
from cula_kernels.kda.backward.checkpoints import Checkpoints
from cula_kernels.kda.backward.problem import STATE_CHUNKS, Backward
from cula_kernels.kda.prefill import Kda
from cula_kernels.kda.prefill_chunk import Preparer


class Sweeps(Scan):
    """One block's pass, in the direction that its problem gives. `outputs` is a runtime value."""

    def __init__(self, kda: Kda, ring: Ring, backward: Backward, outputs: Any) -> None:
        super().__init__(kda, ring, kda.shape.block_rows, outputs=outputs)
        self.kda, self.backward = kda, backward

    def _preparer(self, job: Job) -> Preparer:
        return _Preparer(self.kda, job, self.backward.factors)

    def _sweep(self, work: Work, rows: Rows, state: State) -> State:
        backward, skipped = self.backward, work.skipped // CHUNK

        def forward() -> State:
            checkpoints = Checkpoints.of(self.shape, work, backward.states, STATE_CHUNKS)

            def step(chunk: Int32, stage: Stage, state: State) -> tuple[State, Columns]:
                due = self._with_outputs(mod(skipped + chunk, STATE_CHUNKS) == 0)
                seldom(due, lambda: checkpoints.store((skipped + chunk) // STATE_CHUNKS, rows, state))
                return _step(rows, stage, state)

            return self._each_chunk(work, rows, state, step, BFloat16)

        def reverse() -> State:
            span, last = (
                Int32(backward.span_chunks),
                Work.whole(work.problem, work.sequence, work.head).chunks - 1,
            )
            checkpoints = Checkpoints.of(self.shape, work, backward.adjoints, span)

            def step(chunk: Int32, stage: Stage, state: State) -> tuple[State, Columns]:
                chunk += skipped
                due = self._with_outputs(((chunk + 1) & (span - 1) == 0) | (chunk == last))
                seldom(due, lambda: checkpoints.store(Int32(Uint32(chunk) // Uint32(span)), rows, state))
                return _step_back(rows, stage, state)

            return self._each_chunk(work, rows, state, step, BFloat16)

        state = either(work.problem.reverse == 0, forward, reverse, state)
        return state

    def _zero_padding(self, work: Work, thread: Int32) -> None:
        def clear() -> None:
            backward, (keys, values) = self.backward, (self.shape.key_size, self.shape.value_size)
            sizes = 2 * keys, 2 * keys, 2 * values, keys * self.kda.g_dtype.width // 8
            for tokens, size in zip((backward.dq, backward.dk, backward.dv, backward.dg), sizes, strict=True):
                zero_padding(work, tokens, size, thread)

        when(work.problem.reverse != 0, clear)


class _Preparer(Preparer):
    def __init__(self, kda: Kda, job: Job, factors: Tokens) -> None:
        super().__init__(kda.shape, kda.gate, kda.g_dtype, kda.beta_dtype, job)
        self.factors = factors

    def _store_factors(self, chunk: Int32, stage: Stage, beta: Float32, norm: Float32) -> Float32:
        work, lane = self.job.work, self.job.lane
        stage.store_factors(norm, beta)
        token = chunk * CHUNK + mod(lane, 16)
        address = work.stream(self.factors, lane // 16 * 8).at(token)
        when((work.problem.reverse != 0) & (token < work.count), lambda: ops.st_global(address, (norm, beta)))
        return beta * norm * norm

    def _weights(self, strength: Float32, row: Int32, column: Int32) -> tuple[Float32, Float32]:
        forward = self.job.work.problem.reverse == 0
        first, second = (ops.shfl(strength, pick(forward, column + i, row)) for i in (0, 1))
        return first, second


def _step(rows: Rows, stage: Stage, state: State) -> tuple[State, Columns]:
    """The state after the chunk, and r."""
    norms, strengths, _ = _factors(rows, stage)
    inverses = [ops.rcp(norm, ftz=True) for norm in norms]
    (recalled,) = states.read(state, [stage.keys])
    errors = [
        tuple(inverses[column(e)] * v[e] - old[e] for e in range(8))
        for v, old in zip(rows.columns(stage.values), recalled, strict=True)
    ]
    solved = _solve(errors, stage.mixer.right(0))
    writes = list(map(narrow, scaled(solved, strengths)))
    return states.update(state, stage.decay, (writes, stage.updates)), scaled(solved, norms)


def _step_back(rows: Rows, stage: Stage, state: State) -> tuple[State, Columns]:
    """The gradient of the state before the chunk, and x."""
    norms, strengths, of_output = _factors(rows, stage)
    do = list(map(narrow, scaled(rows.columns(stage.values), of_output)))
    (answers,), scores = states.read(state, [stage.updates]), flipped(stage.scores())
    sums = [multiply(each, scores, answer) for each, answer in zip(do, answers, strict=True)]
    solved = _solve(sums, stage.mixer.right_transposed(0))
    erased = list(map(narrow, scaled(solved, [-each for each in strengths])))
    return states.update(state, stage.decay, (do, stage.queries), (erased, stage.keys)), scaled(solved, norms)


def _factors(rows: Rows, stage: Stage) -> tuple[tuple[Float32, ...], ...]:
    """For the lane's four tokens: n, s, and what multiplies the output."""
    tokens = map(stage.factors, rows.tokens)
    return tuple(
        zip(*((n, beta * n * n, of_query * scale) for n, beta, of_query, scale in tokens), strict=True)
    )


def _solve(sides: Columns, mixer: Operand) -> Columns:
    return [multiply(narrow(side), mixer, side) for side in sides]
