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
leave the range of bf16, `_steep_products` splits each pair in the middle of the half of the chunk that t is in. To stay
in range there, it takes a token that decays a channel by more than 2^-26 to decay it by just that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Final, Protocol

from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.plan import Costs
from cula_kernels.chunked.problem import CHUNK, Shape, Work, load_parameters
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.rule import Job
from cula_kernels.chunked.solve import solve, store_inverse
from cula_kernels.chunked.state import PerToken, Place, State, read_state, scaled, update_state
from cula_kernels.device.flow import either, pick
from cula_kernels.device.math import (
    Channels,
    exp,
    inverse_norm,
    magnitude,
    minus,
    mod,
    narrow,
    plus,
    powers_of_two,
    sigmoid,
    times,
    widen,
)
from cula_kernels.device.ptxas import finished
from cula_kernels.device.tiles import (
    Square,
    Tile,
    by_column,
    column,
    has_channels,
    inner_products,
    multiply,
    position,
    squared_norms,
    transposed,
    zeros,
)
from cula_kernels.kda.gate import Gate, GateKind

_SAFE_BITS: Final = 120.0
"""How far a factor's exponent may be from zero, in bf16's 127."""
_STEEPEST_BITS: Final = 26.0


@dataclass(frozen=True)
class KdaChunkRule:
    """The call's rates are `A_log`, and its constant is the gate's lower bound."""

    shape: Shape
    gate: GateKind
    g_dtype: type[Numeric]
    beta_dtype: type[Numeric]
    reverses = False
    mixes_channels = True
    costs = Costs(summary=0.85, link=0.8)

    def preparer(self, job: Job) -> "KdaPreparer":
        return KdaPreparer(self, job, _ForwardWeighting())

    def step(self, place: Place, stage: Stage, state: State) -> tuple[State, PerToken]:
        return advance(place, stage, state, place.columns(stage.values))

    def retrace(self, work: Work, place: Place, stage: Stage, transition: State) -> tuple[State, Square]:
        """The transpose of (4) and then of (2)."""
        of_value, of_recalled, _, _ = zip(*map(stage.factors, place.tokens), strict=True)
        ((by_write,),) = read_state(transition, [stage.updates])
        by_side = [solve(by_write, stage.inverse.right_transposed(0))]
        erased = [narrow(each) for each in scaled(by_side, [-x for x in of_recalled])]
        return update_state(transition, stage.decay, (erased, stage.keys)), scaled(by_side, of_value)[0]


def advance(place: Place, stage: Stage, state: State, v: PerToken) -> tuple[State, PerToken]:
    """The state after a chunk whose values are `v`, and its outputs."""
    of_value, of_recalled, of_output, _ = zip(*map(stage.factors, place.tokens), strict=True)
    recalled, answers = read_state(state, [stage.keys, stage.queries])
    inverse, scores, u = stage.inverse.right(0), stage.scores(), []
    for values, old in zip(v, recalled, strict=True):
        side = tuple(of_value[column(e)] * values[e] - of_recalled[column(e)] * old[e] for e in range(8))
        u.append(narrow(solve(side, inverse)))  # (2)
    o = scaled([multiply(x, scores, y) for x, y in zip(u, answers, strict=True)], of_output)  # (3)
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
        work, problem, channels = job.work, job.work.problem, 2 if rule.shape.key_size == 64 else 4
        self.channels, self.g = channels, work.cursor(problem.g, 0)
        self.vectors = [
            work.cursor(each, 0, grouped=True) for each in (problem.k, problem.q)[: 1 + job.queries]
        ]
        rate = exp(load_parameters(problem.rates, Int64(work.head), 1)[0])
        self.first = pick(has_channels(job.lane, channels, rule.shape.key_size), channels * job.lane, 0)
        """The lane's first channel. A lane with none repeats the gate of the first."""
        first = Int64(work.head) * rule.shape.key_size + self.first
        self.gate = Gate(rule.gate, rate, load_parameters(problem.dt_bias, first, channels), job.constant)

    def prefetch(self, chunk: Int32) -> None:
        self.g.prefetch_chunk(chunk, self.job.lane, self.shape.key_size * self.rule.g_dtype.width // 8)
        for each in self.vectors:
            each.prefetch_chunk(chunk, self.job.lane, 2 * self.shape.key_size)

    def load(self, chunk: Int32) -> Any:
        work, lane, size = self.job.work, self.job.lane, self.rule.g_dtype.width // 8
        beta = work.cursor(work.problem.beta, 0).load_number(
            chunk * CHUNK + mod(lane, 16), self.rule.beta_dtype
        )
        return work.cursor(work.problem.g, size * self.first).load_chunk(
            chunk, size * self.channels // 4
        ), beta

    def prepare(self, chunk: Int32, loaded: Any, stage: Stage, copy_values: Callable[[], None]) -> None:
        """k and q are copied to their tiles as they are, and then decayed in place."""
        job, lane, (g, beta) = self.job, self.job.lane, loaded
        count, lefts = job.work.count - chunk * CHUNK, [stage.keys, stage.queries][: len(self.vectors)]
        for cursor, tile in zip(self.vectors, lefts, strict=True):
            cursor.copy_chunk(chunk, tile, self.shape.key_size)
        ops.cp_async_commit_group()
        logs = self.gate.running_logs([widen(words, self.rule.g_dtype) for words in g], count)

        logs = list(finished(logs))
        ops.cp_async_wait_group(0)
        cute.arch.sync_warp()
        squared = squared_norms(lefts, self.shape.dtype)
        s = self.weighting.store_factors(
            chunk, stage, *self._beta_and_norm(beta, squared, mod(lane, 16) < count)
        )

        # (1)
        in_range, nothing = _is_in_range(logs[-1], squared), (zeros(),) * len(lefts)
        steep = either(
            in_range, lambda: nothing, lambda: self._steep_products(stage, lefts, logs, squared), nothing
        )
        cute.arch.sync_warp()
        self._store_decayed(stage, lefts, logs)
        cute.arch.sync_warp()
        pairs = either(in_range, lambda: tuple(inner_products(lefts, stage.scratch)), lambda: steep, nothing)
        cute.arch.sync_warp()

        copy_values()
        if job.queries:
            causal = [row >= column for row, column in (position(lane, e) for e in range(8))]
            stage.store_scores(transposed(tuple(map(pick, causal, pairs[1], zeros()))))
        store_inverse(stage.inverse, job.system, pairs[0], partial(self.weighting.weights, s))

    def _store_decayed(self, stage: Stage, lefts: list[Tile], logs: list[Channels]) -> None:
        """The decayed vectors of (2), (3) and (4). The scratch gets `k_j / G(-1, j)`, the other factor of (1)."""
        total = logs[-1]
        stage.store_decay(list(powers_of_two(total)))
        growth = powers_of_two([-each for each in total])
        for token, log in enumerate(logs):
            vectors = [tile.load_row(token, self.channels, self.shape.dtype) for tile in lefts]
            decay = powers_of_two(log)
            for tile, vector in zip(lefts, vectors, strict=True):
                tile.store_row(token, times(vector, decay))
            key = vectors[0] if log is total else times(vectors[0], powers_of_two(minus(total, log)))
            stage.updates.store_row(token, key)
            stage.scratch.store_row(token, times(key, growth))

    def _steep_products(
        self, stage: Stage, sources: list[Tile], logs: list[Channels], squared: Float32
    ) -> tuple[Square, ...]:
        """A, and P if `sources` has the queries as well as the keys. Entries above the diagonal are arbitrary.

        Each half of the chunk takes one product, whose left factor has its 8 keys and then its 8 queries. All vectors
        are scaled to a length of 1 for it, so their size takes none of the range.
        """
        lane, left, right = self.job.lane, stage.updates, stage.scratch
        shrink = pick(squared > 0, ops.rsqrt(squared), 1)

        def unit(source: int, token: int) -> Channels:
            factor = ops.shfl(shrink, 16 * source + token)
            return tuple(x * factor for x in sources[source].load_row(token, self.channels, self.shape.dtype))

        def step(token: int) -> Channels:
            return tuple(
                ops.fmax(x, Float32(-_STEEPEST_BITS), nan=True) for x in minus(logs[token], logs[token - 1])
            )

        def store_pair(token: int, log: Channels) -> None:
            """`log` is that of the decay from the middle of the token's half to the token."""
            key, decay = unit(0, token), powers_of_two(log)
            left.store_row(token % 8, times(key, decay))
            left.store_row(token % 8 + 8, times(unit(1, token) if len(sources) > 1 else key, decay))
            right.store_row(token, times(key, powers_of_two([-x for x in log])))

        halves = []
        for middle in (11, 3):
            log = here = (Float32(0),) * self.channels
            for token in range(middle, middle + 5):
                store_pair(token, log := plus(log, step(token)) if token > middle else here)
            log = here
            for token in range(middle - 1, -1, -1):
                log = minus(log, step(token + 1))
                if token // 8 == middle // 8:
                    store_pair(token, log)
                else:
                    right.store_row(token, times(unit(0, token), powers_of_two([-x for x in log])))
            cute.arch.sync_warp()
            halves.append(inner_products([left], right)[0])
            cute.arch.sync_warp()

        (late, early), length = halves, ops.rcp(shrink)
        of_column = by_column(lane, lambda token: ops.shfl(length, token))
        products = []
        for source in range(len(sources)):
            e, rows = 2 * source, [ops.shfl(length, 16 * source + lane // 4 + first) for first in (0, 8)]
            square = (*early[e : e + 2], *late[e : e + 2], *zeros()[:2], *late[e + 4 : e + 6])
            products.append(tuple(x * rows[i // 2 % 2] * of_column[i] for i, x in enumerate(square)))
        return tuple(products)

    def _beta_and_norm(self, beta: Any, squared: Float32, is_token: Any) -> tuple[Float32, Float32]:
        """Beta in lane t and the scale in lane 16 + t, or 0 past the end; and what normalises the lane's vector."""
        job, problem = self.job, self.job.work.problem
        beta = beta.to(Float32)
        beta = pick(problem.beta_ceiling != 0, Float32(problem.beta_ceiling) * sigmoid(beta), beta)
        norm = pick(problem.l2norm != 0, inverse_norm(squared), 1)
        return pick(is_token, pick(job.lane < 16, beta, job.scale), 0), norm


def _is_in_range(total: Channels, squared_norm: Float32) -> Boolean:
    """Whether one product gives (1), from the base-2 logarithm of G(-1, 15)."""
    # Non-negative floats order as their bits do, and a NaN ranks above them all.
    steepest = reduce(partial(ops.fmax, nan=True), map(magnitude, total))
    spread = ops.bitcast(ops.redux(ops.bitcast(steepest, Int32), op="max"), Float32)
    size = pick(squared_norm > 0, ops.lg2(squared_norm, ftz=True) / 2, 0)
    return ops.vote(spread + magnitude(size) <= _SAFE_BITS, mode="all")


EXAMPLE = KdaChunkRule(Shape(128, 128, BFloat16), "bounded", BFloat16, BFloat16)
"""What the targets of prefill and of the backward pass compile: heads of 128 in bf16, with the bounded gate."""


def example() -> tuple[object, ...]:
    return PrefillKernel(EXAMPLE).as_target()
