"""A block's pass through its share of the work: some warps prepare chunks in turn, and four advance the state.

Both kinds go through the block's stints in the same order, and the ring never drains between two of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

import cula_core
from cula_core import ops
from cula_kernels.chunked.plan import BlockShare, Plan, Stint
from cula_kernels.chunked.pool import NO_SLOT, Stop, has_initial_state, is_pooled, slot_of
from cula_kernels.chunked.problem import CHUNK, Problem, Stored, Tokens, Work
from cula_kernels.chunked.ring import Ring, Stage
from cula_kernels.chunked.rule import ChunkRule, Job, Preparer, fill, uses_warpgroups
from cula_kernels.chunked.state import PerToken, Place, State
from cula_kernels.chunked.summary import Workspace, entry_address
from cula_kernels.device.flow import either, fold, persist, pick, repeat, spin, when
from cula_kernels.device.math import mod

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


def sweep_ring(rule: ChunkRule, *, halved: bool = False) -> Ring:
    """Eight warps prepare where they can give registers to those that hold the state, and four elsewhere."""
    shape = rule.shape
    if uses_warpgroups(rule) and rule.costs.prefers_warpgroups and not halved:
        holders = shape.value_size // 16
        return Ring(shape, holders, 8, 11, registers=(152, 104) if holders > 4 else None, panels=True)
    trades = cula_core.supports("setmaxnreg", action="inc", count=216, arch=cula_core.current_arch())
    ring = Ring.fitting(shape, 4, 8 if trades else 4)
    return replace(ring, registers=(216, 144)) if ring.preparers > 4 else ring


class Sweep:
    """The kernel that writes the outputs and the final states."""

    def __init__(
        self, rule: ChunkRule, task: Task, problem: Problem, block: Int32, *, halved: bool = False
    ) -> None:
        self.rule, self.task, self.problem, self.block = rule, task, problem, block
        self.shape, self.ring = rule.shape, sweep_ring(rule, halved=halved)
        self.warp, self.lane = self.ring.start()

    def run(self, scale: Float32, constant: Float32) -> None:
        self.ring.divide(self.warp, lambda: self._prepare(scale, constant), self._hold)

    def _prepare(self, scale: Float32, constant: Float32) -> None:
        ring, own = self.ring, self.warp - self.ring.holders
        share = BlockShare(self.problem, self.block)

        def stint(index: Int32, passed: Int32) -> Int32:
            work = share.stint(index).work
            if self.problem.pool is not None:
                when(
                    work.length == 0,
                    lambda: _zero_row(
                        work, 2 * self.shape.value_size, 32 * own + self.lane, 32 * ring.preparers
                    ),
                )
            job, first = (
                Job(work, self.lane, ring.system(own), scale, constant, queries=True),
                mod(own - passed, ring.preparers),
            )

            def prepare_own() -> None:
                preparer = self.task.preparer(job)

                def one(turn: Int32) -> None:
                    loaded = preparer.load(chunk := work.chunk(turn))
                    stage = ring.await_empty(passed + turn, self.lane)
                    fill(self.shape, work, preparer, loaded, stage, chunk, work.chunk(turn + ring.preparers))
                    ring.show_tiles()
                    ring.mark_filled(passed + turn)

                repeat(first, work.chunks, ring.preparers, one)

            when(first < work.chunks, prepare_own)
            return passed + work.chunks

        fold(0, share.stints, 1, stint, Int32(0))
        threads = 32 * ring.preparers
        self.task.clear(
            self.problem, self.block * threads + 32 * own + self.lane, Int32(self.problem.blocks) * threads
        )

    def _hold(self) -> None:
        bands = self.shape.value_size // (16 * self.ring.holders)
        share = BlockShare(self.problem, self.block)
        place = Place(self.shape, bands, self.lane, (8 * self.warp + self.lane // 4) * 2 * bands)

        def stint(index: Int32, passed: Int32) -> Int32:
            own = share.stint(index)
            self._carry(own, place, passed)
            return passed + own.work.chunks

        fold(0, share.stints, 1, stint, Int32(0))

    def _carry(self, stint: Stint, place: Place, passed: Int32) -> None:
        """Take a state through a stint, which follows `passed` turns of the ring."""
        problem, work, ring = self.problem, stint.work, self.ring
        slot = slot_of(problem, work.sequence)
        is_live = (work.length > 0) | ~Boolean(is_pooled(problem))
        entry = self._entry_state(stint, place, slot, is_live)
        handover = Stored(Workspace.of(self.rule, problem).handover(Int64(self.block)))
        last = problem.final.at(slot, work.head).unless(stint.hands_over, handover)
        is_wanted = stint.hands_over | (stint.is_last & (problem.final.address != 0) & is_live)

        def advance(first: Any, stop: Int32, state: State) -> State:
            def each_chunk(step: Step, dtype: type[Numeric]) -> State:
                o = work.cursor(problem.o, 2 * place.first)

                def one(turn: Int32, state: State) -> State:
                    chunk = work.chunk(turn)
                    state, outputs = step(chunk, ring.await_filled(passed + turn, self.lane), state)
                    ring.mark_empty(passed + turn)
                    place.store_outputs(o, chunk, outputs, dtype)
                    return state

                after: State = fold(first, stop, 1, one, state)
                return after

            return self.task.carry(each_chunk, work, place, state)

        if (pool := problem.pool) is None:
            state = advance(0, work.chunks, entry)
            when(is_wanted, lambda: place.store(state, last))
        else:

            def leg(carried: Any) -> tuple[Boolean, Any]:
                done, previous, state = carried
                stop = Stop(*previous).following(work, self.lane)
                turns, is_kept = stop.chunks - work.skipped // CHUNK, stop.slot != NO_SLOT
                state = advance(done, turns, state)
                stored = last.unless(is_kept, pool.kept.at(stop.slot, work.head))
                when(is_kept | is_wanted, lambda: place.store(state, stored))
                return is_kept, (turns, tuple(stop), state)

            persist(leg, (Int32(0), tuple(Stop.before(work)), entry))
        when(stint.hands_over, self._announce)

    def _entry_state(self, stint: Stint, place: Place, slot: Int32, is_live: Boolean) -> State:
        problem, work, previous = self.problem, stint.work, stint.previous
        handed = Plan(problem).handed(self.block - 1, self.warp)
        when(stint.takes_over, lambda: spin(lambda: ops.ld_global(handed, sem="acquire")[0] != 0))
        handover = Workspace.of(self.rule, problem).handover(Int64(self.block - 1))
        ours = Stored(
            pick(stint.takes_over, handover, entry_address(self.rule, problem, previous, work.head))
        )
        stored = problem.initial.at(slot, work.head).unless(stint.takes_over | (previous != -1), ours)
        is_given = stint.takes_over | (previous >= 0) | (has_initial_state(problem, work.sequence) & is_live)
        state: State = either(is_given, lambda: place.load(stored), place.zeros, place.zeros())
        return state

    def _announce(self) -> None:
        ops.fence()
        cute.arch.sync_warp()
        handed = Plan(self.problem).handed(self.block, self.warp)
        when(self.lane == 0, lambda: ops.st_global(handed, Int32(1), sem="release"))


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
