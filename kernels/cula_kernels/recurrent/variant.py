"""What one compiled token-by-token kernel is specialised on, and the arguments that it accepts."""

from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar, Final, Literal

from cutlass import Float32, Int64, Numeric, cute

from cula_kernels.device.fakes import Dtype, Size, aligned, strided
from cula_kernels.recurrent.share import Sharing
from cula_kernels.recurrent.step import TokenRule

MAX_DRAFTS: Final = 16
"""The most tokens that a sequence brings to one call on a pool, but for prefill."""


@dataclass(frozen=True)
class JournalForm:
    """A slot's row of a journal, in 4-byte words: each value head's count of entries, and then three fp32 arrays.

    They hold u, k and the decay, each as `[heads, capacity, width]`.
    """

    value_heads: int
    value_size: int
    key_size: int
    group: int
    """How many value heads share a key."""
    by_channel: bool
    """Whether a decay has K numbers, and not one."""
    capacity: ClassVar = 8
    """With fewer entries the state is written more often, and with more each step has more to read."""

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.value_size, self.key_size

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.value_size, self.key_size, self.key_size if self.by_channel else 1

    @property
    def starts(self) -> list[int]:
        """Of the three arrays, and the end of the last."""
        heads = self.value_heads, self.value_heads // self.group, self.value_heads
        sizes = (count * self.capacity * width for count, width in zip(heads, self.widths, strict=True))
        return list(accumulate(sizes, initial=_whole_lines(self.value_heads)))

    @property
    def size(self) -> int:
        return _whole_lines(self.starts[-1])


def _whole_lines(words: int) -> int:
    return -(-words // 32) * 32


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
