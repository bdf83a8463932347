"""Finds the state at which each segment of a long sequence starts, so that the sweep can run them side by side.

A segment takes the state S before it to `S M + E`. Its *summary* is E and M, and needs no other segment's. `chain` then
applies a sequence's summaries in turn.

A block summarises a segment from its last chunk back. Once every entry of the M of the chunks behind it is below 2^-48,
all earlier history adds less than 2^-41 of its own norm to the state. The block then stops, and stores no M.
That test is on what the call's inputs really gave, and assumes nothing of the gate.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Final

import cutlass
from cutlass import BFloat16, Boolean, Float32, Int32, Int64

from cula_core import ops
from cula_kernels.chunked.plan import LASTING, Plan, announce, last_where
from cula_kernels.chunked.problem import LARGEST, Problem, Work, await_copies
from cula_kernels.chunked.ring import Ring, Stage, can_trade_registers
from cula_kernels.chunked.rule import Job, Retracer, fill, suits_warpgroups
from cula_kernels.chunked.state import Place, State, update_state
from cula_kernels.chunked.turns import Finish, take_turns
from cula_kernels.chunked.workspace import Record, Workspace
from cula_kernels.device.flow import branch, doze, persist, pick, when
from cula_kernels.device.math import ceil_div, magnitude, mod, narrow, widen
from cula_kernels.device.ptxas import fresh_lane, seldom_else
from cula_kernels.device.tiles import Fragment, Tile, multiply, position, zeros

_VANISHED: Final = 48
"""The bits by which M has to shrink."""


def summary_ring(rule: Retracer) -> Ring:
    """Each holding warp has 16 rows of `M^T` and of `E^T`, which leaves the registers for four preparers."""
    shape, holders = rule.shape, rule.shape.key_size // 16
    if suits_warpgroups(shape):
        return Ring(shape, holders, 4, 6, registers=(200, 104) if holders > 4 else None, by_warpgroups=True)
    ring = Ring.fitting(shape, holders, 4)
    if holders == 6 and shape.value_size > 128 and can_trade_registers():
        return replace(ring, registers=(200, 104), spare=2)
    return replace(ring, registers=(192, 120)) if holders == 8 and can_trade_registers() else ring


def summarise(
    rule: Retracer, problem: Problem, block: Int32, scale: Float32, constant: Float32, *, queries: bool
) -> None:
    plan, index, head = Plan(problem), block // Int32(problem.heads), mod(block, problem.heads)
    summarised, chains = ops.ld_global(plan.tables.counts.summarised, num=2)

    def finish(lane: Int32, vanished: Boolean) -> None:
        own = last_where(chains, lambda each: plan.chain(each).first <= index)
        announce(plan.finished(own, head), lane, pick(vanished, Int32(1), 1 + LASTING))

    def run() -> None:
        segment = plan.summarised(index)
        work = segment.work(problem, head).turns(segment.first, segment.chunks)
        record = partial(Record, rule, Workspace.of(rule, problem).summary(Int64(block)))
        summarise_work(rule, work, record, scale, constant, queries=queries, then=finish)

    when(index < summarised, run)


def summarise_work(
    rule: Retracer,
    work: Work,
    record: Callable[[Int32, Int32], Any],
    scale: Float32,
    constant: Float32,
    *,
    queries: bool,
    then: Callable[[Int32, Boolean], None] = lambda *_: None,
) -> None:
    """`record(warp, lane)` stores a warp's part of the summary, as a `Record` does. `then(lane, vanished)` follows."""

    def prepare(ring: Ring, warp: Int32, lane: Int32) -> None:
        job = Job(work, lane, ring.system(warp), scale, constant, queries)
        when(warp < work.chunks, lambda: _prepare(rule, ring, job, warp))

    def hold(ring: Ring, warp: Int32, lane: Int32) -> None:
        """A rule whose transition is a matrix is told the direction while it is traced."""

        def retrace(reverse: Any) -> None:
            directed = replace(work, problem=work.problem._replace(reverse=reverse))
            vanished, transition, added = _retrace(rule, ring, directed, warp, lane)
            own = record(warp, fresh := fresh_lane())
            for block, square in enumerate(added):
                own.store_state(block, square)
            own.store_transition(transition[0], ~vanished)
            then(fresh, vanished)

        if isinstance(reverse := work.problem.reverse, int) or not rule.mixes_channels:
            retrace(reverse)
        else:
            branch(reverse == 0, partial(retrace, 0), partial(retrace, 1))

    ring = summary_ring(rule)
    ring.quorum().open()
    ring.divide(prepare, hold)


def _prepare(rule: Retracer, ring: Ring, job: Job, first: Int32) -> None:
    """Until the holders have stopped. They then empty no more stages, so a preparer cannot sleep on one."""
    work, preparer, quorum = job.work, rule.preparer(job), ring.quorum()

    def one(turn: Int32) -> tuple[Boolean, Int32]:
        back, seat = work.chunks - 1 - turn, ring.vacancy(turn)
        loaded, following = preparer.load(chunk := work.chunk(back)), work.chunk(back - ring.preparers)
        doze(lambda: ops.mbarrier_test_wait(seat.barrier, seat.parity) | quorum.has_stopped())
        goes_on = ops.vote(~quorum.has_stopped(), mode="all")

        def prepare() -> None:
            fill(ring.values, work, preparer, loaded, ring.stage(seat.stage, job.lane), chunk, following)
            ring.mark_filled(turn)

        when(goes_on, prepare)
        return goes_on & (back >= ring.preparers), turn + ring.preparers

    persist(one, first)
    ops.cp_async_commit_group()
    await_copies()


def _retrace(rule: Retracer, ring: Ring, work: Work, warp: Int32, lane: Int32) -> tuple[Boolean, State, Any]:
    """Whether M has vanished, and the warp's rows of `M^T` and of `E^T`."""
    shape = rule.shape
    place = Place(shape, 1, lane, 16 * warp)

    def add_values(added: Any, left: Fragment, tile: Tile) -> Any:
        if shape.dtype is BFloat16:
            return update_state((added,), None, ([left], tile))[0]
        return tuple(
            multiply(left, narrow(widen(tile.right(i), shape.dtype)), each) for i, each in enumerate(added)
        )

    def start(turn: Int32, stage: Stage, exact: bool, carried: Any) -> Finish:
        due, transition, added = carried
        ring.show_tiles()
        steps = rule.exact if exact and rule.exact else rule
        transition, weights = steps.retrace(work, place, stage, transition)
        added = add_values(added, narrow(weights), stage.values)

        def finish(release: Callable[[], None]) -> Any:
            after = ring.settled((*transition, added))
            release()

            def look(zero: Int32) -> Int32:
                return _next_look(turn + 1, ring.quorum().largest(warp, fresh_lane(), _size(after[:1], zero)))

            return seldom_else(turn + 1 == due, look, due), after[:1], after[1]

        return finish

    identity: State = (((Float32(1),),),)
    if rule.mixes_channels:
        places = [position(lane, e) for e in range(8)]
        blocks = range(shape.key_size // 16)
        identity = (
            tuple(tuple(pick((warp == b) & (i == j), Float32(1), 0) for i, j in places) for b in blocks),
        )
    first = Int32(2), identity, (zeros(),) * (shape.value_size // 16)
    due, transition, added = take_turns(
        ring,
        lane,
        (Int32(0), work.chunks),
        start,
        first,
        may_be_exact=bool(rule.exact),
        is_done=lambda carried: carried[0] == 0,
    )
    ring.quorum().stop()
    return due == 0, transition, added


def _size(transition: State, zero: Int32) -> Int32:
    """The bits of the lane's largest entry. They order as the entries do, and a NaN ranks above all."""
    entries = [x for square in transition[0] for x in square]
    largest = reduce(
        lambda most, x: ops.fmax(most, magnitude(x), nan=True), entries, ops.bitcast(zero, Float32)
    )
    return ops.bitcast(largest, Int32) & LARGEST


def _next_look(turns: Int32, size: Int32) -> Int32:
    """After how many turns in all to look at M again, or 0 if it has vanished.

    A look holds the warps up, so the next is when M would vanish at its rate so far. Gates change, so that has a limit.
    """
    lost = 126 - (size >> 23)
    expected = ceil_div(turns * _VANISHED, cutlass.max(lost, 1))
    return pick(lost >= _VANISHED, Int32(0), cutlass.min(expected, turns + cutlass.min(3 * turns, 32)))
