"""The loop in which the state's warps take one stage after another.

Each turn waits for the last, so what this loop adds to a turn adds to the whole pass. Its inner loop therefore waits
for nothing. It looks at the next stage while the tensor cores work, and goes on for as long as that is filled in time
and is of the usual kind.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Boolean, Int32

from cula_core import ops
from cula_kernels.chunked.ring import Kind, Ring, Seat, Stage
from cula_kernels.device.flow import either, persist

Finish = Callable[[Callable[[], None]], Any]
"""Ends a turn and gives what is carried on. It is given a function to call once it is done with the stage."""
Turn = Callable[[Int32, Stage, bool, Any], Finish]
"""Starts the work on a turn's stage, which may be exact, from what is carried."""


def take_turns(
    ring: Ring, lane: Int32, turns: tuple[Int32, Int32], start: Turn, carried: Any, kinds: set[int]
) -> Any:
    """What is carried after some turns: the ring has passed the first of `turns`, and the second is their count.

    `kinds` are those that a stage may have besides `ROUNDED`. With none, stages need not be marked.
    """
    passed, count = turns

    def is_usual(seat: Seat, turn: Int32) -> Boolean:
        is_ready, other = ring.is_filled(seat) & (turn < count), Int32(Kind.STOP)
        if not kinds:
            return is_ready
        return either(is_ready, ring.stage(seat.stage, lane).kind, lambda: other, other) == Kind.ROUNDED

    def take(exact: bool, turn: Int32, address: Int32, ahead: Any, carried: Any) -> tuple[Boolean, Any]:
        """Warpgroups have time to look while their last product runs. Single warps look as they begin."""
        look = partial(is_usual, following := Seat(*ahead), turn + 1)
        goes_on = None if ring.by_warpgroups else look()
        finish = start(turn, ring.stage(address, lane), exact, carried)
        goes_on = look() if goes_on is None else goes_on
        ahead = tuple(ops.reg_fence(tuple(ring.seat(passed + turn + 2))))
        carried = finish(partial(ring.mark_empty, passed + turn, lane))
        return goes_on, (turn + 1, following.stage, ahead, carried)

    def some(both: Any) -> tuple[Boolean, Any]:
        """Wait for a stage, and take it and the usual ones after it."""
        turn, seat = both[0], ring.seat(passed + both[0])
        stage, first = (
            ring.await_stage(seat, lane),
            (turn, seat.stage, tuple(ring.seat(passed + turn + 1)), both[1]),
        )
        kind = stage.kind() if kinds else None
        usual = partial(persist, lambda each: take(False, *each), first)

        def unusual() -> Any:
            def exact() -> Any:
                return take(True, *first)[1]

            if len(kinds) == 1:
                return exact() if Kind.EXACT in kinds else stopped
            return either(kind == Kind.EXACT, exact, lambda: stopped, first)

        stopped = count, *first[1:]
        turn, *_, carried = either(kind == Kind.ROUNDED, usual, unusual, first) if kinds else usual()
        return turn < count, (turn, carried)

    return either(count > 0, lambda: persist(some, (Int32(0), carried))[1], lambda: carried, carried)
