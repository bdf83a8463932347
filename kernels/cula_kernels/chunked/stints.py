"""What a block of the sweep works on: its share of the plan, or in a short call one head of one sequence.

Such a call is *direct*. It launches neither `plan` nor `summary`, and its `Problem.plan` is 0. Each block lists the
sequences for itself, at the start of its shared memory, and waits for no other.
"""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Uint32, cute

from cula_core import ops
from cula_kernels.chunked.plan import UNCUT_CHUNKS, Plan, Segment, bound, live_tokens
from cula_kernels.chunked.problem import CHUNK, Integer, Problem, Work
from cula_kernels.device.flow import either, fold, pick, when
from cula_kernels.device.math import WARP, ceil_div, mod
from cula_kernels.device.shared import Array, dynamic_shared

DIRECT_SEGMENTS: Final = Array(WARP, 32)


def direct_blocks(problem: Problem, *, may_pair: bool) -> Int32:
    """On the host: the blocks of a direct call, or 0 if it needs a plan. They go in pairs if they may."""
    width = 1 + may_pair
    blocks = problem.sequences * problem.heads * width
    is_short = (problem.length <= width * UNCUT_CHUNKS * CHUNK) | (problem.summaries == 0)
    return pick(is_short & (problem.sequences <= WARP) & (blocks <= problem.blocks), Int32(blocks), 0)


class Planned(Problem):
    """One that is never direct, so that no code is made for that."""


def is_direct(problem: Problem) -> Boolean | bool:
    return not isinstance(problem, Planned) and problem.plan == 0


def list_sequences(problem: Problem) -> None:
    """In a direct call, the block's first warp does so before the block's first barrier."""
    lane, length = cute.arch.thread_idx()[0], Int32(problem.length)

    def packed() -> tuple[Int32, Int32]:
        start, stop = bound(problem, lane), bound(problem, lane + 1)
        for distance in (1, 2, 4, 8, 16):
            start = cutlass.max(start, ops.shfl(start, distance, mode="up"))
        return start, cutlass.max(stop - start, 0)

    def write() -> None:
        whole = Int32(0), length
        start, tokens = either(problem.bounds.address != 0, packed, lambda: whole, whole)
        tokens, zero = live_tokens(problem, lane, tokens), Int32(0)
        segment = Segment(lane, start, tokens, zero, ceil_div(tokens, CHUNK), Int32(-1), zero, zero)
        for half in (0, 1):
            ops.st_shared(_listed(lane) + 16 * half, segment[4 * half : 4 * half + 4])

    when(is_direct(problem), lambda: when(lane < WARP, write))


def segment_of(problem: Problem, index: Integer) -> Segment:
    def listed() -> tuple[Int32, ...]:
        return tuple(x for half in (0, 16) for x in ops.ld_shared(_listed(index) + half, num=4))

    planned = Plan(problem).segment
    return Segment(*either(is_direct(problem), listed, lambda: tuple(planned(index)), (Int32(0),) * 8))


def _listed(index: Integer) -> Int32:
    address: Int32 = DIRECT_SEGMENTS.at(dynamic_shared(1024))[Int32(index)]
    return address


def _start_of(problem: Problem, share: Int32) -> tuple[Int32, ...]:
    direct, table = (share, Int32(0)), Plan(problem).tables.shares
    point: tuple[Int32, ...] = either(
        is_direct(problem), lambda: direct, lambda: tuple(ops.ld_global(table[share], num=2)), direct
    )
    return point


class Stint(NamedTuple):
    """A block's work on one head of one segment."""

    work: Work
    previous: Int32
    """See `Segment`."""
    takes_over: Boolean
    hands_over: Boolean
    is_last: Boolean
    """Whether the segment ends its sequence."""


def each_stint(
    problem: Problem, block: Int32, take: Callable[[Callable[[], Stint], Any], Any], carried: Any
) -> Any:
    """`carried = take(find, carried)` for each stint of a block's stretch of the line, from its far end.

    `find()` reads the stint from the tables. To call it again takes fewer registers than to keep its result.
    A point on the line is `segment * heads + head`, and the chunks done of that.
    """
    heads = Int32(problem.heads)
    start, stop = (_start_of(problem, block + i) for i in (0, 1))
    last = pick(stop[1] > 0, stop[0], stop[0] - 1)

    def one(index: Int32, both: Any) -> Any:
        """It counts the heads down, since a division would delay every stint."""
        (row, head), point = both[0], last - index

        def find() -> Stint:
            segment, hands_over = segment_of(problem, row), point == stop[0]
            begin, end = pick(point == start[0], start[1], 0), pick(hands_over, stop[1], segment.chunks)
            work = segment.work(problem, head).turns(segment.first + begin, end - begin)
            return Stint(work, segment.previous, begin > 0, hands_over, row < Int32(problem.sequences))

        return (pick(head > 0, row, row - 1), pick(head > 0, head, heads) - 1), take(find, both[1])

    place = Int32(Uint32(last) // Uint32(heads)), mod(last, heads)
    return fold(0, last + 1 - start[0], 1, one, (place, carried))[1]
