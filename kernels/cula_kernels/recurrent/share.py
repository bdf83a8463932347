"""How the threads of a block share a `[V, K]` state.

Rows of the state never mix, so a group of a warp's lanes takes a few whole rows and needs no shared memory and no
barrier. Along K the group's lanes interleave in quads of four channels, and one quad is one access.

    channel   0..3    4..7    ...   4(L-1)..   4L..     ...
    lane      0       1       ...   L-1        0        ...       (L lanes to a group)

A sum over K adds the quads in one order however they are dealt out, so every layout gives the same bits.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.device.math import QUAD, Channels, Floats, mod, narrow, plus, sum_over_lanes, widen
from cula_kernels.device.ptxas import launch_bounds

PerRow = Floats
"""One number for each of a group's state rows."""

Rows = tuple[Channels, ...]
"""One lane's share of its group's state rows."""


def most_lanes(key_size: int) -> int:
    """The largest group that divides K's quads evenly."""
    quads = key_size // QUAD
    return quads & -quads


def fewest_lanes(key_size: int) -> int:
    """The smallest group whose lanes have registers for their channels of a token."""
    return 16 if key_size > 96 else 8


@dataclass(frozen=True)
class Sharing:
    """How a block deals rows out."""

    lanes: int
    """Lanes in a group: a power of two that divides K / 4."""
    rows: int
    """State rows that a group holds: a power of two, at most `lanes`."""
    block_rows: int
    run: int = QUAD
    """Neighbouring channels of a lane. Two quads make a wider access, and sums whose last bits differ."""

    @classmethod
    def light(cls, key_size: int, block_rows: int) -> "Sharing":
        """8 rows a warp, which keeps a token's work short."""
        return cls(most_lanes(key_size), most_lanes(key_size) // 4, block_rows)

    @classmethod
    def dense(cls, key_size: int, block_rows: int) -> "Sharing":
        """16 rows a warp: enough bytes in flight for a 16-bit state, and few enough threads for a whole head."""
        return cls(fewest_lanes(key_size), fewest_lanes(key_size) // 2, block_rows)

    @property
    def threads(self) -> int:
        return self.block_rows // self.rows * self.lanes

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


class Fetched(NamedTuple):
    """The registers into which a thread's rows are loading. Its methods wait for them, and widen them."""

    words: Sequence[Any]
    dtype: type[Numeric]
    shape: tuple[int, int]
    strides: tuple[int, int]
    first_row: int = 0

    @classmethod
    def of(cls, rows: Rows) -> "Fetched":
        return cls([x for row in rows for x in row], Float32, (len(rows), len(rows[0])), (len(rows[0]), 1))

    def rows(self) -> Rows:
        return self._channels(range(self.shape[1]))

    def quads(self) -> Iterator[Rows]:
        """Each is widened as it is wanted, since the registers may not hold them all."""
        return (self._channels(range(first, first + QUAD)) for first in range(0, self.shape[1], QUAD))

    def in_pairs(self) -> Iterator["Fetched"]:
        """The same rows, two at a time. They are widened anew, so no wider copy stays in registers until then."""
        words = ops.reg_fence(tuple(self.words))
        for first in range(0, self.shape[0], 2):
            yield self._replace(words=words, shape=(2, self.shape[1]), first_row=first)

    def _channels(self, channels: range) -> Rows:
        down, across = self.strides
        places = [
            (self.first_row + row) * down + c * across for row in range(self.shape[0]) for c in channels
        ]
        if self.dtype is Float32:
            return pieces_of([self.words[i] for i in places], len(channels))
        pairs = {i: widen([self.words[i]], self.dtype) for i in sorted({i // 2 for i in places})}
        return pieces_of([pairs[i // 2][i % 2] for i in places], len(channels))


class Share:
    """The calling thread's part of one head's state. The block's rows begin at `first_row`.

    Each lane also stands for one of its group's rows, `own_row`: it loads that row's value and stores its output.
    `aligned` says whether a quad of a token's vector is one aligned access.
    """

    def __init__(self, sharing: Sharing, first_row: Int32, *, aligned: bool) -> None:
        thread, _, _ = cute.arch.thread_idx()
        self.sharing, self._aligned = sharing, aligned
        self.lane, self.block_row = mod(thread, sharing.lanes), first_row
        self.first_row = first_row + thread // sharing.lanes * sharing.rows
        """Of the group."""
        self.first_channel = sharing.run * self.lane
        self._lanes_per_row = sharing.lanes // sharing.rows
        self.own_row = self.first_row + self.lane // self._lanes_per_row

    def rows(self) -> list[Int32]:
        return [self.first_row + i for i in range(self.sharing.rows)]

    def in_pairs(self) -> Iterator["Share"]:
        """The same rows, two at a time. These have no `own_row`."""
        for first in range(0, self.sharing.rows, 2):
            pair = copy(self)
            pair.sharing, pair.first_row = replace(self.sharing, rows=2), self.first_row + first
            yield pair

    def load_channels(self, vector: cute.Tensor) -> Channels:
        """This lane's channels of a vector of length K."""
        starts = self.quad_offsets(cute.size(vector))
        if not self._aligned:
            return tuple(
                vector[self.first_channel + start + i].to(Float32) for start in starts for i in range(QUAD)
            )
        return _widened(_fetch(vector.iterator + self.first_channel, starts, QUAD), vector)

    def store_channels(self, vector: cute.Tensor, channels: Channels) -> None:
        """The vector is aligned, as is that of `load_per_row`."""
        _store(vector.iterator + self.first_channel, self.quad_offsets(cute.size(vector)), channels)

    def read_channels(self, vector: cute.Pointer, size: int) -> Channels:
        """This lane's channels of an fp32 vector in shared memory."""
        first = vector + self.first_channel
        return tuple(x for start in self.quad_offsets(size) for x in read_quad(first + start))

    def write_channels(self, vector: cute.Pointer, channels: Channels) -> None:
        first = vector + self.first_channel
        starts = self.quad_offsets(len(channels) * self.sharing.lanes)
        for start, quad in zip(starts, pieces_of(channels, QUAD), strict=True):
            ops.st_shared(first + start, quad)

    def load_per_row(self, vector: cute.Tensor) -> PerRow:
        """The entries of an fp32 vector of length V that belong to this group's rows."""
        starts, width = self.row_runs(Float32)
        return _widened(_fetch(vector.iterator + self.first_row, starts, width), vector)

    def read_per_row(self, vector: cute.Pointer) -> PerRow:
        """The same, from shared memory."""
        starts, width = self.row_runs(Float32)
        num: Any = width
        first = vector + self.first_row
        return tuple(x for start in starts for x in ops.ld_shared(first + start, num=num, dtype=Float32))

    def fetch_state(self, state: cute.Tensor) -> "Fetched":
        """Start loading this thread's part of a state."""
        key_size, rows = state.shape[1], self.sharing.rows
        shape = rows, key_size // self.sharing.lanes
        if (accesses := self._accesses(state)) is None:
            values = [state[row, c].to(Float32) for row in self.rows() for c in self._channels(key_size)]
            return Fetched(values, Float32, shape, (shape[1], 1))
        strides = (shape[1], 1) if _is_unit(state.stride[1]) else (1, rows)
        return Fetched(_fetch(*accesses), state.element_type, shape, strides)

    def store_state(self, state: cute.Tensor, rows: Rows) -> None:
        if (accesses := self._accesses(state)) is None:
            for row, values in zip(self.rows(), rows, strict=True):
                for channel, x in zip(self._channels(state.shape[1]), values, strict=True):
                    state[row, channel] = x.to(state.element_type)
        else:
            lines = rows if _is_unit(state.stride[1]) else zip(*rows, strict=True)
            _store(*accesses[:2], [x for line in lines for x in line])

    def store_own(self, vector: cute.Tensor, value: Float32) -> None:
        """Write `own_row` of a vector of length V."""
        _store_if(mod(self.lane, self._lanes_per_row) == 0, vector, self.own_row, value)

    def dot(self, a: Channels, b: Channels) -> Float32:
        """The inner product over all K channels, with the same bits in every lane of the group."""
        return self._sum_over(self.sharing.lanes, _local_dot(a, b))

    def own_dot(self, rows: Rows, b: Channels) -> Float32:
        """The inner product of `own_row` with `b`."""
        sums = [_local_dot(row, b) for row in rows]
        return self._sum_over(self._lanes_per_row, sum_over_lanes(sums, self.lane, self._lanes_per_row))

    def gather(self, own: Float32) -> PerRow:
        """Each row's number, from the lanes that stand for it."""
        width: Any = self.sharing.lanes
        return tuple(ops.shfl(own, lane, width=width) for lane in range(0, width, self._lanes_per_row))

    def row_runs(self, dtype: type[Numeric]) -> tuple[range, int]:
        """Where the group's rows are neighbours in memory: the first of each access, and the rows in one."""
        width = min(self.sharing.rows, 128 // dtype.width)
        return range(0, self.sharing.rows, width), width

    def quad_offsets(self, size: int) -> list[int]:
        """This lane's quads, counted from its first channel."""
        run = self.sharing.run
        return [start + i for start in range(0, size, run * self.sharing.lanes) for i in range(0, run, QUAD)]

    def channel_offsets(self, size: int) -> list[int]:
        """This lane's channels, counted from its first."""
        return [start + i for start in self.quad_offsets(size) for i in range(QUAD)]

    def _sum_over(self, lanes: int, total: Float32) -> Float32:
        while lanes := lanes // 2:
            total += ops.shfl(total, lanes, mode="bfly")
        return total

    def _channels(self, size: int) -> list[Int32]:
        return [self.first_channel + offset for offset in self.channel_offsets(size)]

    def _accesses(self, state: cute.Tensor) -> tuple[cute.Pointer, list[int], int] | None:
        """This thread's first element, and the offset and width of each access. None if the state is not packed."""
        value_size, key_size = state.shape
        if _is_unit(state.stride[1]):
            runs = range(0, key_size, self.sharing.run * self.sharing.lanes)
            offsets = [row * key_size + start for row in range(self.sharing.rows) for start in runs]
            return (
                state.iterator + (self.first_row * key_size + self.first_channel),
                offsets,
                self.sharing.run,
            )
        if _is_unit(state.stride[0]):
            starts, width = self.row_runs(state.element_type)
            offsets = [c * value_size + row for c in self.channel_offsets(key_size) for row in starts]
            return state.iterator + (self.first_channel * value_size + self.first_row), offsets, width
        return None


def _is_unit(stride: Any) -> bool:
    return isinstance(stride, int) and stride == 1


def pieces_of(values: Sequence[Any], size: int) -> Rows:
    return tuple(tuple(values[i : i + size]) for i in range(0, len(values), size))


def _local_dot(a: Channels, b: Channels) -> Float32:
    """Over one lane's channels. Its quads are paired as the shuffles would pair them, were they in lanes apart."""
    sums = tuple(reduce(add, quad) for quad in pieces_of([x * y for x, y in zip(a, b, strict=True)], QUAD))
    while len(sums) % 2 == 0:
        sums = plus(*pieces_of(sums, len(sums) // 2))
    return reduce(add, sums)


def _fetch(first: cute.Pointer, offsets: Sequence[int], width: int) -> list[Any]:
    """The registers that hold `width` elements at each offset."""
    num, kind = width * first.dtype.width // 32, Float32 if first.dtype is Float32 else Int32
    return [word for offset in offsets for word in ops.ld_global(first + offset, num=num, dtype=kind)]


def _widened(words: Sequence[Any], tensor: cute.Tensor) -> Floats:
    return tuple(words) if tensor.element_type is Float32 else widen(words, tensor.element_type)


def _store(first: cute.Pointer, offsets: Sequence[int], values: Sequence[Float32]) -> None:
    for offset, piece in zip(offsets, pieces_of(values, len(values) // len(offsets)), strict=True):
        ops.st_global(first + offset, piece if first.dtype is Float32 else narrow(piece, first.dtype))


@cute.jit
def _store_if(wanted: Boolean, vector: cute.Tensor, index: Int32, value: Float32) -> None:
    if wanted:
        vector[index] = value.to(vector.element_type)


def read_quad(pointer: cute.Pointer) -> Floats:
    """Of an fp32 vector in shared memory."""
    return tuple(ops.ld_shared(pointer, num=QUAD, dtype=Float32))
