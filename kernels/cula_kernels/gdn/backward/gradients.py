"""The second kernel of the backward pass, which gives the gradients of the tokens. The equations head the package.

A block takes one span of one key head after another, and within it one value head after another, while the next is on
its way from memory. For (2), (3) and (4) each warp has 16 channels, as squares with a row a channel and a column a
token. For (1) the warps share out the 10 squares of pairs that lie on or below the diagonal.
"""

from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any, Final, NamedTuple

import cutlass
from cutlass import BFloat16, Boolean, Float32, Int32, cute

from cula_core import ops
from cula_kernels.chunked.backward import BackwardProblem, find_span, store_channels
from cula_kernels.chunked.checkpoints import Checkpoints, Strip
from cula_kernels.chunked.problem import CHUNK, Work
from cula_kernels.device.flow import fold, persist, pick, when
from cula_kernels.device.math import minus, mod, plus, sum_over_lanes, times, widen
from cula_kernels.device.ptxas import finished, fresh_lane
from cula_kernels.device.tiles import (
    Square,
    by_column,
    column,
    inner_products,
    multiply,
    on_diagonal,
    position,
    zeros,
)
from cula_kernels.gdn.backward.memory import (
    SCRIBE,
    SPAN,
    SPAN_CHUNKS,
    SQUARES,
    WARPS,
    SpanBuffers,
    SpanInputs,
)
from cula_kernels.gdn.backward.scribe import Scribe
from cula_kernels.gdn.prefill import GdnChunkRule

_WORK: Final = ("sequence", "head", "batch", "first", "count", "skipped", "length")


class _Totals(NamedTuple):
    """A warp's sums over the value heads so far."""

    dq: Any
    """A square for each chunk."""
    dk: Any
    pairs: Any
    """The warp's square of `p beta`, and that of `c beta`."""


class SpanBlock:
    def __init__(
        self, rule: GdnChunkRule, backward: BackwardProblem, scale: Float32, lower_bound: Float32
    ) -> None:
        self.rule, self.backward, self.scale = rule, backward, scale
        self.problem, self.buffers = backward.problem, SpanBuffers.fitting(rule.shape)
        self.scribe = Scribe(rule, backward, self.buffers, scale, lower_bound)
        self.warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        self.strips = rule.shape.key_size // 16
        self.strip = cutlass.min(self.warp, self.strips - 1)
        """Spare warps repeat the last one's channels, and store nothing."""
        self.group = Int32(self.problem.group)
        self.key_heads = Int32(self.problem.heads) // self.group
        self.items = Int32(backward.spans) * self.key_heads

    @property
    def lane(self) -> Int32:
        return fresh_lane()

    def run(self) -> None:
        item, fields = self._find(cute.arch.block_idx()[0])

        def spans() -> None:
            work = Work(self.problem, *fields)
            if self.buffers.depth > 1:
                self.buffers.inputs(Int32(0), self.lane).fetch(self.backward, work, self.warp)
            persist(lambda carried: self._span(*carried), (item, fields, Int32(0), self._load_states(work)))
            ops.cp_async_wait_group(0)

        when(item < self.items, spans)

    def _find(self, first: Int32) -> tuple[Int32, tuple[Int32, ...]]:
        """The block's next item that has tokens, from `first` on, and the fields of its `Work`."""

        def one(carried: Any) -> tuple[Boolean, Any]:
            item = cutlass.min(carried[0], self.items - 1)
            index, work = find_span(
                self.backward, item // self.key_heads, mod(item, self.key_heads) * self.group
            )
            is_unused = (carried[0] < self.items) & ((index < 0) | (work.count <= 0))
            step = pick(is_unused, Int32(self.backward.span_blocks), 0)
            return is_unused, (carried[0] + step, tuple(getattr(work, name) for name in _WORK))

        found: tuple[Int32, tuple[Int32, ...]] = persist(one, (first, (Int32(0),) * len(_WORK)))
        return cute.arch.make_warp_uniform(found[0]), tuple(map(cute.arch.make_warp_uniform, found[1]))

    def _span(self, item: Int32, fields: Any, turn: Int32, states: Any) -> tuple[Boolean, Any]:
        """`turn` counts the value heads that the block has taken, and `states` are S and dS of the next."""
        following, later = self._find(item + Int32(self.backward.span_blocks))
        goes_on, work, depth = following < self.items, Work(self.problem, *fields), self.buffers.depth

        def head(index: Int32, carried: Any) -> Any:
            own, moves = replace(work, head=work.head + index), index + 1 == self.group
            again = replace(own, head=pick(moves, own.head, own.head + 1))
            pairs = zip(later, _WORK, strict=True)
            ahead = Work(self.problem, *(pick(moves & goes_on, x, getattr(again, name)) for x, name in pairs))
            fetched = self.buffers.inputs(turn + index + depth - 1, self.lane)
            fetched.fetch(self.backward, ahead if depth > 1 else own, self.warp)
            inputs = self.buffers.inputs(turn + index, self.lane)
            inputs.settle(self.warp, depth - 1)
            when(self.warp == SCRIBE, lambda: self.scribe.store_ends(inputs))
            cute.arch.sync_threads()
            totals = _Totals(*carried[0])
            dq, dk = self._from_ends(inputs, carried[1], totals)
            states = self._load_states(ahead)
            pairs = self._each_square(partial(self._through_pairs, inputs), totals.pairs)
            cute.arch.sync_threads()
            when(self.warp == SCRIBE, lambda: self.scribe.store_numbers(inputs, own, item // self.key_heads))
            return (dq, dk, pairs), states

        nothing = (zeros(),) * SPAN_CHUNKS
        pairs = self._each_square(lambda *_: nothing[:2], None)
        totals, states = fold(0, self.group, 1, head, ((nothing, nothing, pairs), states))
        turn += self.group
        self._store_vectors(self.buffers.inputs(turn - 1, self.lane), work, _Totals(*totals))
        return goes_on, (following, later, turn, states)

    def _load_states(self, work: Work) -> tuple[Strip, ...]:
        """This warp's channels of S before a span, and of dS after it."""
        backward, shape, index = self.backward, self.rule.shape, work.skipped // SPAN
        before = Checkpoints.of(shape, work, backward.states, SPAN_CHUNKS, self.problem.initial)
        after = Checkpoints.of(shape, work, backward.d_states, SPAN_CHUNKS, backward.d_final)
        is_last = work.skipped + work.count == work.length
        numbers = (before, before.number(index, index == 0)), (after, after.number(index + 1, is_last))
        return tuple(each.load(number, self.strip, self.lane) for each, number in numbers)

    def _from_ends(self, inputs: SpanInputs, states: tuple[Strip, ...], totals: _Totals) -> tuple[Any, Any]:
        """dq and dk with (2) added. The sums over channels that (5) and (6) need go to shared memory."""
        lane, shared, (state, d_state), both = self.lane, self.buffers.fields, states, zeros()
        for words, others in zip(state, d_state, strict=True):
            both = multiply(words, tuple(others[i] for i in (0, 2, 1, 3)), both)
        passing = pick(mod(lane, 4) == lane // 8, reduce(add, on_diagonal(both, lane)), 0)
        for distance in (4, 9, 18):
            passing += ops.shfl(passing, distance, mode="bfly")
        when(lane == 0, lambda: ops.st_shared(shared.passing[self.warp], passing))

        added = []
        for chunk in range(SPAN_CHUNKS):
            flows = [zeros()] * 3
            for block, (words, others) in enumerate(zip(state, d_state, strict=True)):
                rights = [each(chunk).right_transposed(block) for each in (inputs.do, inputs.dv, inputs.r)]
                flows = list(map(multiply, (words, words, others), rights, flows))
            *factors, beta = zip(*by_column(lane, partial(self.buffers.ends, chunk)), strict=True)
            (query, recall, write), (q, k) = map(times, flows, factors), self._vectors(inputs, chunk)
            self._share_sums(chunk, plus(times(q, query), times(k, recall)), times(k, write))
            sums = plus(totals.dq[chunk], query), plus(plus(totals.dk[chunk], recall), times(beta, write))
            added.append(finished(sums))
        dq, dk = zip(*added, strict=True)
        return dq, dk

    def _each_square(self, action: Any, pairs: Any) -> Any:
        """`action(late, early, sums)` for the warp's square of pairs. Two warps have a second, in shared memory."""

        def run(index: Int32, sums: Any) -> Any:
            late = reduce(
                add, (pick(index >= SQUARES.index((each, 0)), Int32(1), 0) for each in range(1, SPAN_CHUNKS))
            )
            return action(late, index - (late * (late + 1) >> 1), sums)

        def second() -> None:
            places = [self.buffers.fields.pairs[self.warp][i][self.lane] for i in range(4)]
            kept = [x for each in places for x in ops.ld_shared(each, num=4, dtype=Float32)]
            p, c = run(self.warp + WARPS, (tuple(kept[:8]), tuple(kept[8:])))
            for i, each in enumerate(places):
                ops.st_shared(each, (p + c)[4 * i : 4 * i + 4])

        first = run(self.warp, pairs)
        when(self.warp < len(SQUARES) - WARPS, second)
        return first

    def _through_pairs(
        self, inputs: SpanInputs, late: Int32, early: Int32, sums: Any
    ) -> tuple[Square, Square]:
        """`sums` with this head's (1) added. The sums of the rows and columns of y go to shared memory."""
        lane, shared = self.lane, self.buffers.fields.sums
        of_do, of_dv = finished(inner_products([inputs.do(late), inputs.dv(late)], inputs.r(early)))
        self._share_diagonal(late, early, of_dv)
        of_q, of_k = finished(inner_products([inputs.q(late), inputs.k(late)], inputs.k(early)))
        readers = [inputs.factors(CHUNK * late + lane // 4 + half) for half in (0, 8)]
        writers = by_column(lane, lambda token: inputs.factors(CHUNK * early + token))
        p, c, whole, strict = [], [], [], []
        for e, (n_j, _, _, log_j) in enumerate(writers):
            (n_t, _, m_t, log_t), (t, j) = readers[e // 2 % 2], position(lane, e)
            gap = CHUNK * (late - early) + t - j
            weight = pick(gap >= 0, n_j * ops.ex2(log_t - log_j, ftz=True), 0)
            p.append(self.scale * m_t * weight * of_do[e])
            c.append(pick(gap > 0, -n_t * weight * of_dv[e], 0))
            whole.append(p[e] * of_q[e] + c[e] * of_k[e])
            strict.append(pick(gap > 0, whole[e], 0))
        beta = tuple(each[1] for each in writers)
        which, token, total = self._sum_columns(tuple(whole), tuple(strict))
        ops.st_shared(shared[CHUNK * early + token].columns[which][late], total)
        weighted = times(beta, tuple(strict))
        row = sum_over_lanes(
            [reduce(add, weighted[e : e + 2] + weighted[e + 4 : e + 6]) for e in (0, 2)], lane
        )
        row += ops.shfl(row, 2, mode="bfly")
        when(
            (lane & 2) == 0,
            lambda: ops.st_shared(shared[CHUNK * late + lane // 4 + 8 * (lane & 1)].rows[early], row),
        )
        return plus(sums[0], times(beta, tuple(p))), plus(sums[1], times(beta, tuple(c)))

    def _share_diagonal(self, late: Int32, early: Int32, square: Square) -> None:
        lane, diagonal = self.lane, self.buffers.fields.diagonal

        def store() -> None:
            for half, product in zip((0, 8), on_diagonal(square, lane), strict=True):
                ops.st_shared(diagonal[CHUNK * late + lane // 4 + half], product)

        when((late == early) & (mod(lane, 4) == lane // 8), store)

    def _store_vectors(self, inputs: SpanInputs, work: Work, totals: _Totals) -> None:
        """(3), (4) and (7)."""

        def share(late: Int32, early: Int32, sums: Any) -> Any:
            for tiles, square in zip((inputs.p, inputs.c), sums, strict=True):
                tiles(late).store(early, square)
            return sums

        self._each_square(share, totals.pairs)
        cute.arch.sync_threads()
        dq, dk, chunks = list(totals.dq), list(totals.dk), range(SPAN_CHUNKS)
        q, k = ([tiles(chunk).channels(self.strip) for chunk in chunks] for tiles in (inputs.q, inputs.k))
        for late, early in SQUARES:
            p, c = inputs.p(late), inputs.c(late)
            dq[late] = multiply(k[early], p.right_transposed(early), dq[late])
            dk[late] = multiply(k[early], c.right_transposed(early), dk[late])
            dk[early] = multiply(k[late], c.right(early), multiply(q[late], p.right(early), dk[early]))

        which, token = self._summed_column()
        squared = []
        for chunk in chunks:
            self._share_sums(
                chunk, *(times(widen(x[chunk], BFloat16), y[chunk]) for x, y in ((q, dq), (k, dk)))
            )
            n, _, m, _ = inputs.factors(CHUNK * chunk + token)
            squared.append(pick(which == 0, m * m, n * n))
        cute.arch.sync_threads()
        for chunk in chunks:
            total = squared[chunk] * self.buffers.sum_strips(
                self.buffers.fields.sums[CHUNK * chunk + token].channels[which][0]
            )
            total = pick(self.problem.l2norm != 0, total, 0)
            for i, (tokens, vectors, gradient) in enumerate(
                ((self.backward.dq, q, dq), (self.backward.dk, k, dk))
            ):
                along = [ops.shfl(total, 16 * i + 4 * each + mod(self.lane, 4)) for each in range(4)]
                removed = tuple(along[column(e)] * x for e, x in enumerate(widen(vectors[chunk], BFloat16)))
                cursor = partial(
                    replace(work, count=pick(self.warp < self.strips, work.count, 0)).cursor,
                    tokens,
                    grouped=True,
                )
                store_channels(
                    cursor, chunk, self.strip, minus(gradient[chunk], removed), self.rule.shape.dtype
                )

    def _vectors(self, inputs: SpanInputs, chunk: int) -> list[Square]:
        return [widen(tiles(chunk).channels(self.strip), BFloat16) for tiles in (inputs.q, inputs.k)]

    def _summed_column(self) -> tuple[Int32, Int32]:
        """Which square of `_sum_columns`, and which column of it, this lane gets."""
        lane = self.lane
        return lane // 16, 2 * mod(lane, 4) + (lane >> 2 & 1) + (lane & 8)

    def _sum_columns(self, *squares: Square) -> tuple[Int32, Int32, Float32]:
        values = [square[e] + square[e + 2] for square in squares for e in (0, 1, 4, 5)]
        return *self._summed_column(), sum_over_lanes(values, self.lane, 4)

    def _share_sums(self, chunk: int, *squares: Square) -> None:
        """Sum two squares over this warp's channels, for `SpanBuffers.sum_strips`."""
        which, token, total = self._sum_columns(*squares)
        ops.st_shared(self.buffers.fields.sums[CHUNK * chunk + token].channels[which][self.warp], total)
