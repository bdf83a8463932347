"""The loop in which the state's warps take one stage after another.

Each turn waits for the last, so what this loop adds to a turn adds to the whole pass. Its inner loop therefore waits
for nothing. It looks at the next stage while the tensor cores work, and goes on for as long as that is filled in time
and is not exact.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Boolean, Int32

from cula_core import ops
from cula_kernels.chunked.ring import Ring, Seat, Stage
from cula_kernels.device.flow import either, persist

Finish = Callable[[Callable[[], None]], Any]
"""Ends a turn and gives what is carried on. It is given a function to call once it is done with the stage."""
Turn = Callable[[Int32, Stage, bool, Any], Finish]
"""Starts the work on a turn's stage, which may be exact, from what is carried."""


def take_turns(
    ring: Ring,
    lane: Int32,
    turns: tuple[Int32, Int32],
    start: Turn,
    carried: Any,
    *,
    may_be_exact: bool,
    is_done: Callable[[Any], Boolean] | None = None,
) -> Any:
    """What is carried after some turns: the ring has passed the first of `turns`, and the second is their count.

    It stops sooner once what is carried `is_done`. Unless stages `may_be_exact`, they need not be marked.
    """
    passed, count = turns

    def is_usual(seat: Seat, turn: Int32) -> Boolean:
        is_ready, otherwise = ring.is_filled(seat) & (turn < count), Boolean(True)
        if not may_be_exact:
            return is_ready
        return ~either(is_ready, ring.stage(seat.stage, lane).is_exact, lambda: otherwise, otherwise)

    def unless_done(goes_on: Boolean, carried: Any) -> Boolean:
        return goes_on if is_done is None else goes_on & ~is_done(carried)

    def take(exact: bool, turn: Int32, address: Int32, ahead: Any, carried: Any) -> tuple[Boolean, Any]:
        """Warpgroups have time to look while their last product runs. Single warps look as they begin."""
        look = partial(is_usual, following := Seat(*ahead), turn + 1)
        goes_on = None if ring.by_warpgroups else look()
        finish = start(turn, ring.stage(address, lane), exact, carried)
        goes_on = look() if goes_on is None else goes_on
        ahead = tuple(ops.reg_fence(tuple(ring.seat(passed + turn + 2))))
        carried = finish(partial(ring.mark_empty, passed + turn, lane))
        return unless_done(goes_on, carried), (turn + 1, following.stage, ahead, carried)

    def some(both: Any) -> tuple[Boolean, Any]:
        """Wait for a stage, and take it and the usual ones after it."""
        turn, seat = both[0], ring.seat(passed + both[0])
        stage, first = (
            ring.await_stage(seat, lane),
            (turn, seat.stage, tuple(ring.seat(passed + turn + 1)), both[1]),
        )
        usual = partial(persist, lambda each: take(False, *each), first)
        turn, *_, carried = (
            either(stage.is_exact(), lambda: take(True, *first)[1], usual, first) if may_be_exact else usual()
        )
        return unless_done(turn < count, carried), (turn, carried)

    return either(count > 0, lambda: persist(some, (Int32(0), carried))[1], lambda: carried, carried)
