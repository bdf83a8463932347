"""One block's pass over one segment: four warps prepare chunks in turn, and four advance the state."""

from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Problem, Tokens
from cula_kernels.chunked.recurrence import Job, Preparer, Recurrence
from cula_kernels.chunked.ring import WARPS, Ring, Stage
from cula_kernels.chunked.state import Columns, Rows, State
from cula_kernels.chunked.work import Work, token_range
from cula_kernels.flow import branch, either, fold, pick, repeat, when
from cula_kernels.indexing import mod

Step = Callable[[Int32, Stage, State], tuple[State, Columns]]
"""From a chunk, its stage and the state before it, to the state after it and its outputs."""


class Scan:
    """With `outputs`, the pass that writes o and the final state. Without, the pass that summarises a segment.

    A summary is the state that the segment makes of zeros. Its transition matrix follows as K more rows, which
    start from the identity and see values of zero. `outputs` may be a runtime value, so that one kernel makes both.
    """

    def __init__(self, recurrence: Recurrence, ring: Ring, block_rows: int, *, outputs: Any) -> None:
        self.recurrence, self.ring, self.block_rows, self.outputs = recurrence, ring, block_rows, outputs
        self.shape = shape = recurrence.shape
        self.summary_rows = shape.value_size + recurrence.transition_rows
        self.parts = pick(outputs, Int32(shape.value_size // block_rows), self.summary_rows // block_rows)

    def blocks(self, problem: Problem) -> Int32:
        return Int32(problem.sequences * problem.heads) * self._segments(problem) * self.parts

    def run(self, problem: Problem, block: Int32, scale: Float32, gate: Float32) -> None:
        thread = cute.arch.thread_idx()[0]
        warp, lane = cute.arch.make_warp_uniform(thread // 32), mod(thread, 32)
        part, rest = mod(block, self.parts), block // self.parts
        head, rest = mod(rest, Int32(problem.heads)), rest // Int32(problem.heads)
        work = Work.of(problem, rest // self._segments(problem), mod(rest, self._segments(problem)), head)
        self.ring.start(thread)
        tiles, first_row = self.block_rows // (16 * WARPS), part * self.block_rows

        def prepare() -> None:
            own = warp - WARPS
            job = Job(work, lane, self.ring.scratch(own, lane), scale, gate, self.outputs is not False)
            when(
                self._with_outputs((part == 0) & (work.segment == 0)),
                lambda: self._zero_padding(work, 32 * own + lane),
            )
            when(own < work.chunks, lambda: self._prepare(job, own, first_row))

        rows = Rows(self.shape, tiles, lane, first_row + (8 * warp + lane // 4) * 2 * tiles)
        branch(warp >= WARPS, prepare, lambda: self._advance(work, rows))

    def _segments(self, problem: Problem) -> Int32:
        return Int32(problem.segments) - pick(self.outputs, Int32(0), 1)

    def _with_outputs(self, condition: Boolean) -> Any:
        return self.outputs is not False and condition & self.outputs

    def _preparer(self, job: Job) -> Preparer:
        return self.recurrence.preparer(job)

    def _prepare(self, job: Job, first: Int32, first_row: Int32) -> None:
        preparer = self._preparer(job)

        def one(turn: Int32, inputs: Any) -> Any:
            stage, chunk = self.ring.await_empty(turn, job.lane), job.work.chunk(turn)

            def load_next() -> Any:
                self._copy_values(job, chunk, stage, first_row)
                return preparer.load(job.work.chunk(turn + WARPS))

            following = preparer.prepare(chunk, inputs, stage, load_next)
            self.ring.mark_filled(turn)
            return following

        fold(first, job.work.chunks, WARPS, one, preparer.load(job.work.chunk(first)))

    def _copy_values(self, job: Job, chunk: Int32, stage: Stage, first_row: Int32) -> None:
        """Start copying the block's rows of v into the stage. Rows of a transition matrix get zeros."""
        size, lanes = self.shape.value_size, self.block_rows // 8
        token, column = job.lane // lanes, mod(job.lane, lanes) * 8
        v = job.work.stream(job.work.problem.v, 2 * (mod(first_row, size) + column))
        wanted = None if self.outputs is True else pick(first_row < size, Int32(16), 0)
        for step in range(0, CHUNK, 32 // lanes):
            ops.cp_async(
                stage.values.at(token + step, column),
                v.at(chunk * CHUNK + step + token),
                size=16,
                cop="cg",
                src_size=wanted,
            )

    def _advance(self, work: Work, rows: Rows) -> None:
        final, state = work.problem.final, self._sweep(work, rows, self._entry_state(work, rows))
        address = pick(self.outputs, work.state(final), self._summary(work, work.segment))
        strides = pick(self.outputs, final.row, 4 * self.shape.key_size), pick(self.outputs, final.column, 4)
        is_last = (work.segment == Int32(work.problem.segments) - 1) & (final.address != 0)
        when(pick(self.outputs, is_last, True), lambda: rows.store(state, address, *strides))

    def _sweep(self, work: Work, rows: Rows, state: State) -> State:
        def step(_: Int32, stage: Stage, state: State) -> tuple[State, Columns]:
            return self.recurrence.step(rows, stage, state, rows.columns(stage.values), self.outputs)

        return self._each_chunk(work, rows, state, step, self.shape.dtype)

    def _each_chunk(self, work: Work, rows: Rows, state: State, step: Step, dtype: type[Numeric]) -> State:
        """Take `state` through the segment, and write the steps' outputs in `dtype`."""
        o = work.stream(work.problem.o, 2 * rows.first)

        def one(turn: Int32, state: State) -> State:
            chunk = work.chunk(turn)
            state, outputs = step(chunk, self.ring.await_filled(turn, rows.lane), state)
            self.ring.mark_empty(turn)
            when(self.outputs, lambda: rows.store_outputs(o, chunk, outputs, dtype))
            return state

        after: State = fold(0, work.chunks, 1, one, state)
        return after

    def _entry_state(self, work: Work, rows: Rows) -> State:
        # The rows that stand for values have no part in the identity.
        nothing = rows.identity(self.shape.value_size)
        if self.outputs is False:
            return nothing
        initial, chained = work.problem.initial, work.segment > 0
        address = pick(chained, self._summary(work, work.segment - 1), work.state(initial))
        strides = (
            pick(chained, Int64(4 * self.shape.key_size), initial.row),
            pick(chained, Int64(4), initial.column),
        )
        given = self._with_outputs(chained | (initial.address != 0))
        state: State = either(given, lambda: rows.load(address, *strides), lambda: nothing, nothing)
        return state

    def _summary(self, work: Work, segment: Int32) -> Int64:
        return work.summary(segment, 4 * self.summary_rows * self.shape.key_size)

    def _zero_padding(self, work: Work, thread: Int32) -> None:
        zero_padding(work, work.problem.o, 2 * self.shape.value_size, thread)


def zero_padding(work: Work, tokens: Tokens, size: int, thread: Int32) -> None:
    """Write `size` zero bytes for each packed token that lies before the first sequence or after the last."""
    problem, lanes = work.problem, size // 8
    address = tokens.address + work.head * tokens.head + 8 * mod(thread, lanes)
    start, stop = token_range(problem, work.sequence)

    def clear(token: Int32) -> None:
        ops.st_global(address + token * tokens.token, (0, 0))

    before = pick(work.sequence == 0, start, 0)
    after = pick(work.sequence == Int32(problem.sequences) - 1, stop, problem.length)
    for low, high in ((0, before), (after, Int32(problem.length))):
        repeat(low + thread // lanes, high, 32 * WARPS // lanes, clear)
