"""Finds the state at which each segment of a long sequence starts, so that the sweep can run them side by side.

A segment takes the state S before it to `S M + E`. Its *summary* is E and M, and needs no other segment's. `chain` then
applies a sequence's summaries in turn, and puts the state after each segment in the place of its E.

A block summarises a segment from its last chunk back. Once every entry of the M of the chunks behind it is below 2^-48,
all earlier history adds less than 2^-41 of its own norm to the state. The block then stops, and stores an M of zero.
That test is on what the call's inputs really gave, and assumes nothing of the gate.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Final

import cutlass
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Numeric, Uint32, cute

from cula_core import ops
from cula_kernels.chunked.plan import Plan
from cula_kernels.chunked.pool import has_initial_state, slot_of
from cula_kernels.chunked.problem import Integer, Problem, Shape, Work, load_number
from cula_kernels.chunked.ring import Ring
from cula_kernels.chunked.rule import Job, Retracer, fill, uses_warpgroups
from cula_kernels.chunked.state import Place, State, update_state
from cula_kernels.device.flow import branch, either, fold, persist, pick, when
from cula_kernels.device.math import magnitude, mod, narrow, plus, remainder, widen
from cula_kernels.device.ptxas import seldom_else
from cula_kernels.device.shared import Array, dynamic_shared
from cula_kernels.device.tiles import Fragment, Square, Tile, multiply, position, zeros

_VANISHED: Final = 2.0**-48


@dataclass(frozen=True)
class Workspace:
    """A launch's scratch memory: a state for each block to hand over, the summaries, and a state for each chain.

    A summary is E in fp32, stored `[K, V]`. Then comes M as an fp32, or `M^T` as left fragments, each the sum of two
    terms in bf16. A chain's state is a copy of its initial one, which the sweep may overwrite before it has read it.
    """

    rule: Retracer
    address: Integer
    blocks: Integer
    summaries: Integer

    @classmethod
    def of(cls, rule: Retracer, problem: Problem) -> "Workspace":
        return cls(rule, problem.workspace, problem.blocks, problem.summaries)

    def handover(self, block: Integer) -> Integer:
        return self.address + block * self.rule.shape.state_bytes

    def summary(self, index: Integer) -> Integer:
        shape = self.rule.shape
        size = shape.state_bytes + (4 * shape.key_size**2 if self.rule.mixes_channels else 256)
        return self.handover(self.blocks) + index * size

    def initial(self, index: Integer) -> Integer:
        """There are fewer of them than blocks."""
        return self.summary(self.summaries) + index * self.rule.shape.state_bytes


def entry_address(rule: Retracer, problem: Problem, previous: Int32, head: Int32) -> Int64:
    """Where `chain` leaves the state at which a segment starts, given its `Segment.previous`."""
    workspace, index = (
        Workspace.of(rule, problem),
        pick(previous < 0, -2 - previous, previous) * problem.heads + head,
    )
    return pick(previous < 0, workspace.initial(index), workspace.summary(index))


def summary_ring(rule: Retracer) -> Ring:
    """Each holding warp has 16 rows of `M^T` and of `E^T`, which leaves the registers for four preparers."""
    shape, holders = rule.shape, rule.shape.key_size // 16
    if uses_warpgroups(rule):
        return Ring(shape, holders, 4, 6, registers=(200, 104) if holders > 4 else None, panels=True)
    return Ring.fitting(shape, holders, 4)


def summarise(
    rule: Retracer, problem: Problem, block: Int32, scale: Float32, constant: Float32, *, queries: bool
) -> None:
    plan, index, head = Plan(problem), block // Int32(problem.heads), mod(block, problem.heads)

    def run() -> None:
        segment = plan.summarised(index)
        work = segment.work(problem, head).turns(segment.first, segment.chunks)
        record = partial(_Record, rule, Workspace.of(rule, problem).summary(Int64(block)))
        summarise_work(rule, work, record, scale, constant, queries=queries)

    when(index < ops.ld_global(plan.tables.counts.summarised)[0], run)


def summarise_work(
    rule: Retracer,
    work: Work,
    record: Callable[[Int32, Int32], Any],
    scale: Float32,
    constant: Float32,
    *,
    queries: bool,
) -> None:
    """`record(warp, lane)` stores a warp's part of the summary, as a `_Record` does."""
    ring = summary_ring(rule)
    warp, lane = ring.start()
    own = warp - ring.holders
    job = Job(work, lane, ring.system(own), scale, constant, queries)

    def retrace(reverse: Any) -> None:
        _retrace(
            rule, ring, replace(work, problem=work.problem._replace(reverse=reverse)), record(warp, lane)
        )

    def hold() -> None:
        """A rule whose transition is a matrix is told the direction while it is traced."""
        if isinstance(reverse := work.problem.reverse, int) or not rule.mixes_channels:
            retrace(reverse)
        else:
            branch(reverse == 0, partial(retrace, 0), partial(retrace, 1))

    ring.divide(
        warp,
        lambda: when(own < work.chunks, lambda: _prepare(rule, ring, job, own)),
        hold,
    )


def _prepare(rule: Retracer, ring: Ring, job: Job, first: Int32) -> None:
    """Each holding warp leaves its vote in the stages that it has emptied. When all agree, a stage says stop."""
    work, preparer = job.work, rule.preparer(job)

    def one(turn: Int32) -> tuple[Boolean, Int32]:
        back = work.chunks - 1 - turn
        loaded, following = preparer.load(chunk := work.chunk(back)), work.chunk(back - ring.preparers)
        stage = ring.await_empty(turn, job.lane)

        def count_votes() -> Int32:
            votes = [
                x for i in range(0, ring.holders, 4) for x in ops.ld_shared(stage.votes.vanished[i], num=4)
            ]
            return reduce(lambda a, b: a & b, votes[: ring.holders])

        stop = either(turn >= ring.stages, count_votes, lambda: Int32(0), Int32(0))
        when(job.lane == 0, lambda: ops.st_shared(stage.votes.stop, stop))
        when(stop == 0, lambda: fill(rule.shape, work, preparer, loaded, stage, chunk, following))
        ring.mark_filled(turn)
        return (stop == 0) & (back >= ring.preparers), turn + ring.preparers

    persist(one, first)


def _retrace(rule: Retracer, ring: Ring, work: Work, record: "_Record") -> None:
    shape, warp, lane = rule.shape, record.warp, record.lane
    place = Place(shape, 1, lane, 16 * warp)

    def add_values(added: Any, left: Fragment, tile: Tile) -> Any:
        if shape.dtype is BFloat16:
            return update_state((added,), None, ([left], tile))[0]
        return tuple(
            multiply(left, narrow(widen(tile.right(i), shape.dtype)), each) for i, each in enumerate(added)
        )

    def one(carried: Any) -> tuple[Boolean, Any]:
        turn, stage = carried[0], ring.await_filled(carried[0], lane)

        def take_in() -> Any:
            _, vanished, transition, added = carried
            ring.show_tiles()
            transition, weights = rule.retrace(work, place, stage, transition)
            added = add_values(added, narrow(weights), stage.values)
            # History that goes at all mostly goes soon.
            is_due = turn & pick(turn < 32, Int32(1), 15) == 1
            vanished = seldom_else(is_due, lambda zero: vanished | _has_vanished(transition, zero), vanished)
            when(lane == 0, lambda: ops.st_shared(stage.votes.vanished[warp], vanished))
            ring.mark_empty(turn)
            return turn + 1, vanished, transition, added

        goes_on = ops.ld_shared(stage.votes.stop)[0] == 0
        return goes_on & (turn + 1 < work.chunks), either(goes_on, take_in, lambda: carried, carried)

    identity: State = (((Float32(1),),),)
    if rule.mixes_channels:
        places = [position(lane, e) for e in range(8)]
        blocks = range(shape.key_size // 16)
        identity = (
            tuple(tuple(pick((warp == b) & (i == j), Float32(1), 0) for i, j in places) for b in blocks),
        )
    start = Int32(0), Int32(0), identity, (zeros(),) * (shape.value_size // 16)
    _, vanished, transition, added = persist(one, start)
    for block, square in enumerate(added):
        record.store_state(block, square)
    record.store_transition([tuple(pick(vanished == 0, x, 0) for x in square) for square in transition[0]])


def _has_vanished(transition: State, zero: Int32) -> Int32:
    entries = [x for square in transition[0] for x in square]
    largest = reduce(
        lambda most, x: ops.fmax(most, magnitude(x), nan=True), entries, ops.bitcast(zero, Float32)
    )
    return pick(ops.vote(largest < _VANISHED, mode="all"), Int32(1), 0)


class _Record:
    """A warp's 16 channels of one summary. Its squares of a state have a row a channel and a column a value."""

    def __init__(self, rule: Retracer, address: Int64, warp: Int32, lane: Int32) -> None:
        self.rule, self.warp, self.lane, shape = rule, warp, lane, rule.shape
        self._state = address + Int64(Uint32((16 * warp + lane // 4) * 4 * shape.pitch + 8 * mod(lane, 4)))
        within = warp * 64 * shape.key_size + 16 * lane if rule.mixes_channels else Int32(0)
        self._transition = address + shape.state_bytes + Int64(Uint32(within))

    def store_state(self, block: Any, square: Square) -> None:
        for e in range(0, 8, 2):
            ops.st_global(self._pair(block, e), square[e : e + 2])

    def state(self, block: Any) -> Square:
        return tuple(
            x for e in range(0, 8, 2) for x in ops.ld_global(self._pair(block, e), num=2, dtype=Float32)
        )

    def store_transition(self, squares: list[Square]) -> None:
        if not self.rule.mixes_channels:
            when((self.warp == 0) & (self.lane == 0), lambda: ops.st_global(self._transition, squares[0]))
            return
        for block, square in enumerate(squares):
            for term, values in enumerate((square, remainder(square))):
                ops.st_global(self._transition + (1024 * block + 512 * term), narrow(values))

    def transition(self, block: int) -> Any:
        """The two terms of a square of `M^T`, or the number."""
        if not self.rule.mixes_channels:
            return ops.ld_global(self._transition, dtype=Float32)
        return tuple(ops.ld_global(self._transition + (1024 * block + 512 * term), num=4) for term in (0, 1))

    def _pair(self, block: Any, element: int) -> Int64:
        return self._state + 64 * block + (element // 2 % 2 * 32 * self.rule.shape.pitch + element // 4 * 32)


def chain_layout(shape: Shape) -> Array:
    """For two links in turn: each warp's square of the state, as two terms in bf16."""
    return Array(2, Array(shape.key_size // 16, Array(2, Tile.size(16))))


def chain(rule: Retracer, problem: Problem, block: Int32) -> None:
    """A block takes 16 values of one head's state through its summaries. Each warp has 16 channels of them."""
    shape, plan, thread = rule.shape, Plan(problem), cute.arch.thread_idx()[0]
    warp, lane, parts = thread // 32, mod(thread, 32), shape.value_size // 16
    part, head, index = (
        mod(block, parts),
        mod(block // parts, problem.heads),
        block // parts // Int32(problem.heads),
    )
    blocks = range(shape.key_size // 16 if rule.mixes_channels else 1)

    def run() -> None:
        sequence, first, count = plan.chain(index)
        initial, last = problem.initial, first + count - 1

        def record(segment: Int32) -> _Record:
            return _Record(rule, entry_address(rule, problem, cutlass.min(segment, last), head), warp, lane)

        def load_initial() -> Square:
            address, v_first, in_bf16 = initial.at(slot_of(problem, sequence), head)
            channel, value = (
                pick(v_first, Int32(1), shape.pitch),
                pick(v_first, Int32(shape.key_size), 1),
            )
            places = [
                (16 * warp + i) * channel + (16 * part + j) * value
                for i, j in (position(lane, e) for e in range(8))
            ]

            def load(dtype: type[Numeric]) -> Square:
                return tuple(
                    load_number(address + each * (dtype.width // 8), dtype).to(Float32) for each in places
                )

            def either_dtype() -> Any:
                return either(in_bf16, lambda: load(BFloat16), lambda: load(Float32), zeros())

            state: Square = either(has_initial_state(problem, sequence), either_dtype, zeros, zeros())
            record(-2 - index).store_state(part, state)
            return state

        def link(segment: Int32, carried: Any) -> Any:
            """Each part of the next summary is loaded as soon as this one's has been used."""
            (state, added, transition), following = carried, record(segment + 1)
            if rule.mixes_channels:
                tiles = chain_layout(shape).at(dynamic_shared())[segment & 1]
                for term, values in enumerate((state, remainder(state))):
                    Tile(tiles[warp][term], 16, lane).store(0, values)
                cute.arch.sync_threads()
                sums, loaded = [added, zeros(), zeros()], []
                for b, (high, low) in enumerate(transition):
                    terms = [Tile(tiles[b][term], 16, lane).right(0) for term in (0, 1)]
                    sums = list(map(multiply, (high, high, low), (*terms, terms[0]), sums))
                    loaded.append(following.transition(b))
                state = plus(sums[0], plus(sums[1], sums[2]))
            else:
                state = tuple(own + transition[0][0] * x for own, x in zip(added, state, strict=True))
                loaded = [following.transition(0)]
            added = following.state(part)
            record(segment).store_state(part, state)
            return state, added, tuple(loaded)

        # From zeros, the state after the first segment is its E.
        begin = pick(initial.address != 0, first, first + 1)

        def links() -> None:
            state = either(initial.address != 0, load_initial, lambda: record(first).state(part), zeros())
            fold(
                begin,
                last + 1,
                1,
                link,
                (state, record(begin).state(part), tuple(map(record(begin).transition, blocks))),
            )

        when(begin <= last, links)

    when(index < ops.ld_global(plan.tables.counts.chains)[0], run)
