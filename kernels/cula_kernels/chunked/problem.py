"""What one launch works on. Every size, address and stride is a runtime value, so none causes a compile."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeVar

from cutlass import Numeric

CHUNK: Final = 16
"""Tokens that one step of the recurrence covers."""

T = TypeVar("T")
Word = Any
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
    """A `[B, T, heads, channels]` tensor with contiguous channels: its address, and its strides in bytes."""

    address: Word = 0
    batch: Word = 0
    token: Word = 0
    head: Word = 0


class States(NamedTuple):
    """fp32 states, seen as `[N, HV, V, K]`: an address, which is 0 if there are none, and strides in bytes."""

    address: Word = 0
    sequence: Word = 0
    head: Word = 0
    row: Word = 0
    column: Word = 0


class Problem(NamedTuple):
    """The arguments of a launch, but for its floats. An address of 0 stands for an absent tensor."""

    q: Tokens
    k: Tokens
    v: Tokens
    o: Tokens
    g: Tokens
    beta: Tokens
    initial: States
    final: States
    sequences: Word
    length: Word
    """T: the tokens of a batch row, or of all the packed sequences."""
    heads: Word
    """Value heads."""
    group: Word
    """Value heads to a key head."""
    bounds: Word
    """`cu_seqlens`, of which only the low 32 bits of each entry are read."""
    bounds_stride: Word
    segments: Word
    """How many blocks share a sequence's tokens."""
    split: Word
    """Whether two blocks share each head."""
    workspace: Word
    """With several segments, an fp32 summary of each but the last."""
    rates: Word = 0
    """One fp32 a head: KDA's `A_log`, or Lightning's log-decay."""
    dt_bias: Word = 0
    l2norm: Word = 0
    beta_ceiling: Word = 0
    """If not 0, beta is this number times the sigmoid of its input."""

    reverse: Word = 0
    """Whether the segments, and the chunks of each, are taken from the last back, as a gradient flows."""


NO_PROBLEM: Final = Problem._make([*[Tokens()] * 6, States(), States(), *[0] * (len(Problem._fields) - 8)])


def flatten(fields: Word) -> tuple[Word, ...]:
    """Nested named tuples as one flat tuple, which is how they cross into compiled code."""
    words: list[Word] = []
    for field in fields:
        if isinstance(field, tuple):
            words += flatten(field)
        else:
            words.append(field)
    return tuple(words)


def unflatten(like: T, words: Iterable[Word]) -> T:
    """The inverse of `flatten`."""
    rest = iter(words)

    def fill(field: Any) -> Any:
        return field._make(map(fill, field)) if hasattr(field, "_make") else next(rest)

    filled: T = fill(like)
    return filled
