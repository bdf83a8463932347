"""What one compiled token-by-token kernel is specialised on, and the arguments that it accepts.

PYTEST_DONT_REWRITE: with other asserts, its kernels would not be those in the disk cache.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Final, Literal, NamedTuple

from cutlass import Float32, Int64, Numeric, cute

from cula_kernels.device.fakes import Dtype, Size, aligned, strided
from cula_kernels.recurrent.share import Sharing
from cula_kernels.recurrent.step import TokenRule

MAX_DRAFTS: Final = 16
"""The most tokens that a sequence brings to one call on a pool, but for prefill."""
DECODE_ENTRIES: Final = 8
"""The most that decode lets a journal hold. With fewer it writes the state more often, and with more it reads more."""


class Parts(NamedTuple):
    """Something of each part of a journal's entry. Its note is two fp32: its scale, and its first channel's decay."""

    note: Any
    u: Any
    k: Any
    decay: Any


@dataclass(frozen=True)
class JournalForm:
    """A slot's row of a journal, in 4-byte words: a cursor for each value head, and `[heads, capacity, n]` a part."""

    value_heads: int
    value_size: int
    key_size: int
    group: int
    """How many value heads share a key."""
    by_channel: bool
    """Whether a decay has K numbers, and not one."""
    is_narrow: bool
    """Whether the vectors are in 16 bits."""
    takes_drafts: bool

    @property
    def capacity(self) -> int:
        return MAX_DRAFTS if self.takes_drafts else DECODE_ENTRIES

    @property
    def banks(self) -> int:
        """Verify may empty a journal and write drafts into it while other heads still read their shared keys."""
        return 2 if self.takes_drafts and self.group > 1 else 1

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.value_size, self.key_size

    @property
    def words(self) -> Parts:
        sizes = self.value_size, self.key_size, self.key_size * self.by_channel
        return Parts(2, *(size // (2 if self.is_narrow else 1) for size in sizes))

    @property
    def starts(self) -> list[int]:
        """Of the arrays, and the end of the last."""
        own = self.value_heads
        heads = Parts(own, own, own // self.group * self.banks, own)
        sizes = (
            _rounded(count * self.capacity * size) for count, size in zip(heads, self.words, strict=True)
        )
        return list(accumulate(sizes, initial=_rounded(own)))

    @property
    def size(self) -> int:
        """The last few words are spare, so that no two forms of one pool have the same size."""
        flags = self.banks == self.group == 2, self.by_channel, self.is_narrow, self.takes_drafts
        return _rounded(self.starts[-1], 256) + sum(16 * flag << i for i, flag in enumerate(flags))


def _rounded(words: int, multiple: int = 32) -> int:
    return -(-words // multiple) * multiple


@dataclass(frozen=True)
class PoolForm:
    """How a pool of shape `[slots, HV, V, K]` is stored."""

    dtype: type[Numeric] = Float32
    layout: Literal["rows", "channels", "strided"] = "rows"
    """In the first two each head is contiguous and 16-byte aligned, as `[V, K]` or as `[K, V]`."""
    has_null: bool = False
    """Whether the call names a slot that means padding."""
    journal: JournalForm | None = None

    def sharing(self, key_size: int) -> Sharing:
        """For a state that passes through once, in blocks of 64 rows."""
        return (Sharing.light if self.dtype is Float32 else Sharing.dense)(key_size, 64)

    def journal_sharing(self) -> Sharing:
        """For the tensor cores, with a block a head. In 16 bits a thread has twice the rows, and more blocks fit."""
        assert self.journal is not None
        size, is_narrow = self.journal.value_size, self.dtype is not Float32
        return Sharing(4, 4 if is_narrow and size > 64 else 2, size, run=8 if is_narrow else 4)

    def fake(self, state_shape: tuple[int, int, int], *axes: Size) -> cute.Tensor:
        """`axes` lie between the slots and the heads."""
        shape = (cute.sym_int64(), *axes, *state_shape)
        if self.layout == "strided":
            return strided(self.dtype, *shape)
        packed = (shape[-1], 1) if self.layout == "rows" else (1, shape[-2])
        return aligned(self.dtype, *shape, packed=packed, multiple=128 // self.dtype.width)

    def fake_journal(self, pool: cute.Tensor) -> cute.Tensor | None:
        return self.journal and aligned(Float32, pool.shape[0], self.journal.size)

    def fake_null_slot(self) -> Int64 | None:
        return Int64(0) if self.has_null else None


@dataclass(frozen=True)
class Variant:
    """Batch size, length, pool size, strides, the scale and the rule's constant are left to run time."""

    rule: TokenRule
    heads: int
    value_heads: int
    key_size: int
    value_size: int
    dtype: type[Numeric]
    g_dtype: Dtype = None
    beta_dtype: Dtype = None
    rates_dtype: Dtype = None
    dt_bias_dtype: Dtype = None
    index_dtype: Dtype = None
    """Of the slots' indices, or of `cu_seqlens`."""
    g_per_channel: bool = False
    """Whether g has a last axis of K, and dt_bias K numbers a head. If not, each has one number a head."""
    beta_per_row: bool = False
    aligned: bool = True
    """Whether each quad of channels in q, k, g and dt_bias is one aligned access."""
    pool: PoolForm = PoolForm()

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.value_size, self.key_size

    def fake_tokens(self, batch: Size, length: Size) -> tuple[cute.Tensor | None, ...]:
        """q, k, v, g and beta."""
        in_quads = aligned if self.aligned else strided
        per_head = (batch, length, self.value_heads)
        return (
            in_quads(self.dtype, batch, length, self.heads, self.key_size),
            in_quads(self.dtype, batch, length, self.heads, self.key_size),
            self.fake_output(batch, length),
            in_quads(self.g_dtype, *per_head, self.key_size)
            if self.g_per_channel
            else strided(self.g_dtype, *per_head),
            strided(self.beta_dtype, *per_head, *[self.value_size] * self.beta_per_row),
        )

    def fake_parameters(self) -> tuple[cute.Tensor | None, ...]:
        """rates and dt_bias."""
        fake = aligned if self.aligned and self.g_per_channel else strided
        biases = self.value_heads * (self.key_size if self.g_per_channel else 1)
        return strided(self.rates_dtype, self.value_heads), fake(self.dt_bias_dtype, biases)

    def fake_output(self, batch: Size, length: Size) -> cute.Tensor:
        return strided(self.dtype, batch, length, self.value_heads, self.value_size)
