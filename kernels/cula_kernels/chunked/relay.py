"""A sweep's part in a *relay*, in which a layer's convolution, recurrence and norm run side by side.

Where pairs of blocks would leave about half of the card idle, that half convolves the tokens ahead of them, and then
normalises their outputs. The call is direct. Only preparing warps wait and report, so the state's warps lose no time.
"""

from dataclasses import dataclass
from typing import Final

import cutlass
from cutlass import Boolean, Int32, cute

from cula_kernels.chunked.pair import STAGES
from cula_kernels.chunked.problem import CHUNK, Problem, Work
from cula_kernels.chunked.rule import ChunkRule
from cula_kernels.chunked.stints import segment_of
from cula_kernels.device.flow import when
from cula_kernels.device.marks import DONE, TABLE_BYTES, Marks
from cula_kernels.device.overlap import await_previous
from cula_kernels.device.ptxas import seldom, seldom_else

_LAG: Final = 2 * STAGES
"""When a warp of a pair has the stage for a turn, the outputs of all but so many turns before it have been stored."""


def may_relay(rule: ChunkRule) -> bool:
    """On Hopper. Only heads of 128 have been timed."""
    return bool(rule.costs.microseconds) and rule.shape.key_size == rule.shape.value_size == 128


def is_relay(problem: Problem) -> Boolean | bool:
    return not isinstance(problem.marks, int) and problem.marks != 0


@dataclass(frozen=True)
class Relay:
    """The convolution's table of marks comes first, and then the sweep's."""

    problem: Problem

    def await_inputs(self, work: Work, turn: Int32, lane: Int32, known: Int32) -> Int32:
        """Before a warp reads a chunk. `known` is 0, or what this returned the last time."""
        if (is_on := is_relay(self.problem)) is False:
            return known
        marks = Marks(self.problem.marks, Int32(self.problem.convolvers))
        needed = work.first + cutlass.min((turn + 1) * CHUNK, work.count)
        reached: Int32 = seldom_else(
            is_on & (known < needed), lambda _: marks.reach(needed, lane, known), known
        )
        return reached

    def report(self, work: Work, turn: Int32, lane: Int32) -> None:
        """After a warp's turn. Padding before the first sequence is written last, and stops all reports."""
        if (is_on := is_relay(self.problem)) is False:
            return

        def advance() -> None:
            is_padded = segment_of(self.problem, 0).start > 0
            when((lane == 0) & ~is_padded, lambda: self._advance(work.first + (turn - _LAG) * CHUNK))

        # The warps take turns to report, one in each round.
        seldom(is_on & (turn >= _LAG) & (turn & 14 == (turn >> 4 & 7) << 1), advance)

    def finish(self) -> None:
        """All the block's threads call it last."""

        def finish() -> None:
            cute.arch.sync_threads()
            when(cute.arch.thread_idx()[0] == 0, lambda: self._advance(DONE))
            await_previous()

        when(is_relay(self.problem), finish)

    def _advance(self, token: Int32 | int) -> None:
        marks = Marks(self.problem.marks + TABLE_BYTES, Int32(self.problem.blocks))
        marks.advance(cute.arch.block_idx()[0], token)
