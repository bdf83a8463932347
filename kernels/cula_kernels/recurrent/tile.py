"""How the threads of a block share a ``[V, K]`` state.

Rows of the state never mix, so a group of neighbouring lanes takes a few whole rows and needs no
shared memory and no barrier. Along K the lanes interleave in runs of four channels: one run is one
128-bit access, and the group's accesses are contiguous.

    channel   0..3    4..7    ...   4(L-1)..   4L..     ...
    lane      0       1       ...   L-1        0        ...       (L lanes to a group)
"""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Final, Literal

from cutlass import Boolean, Float16, Float32, Int32, Int64, cute, select_

from cula_core import ops
from cula_kernels.indexing import mod

RUN: Final = 4
"""Neighbouring channels that one lane holds."""

Channels = tuple[Float32, ...]
"""One lane's share of a vector of length K."""

PerRow = tuple[Float32, ...]
"""One number for each of a group's state rows."""

Rows = tuple[Channels, ...]
"""One lane's share of its group's state rows."""


@dataclass(frozen=True)
class Tiling:
    """The shape of a block's work."""

    lanes: int
    """Lanes in a group: a power of two, at most 32 and at most K / 4."""
    rows: int
    """State rows that a group holds: at most ``lanes``."""
    threads: int
    """Threads in a block."""

    @classmethod
    def streaming(cls, key_size: int, threads: int = 256) -> "Tiling":
        """The shape for a state that passes through once: a run a lane, and 8 rows a warp."""
        return cls(lanes=key_size // RUN, rows=key_size // 16, threads=threads)

    @property
    def block_rows(self) -> int:
        return self.threads // self.lanes * self.rows

    def launch_shape(self, blocks: Int32, resident: int = 512) -> dict[str, object]:
        """Keywords for `launch` that leave registers for `resident` threads a multiprocessor, so blocks overlap.

        `min_blocks_per_mp` can say the same, but above 1 CuTeDSL needs a driver to compile it.
        """
        shape = {"grid": (blocks, 1, 1), "block": (self.threads, 1, 1)}
        return {**shape, "max_number_threads": (resident, 1, 1), "min_blocks_per_mp": 1}

    def blocks_per_state(self, shape: tuple[int, ...]) -> int:
        """How many blocks share one sequence's state, of shape ``[HV, V, K]``."""
        return shape[0] * shape[1] // self.block_rows

    def locate(self, block: Int32, shape: tuple[int, ...]) -> tuple[Int64, Int32, Int32]:
        """A block's sequence, head and first row. Blocks follow the order of the state's memory."""
        per_state, size = self.blocks_per_state(shape), shape[1]
        row = mod(block, per_state) * self.block_rows
        return Int64(block // per_state), row // size, mod(row, size)


class Tile:
    """The calling thread's part of one head's state. The block's rows begin at ``first_row``."""

    def __init__(self, tiling: Tiling, first_row: Int32, *, aligned: bool) -> None:
        thread, _, _ = cute.arch.thread_idx()
        self.tiling = tiling
        self._aligned = aligned
        self.lane = mod(thread, tiling.lanes)
        self._first_row = first_row + thread // tiling.lanes * tiling.rows

    def load_channels(self, vector: cute.Tensor) -> Channels:
        """This lane's channels of a vector of length K."""
        return tuple(x for start in self._runs(vector) for x in self._load_run(vector, start))

    def load_per_row(self, vector: cute.Tensor) -> PerRow:
        """The entries of a vector of length V that belong to this group's rows."""
        return tuple(vector[row].to(Float32) for row in self.rows())

    def load_row_runs(self, vector: cute.Tensor) -> PerRow:
        """The same, from a vector that is as aligned as the channels are."""
        return tuple(x for start in self.rows()[::RUN] for x in self._load_run(vector, start))

    def store_channels(self, vector: cute.Tensor, channels: Channels) -> None:
        for i, start in enumerate(self._runs(vector)):
            self._store_run(vector, start, channels[RUN * i : RUN * (i + 1)])

    def load_state(self, state: cute.Tensor) -> Rows:
        if _lies_by_channel(state):
            columns = [self.load_row_runs(column) for column in self._columns(state)]
            return tuple(zip(*columns, strict=True))
        return tuple(self.load_channels(state[row, None]) for row in self.rows())

    def store_state(self, state: cute.Tensor, rows: Rows) -> None:
        if _lies_by_channel(state):
            for column, values in zip(self._columns(state), zip(*rows, strict=True), strict=True):
                for i in range(0, len(values), RUN):
                    self._store_run(column, self._first_row + i, values[i : i + RUN])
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
        distance = self.tiling.lanes // 2
        while distance:
            total += ops.shfl(total, distance, mode="bfly")
            distance //= 2
        return total

    def rows(self) -> list[Int32]:
        return [self._first_row + i for i in range(self.tiling.rows)]

    def _columns(self, state: cute.Tensor) -> list[cute.Tensor]:
        return [state[None, start + i] for start in self._runs(state[0, None]) for i in range(RUN)]

    def _runs(self, vector: cute.Tensor) -> list[Int32]:
        step = RUN * self.tiling.lanes
        return [RUN * self.lane + start for start in range(0, cute.size(vector), step)]

    def _load_run(self, vector: cute.Tensor, start: Int32) -> Channels:
        if not self._aligned:
            return tuple(vector[start + i].to(Float32) for i in range(RUN))
        address = vector.iterator + start
        if vector.element_type is Float32:
            return tuple(ops.ld_global(address, num=RUN, dtype=Float32))
        fmt: Literal["f16x2", "bf16x2"] = "f16x2" if vector.element_type is Float16 else "bf16x2"
        return tuple(x for pair in ops.ld_global(address, num=2) for x in ops.unpack(pair, fmt=fmt))

    def _store_run(self, vector: cute.Tensor, start: Int32, run: Channels) -> None:
        if self._aligned:
            ops.st_global(vector.iterator + start, run)
        else:
            for i, x in enumerate(run):
                vector[start + i] = x


def _lies_by_channel(state: cute.Tensor) -> bool:
    """Whether a ``[V, K]`` state is known to be stored as ``[K, V]``, where runs go down the rows."""
    return isinstance(state.stride[0], int) and state.stride[0] == 1


def issue_loads() -> None:
    """Keep the loads above this call in flight together.

    To save registers ptxas moves each load down to its first use, which puts their latencies in
    series. It does not move one past a warp barrier.
    """
    cute.arch.sync_warp()


@cute.jit
def _store_if(wanted: Boolean, vector: cute.Tensor, index: Int32, value: Float32) -> None:
    if wanted:
        vector[index] = value.to(vector.element_type)
