"""One block's pass over one segment: four warps prepare chunks in turn, and four advance the state."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Problem, Shape, Tokens, Work, token_range
from cula_kernels.chunked.ring import WARPS, Ring, Stage
from cula_kernels.chunked.state import PerToken, Place, State
from cula_kernels.device.flow import branch, either, fold, pick, repeat, when
from cula_kernels.device.math import mod
from cula_kernels.device.tiles import Tile


@dataclass(frozen=True)
class Job:
    """A preparing warp's view of the launch. Without `outputs`, only the state is wanted and q is not read."""

    work: Work
    lane: Int32
    scratch: Tile
    scale: Float32
    constant: Float32
    """A number that the call passes to its rule."""
    outputs: bool


class Preparer(Protocol):
    """The work that needs no state. One warp does it for a whole chunk, each lane holding K / 32 channels."""

    def load(self, chunk: Int32) -> Any:
        """Start loading a chunk's inputs, and return them as nested tuples of scalars."""

    def prepare(self, chunk: Int32, inputs: Any, stage: Stage, load_next: Callable[[], Any]) -> Any:
        """Fill `stage`. Call `load_next` once registers allow and the stage's `values` are free; return its result."""


class ChunkRule(Hashable, Protocol):
    """What a recurrence gives the chunked kernels. It is a frozen dataclass, and part of their key in the cache."""

    @property
    def shape(self) -> Shape: ...

    @property
    def splits(self) -> bool:
        """Whether preparing is so cheap that two blocks should share a head where the card has room."""

    @property
    def reverses(self) -> bool:
        """Whether it heeds `Problem.reverse`."""

    @property
    def crowded(self) -> bool:
        """Whether it needs nearly all registers. See `assembler_options`."""

    @property
    def segment_decay(self) -> Callable[[Work, Float32], Float32] | None:
        """The number by which a segment multiplies the state, given the call's constant. None if that is a matrix."""

    def preparer(self, job: Job) -> Preparer: ...

    def step(self, place: Place, stage: Stage, state: State, outputs: bool) -> tuple[State, PerToken]:
        """Advance a warp's rows of the state by one chunk, and give that chunk's outputs if they are wanted."""


def summary_rows(rule: ChunkRule) -> int:
    """A segment's summary is the state that it makes of zeros, and then any matrix by which it multiplies the state.

    A sweep gets the matrix as K more rows of the state, which start from the identity and see values of zero.
    """
    return rule.shape.value_size + (rule.shape.key_size if rule.segment_decay is None else 0)


class Task(Protocol):
    """What a sweep does with its segment. `Forward` runs a rule, and a backward pass brings a task of its own."""

    def preparer(self, job: Job) -> Preparer: ...

    def carry(self, sweep: "Sweep", work: Work, place: Place, state: State) -> State:
        """Take `state` through the segment, with `sweep.each_chunk`."""

    def clear(self, work: Work, thread: Int32) -> None:
        """Call `zero_padding` on each tensor of results."""


@dataclass(frozen=True)
class Forward:
    rule: ChunkRule

    def preparer(self, job: Job) -> Preparer:
        return self.rule.preparer(job)

    def carry(self, sweep: "Sweep", work: Work, place: Place, state: State) -> State:
        def step(_: Int32, stage: Stage, state: State) -> tuple[State, PerToken]:
            return self.rule.step(place, stage, state, sweep.outputs)

        return sweep.each_chunk(work, place, state, step, self.rule.shape.dtype)

    def clear(self, work: Work, thread: Int32) -> None:
        zero_padding(work, work.problem.o, 2 * self.rule.shape.value_size, thread)


class Sweep:
    """With `outputs`, the pass that writes o and the final state. Without, the pass that summarises a segment.

    `outputs` may be a runtime value, so that one kernel makes both. A block holds `block_rows` rows of the state.
    """

    def __init__(self, rule: ChunkRule, task: Task, block_rows: int, *, outputs: Any) -> None:
        self.task, self.block_rows, self.outputs = task, block_rows, outputs
        self.shape, self.summary_rows = rule.shape, summary_rows(rule)
        self.ring = Ring.fitting(rule.shape.key_size)
        self.parts = pick(
            outputs, Int32(rule.shape.value_size // block_rows), self.summary_rows // block_rows
        )

    def blocks(self, problem: Problem) -> Int32:
        return Int32(problem.sequences * problem.heads) * self._segments(problem) * self.parts

    def run(self, problem: Problem, block: Int32, scale: Float32, constant: Float32) -> None:
        thread = cute.arch.thread_idx()[0]
        warp, lane = cute.arch.make_warp_uniform(thread // 32), mod(thread, 32)
        part, rest = mod(block, self.parts), block // self.parts
        head, rest = mod(rest, Int32(problem.heads)), rest // Int32(problem.heads)
        work = Work.of(problem, rest // self._segments(problem), mod(rest, self._segments(problem)), head)
        self.ring.start(thread)
        bands, first_row = self.block_rows // (16 * WARPS), part * self.block_rows

        def prepare() -> None:
            own = warp - WARPS
            job = Job(work, lane, self.ring.scratch(own, lane), scale, constant, self.outputs is not False)
            is_first = self.with_outputs((part == 0) & (work.segment == 0))
            when(is_first, lambda: self.task.clear(work, 32 * own + lane))
            when(own < work.chunks, lambda: self._prepare(job, own, first_row))

        place = Place(self.shape, bands, lane, first_row + (8 * warp + lane // 4) * 2 * bands)
        branch(warp >= WARPS, prepare, lambda: self._advance(work, place))

    def with_outputs(self, condition: Boolean) -> Any:
        return self.outputs is not False and condition & self.outputs

    def each_chunk(
        self,
        work: Work,
        place: Place,
        state: State,
        step: Callable[[Int32, Stage, State], tuple[State, PerToken]],
        dtype: type[Numeric],
    ) -> State:
        """`state, outputs = step(chunk, stage, state)` for each chunk of the segment. It writes them in `dtype`."""
        o = work.cursor(work.problem.o, 2 * place.first)

        def one(turn: Int32, state: State) -> State:
            chunk = work.chunk(turn)
            state, outputs = step(chunk, self.ring.await_filled(turn, place.lane), state)
            self.ring.mark_empty(turn)
            when(self.outputs, lambda: place.store_outputs(o, chunk, outputs, dtype))
            return state

        after: State = fold(0, work.chunks, 1, one, state)
        return after

    def _segments(self, problem: Problem) -> Int32:
        """The last segment needs no summary."""
        return Int32(problem.segments) - pick(self.outputs, Int32(0), 1)

    def _prepare(self, job: Job, first: Int32, first_row: Int32) -> None:
        preparer = self.task.preparer(job)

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
        """Start copying the block's rows of v into the stage. Rows of a summary's matrix get zeros."""
        size, lanes = self.shape.value_size, self.block_rows // 8
        token, column = job.lane // lanes, mod(job.lane, lanes) * 8
        v = job.work.cursor(job.work.problem.v, 2 * (mod(first_row, size) + column))
        wanted = None if self.outputs is True else pick(first_row < size, Int32(16), 0)
        for step in range(0, CHUNK, 32 // lanes):
            ops.cp_async(
                stage.values.at(token + step, column),
                v.at(chunk * CHUNK + step + token),
                size=16,
                cop="cg",
                src_size=wanted,
            )

    def _advance(self, work: Work, place: Place) -> None:
        final, state = work.problem.final, self.task.carry(self, work, place, self._entry_state(work, place))
        address = pick(self.outputs, work.state(final), self._summary(work, work.segment))
        strides = pick(self.outputs, final.row, 4 * self.shape.key_size), pick(self.outputs, final.column, 4)
        is_last = (work.segment == Int32(work.problem.segments) - 1) & (final.address != 0)
        when(pick(self.outputs, is_last, True), lambda: place.store(state, address, *strides))

    def _entry_state(self, work: Work, place: Place) -> State:
        # Zeros in the V rows of the state, and the identity in any rows below them.
        nothing = place.identity(self.shape.value_size)
        if self.outputs is False:
            return nothing
        initial, chained = work.problem.initial, work.segment > 0
        address = pick(chained, self._summary(work, work.segment - 1), work.state(initial))
        strides = (
            pick(chained, Int64(4 * self.shape.key_size), initial.row),
            pick(chained, Int64(4), initial.column),
        )
        given = self.with_outputs(chained | (initial.address != 0))
        state: State = either(given, lambda: place.load(address, *strides), lambda: nothing, nothing)
        return state

    def _summary(self, work: Work, segment: Int32) -> Int64:
        return work.summary(segment, 4 * self.summary_rows * self.shape.key_size)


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
