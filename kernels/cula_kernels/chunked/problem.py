"""What one launch works on, which part of it falls to a block, and how the block's threads reach that.

Every size, address and stride is a runtime value, so none causes a compile.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

import cutlass
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Numeric, Uint32, cute

from cula_core import ops
from cula_core.plugin import raw
from cula_kernels.device.flow import either, pick, when
from cula_kernels.device.math import Floats, Words, ceil_div, mod, narrow
from cula_kernels.device.ptxas import stepped
from cula_kernels.device.tiles import Tile

CHUNK: Final = 16
"""Tokens that one step of the recurrence covers."""

LARGEST: Final = 2**31 - 1

T = TypeVar("T")
Integer = Any
"""An `int` on the host, and an `Int64` in a kernel."""


@dataclass(frozen=True)
class Shape:
    """What every recurrence's kernels are specialised on."""

    key_size: int
    value_size: int
    dtype: type[Numeric]
    whole_size: int = 0
    """If not 0, the kernel's values are a slice of so many."""
    narrow_dtype: type[Numeric] = BFloat16
    """Of the states that are not fp32."""

    @property
    def pitch(self) -> int:
        """The entries in a row of a state that is stored `[K, V]`. The kernels' own states have that form too."""
        return self.whole_size or self.value_size

    @property
    def state_bytes(self) -> int:
        return 4 * self.key_size * self.pitch

    @property
    def suits_pairs(self) -> bool:
        """Whether two warpgroups can hold half of a state each."""
        return self.value_size == 128 and self.key_size % 64 == 0

    def slices(self) -> list[slice]:
        """A state's rows never mix, so launches that hold 64 or 128 of them serve any V. Two overlap if V is 96."""
        whole = self.value_size
        size = 128 if whole >= 128 else 64
        return [slice(min(first, whole - 64), min(first + size, whole)) for first in range(0, whole, size)]


class Tokens(NamedTuple):
    """A `[B, T, heads]` tensor, or one with contiguous channels after that: its address, and strides in bytes."""

    address: Integer = 0
    batch: Integer = 0
    token: Integer = 0
    head: Integer = 0


class States(NamedTuple):
    """States `[N, HV]`, each contiguous and aligned: an address, which is 0 if there are none, and strides in bytes."""

    address: Integer = 0
    sequence: Integer = 0
    head: Integer = 0
    v_first: Integer = 0
    """Whether a state is stored `[V, K]`, and not `[K, V]`."""
    is_narrow: Integer = 0
    """Whether they are in `Shape.narrow_dtype`, and not fp32. Only a launch with a `Pool` heeds it."""

    def at(self, slot: Int32, head: Int32) -> "Stored":
        return Stored(
            self.address + slot * self.sequence + head * self.head, self.v_first != 0, self.is_narrow != 0
        )


class Stored(NamedTuple):
    """One state in global memory. The defaults are those of the kernels' own."""

    address: Int64
    v_first: Any = False
    is_narrow: Any = False

    def unless(self, condition: Boolean, other: "Stored") -> "Stored":
        flags = (
            a if a is b else pick(condition, Boolean(b), a) for a, b in zip(self[1:], other[1:], strict=True)
        )
        return Stored(pick(condition, other.address, self.address), *flags)


class Table(NamedTuple):
    """Integers on one or two axes: their address, strides in bytes, and the bytes of each."""

    address: Integer = 0
    row: Integer = 0
    column: Integer = 0
    size: Integer = 0

    def at(self, row: Int32, column: Any = 0) -> Int64:
        return self.address + row * self.row + column * self.column

    def load(self, row: Int32, column: Any = 0) -> Int32:
        """An int32 or an int64, clamped to the range from -1 to `LARGEST`."""
        low, high = (ops.ld_global(self.at(row, column) + offset)[0] for offset in (0, self.size - 4))
        is_large = (low < 0) | ((self.size == 8) & (high > 0))
        return pick(high < 0, Int32(-1), pick(is_large, Int32(LARGEST), low))


class Pool(NamedTuple):
    """What serving adds to a problem. `pool` reads it."""

    indices: Table = Table()
    """Each sequence's slot of the initial and final states. Without it, that is the sequence's own index."""
    has_state: Table = Table()
    slots: Integer = 0
    null_slot: Integer = -1
    kept: States = States()
    """Where the states go that are wanted from within sequences."""
    kept_slots: Integer = 0
    kept_null_slot: Integer = -1
    offsets: Table = Table()
    kept_indices: Table = Table()
    columns: Integer = 0
    """Of those two tables."""
    interval: Integer = 0
    """If not 0, the state before each run of so many tokens is kept, from the slot in `kept_indices` on."""


NO_POOL: Final = Pool()


class Problem(NamedTuple):
    """The arguments of a launch, but for its floats. An address of 0 stands for an absent tensor.

    Only the rule reads `g`, `beta`, and the fields from `rates` to `beta_ceiling`, so their shapes are its own affair.
    """

    q: Tokens
    k: Tokens
    v: Tokens
    o: Tokens
    g: Tokens
    beta: Tokens
    initial: States
    final: States
    sequences: Integer
    length: Integer
    """T: the tokens of a batch row, or of all the packed sequences."""
    heads: Integer
    """Value heads."""
    group: Integer
    """Value heads to a key head."""
    bounds: Table
    """`cu_seqlens`. Only `plan` reads it."""
    blocks: Integer
    """How many blocks share the sweep."""
    summaries: Integer
    """How many summaries there is room for. With none, no sequence is cut."""
    plan: Integer
    """The address of the tables that `plan` fills."""
    workspace: Integer
    """The address of the scratch memory that `Workspace` lays out."""
    rates: Integer = 0
    """The address of one fp32 for each head's gate."""
    dt_bias: Integer = 0
    """The address of the fp32 that are added to g."""
    l2norm: Integer = 0
    beta_ceiling: Integer = 0
    """If not 0, beta is this number times the sigmoid of its input."""
    reverse: Integer = 0
    """Whether the segments, and the chunks of each, are taken from the last back, as a gradient flows."""
    convolvers: Integer = 0
    """If not 0, the stream's previous kernel is a convolution. Of our inputs it writes only q, k, v and beta."""
    marks: Integer = 0
    """If not 0, the call is a `relay`. It is then the marks' address, and `convolvers` counts blocks."""
    saved_vectors: Integer = 0
    saved_states: Integer = 0
    """Where a forward pass leaves what the backward pass would recompute, if its kernel does so. See `backward`."""
    pool: Pool | None = NO_POOL
    """None in the kernels that are compiled without one."""


NO_PROBLEM: Final = Problem._make(
    [*[Tokens()] * 6, States(), States(), 0, 0, 0, 0, Table(), *[0] * 13, NO_POOL]
)


def flatten(fields: Integer) -> tuple[Integer, ...]:
    """Nested named tuples as one flat tuple, which is how they cross into compiled code."""
    integers: list[Integer] = []
    for field in fields:
        if isinstance(field, tuple):
            integers += flatten(field)
        else:
            integers.append(field)
    return tuple(integers)


def unflatten(like: T, integers: Iterable[Integer]) -> T:
    """The inverse of `flatten`."""
    rest = iter(integers)

    def fill(field: Any) -> Any:
        return field._make(map(fill, field)) if hasattr(field, "_make") else next(rest)

    filled: T = fill(like)
    return filled


@dataclass(frozen=True)
class Work:
    """Some chunks of one head of one sequence: `count` tokens, from token `first` of the row `batch`."""

    problem: Problem
    sequence: Int32
    head: Int32
    batch: Int32
    first: Int32
    count: Int32
    skipped: Int32
    """How many tokens of the sequence lie before these."""
    length: Int32
    """How many it has in all."""

    @classmethod
    def whole(cls, problem: Problem, sequence: Int32, head: Int32, start: Int32, length: Int32) -> "Work":
        return cls(
            problem,
            sequence,
            head,
            pick(problem.bounds.address == 0, sequence, 0),
            start,
            length,
            Int32(0),
            length,
        )

    def turns(self, first: Int32, count: Int32) -> "Work":
        """The `count` chunks of a whole sequence that the state passes through after `first` others."""
        return self.part(pick(self.problem.reverse == 0, first, self.chunks - first - count), count)

    def part(self, first: Int32, chunks: Int32) -> "Work":
        """At most `chunks` chunks of a whole sequence, from chunk `first` on."""
        skipped = first * CHUNK
        count = cutlass.min(chunks * CHUNK, self.count - skipped)
        return replace(self, first=self.first + skipped, count=count, skipped=skipped)

    @property
    def chunks(self) -> Int32:
        return ceil_div(self.count, CHUNK)

    def chunk(self, turn: Int32) -> Int32:
        """The chunk that the state passes through after `turn` others."""
        chunk: Int32 = pick(self.problem.reverse == 0, turn, self.chunks - 1 - turn)
        return chunk

    def cursor(self, tokens: Tokens, offset: Any, *, grouped: bool = False) -> "Cursor":
        """This segment of `tokens`, from `offset` bytes into each token's channels."""
        head = self.head // Int32(self.problem.group) if grouped else self.head
        address = tokens.address + self.batch * tokens.batch + self.first * tokens.token + head * tokens.head
        return Cursor(address + offset, Uint32(tokens.token), self.count - 1)

    def dense(self, tokens: Tokens, size: int, offset: Any) -> "Cursor":
        """The same for a contiguous tensor with `size` bytes a head. All such cursors share their registers."""
        heads = Int32(self.problem.heads)
        row = (self.batch * Int32(self.problem.length) + self.first) * heads + self.head
        return DenseCursor(tokens.address, Uint32(size), self.count - 1, row, heads, offset)


@dataclass(frozen=True)
class Cursor:
    """One thread's way into the tokens of a segment."""

    address: Int64
    stride: Uint32
    last: Int32

    def at(self, token: Any) -> Int64:
        """The address of a token. Those past the end read the last one again, so no load needs a guard."""
        return stepped(self.address, cutlass.min(token, self.last), self.stride)

    def skipping(self, tokens: Int32, offset: Any) -> "Cursor":
        """From a later token on, and `offset` more bytes into each."""
        return Cursor(
            stepped(self.address, tokens, self.stride) + Int64(Uint32(offset)),
            self.stride,
            self.last - tokens,
        )

    def load(self, token: Any, words: Any) -> Words:
        return tuple(ops.ld_global(self.at(token), num=words))

    def load_number(self, token: Any, dtype: type[Numeric]) -> Numeric:
        return load_number(self.at(token), dtype)

    def store(self, token: Int32, values: Any) -> None:
        """Nothing is written past the end."""
        address = self.at(token)
        when(token <= self.last, lambda: ops.st_global(address, values))

    def store_number(self, token: Int32, value: Float32, dtype: type[Numeric]) -> None:
        """The same for one number, which is rounded to `dtype`."""
        address, is_wide = self.at(token), dtype is Float32
        word = (value,) if is_wide else narrow((value, value), dtype)
        when(token <= self.last, lambda: ops.st_global(address, word, element="b32" if is_wide else "b16"))

    def store_each(self, first: Int32, pieces: Iterable[tuple[int, int, Any]]) -> None:
        """`store`, with one address worked out for all. A piece is tokens past `first`, an offset, and values.

        L2 is told to evict them first, so that it keeps the inputs that have been fetched ahead.
        """
        address, left = self.at(first), self.last - first
        for later, offset, values in pieces:
            when(
                later <= left,
                partial(ops.st_global, address + later * self.pitch + offset, values, cop="cs"),
            )

    @property
    def pitch(self) -> Int64:
        """The bytes from a token to the next."""
        return Int64(self.stride)

    def copy_chunk(self, chunk: Int32, tile: Tile, columns: int, start: Any = 0) -> None:
        """Start a warp's copy of `columns` 16-bit channels of each token to a row of `tile`, or of zeros.

        They begin at `start` in both, which is a multiple of 64.
        """
        token, column = tile.lane // 8, start + mod(tile.lane, 8) * 8
        own = self.skipping(chunk * CHUNK + token, 2 * column)
        for step in range(0, CHUNK, 4):
            source, size = own.address + step * self.pitch, pick(step <= own.last, Int32(16), 0)
            for first in range(0, columns, 64):
                target = tile.at(token + step, column, first // 16)
                copy = partial(ops.cp_async, target, source + 2 * first, size=16, cop="cg", src_size=size)
                when(first + 64 <= columns or mod(tile.lane, 8) * 8 < columns - first, copy)

    def prefetch_chunk(self, chunk: Int32, lane: Int32, size: int) -> None:
        """Have a warp bring the first `size` bytes of each token into the L2 cache."""
        address = self.at(chunk * CHUNK + mod(lane, 16)) + Int64(Uint32(mod(lane // 16 * 128, size)))
        for offset in range(0, size, 256):
            ops.prefetch(address + offset)


@dataclass(frozen=True)
class DenseCursor(Cursor):
    """Its rows, one for each head of each token, are counted in 32 bits: 2^32 of them would fill 512 GiB."""

    row: Int32
    heads: Int32
    offset: Any

    @property
    def pitch(self) -> Int64:
        return Int64(self.stride * Uint32(self.heads))

    def at(self, token: Any) -> Int64:
        row = cutlass.min(token, self.last) * self.heads + self.row
        return stepped(self.address, row, self.stride) + Int64(Uint32(self.offset))


def copy_chunks(cursors: Iterable[Cursor], chunk: Int32, tiles: Iterable[Tile]) -> None:
    """Start a copy from each cursor that fills its tile, and end the group of copies."""
    for cursor, tile in zip(cursors, tiles, strict=False):
        cursor.copy_chunk(chunk, tile, tile.columns)
    ops.cp_async_commit_group()


def await_copies() -> None:
    """Until those of the whole warp have landed."""
    ops.cp_async_wait_group(0)
    cute.arch.sync_warp()


def load_number(address: Int64, dtype: type[Numeric]) -> Numeric:
    pointer = raw.cute_pointer(address, "global", dtype, dtype.width // 8)
    return cute.make_tensor(pointer, cute.make_layout(1))[0]


def load_parameters(address: Int64, index: Int64, count: int) -> Floats:
    """`count` fp32 from `index` on, or zeros if the tensor is absent."""
    nothing = (Float32(0),) * count
    result: Floats = either(
        address != 0,
        lambda: tuple(ops.ld_global(address + 4 * (index + i), dtype=Float32)[0] for i in range(count)),
        lambda: nothing,
        nothing,
    )
    return result
