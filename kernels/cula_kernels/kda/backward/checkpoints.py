"""States kept in bf16, one for each run of a sequence's chunks.

A checkpoint lies in the order in which `gradients` reads it: by 16 channels, by 8 values, and by lane. A lane's two
words hold the values `2 * (lane % 4)` and the next, of the channels `lane // 4` and `lane // 4 + 8`.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Problem, Shape
from cula_kernels.chunked.squares import Operand
from cula_kernels.chunked.state import Rows, State
from cula_kernels.chunked.work import Work, ceil_div, narrow, stepped, token_range
from cula_kernels.flow import either, fold, pick
from cula_kernels.indexing import mod

Slab = tuple[Operand, ...]
"""16 channels of a state, as one left operand for each 16 values."""


def count_slots(sequences: int, length: int, chunks: int, *, packed: bool) -> int:
    """Enough slots for runs of `chunks` chunks, wherever packed sequences end."""
    size = chunks * CHUNK
    return length // size + sequences if packed else sequences * -(-length // size)


def first_slot(problem: Problem, sequence: Int32, chunks: Any) -> Int32:
    size, (start, _) = Int32(chunks * CHUNK), token_range(problem, sequence)
    slot: Int32 = pick(
        problem.bounds == 0, sequence * ceil_div(Int32(problem.length), size), start // size + sequence
    )
    return slot


def owner(problem: Problem, slot: Int32, chunks: Int32) -> Int32:
    """The last sequence whose first slot is not after `slot`, or else the first."""
    sequences = Int32(problem.sequences)

    def halve(_: Int32, known: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
        low, high = known
        middle = (low + high) >> 1
        before = first_slot(problem, middle, chunks) <= slot
        return pick(before, middle, low), pick(before, high, middle)

    def search() -> Int32:
        rounds = Int32(ops.lg2(Float32(sequences))) + 2
        return fold(0, rounds, 1, halve, (Int32(0), sequences))[0]

    evenly = slot // ceil_div(cutlass.max(Int32(problem.length), 1), chunks * CHUNK)
    return either(problem.bounds != 0, search, lambda: evenly, evenly)


@dataclass(frozen=True)
class Checkpoints:
    """Those of one head of one sequence."""

    shape: Shape
    address: Int64
    first: Int32
    """Where the first is among all the launch's, which lie by slot and then by head."""
    heads: Int32

    @classmethod
    def of(cls, shape: Shape, work: Work, address: Int64, chunks: Any) -> "Checkpoints":
        heads = Int32(work.problem.heads)
        return cls(shape, address, first_slot(work.problem, work.sequence, chunks) * heads + work.head, heads)

    def store(self, run: Int32, rows: Rows, state: State) -> None:
        within = rows.first // 8 * 256 + mod(rows.lane, 4) * 64 + mod(rows.first, 8) * 4
        address = self._at(run, within)
        for block in range(len(state[0])):
            for channel in (0, 1):
                values = [each[block][channel + e] for each in state for e in (0, 2, 4, 6)]
                ops.st_global(address + (block * self._slab + 32 * channel), narrow(values))

    def load(self, run: Int32, block: Int32, lane: Int32) -> Slab:
        address = self._at(run, block * self._slab + 8 * lane)
        halves = [ops.ld_global(address + offset, num=2) for offset in range(0, self._slab, 256)]
        return tuple((*low, *high) for low, high in zip(halves[::2], halves[1::2], strict=True))

    def prefetch(self, run: Int32, block: Int32, lane: Int32) -> None:
        ops.prefetch(self._at(run, block * self._slab + lane * (self._slab // 32)))

    def _at(self, run: Int32, offset: Int32) -> Int64:
        size = Uint32(2 * self.shape.key_size * self.shape.value_size)
        return stepped(self.address, self.first + run * self.heads, size) + Int64(Uint32(offset))

    @property
    def _slab(self) -> int:
        return 32 * self.shape.value_size
