"""Stores a sweep's checkpoints as its state passes them.

A block of a pair would stall on a burst of stores, with no second warpgroup to fill the time. It has registers to
spare, so it keeps a rounded copy of the state, and stores a part of that in each turn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from cutlass import Boolean, Int32, Numeric

from cula_kernels.chunked.checkpoints import Checkpoints, rounded
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.state import PerToken, Place, State
from cula_kernels.chunked.sweep import EachChunk, Step
from cula_kernels.device.ptxas import seldom, seldom_else, stream_out_if


@dataclass(frozen=True)
class Keeper:
    checkpoints: Checkpoints
    place: Place
    parts: int
    """Of a pair's checkpoint. One that is due before the last has been stored has to wait for that."""
    is_due: Callable[[Int32], Boolean]
    """Whether the state before a chunk's step is one."""
    number: Callable[[Int32], Int32]
    """And which."""

    def carry(self, each_chunk: EachChunk, step: Step, dtype: type[Numeric], state: State) -> State:
        """`each_chunk`, with checkpoints."""
        place = self.place
        if self.parts > 1 and place.is_roomy and place.bands == 1 and place.shape.suits_pairs:
            # The copy travels as one more band. Its first entry is its number, and how many parts have been stored.
            nothing = (Int32(0), Int32(self.parts)), *[(Int32(0),) * 4] * len(state[0])
            *after, copy = each_chunk(partial(self._in_parts, step), dtype, (*state, nothing))
            self._store(copy, self.parts)
            return tuple(after)
        return each_chunk(partial(self._at_once, step), dtype, state)

    def _at_once(
        self, step: Step, chunk: Int32, stage: Stage, state: State, exact: bool
    ) -> tuple[State, PerToken]:
        seldom(self.is_due(chunk), lambda: self.checkpoints.store(self.number(chunk), self.place, state))
        return step(chunk, stage, state, exact)

    def _in_parts(
        self, step: Step, chunk: Int32, stage: Stage, both: State, exact: bool
    ) -> tuple[State, PerToken]:
        squares, earlier = both

        def begin(_: Int32) -> Any:
            seldom(earlier[0][1] < self.parts, lambda: self._store(earlier, self.parts))
            return (self.number(chunk), Int32(0)), *map(rounded, squares)

        (number, stored), *words = copy = seldom_else(self.is_due(chunk), begin, earlier)
        after, outputs = step(chunk, stage, (squares,), exact)
        self._store(copy, stored + 1)
        return (*after, ((number, stored + 1), *words)), outputs

    def _store(self, copy: Any, stop: Int32 | int) -> None:
        """The parts before `stop` that are still to be stored."""
        (number, stored), *words = copy
        for block, address in enumerate(self.checkpoints.addresses(number, self.place, 0)):
            part = block * self.parts // len(words)
            stream_out_if((stored <= part) & (part < stop), address, words[block])
