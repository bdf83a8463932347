"""States kept in bf16 for a backward pass, one for each interval of a sequence's chunks.

The intervals of all sequences are numbered together. With packed sequences some numbers stay unused.

A checkpoint lies in the order in which a warp reads a `Strip`: by 16 channels, by 8 values, and by lane. A lane's two
words hold the values `2 * (lane % 4)` and the next, of the channels `lane // 4` and `lane // 4 + 8`.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Problem, Shape, Work, token_range
from cula_kernels.chunked.state import Place, State
from cula_kernels.device.flow import either, fold, pick
from cula_kernels.device.math import ceil_div, mod, narrow
from cula_kernels.device.ptxas import stepped
from cula_kernels.device.tiles import Fragment

Strip = tuple[Fragment, ...]
"""16 channels of a state, as one left fragment for each 16 values."""


def count_intervals(sequences: int, length: int, chunks: int, *, packed: bool) -> int:
    """Enough numbers for intervals of `chunks` chunks, wherever packed sequences end."""
    size = chunks * CHUNK
    return length // size + sequences if packed else sequences * -(-length // size)


def first_interval(problem: Problem, sequence: Int32, chunks: Any) -> Int32:
    size, (start, _) = Int32(chunks * CHUNK), token_range(problem, sequence)
    interval: Int32 = pick(
        problem.bounds == 0, sequence * ceil_div(Int32(problem.length), size), start // size + sequence
    )
    return interval


def sequence_of(problem: Problem, interval: Int32, chunks: Int32) -> Int32:
    """The last sequence whose first interval is not after `interval`, or else the first."""
    sequences = Int32(problem.sequences)

    def halve(_: Int32, known: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
        low, high = known
        middle = (low + high) >> 1
        before = first_interval(problem, middle, chunks) <= interval
        return pick(before, middle, low), pick(before, high, middle)

    def search() -> Int32:
        rounds = Int32(ops.lg2(Float32(sequences))) + 2
        return fold(0, rounds, 1, halve, (Int32(0), sequences))[0]

    evenly = interval // ceil_div(cutlass.max(Int32(problem.length), 1), chunks * CHUNK)
    return either(problem.bounds != 0, search, lambda: evenly, evenly)


@dataclass(frozen=True)
class Checkpoints:
    """Those of one head of one sequence."""

    shape: Shape
    address: Int64
    first: Int32
    """Where the first is among all the launch's, which lie by interval and then by head."""
    heads: Int32

    @classmethod
    def of(cls, shape: Shape, work: Work, address: Int64, chunks: Any) -> "Checkpoints":
        heads = Int32(work.problem.heads)
        return cls(
            shape, address, first_interval(work.problem, work.sequence, chunks) * heads + work.head, heads
        )

    def store(self, index: Int32, place: Place, state: State) -> None:
        within = place.first // 8 * 256 + mod(place.lane, 4) * 64 + mod(place.first, 8) * 4
        address = self._at(index, within)
        for block in range(len(state[0])):
            for channel in (0, 1):
                values = [each[block][channel + e] for each in state for e in (0, 2, 4, 6)]
                ops.st_global(address + (block * self._strip + 32 * channel), narrow(values))

    def load(self, index: Int32, block: Int32, lane: Int32) -> Strip:
        address = self._at(index, block * self._strip + 8 * lane)
        halves = [ops.ld_global(address + offset, num=2) for offset in range(0, self._strip, 256)]
        return tuple((*low, *high) for low, high in zip(halves[::2], halves[1::2], strict=True))

    def prefetch(self, index: Int32, block: Int32, lane: Int32) -> None:
        ops.prefetch(self._at(index, block * self._strip + lane * (self._strip // 32)))

    def _at(self, index: Int32, offset: Int32) -> Int64:
        size = Uint32(2 * self.shape.key_size * self.shape.value_size)
        return stepped(self.address, self.first + index * self.heads, size) + Int64(Uint32(offset))

    @property
    def _strip(self) -> int:
        return 32 * self.shape.value_size
