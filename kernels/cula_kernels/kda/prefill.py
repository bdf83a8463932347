"""KDA over chunks of 16 tokens: its rule for the chunked kernels, in the notation of `chunked`.

Take q and k as they are given, and let n_t and m_t be what normalises k_t and q_t, or 1. With the products of pairs

    A_tj = k_t . G(j, t) k_j,    P_tj = q_t . G(j, t) k_j                                   (1)

what the tokens write, u, solves a triangular system, and gives the outputs and the state after the chunk:

    u_t + s_t sum_{j<t} A_tj u_j = beta_t n_t v_t - s_t S G(-1, t) k_t,    s_t = beta_t n_t^2   (2)
    o_t = scale * m_t (S G(-1, t) q_t + sum_{j<=t} P_tj u_j)                                 (3)
    S  <- S Diag(G(-1, 15)) + sum_j u_j (G(j, 15) k_j)^T                                     (4)

`KdaPreparer` does all that needs no state, and `KdaChunkRule.step` the rest. The factors of a matrix product are
bf16 for fp16 inputs too, since decayed values need its range. Where that is too coarse, `chunked.exact` takes over.

A pair's decay `G(j, t)` differs by channel, so (1) must split it between the two factors. Splitting every pair at the
chunk's start takes one product, but one factor then grows as the inverse of the chunk's whole decay. Where that would
leave the range of bf16, `_steep_products` splits each pair in the middle of the half of the chunk that t is in. To stay
in range there, it lets no token decay a channel by more than 2^-26. What a token decays all channels by beyond that
needs no splitting, and is applied afterwards. So a log-decay of minus infinity in every channel cuts a pair exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Final, Protocol

import cutlass
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Numeric, Uint32, cute

from cula_core import ops
from cula_kernels.chunked.exact import ExactSteps, fill_exactly, has_reflections, has_repeats, when_fragile
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.plan import Costs
from cula_kernels.chunked.problem import (
    CHUNK,
    Shape,
    Work,
    await_copies,
    copy_chunks,
    load_number,
    load_parameters,
)
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.rule import Job
from cula_kernels.chunked.solve import solve, store_inverse
from cula_kernels.chunked.state import PerToken, Place, State, read_state, scaled, update_state
from cula_kernels.device.flow import either, fold, pick, repeat, when
from cula_kernels.device.math import (
    Floats,
    Words,
    inverse_norm,
    magnitude,
    mod,
    narrow,
    powers_of_two,
    sigmoid,
    sum_over_two_lanes,
    times,
    widen,
)
from cula_kernels.device.tiles import (
    Fragment,
    Square,
    by_column,
    column,
    diagonal,
    inner_products,
    multiply,
    position,
    transposed,
    zeros,
)
from cula_kernels.kda.gate import Gate, GateKind

_LATE: Final = (2, 3, 6, 7)
"""A lane's elements in the second half of a square's rows."""
_SAFE_BITS: Final = 120.0
"""How far a factor's exponent may be from zero, in bf16's 127."""
_STEP: Final = 2.0**-8
"""The bits of decay that count as 1 in fp16, which then holds a token's to 11 bits from 2^-22 up to 255."""
_HALF_STEP: Final = 0x1C00
"""`_STEP` in fp16."""
_STEEPEST: Final = 0x6E806E80
"""26 bits in `_STEP`s, twice in fp16."""
_INFINITE: Final = 0x7C007C00
"""Twice in fp16."""


@dataclass(frozen=True)
class KdaChunkRule:
    """The call's rates are `A_log`, and its constant is the gate's lower bound."""

    shape: Shape
    gate: GateKind
    g_dtype: type[Numeric]
    beta_dtype: type[Numeric]
    reverses = takes_excess = False
    mixes_channels = True
    exact = ExactSteps(decays_by_channel=True)
    costs = Costs(summary=0.85, link=0.8, pair=0.58, guests=2, microseconds=1.05)

    def preparer(self, job: Job) -> "KdaPreparer":
        return KdaPreparer(self, job, _ForwardWeighting())

    def step(self, place: Place, stage: Stage, state: State) -> tuple[State, PerToken]:
        return advance(place, stage, state, place.columns(stage.values))

    def retrace(self, work: Work, place: Place, stage: Stage, transition: State) -> tuple[State, Square]:
        """The transpose of (4) and then of (2)."""
        ((by_write,),) = read_state(transition, [stage.updates])
        of_value, of_recalled, _, _ = zip(*map(stage.factors, place.tokens), strict=True)
        by_side = [solve(by_write, stage.inverse.right(0))]
        erased = [narrow(each) for each in scaled(by_side, [-x for x in of_recalled])]
        return update_state(transition, stage.decay, (erased, stage.keys)), scaled(by_side, of_value)[0]


def advance(place: Place, stage: Stage, state: State, v: PerToken) -> tuple[State, PerToken]:
    """The state after a chunk whose values are `v`, and its outputs."""
    of_value, of_recalled, of_output, _ = zip(*map(stage.factors, place.tokens), strict=True)
    inverse, scores, u = stage.inverse.right_transposed(0), stage.scores(), []
    (recalled, answers), write = place.visit(state, [stage.keys, stage.queries], stage.decay)
    for values, old in zip(v, recalled, strict=True):
        side = tuple(of_value[column(e)] * values[e] - of_recalled[column(e)] * old[e] for e in range(8))
        u.append(narrow(solve(side, inverse)))  # (2)
    o = scaled([multiply(x, scores, y) for x, y in zip(u, answers, strict=True)], of_output)  # (3)
    return write((u, stage.updates)), o  # (4)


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
    """One warp's work on a chunk, in squares with a row a token and a column a channel.

    k, q and g are copied to their tiles as they are, and replaced there. The tensor cores sum the log-decays over the
    tokens. Lane `t` also looks after token t's key, and lane `16 + t` after its query.
    """

    def __init__(self, rule: KdaChunkRule, job: Job, weighting: Weighting) -> None:
        self.rule, self.shape, self.job, self.weighting = rule, rule.shape, job, weighting
        work, problem, channels = job.work, job.work.problem, rule.shape.key_size
        self.g = work.cursor(problem.g, 0)
        self.vectors = [
            work.cursor(each, 0, grouped=True) for each in (problem.k, problem.q)[: 1 + job.queries]
        ]
        (a_log,) = load_parameters(problem.rates, Int64(work.head), 1)
        firsts = () if rule.gate == "ready" else range(0, channels, 32)
        own = Int64(work.head) * channels + job.lane
        biases = tuple(load_parameters(problem.dt_bias, own + first, 1)[0] for first in firsts)
        self.gate = Gate.of(rule.gate, a_log, biases, job.constant)
        self.offsets = self.gate.offsets()
        """The lane's one of each 32 channels."""

    def prefetch(self, chunk: Int32) -> None:
        self.g.prefetch_chunk(chunk, self.job.lane, self.shape.key_size * self.rule.g_dtype.width // 8)
        for each in self.vectors:
            each.prefetch_chunk(chunk, self.job.lane, 2 * self.shape.key_size)

    def load(self, chunk: Int32) -> Any:
        work, token = self.job.work, chunk * CHUNK + mod(self.job.lane, 16)
        return work.cursor(work.problem.beta, 0).load_number(token, self.rule.beta_dtype)

    def prepare(self, chunk: Int32, loaded: Any, stage: Stage, copy_values: Callable[[], None]) -> None:
        job, lane, sources = self.job, self.job.lane, range(len(self.vectors))
        count = job.work.count - chunk * CHUNK
        self._copy(chunk, stage)
        up_to = tuple(ops.reg_fence(_spans(lane, count, lambda t: (0, t + 1))))
        await_copies()
        (products,) = inner_products([stage.keys], stage.keys, self.shape.dtype)
        squared = diagonal(products, lane)
        repeats = has_repeats(products, squared, lane)

        def take(block: Int32, amounts: Fragment, vectors: list[Square], carried: Any) -> Any:
            """The decayed vectors of (2), (3) and (4), and the block's terms of (1) and of q's norms."""
            pairs, squares, steepest = carried
            logs = multiply(up_to, amounts, zeros(), "f16")
            decay, grown = powers_of_two(logs), times(vectors[0], powers_of_two([-x for x in logs]))
            total = tuple(ops.shfl(decay[e], lane | 28) for e in _LATE)
            stage.store_decay(block, total)
            stage.updates.store(block, scaled([grown], total)[0])
            lefts, right = self._store_decayed(stage, block, vectors, decay), transposed(grown)
            rows = [[each[e + first] for e in (0, 1, 4, 5)] for each in vectors[1:] for first in (0, 2)]
            return (
                tuple(multiply(left, right, each) for left, each in zip(lefts, pairs, strict=True)),
                tuple(reduce(lambda s, x: s + x * x, row, s) for row, s in zip(rows, squares, strict=True)),
                reduce(lambda most, e: ops.fmax(most, magnitude(logs[e]), nan=True), _LATE, steepest),
            )

        nothing = tuple(zeros() for _ in sources), zeros()[: 2 * job.queries], Float32(0)
        pairs, squares, steepest = self._each_block(stage, take, nothing, together=2)
        if job.queries:
            squared = pick(lane < 16, squared, _sum_rows(squares, lane))
        s = self.weighting.store_factors(chunk, stage, *self._beta_and_norm(chunk, loaded, squared))
        reflects = has_reflections(s * squared, lane)
        pairs = either(
            _is_in_range(steepest, squared),
            lambda: pairs,
            lambda: self._steep_products(chunk, stage, squared),
            pairs,
        )
        copy_values()
        if job.queries:
            causal = [row >= column for row, column in (position(lane, e) for e in range(8))]
            stage.store_scores(transposed(tuple(map(pick, causal, pairs[1], zeros()))))
        store_inverse(stage.inverse, job.system, pairs[0], partial(self.weighting.weights, s))
        stage.mark(is_exact=False)
        when_fragile(stage, repeats, reflects, Stage.slowest_decay, partial(self._make_exact, chunk))

    def _make_exact(self, chunk: Int32, stage: Stage) -> None:
        """Each lane has one of each 32 channels' log-decays."""
        chunk, job, dtype = ops.shfl(chunk, 0), self.job, self.rule.g_dtype
        lane, size = stage.lane, dtype.width // 8

        def store_logs(token: Int32) -> None:
            address = self.g.at(chunk * CHUNK + token) + Int64(Uint32(size * lane))
            firsts = range(0, self.shape.key_size, 32)
            g = tuple(load_number(address + size * first, dtype).to(Float32) for first in firsts)
            for first, bits in zip(firsts, self.gate.amounts(g, self.offsets, 1.0), strict=True):
                log = pick(chunk * CHUNK + token < job.work.count, -bits, 0)
                word = ops.pack(log, ops.shfl(log, 1, mode="down"), fmt="f16x2")
                when(
                    (lane & 1) == 0, partial(ops.st_shared, stage.updates.at(token, lane, first // 16), word)
                )

        repeat(0, CHUNK, 1, store_logs)
        beta, _ = self._beta_and_norm(chunk, self.load(chunk), Float32(1))
        numbers = pick(lane < 16, Float32(1), beta), beta
        fill_exactly(stage, job.work, chunk, self.vectors, self.shape.dtype, numbers)

    def _steep_products(self, chunk: Int32, stage: Stage, squared: Float32) -> tuple[Square, ...]:
        """A and P, arbitrary above the diagonal. It makes the tiles again, since one of them may have overflowed.

        All vectors are scaled to a length of 1 for the products, so their size takes none of the range.
        """
        chunk = ops.shfl(chunk, 0)
        lane, count, sources = self.job.lane, self.job.work.count - chunk * CHUNK, range(len(self.vectors))
        cute.arch.sync_warp()
        self._copy(chunk, stage)
        shrink = pick(squared > 0, ops.rsqrt(squared), 1)
        shrinks = [[ops.shfl(shrink, 16 * i + half + lane // 4) for half in (0, 8)] for i in sources]
        ends = (
            (lambda t: (0, t + 1)),
            (lambda j: (j + 1, CHUNK)),
            (lambda t: (t & 8 | 4, t + 1)),
            (lambda j: (j + 1, 12)),
        )
        up_to, after, middle, across = (_spans(lane, count, each) for each in ends)
        await_copies()

        def take(block: Int32, amounts: Fragment, vectors: list[Square], carried: Any) -> Any:
            pairs, least = carried
            least = tuple(reduce(_lesser, amounts[i::2], each) for i, each in enumerate(least))
            decay, to_end = (
                powers_of_two(multiply(each, amounts, zeros(), "f16")) for each in (up_to, after)
            )
            self._store_decayed(stage, block, vectors, decay)
            stage.updates.store(block, times(vectors[0], to_end))

            amounts = tuple(_lesser(x, Int32(_STEEPEST)) for x in amounts)
            logs, to_middle = (multiply(each, amounts, zeros(), "f16") for each in (middle, across))
            units = [tuple(x * shrinks[i][e // 2 % 2] for e, x in enumerate(vectors[i])) for i in sources]
            near, far = (
                transposed(times(units[0], powers_of_two(each))) for each in ([-x for x in logs], to_middle)
            )
            decay = powers_of_two(logs)
            lefts = (narrow(times(each, decay)) for each in units)
            return tuple(
                (multiply(left, near, within), multiply(left, far, between)[:4] + zeros()[:4])
                for left, (within, between) in zip(lefts, pairs, strict=True)
            ), least

        nothing = tuple((zeros(), zeros()) for _ in sources), (Int32(_INFINITE),) * 2
        (pairs, least), length = self._each_block(stage, take, nothing, together=1), ops.rcp(shrink)
        of_column = times(by_column(lane, partial(ops.shfl, length)), _further_decay(lane, least, up_to))
        products = []
        for (within, between), rows in zip(pairs, shrinks, strict=True):
            square = within[:2] + between[2:4] + within[4:]
            products.append(
                tuple(x * ops.rcp(rows[e // 2 % 2], ftz=True) * of_column[e] for e, x in enumerate(square))
            )
        return tuple(products)

    def _copy(self, chunk: Int32, stage: Stage) -> None:
        """g goes where the updates will be. The second half of one in fp32 goes to the scratch."""
        columns = self.shape.key_size
        self.g.copy_chunk(chunk, stage.updates, columns)
        if self.rule.g_dtype is Float32:
            self.g.skipping(Int32(0), 2 * columns).copy_chunk(chunk, stage.values, columns)
        copy_chunks(self.vectors, chunk, (stage.keys, stage.queries))

    def _each_block(self, stage: Stage, take: Callable[..., Any], carried: Any, *, together: int) -> Any:
        """`carried = take(block, amounts, vectors, carried)` for each 16 channels.

        `amounts` says how much each token decays, in `_STEP`s and as a right fragment in fp16.
        """
        lane, tiles = self.job.lane, (stage.keys, stage.queries)[: len(self.vectors)]

        def some(index: Int32, both: Any) -> Any:
            (offsets, carried), blocks = both, [together * index + i for i in range(together)]
            loaded = [(self._load_g(stage, block), [tile.left(block) for tile in tiles]) for block in blocks]
            firsts = [(block & 1) * 16 + half for block in blocks for half in (0, 8)]
            own = [ops.shfl(x, first + lane // 4) for x in offsets[:1] for first in firsts]
            cute.arch.sync_warp()
            for i, (g, vectors) in enumerate(loaded):
                amounts = self.gate.amounts(
                    g, tuple(x for x in own[2 * i : 2 * i + 2] for _ in range(4)), _STEP
                )
                words = tuple(
                    ops.pack(*amounts[e : e + 2], fmt="f16x2", satfinite=True) for e in range(0, 8, 2)
                )
                carried = take(blocks[i], words, [widen(each, self.shape.dtype) for each in vectors], carried)
            is_used = (blocks[-1] & 1) == 1
            return tuple(
                pick(is_used, new, old) for new, old in zip(offsets[1:] + offsets[-1:], offsets, strict=True)
            ), carried

        return fold(0, self.shape.key_size // (16 * together), 1, some, (self.offsets, carried))[1]

    def _load_g(self, stage: Stage, block: Int32) -> Floats:
        """In the order of a right fragment: four tokens of channel `lane // 4`, and then of the one 8 further."""
        if self.rule.g_dtype is not Float32:
            return widen(stage.updates.right(block), self.rule.g_dtype)
        lane, half = self.job.lane, self.shape.key_size // 32
        places = [(position(lane, e)[1], lane // 4 * 2, i) for i in (0, 1) for e in (0, 1, 4, 5)]
        addresses = (
            pick(
                block < half,
                stage.updates.at(t, c, 2 * block + i),
                stage.values.at(t, c, 2 * (block - half) + i),
            )
            for t, c, i in places
        )
        return tuple(ops.ld_shared(each, dtype=Float32)[0] for each in addresses)

    def _store_decayed(
        self, stage: Stage, block: Int32, vectors: list[Square], decay: Square
    ) -> list[Fragment]:
        return [
            tile.store(block, times(x, decay))
            for tile, x in zip((stage.keys, stage.queries), vectors, strict=False)
        ]

    def _beta_and_norm(self, chunk: Int32, beta: Any, squared: Float32) -> tuple[Float32, Float32]:
        """Beta in lane t and the scale in lane 16 + t, or 0 past the end; and what normalises the lane's vector."""
        job, problem = self.job, self.job.work.problem
        beta, is_token = beta.to(Float32), mod(job.lane, 16) < job.work.count - chunk * CHUNK
        beta = pick(problem.beta_ceiling != 0, Float32(problem.beta_ceiling) * sigmoid(beta), beta)
        norm = pick(problem.l2norm != 0, inverse_norm(squared), 1)
        return pick(is_token, pick(job.lane < 16, beta, job.scale), 0), norm


def _sum_rows(sums: Floats, lane: Int32) -> Float32:
    """From each lane's sums in its two rows of a square, to that of row t in lanes t and 16 + t."""
    total = sum_over_two_lanes(sums[0], sums[1], lane, 1)
    return ops.shfl(total + ops.shfl(total, 2, mode="bfly"), mod(lane, 8) * 4 + mod(lane // 8, 2))


def _spans(lane: Int32, count: Int32, ends: Callable[[Int32], tuple[Any, Any]]) -> Fragment:
    """The left fragment that makes base-2 log-decays of amounts. Only the first `count` tokens decay.

    Row t gets that from before one token to before another, the two `ends(t)`. They may come in either order.
    """
    words = []
    for row, first in (position(lane, e) for e in range(0, 8, 2)):
        start, stop = (cutlass.min(each, count) for each in ends(row))
        masks = (ops.shr(Uint32(0xFFFFFFFF), 16 * cutlass.max(first + 2 - each, 0)) for each in (start, stop))
        step = pick(start < stop, Int32(0x8000 | _HALF_STEP), _HALF_STEP) * 0x10001
        words.append(step & Int32(next(masks) ^ next(masks)))
    return tuple(words)


def _lesser(a: Int32, b: Int32) -> Int32:
    return Int32(ops.packed_min(a, b, fmt="f16x2", nan=True))


def _further_decay(lane: Int32, least: Words, up_to: Fragment) -> Square:
    """For each pair, what its tokens decay every channel by beyond `_STEEPEST`.

    `least` holds the least amount of each of the lane's four tokens, over the lane's channels.
    """
    for distance in (4, 8, 16):
        least = tuple(_lesser(x, ops.shfl(x, distance, mode="bfly")) for x in least)
    beyond = tuple(ops.packed_sub(x, _lesser(x, Int32(_STEEPEST)), fmt="f16x2") for x in least)
    by_row = multiply(up_to, beyond * 2, zeros(), "f16")
    at_column = [ops.shfl(by_row[e], mod(lane, 4) * 8 + 4 * i) for e in (0, 2) for i in (0, 1)]
    return powers_of_two([ops.fmin(x - at_column[column(e)], Float32(0)) for e, x in enumerate(by_row)])


def _is_in_range(steepest: Float32, squared_norm: Float32) -> Boolean:
    """Whether one product gives (1), from the bits by which a lane's channels decay at most."""
    # Non-negative floats order as their bits do, and a NaN ranks above them all.
    spread = ops.bitcast(ops.redux(ops.bitcast(steepest, Int32), op="max"), Float32)
    size = pick(squared_norm > 0, ops.lg2(squared_norm, ftz=True) / 2, 0)
    return ops.vote(spread + magnitude(size) <= _SAFE_BITS, mode="all")


EXAMPLE = KdaChunkRule(Shape(128, 128, BFloat16), "bounded", BFloat16, BFloat16)
"""What the targets of prefill and of the backward pass compile: heads of 128 in bf16, with the bounded gate."""


def example() -> tuple[object, ...]:
    return PrefillKernel(EXAMPLE).as_target()
