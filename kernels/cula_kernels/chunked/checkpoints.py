"""States kept in bf16 for a backward pass, at every so many chunks of each sequence.

Those within a sequence are numbered by where their token lies in the batch, so their count follows the tokens. The one
at the *edge* of a sequence, where the recurrence enters it, repeats a state that the call was given. If it was given
none, all sequences share one of zeros.

A checkpoint lies by 16 channels, and then by 8 values. Of such a piece, a lane that reads a `Strip` has two words: the
values `2 * (lane % 4)` and the next, of the channels `lane // 4` and `lane // 4 + 8`. `_place` says where those lie.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Int32, Int64, Uint32

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Problem, Shape, States, Work
from cula_kernels.chunked.state import Place, State
from cula_kernels.device.flow import pick, repeat, when
from cula_kernels.device.math import mod, narrow
from cula_kernels.device.ptxas import stepped
from cula_kernels.device.tiles import Fragment, Square

Strip = tuple[Fragment, ...]
"""16 channels of a state, as one left fragment for each 16 values."""


def count_checkpoints(tokens: int, chunks: int, edges: int) -> int:
    """The room that one head needs, with `edges` given states."""
    return max(edges, 1) + tokens // (chunks * CHUNK)


@dataclass(frozen=True)
class Checkpoints:
    """Those of one head of one sequence. All of a launch's lie by number and then by head, the edges first."""

    shape: Shape
    address: Int64
    edge: Int32
    first: Int32
    heads: Int32

    @classmethod
    def of(cls, shape: Shape, work: Work, address: Int64, chunks: Any, given: States) -> "Checkpoints":
        problem, heads = work.problem, Int32(work.problem.heads)
        edge, edges = (
            pick(given.address != 0, Int32(a), b) for a, b in ((work.sequence, 0), (problem.sequences, 1))
        )
        token = work.batch * Int32(problem.length) + work.first - work.skipped
        first = edges - 1 + Int32(Uint32(token) // Uint32(chunks * CHUNK))
        return cls(shape, address, edge * heads + work.head, first * heads + work.head, heads)

    def number(self, index: Int32, is_edge: Boolean) -> Int32:
        """Of the state between the sequence's intervals `index - 1` and `index`."""
        number: Int32 = pick(is_edge, self.edge, self.first + index * self.heads)
        return number

    def store(self, number: Int32, place: Place, state: State) -> None:
        for band, squares in enumerate(state):
            for address, square in zip(self.addresses(number, place, band), squares, strict=True):
                ops.st_global(address, rounded(square), cop="cs")

    def addresses(self, number: Int32, place: Place, band: int) -> list[Int64]:
        """Of the `rounded` entries of each of that band's squares."""
        first = place.first + 2 * band
        address = self._at(number, first // 8 * 256 + _place(2 * mod(place.lane, 4), mod(first // 2, 4)))
        return [address + block * self._strip for block in range(self.shape.key_size // 16)]

    def load(self, number: Int32, block: Int32, lane: Int32) -> Strip:
        address = self._at(number, block * self._strip + _place(lane // 4, mod(lane, 4)))
        halves = [ops.ld_global(address + offset, num=2) for offset in range(0, self._strip, 256)]
        return tuple((*low, *high) for low, high in zip(halves[::2], halves[1::2], strict=True))

    def _at(self, number: Int32, offset: Int32) -> Int64:
        size = Uint32(2 * self.shape.key_size * self.shape.value_size)
        return stepped(self.address, number, size) + Int64(Uint32(offset))

    @property
    def _strip(self) -> int:
        return 32 * self.shape.value_size


def rounded(square: Square) -> Fragment:
    """A lane's words of a checkpoint."""
    return narrow([square[channel + e] for channel in (0, 1) for e in (0, 2, 4, 6)])


def _place(channel: Int32, pair: Int32) -> Int32:
    """In this order each store of a warp fills whole sectors, 16 bytes a lane, whether it holds one band or two."""
    return channel // 2 * 64 + (pair & 1) * 32 + pair // 2 * 16 + (channel & 1) * 8


def clear_edge(shape: Shape, problem: Problem, address: Int64, thread: Int32, threads: Int32) -> None:
    """Write the edge that sequences with no initial state share. `thread` is one of the `threads` that do."""
    pieces = Int32(problem.heads) * (shape.state_bytes // 32)

    def clear(piece: Int32) -> None:
        ops.st_global(stepped(address, piece, Uint32(16)), (0,) * 4)

    when(problem.initial.address == 0, lambda: repeat(thread, pieces, threads, clear))
