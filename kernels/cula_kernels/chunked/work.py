"""Which tokens of which head a block works on, and how its threads reach them."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, Int64, Numeric, Uint32

from cula_core import inline_ptx, ops
from cula_kernels.chunked.problem import CHUNK, Problem, States, Tokens
from cula_kernels.flow import either, pick, when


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
        """The `index`th run of `size` tokens of a whole sequence."""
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

    def stream(self, tokens: Tokens, offset: Any, *, grouped: bool = False) -> "Stream":
        """This segment of `tokens`, from `offset` bytes into each token's channels."""
        head = self.head // Int32(self.problem.group) if grouped else self.head
        address = tokens.address + self.batch * tokens.batch + self.first * tokens.token + head * tokens.head
        return Stream(address + offset, Uint32(tokens.token), self.count - 1)

    def dense(self, tokens: Tokens, size: int, offset: Any) -> "Stream":
        """The same for a contiguous tensor with `size` bytes a head. All such streams share their registers."""
        heads = Int32(self.problem.heads)
        row = (self.batch * Int32(self.problem.length) + self.first) * heads + self.head
        return DenseStream(tokens.address, Uint32(size), self.count - 1, row, heads, offset)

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
class Stream:
    """One thread's way into the tokens of a segment."""

    address: Int64
    stride: Uint32
    last: Int32

    def at(self, token: Any) -> Int64:
        """The address of a token. Those past the end read the last one again, so no load needs a guard."""
        return stepped(self.address, cutlass.min(token, self.last), self.stride)

    def load(self, token: Any, words: Any) -> tuple[Int32, ...]:
        return tuple(ops.ld_global(self.at(token), num=words))

    def store(self, token: Int32, values: Any) -> None:
        """Nothing is written past the end."""
        address = self.at(token)
        when(token <= self.last, lambda: ops.st_global(address, values))

    def load_chunk(self, chunk: Int32, words: int) -> tuple[tuple[Int32, ...], ...]:
        return tuple(self.load(chunk * CHUNK + token, words) for token in range(CHUNK))


@dataclass(frozen=True)
class DenseStream(Stream):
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


def parameters(address: Int64, index: Int64, count: int) -> tuple[Float32, ...]:
    """`count` fp32 from `index` on, or zeros if the tensor is absent."""
    nothing = (Float32(0),) * count
    result: tuple[Float32, ...] = either(
        address != 0,
        lambda: tuple(ops.ld_global(address + 4 * (index + i), dtype=Float32)[0] for i in range(count)),
        lambda: nothing,
        nothing,
    )
    return result


def widen(words: tuple[Int32, ...], dtype: type[Numeric]) -> tuple[Float32, ...]:
    """The elements of `dtype` in `words`."""
    if dtype is Float32:
        return tuple(ops.bitcast(words, Float32))
    return tuple(x for word in words for x in ops.unpack(word, fmt=_format(dtype)))


def narrow(values: Any, dtype: type[Numeric] = cutlass.BFloat16) -> tuple[Int32, ...]:
    """`values` rounded to a 16-bit `dtype`, two to a word."""
    return tuple(ops.pack(values[i], values[i + 1], fmt=_format(dtype)) for i in range(0, len(values), 2))


def remainder(values: Any) -> tuple[Float32, ...]:
    """What rounding to bf16 takes from `values`."""
    return tuple(
        x - rounded for x, rounded in zip(values, widen(narrow(values), cutlass.BFloat16), strict=True)
    )


def ceil_div(a: Int32, b: Any) -> Int32:
    return Int32((Uint32(a) + Uint32(b) - 1) // Uint32(b))


def stepped(address: Int64, index: Int32, stride: Uint32) -> Int64:
    """`address + index * stride`. Written as arithmetic, it becomes a 64-bit product."""
    return inline_ptx("mad.wide.u32 $0, $1, $2, $3;", index, stride, address, outputs=Int64, pure=True)


def _format(dtype: type[Numeric]) -> Any:
    return "f16x2" if dtype is Float16 else "bf16x2"
