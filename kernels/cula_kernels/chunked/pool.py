"""Where a sequence's states lie: at its own index, or in the slots of a pool that an engine names."""

from typing import Final, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Uint8

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, LARGEST, Problem, Work, load_number
from cula_kernels.device.flow import either, fold, pick
from cula_kernels.device.math import mod

NO_SLOT: Final = -1


def is_pooled(problem: Problem) -> Boolean | bool:
    return problem.pool is not None and problem.pool.indices.address != 0


def slot_of(problem: Problem, sequence: Int32) -> Int32:
    """Where a sequence's initial and final states are, or `NO_SLOT` for a padded row."""
    if (pool := problem.pool) is None:
        return sequence
    slot: Int32 = either(
        is_pooled(problem), lambda: _checked(problem, pool.indices.load(sequence)), lambda: sequence, sequence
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


class Stop(NamedTuple):
    """A state that goes to a slot of `Pool.kept`. Stops are taken in the order of their first two fields."""

    chunks: Int32
    """How many of the sequence's chunks the state has passed through."""
    column: Int32
    slot: Int32

    @classmethod
    def before(cls, work: Work) -> "Stop":
        """The state at which `work` starts belongs to the work before it, if there is any."""
        return cls(pick(work.skipped > 0, work.skipped // CHUNK, -1), Int32(LARGEST), Int32(NO_SLOT))

    def following(self, work: Work, lane: Int32) -> "Stop":
        """The next within `work`, or else its end with `NO_SLOT`. The lanes of a warp call this together."""
        problem, pool, last = work.problem, work.problem.pool, work.skipped + work.count
        assert pool is not None
        end = work.skipped // CHUNK + work.chunks, Int32(LARGEST), Int32(NO_SLOT)

        def regular() -> tuple[Int32, ...]:
            each = Int32(pool.interval) // CHUNK
            index = (self.chunks + each) // each
            found = index * each, Int32(0), pool.kept_indices.load(work.sequence) + index
            is_due = (index * each * CHUNK < cutlass.min(last + 1, work.length)) & (
                found[2] < Int32(pool.slots)
            )
            return tuple(pick(is_due, a, b) for a, b in zip(found, end, strict=True))

        def better(column: Int32, best: tuple[Int32, ...]) -> tuple[Int32, ...]:
            offset, slot = (each.load(work.sequence, column) for each in (pool.offsets, pool.kept_indices))
            found = offset >> 4, column, _checked(problem, slot)
            is_valid = (offset >= 0) & (offset <= last) & (mod(offset, CHUNK) == 0) & (found[2] != NO_SLOT)
            is_next = is_valid & _precedes(self, found) & _precedes(found, best)
            return tuple(pick(is_next, a, b) for a, b in zip(found, best, strict=True))

        def listed() -> tuple[Int32, ...]:
            columns = pick(work.length > 0, Int32(pool.columns), 0)
            own, column, slot = fold(lane, columns, 32, better, end)
            chunks = ops.redux(own, op="min")
            column = ops.redux(pick(own == chunks, column, LARGEST), op="min")
            return chunks, column, pick(column == LARGEST, Int32(NO_SLOT), ops.shfl(slot, mod(column, 32)))

        return Stop(*either(pool.interval != 0, regular, listed, end))


def _precedes(a: tuple[Int32, ...], b: tuple[Int32, ...]) -> Boolean:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _checked(problem: Problem, slot: Int32) -> Int32:
    pool = problem.pool
    assert pool is not None
    return pick((slot >= 0) & (slot < Int32(pool.slots)) & (slot != Int32(pool.null_slot)), slot, NO_SLOT)
