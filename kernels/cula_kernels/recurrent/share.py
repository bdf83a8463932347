"""How the threads of a block share a `[V, K]` state.

Rows of the state never mix, so a group of neighbouring lanes takes a few whole rows and needs no
shared memory and no barrier. Along K the lanes interleave in quads of four channels: one quad is one
128-bit access, and the group's accesses are contiguous.

    channel   0..3    4..7    ...   4(L-1)..   4L..     ...
    lane      0       1       ...   L-1        0        ...       (L lanes to a group)
"""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Final

from cutlass import Boolean, Float32, Int32, Int64, cute, select_

from cula_core import ops
from cula_kernels.device.math import Channels, Floats, mod, widen
from cula_kernels.device.ptxas import launch_bounds

QUAD: Final = 4
"""Neighbouring channels that one lane holds."""

PerRow = Floats
"""One number for each of a group's state rows."""

Rows = tuple[Channels, ...]
"""One lane's share of its group's state rows."""


@dataclass(frozen=True)
class Sharing:
    """How a block deals rows out."""

    lanes: int
    """Lanes in a group: a power of two, at most 32 and at most K / 4."""
    rows: int
    """State rows that a group holds: at most `lanes`."""
    threads: int
    """Threads in a block."""

    @classmethod
    def streaming(cls, key_size: int, threads: int = 256) -> "Sharing":
        """The sharing for a state that passes through once: a quad a lane, and 8 rows a warp."""
        return cls(lanes=key_size // QUAD, rows=key_size // 16, threads=threads)

    @property
    def block_rows(self) -> int:
        return self.threads // self.lanes * self.rows

    def launch_shape(self, blocks: Int32, resident: int = 512) -> dict[str, object]:
        """Keywords for `launch` that leave registers for `resident` threads a multiprocessor, so blocks overlap."""
        return {"grid": (blocks, 1, 1), "block": (self.threads, 1, 1), **launch_bounds(resident)}

    def blocks_per_state(self, shape: tuple[int, ...]) -> int:
        """How many blocks share one sequence's state, of shape `[HV, V, K]`."""
        return shape[0] * shape[1] // self.block_rows

    def locate(self, block: Int32, shape: tuple[int, ...]) -> tuple[Int64, Int32, Int32]:
        """A block's sequence, head and first row. Blocks follow the order of the state's memory."""
        per_state, size = self.blocks_per_state(shape), shape[1]
        row = mod(block, per_state) * self.block_rows
        return Int64(block // per_state), row // size, mod(row, size)


class Share:
    """The calling thread's part of one head's state. The block's rows begin at `first_row`."""

    def __init__(self, sharing: Sharing, first_row: Int32, *, aligned: bool) -> None:
        thread, _, _ = cute.arch.thread_idx()
        self.sharing = sharing
        self._aligned = aligned
        self.lane = mod(thread, sharing.lanes)
        self._first_row = first_row + thread // sharing.lanes * sharing.rows

    def load_channels(self, vector: cute.Tensor) -> Channels:
        """This lane's channels of a vector of length K."""
        return tuple(x for start in self._quads(vector) for x in self._load_quad(vector, start))

    def load_per_row(self, vector: cute.Tensor) -> PerRow:
        """The entries of a vector of length V that belong to this group's rows."""
        return tuple(vector[row].to(Float32) for row in self.rows())

    def load_row_quads(self, vector: cute.Tensor) -> PerRow:
        """The same, from a vector that is as aligned as the channels are."""
        return tuple(x for start in self.rows()[::QUAD] for x in self._load_quad(vector, start))

    def store_channels(self, vector: cute.Tensor, channels: Channels) -> None:
        for i, start in enumerate(self._quads(vector)):
            self._store_quad(vector, start, channels[QUAD * i : QUAD * (i + 1)])

    def load_state(self, state: cute.Tensor) -> Rows:
        if _lies_by_channel(state):
            columns = [self.load_row_quads(column) for column in self._columns(state)]
            return tuple(zip(*columns, strict=True))
        return tuple(self.load_channels(state[row, None]) for row in self.rows())

    def store_state(self, state: cute.Tensor, rows: Rows) -> None:
        if _lies_by_channel(state):
            for column, values in zip(self._columns(state), zip(*rows, strict=True), strict=True):
                for i in range(0, len(values), QUAD):
                    self._store_quad(column, self._first_row + i, values[i : i + QUAD])
        else:
            for row, channels in zip(self.rows(), rows, strict=True):
                self.store_channels(state[row, None], channels)

    def store_per_row(self, vector: cute.Tensor, values: PerRow) -> None:
        """Write one value a row. Every lane holds them all, so lane i writes the i-th."""
        mine = values[0]
        for i, value in enumerate(values[1:], start=1):
            mine = Float32(select_(self.lane == i, value, mine))
        _store_if(self.lane < len(values), vector, self._first_row + self.lane, mine)

    def dot(self, a: Channels, b: Channels) -> Float32:
        """The inner product over all K channels, with the same bits in every lane of the group."""
        total = reduce(add, (x * y for x, y in zip(a, b, strict=True)))
        distance = self.sharing.lanes // 2
        while distance:
            total += ops.shfl(total, distance, mode="bfly")
            distance //= 2
        return total

    def rows(self) -> list[Int32]:
        return [self._first_row + i for i in range(self.sharing.rows)]

    def _columns(self, state: cute.Tensor) -> list[cute.Tensor]:
        return [state[None, start + i] for start in self._quads(state[0, None]) for i in range(QUAD)]

    def _quads(self, vector: cute.Tensor) -> list[Int32]:
        step = QUAD * self.sharing.lanes
        return [QUAD * self.lane + start for start in range(0, cute.size(vector), step)]

    def _load_quad(self, vector: cute.Tensor, start: Int32) -> Channels:
        if not self._aligned:
            return tuple(vector[start + i].to(Float32) for i in range(QUAD))
        address = vector.iterator + start
        if vector.element_type is Float32:
            return tuple(ops.ld_global(address, num=QUAD, dtype=Float32))
        return widen(ops.ld_global(address, num=2), vector.element_type)

    def _store_quad(self, vector: cute.Tensor, start: Int32, quad: Channels) -> None:
        if self._aligned:
            ops.st_global(vector.iterator + start, quad)
        else:
            for i, x in enumerate(quad):
                vector[start + i] = x


def _lies_by_channel(state: cute.Tensor) -> bool:
    """Whether a `[V, K]` state is known to be stored as `[K, V]`, where quads go down the rows."""
    return isinstance(state.stride[0], int) and state.stride[0] == 1


@cute.jit
def _store_if(wanted: Boolean, vector: cute.Tensor, index: Int32, value: Float32) -> None:
    if wanted:
        vector[index] = value.to(vector.element_type)
