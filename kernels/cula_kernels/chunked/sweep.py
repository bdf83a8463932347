"""A block's pass through its share of the work: some warps prepare chunks in turn, and four advance the state.

Both kinds go through the block's stints in the same order, and the ring never drains between two of them.

PYTEST_DONT_REWRITE: with other asserts, its kernels would not be those in the disk cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, Protocol

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.pair import STAGES, EitherRing, SharedRing, SplitRing
from cula_kernels.chunked.plan import Plan, announce, draw
from cula_kernels.chunked.pool import NO_SLOT, Leg, each_leg, has_initial_state, is_pooled, slot_of
from cula_kernels.chunked.problem import Problem, Stored, Tokens, Work
from cula_kernels.chunked.relay import Relay, is_relay
from cula_kernels.chunked.ring import Ring, Stage, can_trade_registers
from cula_kernels.chunked.rule import ChunkRule, Job, Preparer, fill, suits_warpgroups
from cula_kernels.chunked.state import PerToken, Place, State
from cula_kernels.chunked.stints import Stint, each_stint, is_direct, list_sequences, segment_of
from cula_kernels.chunked.turns import Finish, take_turns
from cula_kernels.chunked.workspace import Workspace, entry_address
from cula_kernels.device.flow import branch, either, fold, pick, repeat, spin, when
from cula_kernels.device.math import mod
from cula_kernels.device.overlap import await_previous
from cula_kernels.device.warpgroup import has_warpgroups

_SETTLED: Final = 32
"""From this turn on, a block that is alone prefetches. Before it, or in a pair, that only delayed an H100's loads."""

Step = Callable[[Int32, Stage, State, bool], tuple[State, PerToken]]
"""From a chunk, its stage, the state and whether the stage is exact, to the next state and the outputs."""
EachChunk = Callable[[Step, type[Numeric], State], State]
"""Takes a state through some work by that step, and writes the outputs in that dtype."""


class Task(Protocol):
    """What a sweep does with its chunks. `Forward` runs a rule, and a backward pass brings a task of its own."""

    def preparer(self, job: Job) -> Preparer: ...

    def carry(self, each_chunk: EachChunk, work: Work, place: Place, state: State) -> State:
        """The state after `work`, by way of `each_chunk`."""

    def clear(self, problem: Problem, thread: Int32, threads: Int32) -> None:
        """Call `zero_padding` on each tensor of results."""


@dataclass(frozen=True)
class Forward:
    rule: ChunkRule

    def preparer(self, job: Job) -> Preparer:
        return self.rule.preparer(job)

    def carry(self, each_chunk: EachChunk, work: Work, place: Place, state: State) -> State:
        def step(_: Int32, stage: Stage, state: State, exact: bool) -> tuple[State, PerToken]:
            return (self.rule.exact if exact and self.rule.exact else self.rule).step(place, stage, state)

        return each_chunk(step, self.rule.shape.dtype, state)

    def clear(self, problem: Problem, thread: Int32, threads: Int32) -> None:
        zero_padding(problem, problem.o, 2 * self.rule.shape.value_size, thread, threads)


def sweep_rings(rule: ChunkRule) -> list[Ring]:
    """The ring of a block alone, and then that of a pair if the plan may choose one. The first has all the warps."""
    shape, alone = rule.shape, _ring_alone(rule)
    if not (rule.costs.pair and has_warpgroups() and shape.suits_pairs):
        return [alone]
    if rule.costs.prepares_little:
        return [alone, SplitRing(shape, 4, 8, STAGES, (200, 104))]
    assert alone.registers
    return [
        alone,
        SharedRing(
            shape, 4, 8, STAGES, (200, alone.registers[1]), by_warpgroups=True, guests=rule.costs.guests
        ),
    ]


def _ring_alone(rule: ChunkRule) -> Ring:
    """Eight warps prepare where they can give registers to those that hold the state, and four elsewhere."""
    shape = rule.shape
    if shape.value_size > 128:
        return Ring(shape, shape.value_size // 16, 4, 7, by_warpgroups=has_warpgroups())
    if suits_warpgroups(shape) and rule.costs.prefers_warpgroups:
        holders = shape.value_size // 16
        if rule.costs.prepares_little:  # with more chunks in flight, an H100's memory delivered 7% less
            return Ring(shape, holders, 4, 5, by_warpgroups=True)
        return Ring(shape, holders, 8, 11, (152, 104) if holders > 4 else None, by_warpgroups=True)
    ring = Ring.fitting(shape, 4, 8 if can_trade_registers() else 4)
    return replace(ring, registers=(232, 136)) if ring.preparers > 4 else ring


def sweep(rule: ChunkRule, task: Task, problem: Problem, scale: Float32, constant: Float32) -> None:
    """The kernel that writes the outputs and the final states.

    A block draws two tickets at once, a byte each: one among all blocks, and one among those of its rank in a pair.
    """
    plan, block = Plan(problem), cute.arch.block_idx()[0]
    shift = 8 + 8 * (block & 1)
    direct = block | block >> 1 << shift, Boolean(True)
    tickets, is_paired = either(
        is_direct(problem),
        lambda: direct,
        lambda: (draw(plan.tickets.sweep, 1 + (Int32(1) << shift)), plan.is_paired()),
        direct,
    )
    list_sequences(problem)

    def run(ring: Any) -> None:
        ring.post(pick(ring.blocks > 1, tickets >> shift, tickets) & 0xFF)
        ring.divide(partial(work, _Sweep.prepare), partial(work, _Sweep.hold))

    def work(role: Callable[..., None], ring: Any, warp: Int32, lane: Int32) -> None:
        role(_Sweep(rule, task, problem, ring, ring.ticket(), scale, constant), warp, lane)

    alone, *others = sweep_rings(rule)
    if not others:
        run(alone)
    elif isinstance(paired := others[0], SharedRing):
        run(EitherRing(alone, paired, is_paired))
    else:
        branch(is_paired, partial(run, paired), partial(run, alone))
    Relay(problem).finish()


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

    def prepare(self, warp: Int32, lane: Int32) -> None:
        problem, ring, relay = self.problem, self.ring, Relay(self.problem)
        (own, stride), threads = ring.rotation(warp), 32 * ring.preparers
        thread = ring.rank * threads + 32 * warp + lane
        # The first chunk is ready sooner if the others do not all start with it.
        when(is_direct(problem), lambda: ops.nanosleep(500 * warp))

        def prepare(work: Work, passed: Int32) -> Int32:
            first = (own - passed) & (stride - 1)  # a power of two

            def prepare_own() -> None:
                preparer = self.task.preparer(
                    Job(work, lane, ring.system(warp), self.scale, self.constant, queries=True)
                )

                def one(turn: Int32, known: Int32) -> Int32:
                    known = relay.await_inputs(work, turn, lane, known)
                    loaded = preparer.load(chunk := work.chunk(turn))
                    stage = ring.await_stage(ring.vacancy(passed + turn), lane)
                    following = pick((ring.blocks == 1) & (turn >= _SETTLED), work.chunk(turn + stride), -1)
                    fill(ring.values, work, preparer, loaded, stage, chunk, following)
                    ring.hand_on(passed + turn, lane)
                    relay.report(work, turn, lane)
                    return known

                fold(first, work.chunks, stride, one, Int32(0))

            when(first < work.chunks, prepare_own)
            return passed + work.chunks

        def take(find: Callable[[], Stint], passed: Int32) -> Int32:
            work = find().work
            if problem.pool is None:
                return prepare(work, passed)
            size = 2 * self.rule.shape.value_size
            when(work.length == 0, lambda: _zero_row(work, size, thread, ring.blocks * threads))
            return each_leg(
                lambda: find().work,
                lane,
                lambda leg, passed: prepare(leg.work, passed),
                passed,
                every_stop=False,
            )

        each_stint(problem, self.share, take, Int32(0))
        self.task.clear(problem, self.share * ring.blocks * threads + thread, Int32(problem.blocks) * threads)

    def hold(self, warp: Int32, lane: Int32) -> None:
        ring = self.ring
        when(~Boolean(is_relay(self.problem)), await_previous)
        bands = ring.shape.value_size // (16 * ring.blocks * ring.holders)
        warp += ring.rank * ring.holders
        place = Place(ring.shape, bands, lane, (8 * warp + lane // 4) * 2 * bands, is_roomy=ring.holders == 4)
        each_stint(self.problem, self.share, partial(self._carry, place, warp), Int32(0))

    def _carry(self, place: Place, warp: Int32, find: Callable[[], Stint], passed: Int32) -> Int32:
        """Take a state through a stint, which follows `passed` turns of the ring. Returns those passed by its end."""
        stint = find()
        state = self._entry_state(stint, place, warp)
        if self.problem.pool is None:
            last, is_wanted = self._exit(stint)
            state = self._advance(stint.work, place, passed, state)
            when(is_wanted, lambda: place.store(state, last))
            passed += stint.work.chunks
        else:
            take = partial(self._take_leg, place, find)
            passed, _ = each_leg(lambda: find().work, place.lane, take, (passed, state), every_stop=True)
        when(stint.hands_over, lambda: announce(Plan(self.problem).handed(self.share, warp), place.lane))
        return passed

    def _take_leg(self, place: Place, find: Callable[[], Stint], leg: Leg, carried: Any) -> Any:
        (passed, state), pool, is_kept = carried, self.problem.pool, leg.slot != NO_SLOT
        assert pool is not None

        def spare() -> Stored:
            return Stored(Workspace.of(self.rule, self.problem).spare(Int64(self.share)))

        last, is_wanted = self._exit(find())
        stored = last.unless(is_kept, pool.kept.at(leg.slot, leg.work.head)).unless(leg.sets_aside, spare())
        state = self._advance(leg.work, place, passed, state, is_silent=leg.is_detour)
        when(is_kept | is_wanted, lambda: place.store(state, stored))
        return passed + leg.work.chunks, either(
            leg.is_detour, lambda: place.load(spare()), lambda: state, state
        )

    def _advance(
        self, work: Work, place: Place, passed: Int32, state: State, is_silent: Any = False
    ) -> State:
        """The state after `work`. Unless it `is_silent`, its outputs are written."""

        def each_chunk(step: Step, dtype: type[Numeric], state: State) -> State:
            o = work.cursor(self.problem.o, 2 * place.first)
            o = replace(o, last=pick(is_silent, Int32(-1), o.last))

            def start(turn: Int32, stage: Stage, exact: bool, state: State) -> Finish:
                after, outputs = step(chunk := work.chunk(turn), stage, state, exact)

                store = partial(place.store_outputs, o, chunk, outputs, dtype)

                def finish(release: Callable[[], None]) -> State:
                    if exact or not self.ring.by_warpgroups:
                        release()
                        store()
                        return after
                    store()  # while the tensor cores work
                    state: State = self.ring.settled(after)
                    release()
                    return state

                return finish

            turns = passed, work.chunks
            last: State = take_turns(
                self.ring, place.lane, turns, start, state, may_be_exact=bool(self.rule.exact)
            )
            return last

        return self.task.carry(each_chunk, work, place, state)

    def _exit(self, stint: Stint) -> tuple[Stored, Boolean]:
        """Where the state goes after a stint, and whether it does."""
        problem, work = self.problem, stint.work
        handover = Stored(Workspace.of(self.rule, problem).handover(Int64(self.share)))
        final = problem.final.at(slot_of(problem, work.sequence), work.head)
        is_final = stint.is_last & (problem.final.address != 0) & _is_live(work)
        return final.unless(stint.hands_over, handover), stint.hands_over | is_final

    def _entry_state(self, stint: Stint, place: Place, warp: Int32) -> State:
        problem, work, previous, before = self.problem, stint.work, stint.previous, self.share - 1
        handed, slot = Plan(problem).handed(before, warp), slot_of(problem, work.sequence)
        when(stint.takes_over, lambda: spin(lambda: ops.ld_global(handed, sem="acquire")[0] != 0))
        handover = Workspace.of(self.rule, problem).handover(Int64(before))
        ours = Stored(
            pick(stint.takes_over, handover, entry_address(self.rule, problem, previous, work.head))
        )
        stored = problem.initial.at(slot, work.head).unless(stint.takes_over | (previous != -1), ours)
        is_given = (
            stint.takes_over | (previous >= 0) | (has_initial_state(problem, work.sequence) & _is_live(work))
        )
        state: State = either(is_given, lambda: place.load(stored), place.zeros, place.zeros())
        return state


def _is_live(work: Work) -> Boolean:
    """On a pool, a sequence with no tokens touches no state."""
    return (work.length > 0) | ~Boolean(is_pooled(work.problem))


def _zero_row(work: Work, size: int, thread: Int32, threads: Int32 | int) -> None:
    """Write zeros for one head of a padded row, whose tokens reach to the next row's. `zero_padding` has the last."""
    problem, lanes = work.problem, size // 16
    count = (
        segment_of(problem, cutlass.min(work.sequence + 1, Int32(problem.sequences) - 1)).start - work.first
    )
    o = replace(work, count=count).cursor(problem.o, 16 * mod(thread, lanes))
    repeat(thread // lanes, count, threads // lanes, lambda token: ops.st_global(o.at(token), (0,) * 4))


def zero_padding(problem: Problem, tokens: Tokens, size: int, thread: Int32, threads: Int32) -> None:
    """Write zeros for the packed tokens that lie before the first sequence or after the last.

    `tokens` has `size` bytes a head. `thread` is one of the `threads` that share the job.
    """
    first, last = (segment_of(problem, index) for index in (0, problem.sequences - 1))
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
