"""KDA over chunks of 16 tokens: its rule for the chunked kernels, in the notation of `chunked`.

Take q and k as they are given, and let n_t and m_t be what normalises k_t and q_t, or 1. With the products of pairs

    A_tj = k_t . G(j, t) k_j,    P_tj = q_t . G(j, t) k_j                                   (1)

what the tokens write, u, solves a triangular system, and gives the outputs and the state after the chunk:

    u_t + s_t sum_{j<t} A_tj u_j = beta_t n_t v_t - s_t S G(-1, t) k_t,    s_t = beta_t n_t^2   (2)
    o_t = scale * m_t (S G(-1, t) q_t + sum_{j<=t} P_tj u_j)                                 (3)
    S  <- S Diag(G(-1, 15)) + sum_j u_j (G(j, 15) k_j)^T                                     (4)

`KdaPreparer` does all that needs no state, and `KdaChunkRule.step` the rest. The factors of a matrix product are
bf16 for fp16 inputs too, since decayed values need its range.

A pair's decay `G(j, t)` differs by channel, so (1) must split it between the two factors. Splitting every pair at the
chunk's start takes one product, but one factor then grows as the inverse of the chunk's whole decay. Where that would
leave the range of bf16, `_products_by_runs` splits each pair at a token between the two: five products, and no decay
above one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, Protocol

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.problem import CHUNK, Shape, Tokens, load_parameters
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.solve import solve, store_inverse
from cula_kernels.chunked.state import PerToken, Place, State, read_state, scaled, update_state
from cula_kernels.chunked.sweep import Job
from cula_kernels.device.flow import pick
from cula_kernels.device.math import (
    LOG2_E,
    Channels,
    exp,
    inverse_norm,
    mod,
    narrow,
    plus,
    sigmoid,
    sum_over_lanes,
    sum_over_two_lanes,
    times,
    widen,
)
from cula_kernels.device.ptxas import seldom_else
from cula_kernels.device.tiles import (
    Square,
    Tile,
    column,
    inner_products,
    multiply,
    position,
    transposed,
    zeros,
)
from cula_kernels.kda.gate import Gate, GateKind

_SAFE_BITS = 120.0
"""How far a factor's exponent may be from zero, in bf16's 127."""

_Decays = Iterator[tuple[int, Channels | None]]
"""Tokens, each with a decay for each channel. None stands for ones."""


@dataclass(frozen=True)
class KdaChunkRule:
    """The call's rates are `A_log`, and its constant is the gate's lower bound."""

    shape: Shape
    gate: GateKind
    g_dtype: type[Numeric]
    beta_dtype: type[Numeric]
    splits = False
    reverses = False
    crowded = True
    segment_decay = None

    def preparer(self, job: Job) -> "KdaPreparer":
        return KdaPreparer(self, job, _ForwardWeighting())

    def step(self, place: Place, stage: Stage, state: State, outputs: bool) -> tuple[State, PerToken]:
        v = place.columns(stage.values)
        of_value, of_recalled, of_output, _ = zip(*map(stage.factors, place.tokens), strict=True)
        recalled, *answers = read_state(state, [stage.keys, stage.queries] if outputs else [stage.keys])
        inverse, u = stage.inverse.right(0), []
        for values, old in zip(v, recalled, strict=True):
            side = tuple(of_value[column(e)] * values[e] - of_recalled[column(e)] * old[e] for e in range(8))
            u.append(narrow(solve(side, inverse)))  # (2)
        o = []
        if outputs:
            scores = stage.scores()
            o = scaled([multiply(x, scores, y) for x, y in zip(u, answers[0], strict=True)], of_output)  # (3)
        return update_state(state, stage.decay, (u, stage.updates)), o  # (4)


class Weighting(Protocol):
    """Where beta and the norms enter a chunk's system. The backward pass puts them elsewhere than (2) does."""

    def store_factors(self, chunk: Int32, stage: Stage, beta: Float32, norm: Float32) -> Float32:
        """Write the stage's factors, and return s. Lane t has beta and n, and lane 16 + t the scale and m."""

    def weights(self, s: Float32, row: Int32, column: Int32) -> tuple[Float32, Float32]:
        """What multiplies an entry of A in the system, and the entry to its right."""


class _ForwardWeighting:
    def store_factors(self, chunk: Int32, stage: Stage, beta: Float32, norm: Float32) -> Float32:
        stage.store_factors(beta * norm, s := beta * norm * norm)
        return s

    def weights(self, s: Float32, row: Int32, column: Int32) -> tuple[Float32, Float32]:
        return (ops.shfl(s, row),) * 2


class KdaPreparer:
    """One warp's work on a chunk. Lane `t` also looks after token t's key, and lane `16 + t` after its query."""

    def __init__(self, rule: KdaChunkRule, job: Job, weighting: Weighting) -> None:
        self.rule, self.shape, self.job, self.weighting = rule, rule.shape, job, weighting
        work, problem, channels = job.work, job.work.problem, rule.shape.key_size // 32
        self.vectors = [problem.k, problem.q] if job.outputs else [problem.k]
        rate = exp(load_parameters(problem.rates, Int64(work.head), 1)[0])
        first = Int64(work.head) * rule.shape.key_size + channels * job.lane
        self.gate = Gate(rule.gate, rate, load_parameters(problem.dt_bias, first, channels), job.constant)

    def load(self, chunk: Int32) -> Any:
        job, problem = self.job, self.job.work.problem

        def channels(tokens: Tokens, dtype: type[Numeric], *, grouped: bool) -> Any:
            size = self.shape.key_size * dtype.width // 8
            return job.work.cursor(tokens, size // 32 * job.lane, grouped=grouped).load_chunk(
                chunk, size // 128
            )

        g = channels(problem.g, self.rule.g_dtype, grouped=False)
        vectors = [channels(each, self.shape.dtype, grouped=True) for each in self.vectors]
        beta = job.work.cursor(problem.beta, 0).load_number(
            chunk * CHUNK + mod(job.lane, 16), self.rule.beta_dtype
        )
        return beta, g, *vectors

    def prepare(self, chunk: Int32, inputs: Any, stage: Stage, load_next: Callable[[], Any]) -> Any:
        job, lane = self.job, self.job.lane
        beta, g, *vectors = inputs
        count, lefts = job.work.count - chunk * CHUNK, [stage.keys, stage.queries][: len(vectors)]

        # The decayed vectors of (2), (3) and (4). The scratch gets k_j / G(-1, j), the other factor of (1).
        decay, total, squares = self._store_decayed(g, vectors, lefts, count)
        stage.store_decay([ops.ex2(each, ftz=True) for each in total])
        growth = tuple(ops.ex2(-each, ftz=True) for each in total)
        for token, factor in _to_end(decay, range(CHUNK)):
            stage.updates.store_row(token, key := _times(widen(vectors[0][token], self.shape.dtype), factor))
            job.scratch.store_row(token, times(key, growth))
        squared = sum_over_lanes(squares, lane)
        s = self.weighting.store_factors(
            chunk, stage, *self._beta_and_norm(beta, squared, mod(lane, 16) < count)
        )

        # (1)
        cute.arch.sync_warp()
        pairs = tuple(inner_products(lefts, job.scratch))
        cute.arch.sync_warp()
        again = partial(self._products_again, chunk, stage)
        pairs = seldom_else(~_is_in_range(total, squared), again, tuple(decay), pairs)

        following = load_next()
        if job.outputs:
            causal = [row >= column for row, column in (position(lane, e) for e in range(8))]
            stage.store_scores(transposed(tuple(map(pick, causal, pairs[1], zeros()))))
        store_inverse(stage.inverse, job.scratch, pairs[0], partial(self.weighting.weights, s))
        return following

    def _store_decayed(
        self, g: Any, vectors: list[Any], tiles: list[Tile], count: Int32
    ) -> tuple[list[Channels], Channels, list[Float32]]:
        """Write each of `vectors` to its tile, times G(-1, t). Past the end of the segment nothing decays.

        Returns each token's decay, the base-2 logarithm of G(-1, 15), and the squared norms half summed.
        """
        decay, total, factor = [], (Float32(0),) * (self.shape.key_size // 32), None
        squares = []
        for token in range(CHUNK):
            logs = self.gate.log_decay(
                widen(g[token], self.rule.g_dtype), unit=LOG2_E, is_token=token < count
            )
            decay.append(tuple(ops.ex2(x, ftz=True) for x in logs))
            total, factor = plus(total, logs), _times(decay[token], factor)
            widened = [widen(words[token], self.shape.dtype) for words in vectors]
            for tile, vector in zip(tiles, widened, strict=True):
                tile.store_row(token, times(vector, factor))
            own = [reduce(add, (x * x for x in vector)) for vector in widened]
            squares.append(sum_over_two_lanes(own[0], own[-1], self.job.lane, 16))
        return decay, total, squares

    def _beta_and_norm(self, beta: Any, squared: Float32, is_token: Any) -> tuple[Float32, Float32]:
        """Beta in lane t and the scale in lane 16 + t, or 0 past the end; and what normalises the lane's vector."""
        job, problem = self.job, self.job.work.problem
        beta = beta.to(Float32)
        beta = pick(problem.beta_ceiling != 0, Float32(problem.beta_ceiling) * sigmoid(beta), beta)
        norm = pick(problem.l2norm != 0, inverse_norm(squared), 1)
        return pick(is_token, pick(job.lane < 16, beta, job.scale), 0), norm

    def _products_again(self, chunk: Int32, stage: Stage, zero: Int32, decay: Any) -> tuple[Square, ...]:
        job, words = self.job, self.shape.key_size // 64
        lane, first = job.lane + zero, chunk * CHUNK + zero

        def load(tokens: Tokens, token: int) -> Channels:
            cursor = job.work.cursor(tokens, 4 * words * lane, grouped=True)
            return widen(cursor.load(first + token, words), self.shape.dtype)

        tiles = [replace(tile, lane=lane) for tile in (job.scratch, stage.values)]
        return _products_by_runs([partial(load, each) for each in self.vectors], list(decay), tiles)


def _is_in_range(total: Channels, squared_norm: Float32) -> Any:
    """Whether one product gives (1), from the base-2 logarithm of G(-1, 15)."""
    # Non-negative floats order as their bits do, and a NaN ranks above them all.
    steepest = reduce(cutlass.max, (ops.bitcast(each, Int32) & 0x7FFFFFFF for each in total))
    spread = ops.bitcast(ops.redux(steepest, op="max"), Float32)
    size = pick(squared_norm > 0, ops.lg2(squared_norm, ftz=True) / 2, 0)
    return ops.vote(spread + ops.fmax(size, -size) <= _SAFE_BITS, mode="all")


def _products_by_runs(
    loads: Sequence[Callable[[int], Channels]], decay: list[Channels], tiles: Sequence[Tile]
) -> tuple[Square, ...]:
    """A, and P if `loads` gives each token's query as well as its key. Entries above the diagonal are arbitrary.

    The pairs that lie in two neighbouring runs of `run` tokens split between the runs. The vectors are loaded
    again for each length of run, since there are not the registers to keep them.
    """
    lefts = list(tiles[: len(loads)])
    results = [zeros() for _ in lefts]
    for run in (8, 4, 2, 1, 0)[: 3 + len(loads)]:
        factors = list(_within_runs(decay, run))
        vectors = [
            (tile, token, load(token), factor)
            for load, tile in zip(loads, lefts, strict=True)
            for token, factor in factors
            if tile is lefts[0] or token & run or not run
        ]
        for tile, token, vector, factor in vectors:
            tile.store_row(token, _times(vector, factor))
        cute.arch.sync_warp()
        products = inner_products(lefts, lefts[0])
        cute.arch.sync_warp()
        apart = [row ^ column for row, column in (position(lefts[0].lane, e) for e in range(8))]
        here = [(each >= run) & (each < max(2 * run, 1)) for each in apart]
        results = [tuple(map(pick, here, new, old)) for new, old in zip(products, results, strict=True)]
    return tuple(results)


def _to_end(decay: list[Channels], tokens: range) -> _Decays:
    """The decay from after each of `tokens` to after the last, from the last back."""
    factor = None
    for token in reversed(tokens):
        yield token, factor
        factor = _times(decay[token], factor)


def _times(values: Channels, factors: Channels | None) -> Channels:
    return values if factors is None else times(values, factors)


def _within_runs(decay: list[Channels], run: int) -> _Decays:
    """For each token, the decay to the end of its run if that is an even one, and else from its start."""
    for start in range(0, CHUNK, run or 1):
        yield from (_from_start if start & run else _to_end)(decay, range(start, start + (run or 1)))


def _from_start(decay: list[Channels], tokens: range) -> _Decays:
    factor = None
    for token in tokens:
        yield token, (factor := _times(decay[token], factor))


EXAMPLE = KdaChunkRule(Shape(128, 128, BFloat16), "bounded", BFloat16, BFloat16)
"""What the targets of prefill and of the backward pass compile: heads of 128 in bf16, with the bounded gate."""


def example() -> tuple[object, ...]:
    return PrefillKernel(EXAMPLE).as_target()
