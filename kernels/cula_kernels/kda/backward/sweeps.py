"""The first kernel of the backward pass, which takes S forward and dS in reverse. The equations head the package.

Both run on the stages that the forward prepares, with another weighting of the triangular system.
"""

from dataclasses import dataclass
from typing import Final

from cutlass import BFloat16, Float32, Int32

from cula_core import ops
from cula_kernels.chunked.backward import BothWays
from cula_kernels.chunked.checkpoints import clear_edge
from cula_kernels.chunked.exact import betas
from cula_kernels.chunked.problem import CHUNK, Problem, Shape, Tokens, Work
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.rule import Job
from cula_kernels.chunked.solve import solve
from cula_kernels.chunked.state import PerToken, Place, State, scaled
from cula_kernels.chunked.sweep import EachChunk, Forward, zero_padding
from cula_kernels.device.flow import pick, when
from cula_kernels.device.math import Floats, magnitude, mod, narrow
from cula_kernels.device.tiles import Square, column, flipped, multiply, zeros
from cula_kernels.kda.backward.memory import STATE_CHUNKS
from cula_kernels.kda.prefill import KdaChunkRule, KdaPreparer, advance

_LEAST_APPLIED: Final = 2.0**-12
"""The smallest beta that the sweeps multiply their vectors by."""


@dataclass(frozen=True)
class EitherWay(BothWays):
    """It leaves r, and x in the place of dv, each times beta unless that is near 0. See `ChunkInputs.factors`."""

    rule: KdaChunkRule
    state_chunks = STATE_CHUNKS

    def preparer(self, job: Job) -> KdaPreparer:
        return _UnhurriedPreparer(self.rule, job, _BackwardWeighting(job, self.backward.factors))

    def step(self, place: Place, stage: Stage, state: State, exact: bool) -> tuple[State, PerToken]:
        if exact:
            return _with_beta(place, stage, *self.rule.exact.errors(place, stage, state))
        after, _, r = _step(place, stage, state, answers=False)
        return after, r

    def step_back(self, place: Place, stage: Stage, state: State, exact: bool) -> tuple[State, PerToken]:
        if exact:
            return _with_beta(place, stage, *self.rule.exact.step_back(place, stage, state))
        return _step_back(place, stage, state)

    def zero_gradients(self, problem: Problem, thread: Int32, threads: Int32) -> None:
        backward, keys = self.backward, self.rule.shape.key_size
        sizes = 2 * keys, 2 * keys, 2 * self.rule.shape.value_size, keys * self.rule.g_dtype.width // 8
        for tokens, size in zip((backward.dq, backward.dk, backward.dv, backward.dg), sizes, strict=True):
            zero_padding(problem, tokens, size, thread, threads)


@dataclass(frozen=True)
class Saving(EitherWay):
    """A forward pass that leaves r and the checkpoints of S besides its outputs."""

    def carry(self, each_chunk: EachChunk, work: Work, place: Place, state: State) -> State:
        shape = self.rule.shape
        vectors = work.dense(Tokens(work.problem.saved_vectors), 2 * shape.value_size, 2 * place.first)

        def step(chunk: Int32, stage: Stage, state: State, exact: bool) -> tuple[State, PerToken]:
            if exact:
                after, o, r = self.rule.exact.both(place, stage, state)
                _, r = _with_beta(place, stage, after, r)
            else:
                after, o, r = _step(place, stage, state, answers=True)
            place.store_outputs(vectors, chunk, r, BFloat16)
            return after, o

        return self.keeper(work, place).carry(each_chunk, step, shape.dtype, state)

    def clear(self, problem: Problem, thread: Int32, threads: Int32) -> None:
        Forward(self.rule).clear(problem, thread, threads)
        clear_edge(self.rule.shape, problem, self.backward.states, thread, threads)


@dataclass(frozen=True)
class EitherSummary:
    """Summarises a segment in the direction that its problem gives. (6) is the transpose of the forward's step."""

    rule: KdaChunkRule
    mixes_channels = True
    exact = KdaChunkRule.exact

    @property
    def shape(self) -> Shape:
        return self.rule.shape

    def preparer(self, job: Job) -> KdaPreparer:
        return self.rule.preparer(job)

    def retrace(self, work: Work, place: Place, stage: Stage, transition: State) -> tuple[State, Square]:
        if not work.problem.reverse:
            return self.rule.retrace(work, place, stage, transition)
        after, (outputs,) = advance(place, stage, transition, [zeros()])
        return after, outputs


class _UnhurriedPreparer(KdaPreparer):
    def prefetch(self, chunk: Int32) -> None:
        """Nothing: these sweeps are bound by memory, and on an H100 they took 9% longer with it."""


@dataclass(frozen=True)
class _BackwardWeighting:
    """s multiplies the columns of A in (7), and its rows in (8). The factors also go to `gradients`."""

    job: Job
    factors: Tokens

    def store_factors(self, chunk: Int32, stage: Stage, beta: Float32, norm: Float32) -> Float32:
        work, lane = self.job.work, self.job.lane
        own_beta, key_norm = (ops.shfl(each, mod(lane, 16)) for each in (beta, norm))
        is_key, is_applied, s = lane < 16, magnitude(own_beta) >= _LEAST_APPLIED, beta * norm * norm
        stage.store_factors(
            pick(is_key, ops.rcp(norm, ftz=True), norm * beta),
            pick(is_key, s, pick(is_applied, key_norm * own_beta, key_norm)),
        )
        token, left = chunk * CHUNK + mod(lane, 16), (norm, pick(is_key & is_applied, Float32(1), own_beta))
        address = work.cursor(self.factors, lane // 16 * 8).at(token)
        when((work.problem.reverse != 0) & (token < work.count), lambda: ops.st_global(address, left))
        return s

    def weights(self, s: Float32, row: Int32, column: Int32) -> tuple[Float32, Float32]:
        forward = self.job.work.problem.reverse == 0
        first, second = (ops.shfl(s, pick(forward, column + i, row)) for i in (0, 1))
        return first, second


def _step(place: Place, stage: Stage, state: State, *, answers: bool) -> tuple[State, PerToken, PerToken]:
    """The state after the chunk by (5), its outputs if `answers` are wanted, and r by (7)."""
    lengths, s, of_output, of_result = _factors(place, stage)
    (recalled, *read), write = place.visit(state, [stage.keys, stage.queries][: 1 + answers], stage.decay)
    errors = [
        tuple(lengths[column(e)] * v[e] - old[e] for e in range(8))
        for v, old in zip(place.columns(stage.values), recalled, strict=True)
    ]
    inverse = stage.inverse.right_transposed(0)
    y = [solve(side, inverse) for side in errors]
    writes = list(map(narrow, scaled(y, s)))
    o = [multiply(u, stage.scores(), x) for each in read for u, x in zip(writes, each, strict=True)]
    return write((writes, stage.updates)), scaled(o, of_output), scaled(y, of_result)


def _step_back(place: Place, stage: Stage, state: State) -> tuple[State, PerToken]:
    """The gradient of the state before the chunk by (6), and x by (8)."""
    _, s, of_output, of_result = _factors(place, stage)
    do = list(map(narrow, scaled(place.columns(stage.values), of_output)))
    (answers,), write = place.visit(state, [stage.updates], stage.decay)
    scores = flipped(stage.scores())
    sums = [multiply(each, scores, answer) for each, answer in zip(do, answers, strict=True)]
    inverse = stage.inverse.right(0)
    z = [solve(side, inverse) for side in sums]
    erased = list(map(narrow, scaled(z, [-each for each in s])))
    return write((do, stage.queries), (erased, stage.keys)), scaled(z, of_result)


def _with_beta(place: Place, stage: Stage, state: State, vectors: PerToken) -> tuple[State, PerToken]:
    """The results of an exact stage, with r or x turned into the vector to leave."""
    return state, scaled(vectors, [pick(magnitude(x) >= _LEAST_APPLIED, x, 1) for x in betas(place, stage)])


def _factors(place: Place, stage: Stage) -> tuple[Floats, ...]:
    """For the lane's four tokens: `1 / n`, s, `scale * m`, and what turns y or z into the vector to leave."""
    return tuple(zip(*map(stage.factors, place.tokens), strict=True))
