"""One block's pass over one span of one head, from its last chunk back. Each warp has 16 channels.

The warps meet once a chunk. By then they have the next chunk's products of tokens, and their shares of this one's
sums for the l2norm.
"""

from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, cute

from cula_kernels.chunked.problem import CHUNK
from cula_kernels.chunked.squares import Square, by_column, plus, times, zeros
from cula_kernels.chunked.work import Work, widen
from cula_kernels.flow import finished, fold, pick, when
from cula_kernels.indexing import mod
from cula_kernels.kda.backward import slabs
from cula_kernels.kda.backward.checkpoints import Checkpoints, Slab, first_slot, owner
from cula_kernels.kda.backward.copies import Copier
from cula_kernels.kda.backward.gate import Gate
from cula_kernels.kda.backward.outputs import Outputs
from cula_kernels.kda.backward.pairs import Decays, through_pairs
from cula_kernels.kda.backward.problem import STATE_CHUNKS, Backward
from cula_kernels.kda.backward.stages import Memory, Stage


def run(memory: Memory, backward: Backward, lower_bound: Float32) -> None:
    problem, block, chunks = backward.problem, cute.arch.block_idx()[0], Int32(backward.span_chunks)
    slot, head = block // Int32(problem.heads), mod(block, Int32(problem.heads))
    sequence = owner(problem, slot, chunks)
    index = slot - first_slot(problem, sequence, chunks)
    work = Work.whole(problem, sequence, head).part(index, chunks * CHUNK)
    when((index >= 0) & (work.count > 0), lambda: _Span(memory, backward, work, lower_bound).run(index))


class _Span:
    def __init__(self, memory: Memory, backward: Backward, work: Work, lower_bound: Float32) -> None:
        thread = cute.arch.thread_idx()[0]
        self.warp, self.lane = cute.arch.make_warp_uniform(thread // 32), mod(thread, 32)
        self.memory, self.backward, self.work = memory, backward, work
        self.copier = Copier(memory, backward, work, thread)
        self.outputs = Outputs(memory, backward, work, self.warp, self.lane)
        self.gate = Gate(memory.kda, work, self.outputs.channel, lower_bound)
        self.states = Checkpoints.of(memory.kda.shape, work, backward.states, STATE_CHUNKS)

    def run(self, index: Int32) -> None:
        backward, stages, last = self.backward, self.memory.stages, self.work.chunks - 1
        self.copier.start()
        for i in range(stages):
            self.copier.fetch(last - i)
        adjoints = Checkpoints.of(self.memory.kda.shape, self.work, backward.adjoints, backward.span_chunks)
        adjoint = tuple(widen(words, BFloat16) for words in adjoints.load(index, self.warp, self.lane))
        state = self.states.load(self._run(last), self.warp, self.lane)
        for i in (0, 1):
            self.copier.settle(last - i, stages - 1 - i)
        cute.arch.sync_threads()
        self.outputs.multiply_tokens(last)
        cute.arch.sync_threads()
        carried = adjoint, state, (Float32(0),) * 4
        *_, sums = fold(0, last + 1, 1, lambda turn, each: self._chunk(last - turn, *each), carried)
        self.outputs.store_gate_sums(sums)

    def _chunk(self, chunk: Int32, adjoint: slabs.Adjoint, state: Slab, sums: Square) -> Any:
        """From the gradient after a chunk and the checkpoint before it, to those of the chunk before."""
        stage, exchange = self.memory.stage(chunk, self.lane), self.memory.exchange(chunk, self.lane)
        state = fold(chunk - mod(chunk, STATE_CHUNKS), chunk, 1, self._advance, state)
        self.states.prefetch(self._run(chunk - 2), self.warp, self.lane)
        flows, passing = slabs.from_ends(state, adjoint, stage)
        decays, (a, w) = self._decays(chunk, stage), self._operands(stage)
        flows, dg = through_pairs(decays, a, w, flows, times(passing, decays.total), exchange.products)
        adjoint = finished(slabs.retreat(adjoint, stage, decays, a, w))

        # There are not the registers to keep q, k and g. This stops ptxas from merging their second loads.
        cute.arch.sync_warp()
        state = self.states.load(self._run(chunk - 1), self.warp, self.lane)
        dg = tuple(map(pick, self._is_token(chunk), dg, zeros()))
        terms = self.gate.gradients(stage.vectors(stage.g, self.warp), dg)
        self.outputs.store(self.backward.dg, chunk, terms[0], self.memory.kda.g_dtype)
        sums = plus(sums, tuple(x[e] + x[e + 1] + x[e + 4] + x[e + 5] for x in terms for e in (0, 2)))
        finish_vectors = self.outputs.begin_vectors(chunk, flows)
        when(chunk > 0, lambda: self.outputs.multiply_tokens(chunk - 1))
        self.copier.store_dv(chunk)

        self.copier.settle(chunk - 2, self.memory.stages - 3)
        cute.arch.sync_threads()
        finish_vectors()
        self.copier.fetch(chunk - self.memory.stages)
        return adjoint, state, sums

    def _run(self, chunk: Int32) -> Int32:
        """Which of the sequence's checkpoints a chunk starts from."""
        return (self.work.skipped // CHUNK + cutlass.max(chunk, 0)) // STATE_CHUNKS

    def _advance(self, chunk: Int32, state: Slab) -> Slab:
        stage = self.memory.stage(chunk, self.lane)
        return slabs.advance(state, stage, self._decays(chunk, stage), self._operands(stage)[1])

    def _decays(self, chunk: Int32, stage: Stage) -> Decays:
        decay = self.gate.decay(stage.vectors(stage.g, self.warp))
        return Decays(tuple(map(pick, self._is_token(chunk), decay, [1] * 8)), self.lane)

    def _operands(self, stage: Stage) -> tuple[Square, Square]:
        """a and w."""
        k_norm, beta, q_norm, scale = stage.column_factors()
        q, k = (stage.vectors(tile, self.warp) for tile in (stage.q, stage.k))
        return times(q, times(q_norm, scale)), times(k, times(k_norm, beta))

    def _is_token(self, chunk: Int32) -> tuple[Any, ...]:
        return by_column(self.lane, lambda token: token < self.work.count - chunk * CHUNK)
