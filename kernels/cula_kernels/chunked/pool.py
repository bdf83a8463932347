"""Where a sequence's states lie: at its own index, or in the slots of a pool that an engine names.

PYTEST_DONT_REWRITE: with other asserts, its kernels would not be those in the disk cache.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Final, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Uint8

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, LARGEST, Integer, Problem, Work, load_number
from cula_kernels.device.flow import either, fold, persist, pick
from cula_kernels.device.math import ceil_div, mod

NO_SLOT: Final = -1


def is_pooled(problem: Problem) -> Boolean | bool:
    return problem.pool is not None and problem.pool.indices.address != 0


def slot_of(problem: Problem, sequence: Int32) -> Int32:
    """Where a sequence's initial and final states are, or `NO_SLOT` for a padded row."""
    if (pool := problem.pool) is None:
        return sequence
    slot: Int32 = either(
        is_pooled(problem),
        lambda: _checked(pool.indices.load(sequence), pool.slots, pool.null_slot),
        lambda: sequence,
        sequence,
    )
    return slot


def has_initial_state(problem: Problem, sequence: Int32) -> Boolean:
    given = problem.initial.address != 0
    if (pool := problem.pool) is None:
        return given
    flags = pool.has_state
    return either(
        flags.address != 0, lambda: load_number(flags.at(sequence), Uint8) != 0, lambda: given, given
    )


class Leg(NamedTuple):
    """A part of some work, after which the state may be wanted.

    To stop within a chunk, the state is set aside before it. A *detour* then takes it through the chunk's first tokens,
    and the next leg goes on from what was set aside. So a stop changes no bit of the other results.
    """

    work: Work
    slot: Int32
    """Of `Pool.kept`, or `NO_SLOT` at the work's end."""
    sets_aside: Boolean
    """Whether a detour follows."""
    is_detour: Boolean


def each_leg(
    find: Callable[[], Work], lane: Int32, take: Callable[[Leg, Any], Any], carried: Any, *, every_stop: bool
) -> Any:
    """`carried = take(leg, carried)` for each of the work that `find` gives. The lanes of a warp call this together.

    Without `every_stop`, a leg runs through the stops that need no detour.
    """

    def one(both: Any) -> tuple[Boolean, Any]:
        (done, previous, is_detour), work = both[0], find()
        following = partial(_Stop(*previous).following, work, lane, every_stop)
        stop = _Stop(*either(is_detour, lambda: previous, following, previous))
        tokens, is_kept = stop.offset - work.skipped, stop.slot != NO_SLOT
        sets_aside = is_kept & ~is_detour & (mod(tokens, CHUNK) != 0)
        reached = pick(sets_aside, tokens & -CHUNK, tokens)
        part = replace(work, first=work.first + done, count=reached - done, skipped=work.skipped + done)
        after = take(Leg(part, stop.slot, sets_aside, is_detour), both[1])
        return is_kept, ((pick(is_detour, done, reached), tuple(stop), sets_aside), after)

    # The state at which the work starts belongs to the work before it, if there is any.
    skipped = find().skipped
    before = pick(skipped > 0, skipped, -1), Int32(LARGEST), Int32(NO_SLOT)
    return persist(one, ((Int32(0), before, Boolean(False)), carried))[1]


class _Stop(NamedTuple):
    """A state that goes to a slot of `Pool.kept`. Stops are taken in the order of their first two fields."""

    offset: Int32
    """How many of the sequence's tokens the state has passed through."""
    column: Int32
    slot: Int32

    def following(self, work: Work, lane: Int32, every_stop: bool) -> tuple[Int32, ...]:
        """The next within `work`, or else its end with `NO_SLOT`."""
        pool, last = work.problem.pool, work.skipped + work.count
        assert pool is not None
        end = last, Int32(LARGEST), Int32(NO_SLOT)

        def regular() -> tuple[Int32, ...]:
            index = ceil_div(self.offset + 1, pool.interval)
            found = index * Int32(pool.interval), Int32(0), pool.kept_indices.load(work.sequence) + index
            is_due = (found[0] < cutlass.min(last + 1, work.length)) & (found[2] < Int32(pool.kept_slots))
            return tuple(pick(is_due, a, b) for a, b in zip(found, end, strict=True))

        def better(column: Int32, best: tuple[Int32, ...]) -> tuple[Int32, ...]:
            offset, slot = (each.load(work.sequence, column) for each in (pool.offsets, pool.kept_indices))
            found = offset, column, _checked(slot, pool.kept_slots, pool.kept_null_slot)
            is_stop = (found[2] != NO_SLOT) & (every_stop or mod(offset, CHUNK) != 0)
            is_next = is_stop & _precedes(self, found) & _precedes(found, best)
            return tuple(pick(is_next, a, b) for a, b in zip(found, best, strict=True))

        def listed() -> tuple[Int32, ...]:
            columns = pick(work.length > 0, Int32(pool.columns), 0)
            own, own_column, slot = fold(lane, columns, 32, better, end)
            offset = ops.redux(own, op="min")
            column = ops.redux(pick(own == offset, own_column, LARGEST), op="min")
            return offset, column, ops.redux(pick(own_column == column, slot, NO_SLOT), op="max")

        stop: tuple[Int32, ...] = either(pool.interval != 0, regular, listed, end) if every_stop else listed()
        return stop


def _precedes(a: tuple[Int32, ...], b: tuple[Int32, ...]) -> Boolean:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _checked(slot: Int32, slots: Integer, null_slot: Integer) -> Int32:
    return pick((slot >= 0) & (slot < Int32(slots)) & (slot != Int32(null_slot)), slot, NO_SLOT)
