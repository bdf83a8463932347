"""What one launch works on, which part of it falls to a block, and how the block's threads reach that.

Every size, address and stride is a runtime value, so none causes a compile.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple, TypeVar

import cutlass
from cutlass import Float32, Int32, Int64, Numeric, Uint32, cute

from cula_core import ops
from cula_core.plugin import raw
from cula_kernels.device.flow import either, pick, when
from cula_kernels.device.math import Floats, Words, ceil_div
from cula_kernels.device.ptxas import stepped

CHUNK: Final = 16
"""Tokens that one step of the recurrence covers."""

T = TypeVar("T")
Integer = Any
"""An `int` on the host, and an `Int64` in a kernel."""


@dataclass(frozen=True)
class Shape:
    """What every recurrence's kernels are specialised on."""

    key_size: int
    value_size: int
    dtype: type[Numeric]

    @property
    def block_rows(self) -> int:
        """The rows of the state that one block holds, unless it shares a head with another."""
        return min(self.key_size, self.value_size)


class Tokens(NamedTuple):
    """A `[B, T, heads]` tensor, or one with contiguous channels after that: its address, and strides in bytes."""

    address: Integer = 0
    batch: Integer = 0
    token: Integer = 0
    head: Integer = 0


class States(NamedTuple):
    """fp32 states, seen as `[N, HV, V, K]`: an address, which is 0 if there are none, and strides in bytes."""

    address: Integer = 0
    sequence: Integer = 0
    head: Integer = 0
    row: Integer = 0
    column: Integer = 0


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
    bounds: Integer
    """`cu_seqlens`, of which only the low 32 bits of each entry are read."""
    bounds_stride: Integer
    segments: Integer
    """How many blocks share a sequence's tokens."""
    split: Integer
    """Whether two blocks share each head."""
    workspace: Integer
    """With several segments, an fp32 summary of each but the last."""
    rates: Integer = 0
    """The address of one fp32 for each head's gate."""
    dt_bias: Integer = 0
    """The address of the fp32 that are added to g."""
    l2norm: Integer = 0
    beta_ceiling: Integer = 0
    """If not 0, beta is this number times the sigmoid of its input."""
    reverse: Integer = 0
    """Whether the segments, and the chunks of each, are taken from the last back, as a gradient flows."""


NO_PROBLEM: Final = Problem._make([*[Tokens()] * 6, States(), States(), *[0] * (len(Problem._fields) - 8)])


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
    """One segment of one head of one sequence: `count` tokens, from token `first` of the row `batch`."""

    problem: Problem
    sequence: Int32
    segment: Int32
    head: Int32
    batch: Int32
    first: Int32
    count: Int32
    skipped: Int32
    """How many tokens of the sequence lie before these."""

    @classmethod
    def whole(cls, problem: Problem, sequence: Int32, head: Int32) -> "Work":
        start, stop = token_range(problem, sequence)
        batch = pick(problem.bounds == 0, sequence, 0)
        return cls(problem, sequence, Int32(0), head, batch, start, stop - start, Int32(0))

    @classmethod
    def of(cls, problem: Problem, sequence: Int32, segment: Int32, head: Int32) -> "Work":
        """Segments are counted in the order in which the state passes through them."""
        whole, segments = cls.whole(problem, sequence, head), Int32(problem.segments)
        place = pick(problem.reverse == 0, segment, segments - 1 - segment)
        return replace(whole.part(place, ceil_div(whole.chunks, segments) * CHUNK), segment=segment)

    def part(self, index: Int32, size: Int32) -> "Work":
        """The `index`th `size` tokens of a whole sequence."""
        skipped = cutlass.min(index * size, self.count)
        count = cutlass.min(size, self.count - skipped)
        return replace(self, first=self.first + skipped, count=count, skipped=skipped)

    @property
    def chunks(self) -> Int32:
        return ceil_div(self.count, CHUNK)

    def chunk(self, turn: Int32) -> Int32:
        """The chunk that the state passes through after `turn` others."""
        chunk: Int32 = pick(self.problem.reverse == 0, turn, cutlass.max(self.chunks - 1 - turn, 0))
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

    def state(self, states: States) -> Int64:
        """The address of this head's state."""
        return states.address + self.sequence * states.sequence + self.head * states.head

    def summary(self, segment: Any, size: int) -> Int64:
        """The address of a segment's summary, of `size` bytes."""
        problem = self.problem
        return (
            problem.workspace
            + ((self.sequence * problem.heads + self.head) * (problem.segments - 1) + segment) * size
        )


@dataclass(frozen=True)
class Cursor:
    """One thread's way into the tokens of a segment."""

    address: Int64
    stride: Uint32
    last: Int32

    def at(self, token: Any) -> Int64:
        """The address of a token. Those past the end read the last one again, so no load needs a guard."""
        return stepped(self.address, cutlass.min(token, self.last), self.stride)

    def load(self, token: Any, words: Any) -> Words:
        return tuple(ops.ld_global(self.at(token), num=words))

    def load_number(self, token: Any, dtype: type[Numeric]) -> Numeric:
        pointer = raw.cute_pointer(self.at(token), "global", dtype, dtype.width // 8)
        return cute.make_tensor(pointer, cute.make_layout(1))[0]

    def store(self, token: Int32, values: Any) -> None:
        """Nothing is written past the end."""
        address = self.at(token)
        when(token <= self.last, lambda: ops.st_global(address, values))

    def load_chunk(self, chunk: Int32, words: int) -> tuple[Words, ...]:
        return tuple(self.load(chunk * CHUNK + token, words) for token in range(CHUNK))


@dataclass(frozen=True)
class DenseCursor(Cursor):
    """Its rows, one for each head of each token, are counted in 32 bits: 2^32 of them would fill 512 GiB."""

    row: Int32
    heads: Int32
    offset: Any

    def at(self, token: Any) -> Int64:
        row = cutlass.min(token, self.last) * self.heads + self.row
        return stepped(self.address, row, self.stride) + Int64(Uint32(self.offset))


def token_range(problem: Problem, sequence: Int32) -> tuple[Int32, Int32]:
    """A sequence's tokens. Bounds that are out of order or out of range are clamped, so they stay in memory."""
    length = Int32(problem.length)

    def packed() -> tuple[Int32, Int32]:
        start, stop = (
            ops.ld_global(problem.bounds + (sequence + i) * problem.bounds_stride)[0] for i in (0, 1)
        )
        start = cutlass.min(cutlass.max(start, 0), length)
        return start, cutlass.min(cutlass.max(stop, start), length)

    whole = (Int32(0), length)
    result: tuple[Int32, Int32] = either(problem.bounds != 0, packed, lambda: whole, whole)
    return result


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
