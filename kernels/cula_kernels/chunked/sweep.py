"""A block's pass through its share of the work: some warps prepare chunks in turn, and four advance the state.

Both kinds go through the block's stints in the same order, and the ring never drains between two of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric

import cula_core
from cula_core import ops
from cula_kernels.chunked.pair import SharedRing, SplitRing
from cula_kernels.chunked.plan import BlockShare, Plan, Stint, announce
from cula_kernels.chunked.pool import NO_SLOT, Stop, has_initial_state, is_pooled, slot_of
from cula_kernels.chunked.problem import CHUNK, Problem, Stored, Tokens, Work
from cula_kernels.chunked.ring import Ring, Seat, Stage
from cula_kernels.chunked.rule import ChunkRule, Job, Preparer, fill, uses_warpgroups
from cula_kernels.chunked.state import PerToken, Place, State
from cula_kernels.chunked.workspace import Workspace, entry_address
from cula_kernels.device.flow import branch, either, fold, persist, pick, repeat, spin, when
from cula_kernels.device.math import mod
from cula_kernels.device.warpgroup import has_warpgroups

Step = Callable[[Int32, Stage, State], tuple[State, PerToken]]
"""From a chunk, its stage and the state before it, to the state after it and its outputs."""


class Task(Protocol):
    """What a sweep does with its chunks. `Forward` runs a rule, and a backward pass brings a task of its own."""

    def preparer(self, job: Job) -> Preparer: ...

    def carry(
        self, each_chunk: Callable[[Step, type[Numeric]], State], work: Work, place: Place, state: State
    ) -> State:
        """The result of `each_chunk(step, dtype)`, which takes `state` through `work` and writes `dtype` outputs."""

    def clear(self, problem: Problem, thread: Int32, threads: Int32) -> None:
        """Call `zero_padding` on each tensor of results."""


@dataclass(frozen=True)
class Forward:
    rule: ChunkRule

    def preparer(self, job: Job) -> Preparer:
        return self.rule.preparer(job)

    def carry(
        self, each_chunk: Callable[[Step, type[Numeric]], State], work: Work, place: Place, state: State
    ) -> State:
        return each_chunk(lambda _, stage, state: self.rule.step(place, stage, state), self.rule.shape.dtype)

    def clear(self, problem: Problem, thread: Int32, threads: Int32) -> None:
        zero_padding(problem, problem.o, 2 * self.rule.shape.value_size, thread, threads)


def sweep_rings(rule: ChunkRule) -> list[Ring]:
    """The ring of a block alone, and then that of a pair if the plan may choose one. The first has all the warps."""
    shape, alone = rule.shape, _ring_alone(rule)
    if not (rule.costs.pair and has_warpgroups() and shape.value_size == 128 and shape.key_size % 64 == 0):
        return [alone]
    registers = (200, 152) if alone.holders == 4 else (200, 104)
    if rule.costs.prepares_little:
        return [alone, SplitRing(shape, 4, 8, 11, registers)]
    return [alone, SharedRing(shape, 4, 8, 11, registers, by_warpgroups=True)]


def _ring_alone(rule: ChunkRule) -> Ring:
    """Eight warps prepare where they can give registers to those that hold the state, and four elsewhere."""
    shape = rule.shape
    if uses_warpgroups(rule) and rule.costs.prefers_warpgroups:
        holders = shape.value_size // 16
        if rule.costs.prepares_little:  # with more chunks in flight, an H100's memory delivered 7% less
            return Ring(shape, holders, 4, 5, by_warpgroups=True)
        return Ring(shape, holders, 8, 11, (152, 104) if holders > 4 else None, by_warpgroups=True)
    trades = cula_core.supports("setmaxnreg", action="inc", count=224, arch=cula_core.current_arch())
    ring = Ring.fitting(shape, 4, 8 if trades else 4)
    return replace(ring, registers=(224, 136)) if ring.preparers > 4 else ring


def sweep(
    rule: ChunkRule, task: Task, problem: Problem, block: Int32, scale: Float32, constant: Float32
) -> None:
    """The kernel that writes the outputs and the final states."""
    alone, *paired = (
        _Sweep(rule, task, problem, ring, block // ring.blocks, scale, constant).run
        for ring in sweep_rings(rule)
    )
    if paired:
        branch(Plan(problem).is_paired(), *paired, alone)
    else:
        alone()


@dataclass(frozen=True)
class _Sweep:
    rule: ChunkRule
    task: Task
    problem: Problem
    ring: Ring
    share: Int32
    """Which is this block's, or its pair's."""
    scale: Float32
    constant: Float32

    def run(self) -> None:
        self.ring.divide(self._prepare, self._hold)

    def _prepare(self, warp: Int32, lane: Int32) -> None:
        problem, ring, share = self.problem, self.ring, BlockShare(self.problem, self.share)
        (own, stride), threads = ring.rotation(warp), 32 * ring.preparers
        thread = ring.rank * threads + 32 * warp + lane

        def stint(index: Int32, passed: Int32) -> Int32:
            work, first = share.stint(index).work, mod(own - passed, stride)
            if problem.pool is not None:
                size = 2 * ring.shape.value_size
                when(work.length == 0, lambda: _zero_row(work, size, thread, ring.blocks * threads))

            def prepare_own() -> None:
                preparer = self.task.preparer(
                    Job(work, lane, ring.system(warp), self.scale, self.constant, queries=True)
                )

                def one(turn: Int32) -> None:
                    loaded = preparer.load(chunk := work.chunk(turn))
                    stage = ring.await_empty(passed + turn, lane)
                    fill(ring, work, preparer, loaded, stage, chunk, work.chunk(turn + stride))
                    ring.hand_on(passed + turn, lane)

                repeat(first, work.chunks, stride, one)

            when(first < work.chunks, prepare_own)
            return passed + work.chunks

        fold(0, share.stints, 1, stint, Int32(0))
        self.task.clear(problem, self.share * ring.blocks * threads + thread, Int32(problem.blocks) * threads)

    def _hold(self, warp: Int32, lane: Int32) -> None:
        ring, share = self.ring, BlockShare(self.problem, self.share)
        bands = ring.shape.value_size // (16 * ring.blocks * ring.holders)
        warp += ring.rank * ring.holders
        place = Place(ring.shape, bands, lane, (8 * warp + lane // 4) * 2 * bands, is_roomy=ring.holders == 4)

        def stint(index: Int32, passed: Int32) -> Int32:
            own = share.stint(index)
            self._carry(own, place, warp, passed)
            return passed + own.work.chunks

        fold(0, share.stints, 1, stint, Int32(0))

    def _carry(self, stint: Stint, place: Place, warp: Int32, passed: Int32) -> None:
        """Take a state through a stint, which follows `passed` turns of the ring."""
        problem, work, ring = self.problem, stint.work, self.ring
        slot = slot_of(problem, work.sequence)
        is_live = (work.length > 0) | ~Boolean(is_pooled(problem))
        entry = self._entry_state(stint, place, warp, slot, is_live)
        handover = Stored(Workspace.of(self.rule, problem).handover(Int64(self.share)))
        last = problem.final.at(slot, work.head).unless(stint.hands_over, handover)
        is_wanted = stint.hands_over | (stint.is_last & (problem.final.address != 0) & is_live)

        def advance(first: Any, stop: Int32, state: State) -> State:
            def each_chunk(step: Step, dtype: type[Numeric]) -> State:
                o = work.cursor(problem.o, 2 * place.first)

                def one(turn: Int32, carried: Any) -> Any:
                    """It finds the next turn's seat too, so that no turn waits for that arithmetic."""
                    chunk, stage = work.chunk(turn), ring.await_filled(Seat(*carried[0]), place.lane)
                    following = ring.seat(passed + turn + 1)
                    state, outputs = step(chunk, stage, carried[1])
                    ring.mark_empty(passed + turn, place.lane)
                    place.store_outputs(o, chunk, outputs, dtype)
                    return tuple(ops.reg_fence(tuple(following))), state

                after: State = fold(first, stop, 1, one, (tuple(ring.seat(passed + first)), state))[1]
                return after

            return self.task.carry(each_chunk, work, place, state)

        if (pool := problem.pool) is None:
            state = advance(0, work.chunks, entry)
            when(is_wanted, lambda: place.store(state, last))
        else:

            def leg(carried: Any) -> tuple[Boolean, Any]:
                done, previous, state = carried
                stop = Stop(*previous).following(work, place.lane)
                turns, is_kept = stop.chunks - work.skipped // CHUNK, stop.slot != NO_SLOT
                state = advance(done, turns, state)
                stored = last.unless(is_kept, pool.kept.at(stop.slot, work.head))
                when(is_kept | is_wanted, lambda: place.store(state, stored))
                return is_kept, (turns, tuple(stop), state)

            persist(leg, (Int32(0), tuple(Stop.before(work)), entry))
        when(stint.hands_over, lambda: announce(Plan(problem).handed(self.share, warp), place.lane))

    def _entry_state(self, stint: Stint, place: Place, warp: Int32, slot: Int32, is_live: Boolean) -> State:
        problem, work, previous = self.problem, stint.work, stint.previous
        handed = Plan(problem).handed(self.share - 1, warp)
        when(stint.takes_over, lambda: spin(lambda: ops.ld_global(handed, sem="acquire")[0] != 0))
        handover = Workspace.of(self.rule, problem).handover(Int64(self.share - 1))
        ours = Stored(
            pick(stint.takes_over, handover, entry_address(self.rule, problem, previous, work.head))
        )
        stored = problem.initial.at(slot, work.head).unless(stint.takes_over | (previous != -1), ours)
        is_given = stint.takes_over | (previous >= 0) | (has_initial_state(problem, work.sequence) & is_live)
        state: State = either(is_given, lambda: place.load(stored), place.zeros, place.zeros())
        return state


def _zero_row(work: Work, size: int, thread: Int32, threads: int) -> None:
    """Write zeros for one head of a padded row, whose tokens reach to the next row's. `zero_padding` has the last."""
    problem, lanes = work.problem, size // 16
    count = (
        Plan(problem).segment(cutlass.min(work.sequence + 1, Int32(problem.sequences) - 1)).start - work.first
    )
    o = replace(work, count=count).cursor(problem.o, 16 * mod(thread, lanes))
    repeat(thread // lanes, count, threads // lanes, lambda token: ops.st_global(o.at(token), (0,) * 4))


def zero_padding(problem: Problem, tokens: Tokens, size: int, thread: Int32, threads: Int32) -> None:
    """Write zeros for the packed tokens that lie before the first sequence or after the last.

    `tokens` has `size` bytes a head. `thread` is one of the `threads` that share the job.
    """
    first, last = (Plan(problem).segment(index) for index in (0, problem.sequences - 1))
    pieces = Int32(problem.heads) * (size // 16)

    def clear(low: Int32, high: Int32) -> None:
        def one(token: Int32) -> None:
            def write(piece: Int32) -> None:
                within = piece // (size // 16) * tokens.head + 16 * mod(piece, size // 16)
                ops.st_global(tokens.address + token * tokens.token + within, (0,) * 4)

            repeat(mod(thread, 32), pieces, 32, write)

        repeat(low + thread // 32, high, threads // 32, one)

    for low, high in ((Int32(0), first.start), (last.start + last.length, Int32(problem.length))):
        when(low < high, partial(clear, low, high))
