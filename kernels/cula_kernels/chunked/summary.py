"""Finds the state at which each segment of a long sequence starts, so that the sweep can run them side by side.

A segment takes the state S before it to `S M + E`. Its *summary* is E and M, and needs no other segment's. `chain` then
applies a sequence's summaries in turn.

A block summarises a segment from its last chunk back. Once every entry of the M of the chunks behind it is below 2^-48,
all earlier history adds less than 2^-41 of its own norm to the state. The block then stops, and stores an M of zero.
That test is on what the call's inputs really gave, and assumes nothing of the gate.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Final

from cutlass import BFloat16, Boolean, Float32, Int32, Int64

from cula_core import ops
from cula_kernels.chunked.plan import LASTING, Plan, announce, last_where
from cula_kernels.chunked.problem import Problem, Work
from cula_kernels.chunked.ring import Kind, Ring, Stage, can_trade_registers
from cula_kernels.chunked.rule import Job, Retracer, fill, uses_warpgroups
from cula_kernels.chunked.state import Place, State, update_state
from cula_kernels.chunked.turns import Finish, take_turns
from cula_kernels.chunked.workspace import Record, Workspace
from cula_kernels.device.flow import branch, either, persist, pick, when
from cula_kernels.device.math import magnitude, mod, narrow, widen
from cula_kernels.device.ptxas import seldom_else
from cula_kernels.device.tiles import Fragment, Tile, multiply, position, zeros

_VANISHED: Final = 2.0**-48


def summary_ring(rule: Retracer) -> Ring:
    """Each holding warp has 16 rows of `M^T` and of `E^T`, which leaves the registers for four preparers."""
    shape, holders = rule.shape, rule.shape.key_size // 16
    if uses_warpgroups(rule):
        return Ring(shape, holders, 4, 6, registers=(200, 104) if holders > 4 else None, by_warpgroups=True)
    ring = Ring.fitting(shape, holders, 4)
    if holders == 6 and shape.value_size > 128 and rule.is_lean and can_trade_registers():
        return replace(ring, registers=(200, 104), spare=2)
    return replace(ring, registers=(192, 120)) if holders == 8 and can_trade_registers() else ring


def summarise(
    rule: Retracer, problem: Problem, block: Int32, scale: Float32, constant: Float32, *, queries: bool
) -> None:
    plan, index, head = Plan(problem), block // Int32(problem.heads), mod(block, problem.heads)
    summarised, chains = ops.ld_global(plan.tables.counts.summarised, num=2)

    def finish(lane: Int32, vanished: Int32) -> None:
        own = last_where(chains, lambda each: plan.chain(each).first <= index)
        announce(plan.finished(own, head), lane, pick(vanished == 0, Int32(1 + LASTING), 1))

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
    then: Callable[[Int32, Int32], None] = lambda *_: None,
) -> None:
    """`record(warp, lane)` stores a warp's part of the summary, as a `Record` does. `then(lane, vanished)` follows."""

    def prepare(ring: Ring, warp: Int32, lane: Int32) -> None:
        job = Job(work, lane, ring.system(warp), scale, constant, queries)
        when(warp < work.chunks, lambda: _prepare(rule, ring, job, warp))

    def hold(ring: Ring, warp: Int32, lane: Int32) -> None:
        """A rule whose transition is a matrix is told the direction while it is traced."""

        def retrace(reverse: Any) -> None:
            directed = replace(work, problem=work.problem._replace(reverse=reverse))
            then(lane, _retrace(rule, ring, directed, record(warp, lane)))

        if isinstance(reverse := work.problem.reverse, int) or not rule.mixes_channels:
            retrace(reverse)
        else:
            branch(reverse == 0, partial(retrace, 0), partial(retrace, 1))

    summary_ring(rule).divide(prepare, hold)


def _prepare(rule: Retracer, ring: Ring, job: Job, first: Int32) -> None:
    """Each holding warp leaves its vote in the stages that it has emptied. When all agree, a stage says stop."""
    work, preparer = job.work, rule.preparer(job)

    def one(turn: Int32) -> tuple[Boolean, Int32]:
        back = work.chunks - 1 - turn
        loaded, following = preparer.load(chunk := work.chunk(back)), work.chunk(back - ring.preparers)
        stage = ring.await_stage(ring.vacancy(turn), job.lane)

        def count_votes() -> Int32:
            votes = [x for i in range(0, ring.holders, 4) for x in ops.ld_shared(stage.votes[i], num=4)]
            return reduce(lambda a, b: a & b, votes[: ring.holders])

        goes_on = either(turn >= ring.stages, count_votes, lambda: Int32(0), Int32(0)) == 0
        stage.mark(pick(goes_on, Int32(Kind.ROUNDED), Kind.STOP))
        when(goes_on, lambda: fill(ring.values, work, preparer, loaded, stage, chunk, following))
        ring.mark_filled(turn)
        return goes_on & (back >= ring.preparers), turn + ring.preparers

    persist(one, first)


def _retrace(rule: Retracer, ring: Ring, work: Work, record: Record) -> Int32:
    """Returns whether the warp's rows of M have vanished."""
    shape, warp, lane = rule.shape, record.warp, record.lane
    place = Place(shape, 1, lane, 16 * warp)

    def add_values(added: Any, left: Fragment, tile: Tile) -> Any:
        if shape.dtype is BFloat16:
            return update_state((added,), None, ([left], tile))[0]
        return tuple(
            multiply(left, narrow(widen(tile.right(i), shape.dtype)), each) for i, each in enumerate(added)
        )

    def start(turn: Int32, stage: Stage, exact: bool, carried: Any) -> Finish:
        vanished, transition, added = carried
        ring.show_tiles()
        steps = rule.exact if exact and rule.exact else rule
        transition, weights = steps.retrace(work, place, stage, transition)
        added = add_values(added, narrow(weights), stage.values)

        def finish(release: Callable[[], None]) -> Any:
            after = ring.settled((*transition, added))
            # History that goes at all mostly goes soon.
            is_due = turn & pick(turn < 32, Int32(1), 15) == 1
            vote = seldom_else(is_due, lambda zero: vanished | _has_vanished(after[:1], zero), vanished)
            when(lane == 0, lambda: ops.st_shared(stage.votes[warp], vote))
            release()
            return vote, after[:1], after[1]

        return finish

    identity: State = (((Float32(1),),),)
    if rule.mixes_channels:
        places = [position(lane, e) for e in range(8)]
        blocks = range(shape.key_size // 16)
        identity = (
            tuple(tuple(pick((warp == b) & (i == j), Float32(1), 0) for i, j in places) for b in blocks),
        )
    first = Int32(0), identity, (zeros(),) * (shape.value_size // 16)
    kinds = {Kind.STOP, Kind.EXACT} if rule.exact else {Kind.STOP}
    vanished, transition, added = take_turns(ring, lane, (Int32(0), work.chunks), start, first, kinds)
    for block, square in enumerate(added):
        record.store_state(block, square)
    record.store_transition([tuple(pick(vanished == 0, x, 0) for x in square) for square in transition[0]])
    return Int32(vanished)


def _has_vanished(transition: State, zero: Int32) -> Int32:
    entries = [x for square in transition[0] for x in square]
    largest = reduce(
        lambda most, x: ops.fmax(most, magnitude(x), nan=True), entries, ops.bitcast(zero, Float32)
    )
    return pick(ops.vote(largest < _VANISHED, mode="all"), Int32(1), 0)
