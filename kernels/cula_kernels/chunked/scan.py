"""One block's pass over one segment: four warps prepare chunks in turn, and four advance the state."""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Problem
from cula_kernels.chunked.recurrence import Job, Recurrence
from cula_kernels.chunked.ring import WARPS, Ring, Stage
from cula_kernels.chunked.state import Rows, State
from cula_kernels.chunked.work import Work, token_range
from cula_kernels.flow import branch, either, fold, pick, repeat, when
from cula_kernels.indexing import mod


class Scan:
    """With `outputs`, the pass that writes o and the final state. Without, the pass that summarises a segment.

    A summary is the state that the segment makes of zeros. Its transition matrix follows as K more rows, which
    start from the identity and see values of zero.
    """

    def __init__(self, recurrence: Recurrence, ring: Ring, block_rows: int, *, outputs: bool) -> None:
        self.recurrence, self.ring, self.block_rows, self.outputs = recurrence, ring, block_rows, outputs
        self.shape = shape = recurrence.shape
        self.summary_rows = shape.value_size + recurrence.transition_rows
        self.parts = (shape.value_size if outputs else self.summary_rows) // block_rows

    def blocks(self, problem: Problem) -> Int32:
        return Int32(problem.sequences * problem.heads) * self._segments(problem) * self.parts

    def run(self, problem: Problem, scale: Float32, gate: Float32) -> None:
        block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        warp, lane = cute.arch.make_warp_uniform(thread // 32), mod(thread, 32)
        part, rest = mod(block, self.parts), block // self.parts
        head, rest = mod(rest, Int32(problem.heads)), rest // Int32(problem.heads)
        work = Work.of(problem, rest // self._segments(problem), mod(rest, self._segments(problem)), head)
        self.ring.start(thread)
        tiles, first_row = self.block_rows // (16 * WARPS), part * self.block_rows

        def prepare() -> None:
            own = warp - WARPS
            job = Job(work, lane, self.ring.scratch(own, lane), scale, gate, self.outputs)
            if self.outputs:
                when((part == 0) & (work.segment == 0), lambda: self._zero_padding(work, 32 * own + lane))
            when(own < work.chunks, lambda: self._prepare(job, own, first_row))

        rows = Rows(self.shape, tiles, lane, first_row + (8 * warp + lane // 4) * 2 * tiles)
        branch(warp >= WARPS, prepare, lambda: self._advance(work, rows))

    def _segments(self, problem: Problem) -> Int32:
        return Int32(problem.segments) - (0 if self.outputs else 1)

    def _prepare(self, job: Job, first: Int32, first_row: Int32) -> None:
        preparer = self.recurrence.preparer(job)

        def one(chunk: Int32, inputs: Any) -> Any:
            stage = self.ring.await_empty(chunk, job.lane)

            def load_next() -> Any:
                self._copy_values(job, chunk, stage, first_row)
                return preparer.load(chunk + WARPS)

            following = preparer.prepare(chunk, inputs, stage, load_next)
            self.ring.mark_filled(chunk)
            return following

        fold(first, job.work.chunks, WARPS, one, preparer.load(first))

    def _copy_values(self, job: Job, chunk: Int32, stage: Stage, first_row: Int32) -> None:
        """Start copying the block's rows of v into the stage. Rows of a transition matrix get zeros."""
        size, lanes = self.shape.value_size, self.block_rows // 8
        token, column = job.lane // lanes, mod(job.lane, lanes) * 8
        v = job.work.stream(job.work.problem.v, 2 * (mod(first_row, size) + column))
        wanted = None if self.outputs else pick(first_row < size, Int32(16), 0)
        for step in range(0, CHUNK, 32 // lanes):
            ops.cp_async(
                stage.values.at(token + step, column),
                v.at(chunk * CHUNK + step + token),
                size=16,
                cop="cg",
                src_size=wanted,
            )

    def _advance(self, work: Work, rows: Rows) -> None:
        problem = work.problem
        o = work.stream(problem.o, 2 * rows.first)

        def one(chunk: Int32, state: State) -> State:
            stage = self.ring.await_filled(chunk, rows.lane)
            state, outputs = self.recurrence.step(
                rows, stage, state, rows.columns(stage.values), self.outputs
            )
            self.ring.mark_empty(chunk)
            if self.outputs:
                rows.store_outputs(o, chunk, outputs)
            return state

        state = fold(0, work.chunks, 1, one, self._entry_state(work, rows))
        if self.outputs:
            final = problem.final
            is_last = (work.segment == Int32(problem.segments) - 1) & (final.address != 0)
            when(is_last, lambda: rows.store(state, work.state(final), final.row, final.column))
        else:
            rows.store(state, self._summary(work, work.segment), 4 * self.shape.key_size, 4)

    def _entry_state(self, work: Work, rows: Rows) -> State:
        if not self.outputs:
            return rows.identity(self.shape.value_size)
        initial, chained = work.problem.initial, work.segment > 0
        address = pick(chained, self._summary(work, work.segment - 1), work.state(initial))
        strides = (
            pick(chained, Int64(4 * self.shape.key_size), initial.row),
            pick(chained, Int64(4), initial.column),
        )
        nothing = rows.build(lambda row, column: Float32(0))
        state: State = either(
            chained | (initial.address != 0), lambda: rows.load(address, *strides), lambda: nothing, nothing
        )
        return state

    def _summary(self, work: Work, segment: Int32) -> Int64:
        return work.summary(segment, 4 * self.summary_rows * self.shape.key_size)

    def _zero_padding(self, work: Work, thread: Int32) -> None:
        """Write zeros for the packed tokens that lie before the first sequence or after the last."""
        problem, lanes = work.problem, self.shape.value_size // 4
        address = problem.o.address + work.head * problem.o.head + 8 * mod(thread, lanes)
        start, stop = token_range(problem, work.sequence)

        def clear(token: Int32) -> None:
            ops.st_global(address + token * problem.o.token, (0, 0))

        before = pick(work.sequence == 0, start, 0)
        after = pick(work.sequence == Int32(problem.sequences) - 1, stop, problem.length)
        for low, high in ((0, before), (after, Int32(problem.length))):
            repeat(low + thread // lanes, high, 32 * WARPS // lanes, clear)
