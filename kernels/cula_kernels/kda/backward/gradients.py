"""One block's pass over one span of one head, from its last chunk back. Each warp has 16 channels.

The warps meet once a chunk. By then they have the next chunk's products of tokens, and their shares of this one's
sums for the l2norm.
"""

from functools import partial, reduce
from operator import add
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.lanes import sum_over_lanes
from cula_kernels.chunked.problem import CHUNK, Tokens
from cula_kernels.chunked.squares import Square, Tile, inner_products, position
from cula_kernels.chunked.state import column
from cula_kernels.chunked.work import Work, narrow, widen
from cula_kernels.flow import branch, fold, pick, when
from cula_kernels.indexing import mod
from cula_kernels.kda.backward import slabs
from cula_kernels.kda.backward.checkpoints import Checkpoints, Slab, first_slot, owner
from cula_kernels.kda.backward.gate import Gate, Gated
from cula_kernels.kda.backward.pairs import Decays, plus, through_pairs, times
from cula_kernels.kda.backward.problem import STATE_CHUNKS, Backward
from cula_kernels.kda.backward.stages import Copier, Exchange, Memory, Stage
from cula_kernels.recurrent.functions import exp


def run(memory: Memory, backward: Backward, lower_bound: Float32) -> None:
    problem, block, chunks = backward.problem, cute.arch.block_idx()[0], Int32(backward.span_chunks)
    slot, head = block // Int32(problem.heads), mod(block, Int32(problem.heads))
    sequence = owner(problem, slot, chunks)
    index = slot - first_slot(problem, sequence, chunks)
    work = Work.whole(problem, sequence, head).part(index, chunks * CHUNK)
    when(
        (index >= 0) & (work.count > 0), lambda: _Span(memory, backward, work, lower_bound).run(index, block)
    )


class _Span:
    def __init__(self, memory: Memory, backward: Backward, work: Work, lower_bound: Float32) -> None:
        thread = cute.arch.thread_idx()[0]
        self.warp, self.lane = cute.arch.make_warp_uniform(thread // 32), mod(thread, 32)
        self.memory, self.backward, self.work, self.shape = memory, backward, work, memory.kda.shape
        self.channel = 16 * self.warp + self.lane // 4
        self.copier = Copier(memory, backward, work, thread)
        self.gate = Gate(memory.kda, work, self.channel, lower_bound)
        self.states = Checkpoints.of(self.shape, work, backward.states, STATE_CHUNKS)

    def run(self, index: Int32, block: Int32) -> None:
        backward, stages, last = self.backward, self.memory.stages, self.work.chunks - 1
        for i in range(stages):
            self.copier.fetch(last - i)
        adjoints = Checkpoints.of(self.shape, self.work, backward.adjoints, Int32(backward.span_chunks))
        adjoint = tuple(widen(words, BFloat16) for words in adjoints.load(index, self.warp, self.lane))
        state = self._checkpoint(last)
        for i in (0, 1):
            self.copier.settle(last - i, stages - 1 - i)
        cute.arch.sync_threads()
        self._share_products(last)
        cute.arch.sync_threads()
        carried = adjoint, state, (Float32(0),) * 4
        *_, sums = fold(0, last + 1, 1, lambda turn, each: self._chunk(last - turn, *each), carried)
        which = mod(self.lane, 4)
        place = which // 2 * self.shape.key_size + self.channel + 8 * mod(which, 2)
        address = backward.gate_sums + Int64(block) * (8 * self.shape.key_size) + 4 * place
        ops.st_global(address, sum_over_lanes(list(sums), self.lane))

    def _chunk(self, chunk: Int32, adjoint: slabs.Adjoint, state: Slab, sums: Square) -> Any:
        """`sums` are the gradients of `dt_bias`, and then of `A_log`, that the lane's two channels have gathered."""
        stage, exchange = self.memory.stage(chunk, self.lane), self.memory.exchange(chunk, self.lane)
        state = fold(chunk - mod(chunk, STATE_CHUNKS), chunk, 1, self._advance, state)
        self.states.prefetch(self._run(chunk - 2), self.warp, self.lane)
        flows, passing = slabs.from_ends(state, adjoint, stage)
        gated, decays = self._decays(chunk, stage)
        (k, _, beta), (q, _, scale) = self._vectors(stage)
        a, w = times(q, scale), times(k, beta)
        adjoint = slabs.retreat(adjoint, stage, decays, a, w)
        flows, dg = through_pairs(decays, a, w, flows, times(passing, decays.total), exchange.products)

        by_input, by_rate = (times(dg, each) for each in list(zip(*gated, strict=True))[1:])
        by_input, by_rate = (
            tuple(map(pick, self._is_token(chunk), each, [0] * 8)) for each in (by_input, by_rate)
        )
        self._store(self.backward.dg, chunk, by_input, self.memory.kda.g_dtype)
        sums = plus(
            sums, tuple(x[e] + x[e + 1] + x[e + 4] + x[e + 5] for x in (by_input, by_rate) for e in (0, 2))
        )

        (k, k_norm, beta), (q, q_norm, scale) = self._vectors(stage)
        a, w = times(q, scale), times(k, beta)
        own = self._by_token(lambda token: ops.ld_shared(exchange.diagonal + 4 * token, dtype=Float32)[0])
        dq = times(plus(flows.query, times(own, w)), scale)
        dk = tuple(beta[e] * (flows.write[e] + own[e] * a[e] - flows.recall[e]) for e in range(8))
        self._share_sums(exchange, times(q, dq), times(k, dk))
        state = self._checkpoint(chunk - 1)
        self.copier.store_dv(chunk)
        when(chunk > 0, lambda: self._share_products(chunk - 1))

        self.copier.settle(chunk - 2, self.memory.stages - 3)
        cute.arch.sync_threads()
        self.copier.fetch(chunk - self.memory.stages)
        outputs = (self.backward.dq, q, q_norm, dq), (self.backward.dk, k, k_norm, dk)
        for (tokens, unit, norm, gradient), along in zip(outputs, self._sums(exchange), strict=True):
            projected = tuple(norm[e] * (gradient[e] - along[e] * unit[e]) for e in range(8))
            self._store(tokens, chunk, projected, self.shape.dtype)
        return adjoint, state, sums

    def _run(self, chunk: Int32) -> Int32:
        """Which of the sequence's checkpoints a chunk starts from."""
        return (self.work.skipped // CHUNK + cutlass.max(chunk, 0)) // STATE_CHUNKS

    def _checkpoint(self, chunk: Int32) -> Slab:
        return self.states.load(self._run(chunk), self.warp, self.lane)

    def _advance(self, chunk: Int32, state: Slab) -> Slab:
        stage = self.memory.stage(chunk, self.lane)
        (k, _, beta), _ = self._vectors(stage)
        return slabs.advance(state, stage, self._decays(chunk, stage)[1], times(k, beta))

    def _decays(self, chunk: Int32, stage: Stage) -> tuple[list[Gated], Decays]:
        gated = self.gate(stage.vectors(stage.g, self.warp))
        decay = map(pick, self._is_token(chunk), (exp(each.log_decay) for each in gated), [1] * 8)
        return gated, Decays(tuple(decay), self.lane)

    def _vectors(self, stage: Stage) -> list[tuple[Square, Square, Square]]:
        """For k and then q: the normalised vectors, what normalised them, and beta or the scale."""
        k_norm, beta, q_norm, scale = zip(*self._by_token(stage.factors), strict=True)
        both = (stage.k, k_norm, beta), (stage.q, q_norm, scale)
        return [(times(stage.vectors(tile, self.warp), norm), norm, factor) for tile, norm, factor in both]

    def _is_token(self, chunk: Int32) -> tuple[Any, ...]:
        return self._by_token(lambda token: token < self.work.count - chunk * CHUNK)

    def _by_token(self, function: Any) -> tuple[Any, ...]:
        """`function` of each element's token."""
        values = [function(position(self.lane, e)[1]) for e in (0, 1, 4, 5)]
        return tuple(values[column(e)] for e in range(8))

    def _share_products(self, chunk: Int32) -> None:
        """Warp 0 multiplies do by r, and warp 1 x by r, whose diagonal is dbeta."""
        lane, first = self.lane, self.warp == 0
        stage, exchange = self.memory.stage(chunk, lane), self.memory.exchange(chunk, lane)

        def multiply() -> None:
            left = Tile(pick(first, stage.do.address, stage.x.address), stage.x.columns, lane)
            (products,) = inner_products([left], stage.r)
            address = pick(first, *(each.address for each in exchange.products))
            ops.stmatrix(Tile(address, 16, lane).at(mod(lane, 16), lane // 16 * 8), narrow(products))
            for half, product in enumerate(slabs.on_diagonal(products, lane)):
                when(mod(lane, 4) == lane // 8, partial(keep, lane // 4 + 8 * half, product))

        def keep(token: Int32, product: Float32) -> None:
            ceiling, beta = Float32(self.work.problem.beta_ceiling), stage.factors(token)[1]
            dbeta = product * pick(ceiling != 0, beta - beta * beta * ops.rcp(ceiling, ftz=True), 1)
            branch(
                first,
                lambda: ops.st_shared(exchange.diagonal + 4 * token, product),
                lambda: self.work.stream(self.backward.dbeta, 0).store(chunk * CHUNK + token, (dbeta,)),
            )

        when(self.warp < 2, multiply)

    def _share_sums(self, exchange: Exchange, *squares: Square) -> None:
        """Sum two squares over this warp's channels. Lanes `4 i` to `4 i + 3` get the `i`th of their eight columns."""
        columns = [square[e] + square[e + 2] for square in squares for e in (0, 1, 4, 5)]
        address = exchange.sums + 4 * (self.lane * (self.shape.key_size // 16) + self.warp)
        ops.st_shared(address, sum_over_lanes(columns, self.lane, 4))

    def _sums(self, exchange: Exchange) -> list[Square]:
        """The same over all channels, or zeros without the l2norm."""
        warps = self.shape.key_size // 16
        addresses = [exchange.sums + 4 * (self.lane * warps + i) for i in range(0, warps, 4)]
        total = reduce(add, (x for each in addresses for x in ops.ld_shared(each, num=4, dtype=Float32)))
        total = pick(self.work.problem.l2norm != 0, total, 0)
        columns = [ops.shfl(total, 4 * i + mod(self.lane, 4)) for i in range(8)]
        return [tuple(columns[first + column(e)] for e in range(8)) for first in (0, 4)]

    def _store(self, tokens: Tokens, chunk: Int32, square: Square, dtype: type[Numeric]) -> None:
        lane, work = self.lane, self.work
        if dtype is Float32:
            for e, value in enumerate(square):
                stream = work.stream(tokens, 4 * self.channel + 32 * (e // 2 % 2))
                stream.store(chunk * CHUNK + position(lane, e)[1], (value,))
            return
        scratch, token, first = self.memory.scratch(lane), mod(lane, 16), 16 * self.warp + lane // 16 * 8
        cute.arch.sync_warp()
        scratch.store_channels(self.warp, narrow(square, dtype))
        cute.arch.sync_warp()
        words = ops.ld_shared(scratch.at(token, first), num=4)
        work.stream(tokens, 2 * first).store(chunk * CHUNK + token, words)
