"""What one compiled KDA decode kernel is specialised on, and the arguments that it accepts."""

from dataclasses import dataclass

from cutlass import Float32, Numeric, cute
from cutlass.cute.runtime import make_fake_tensor

from cula_kernels.kda.stages import GateKind
from cula_kernels.recurrent.tile import RUN


@dataclass(frozen=True)
class DecodeForm:
    """Batch size, pool size, strides, ``scale`` and ``lower_bound`` are left to run time."""

    heads: int
    value_heads: int
    key_size: int
    value_size: int
    dtype: type[Numeric]
    g_dtype: type[Numeric]
    beta_dtype: type[Numeric]
    index_dtype: type[Numeric]
    a_log_dtype: type[Numeric] | None
    dt_bias_dtype: type[Numeric] | None
    gate: GateKind
    l2norm: bool
    beta_sigmoid: bool
    aligned: bool
    """Whether each head's state is contiguous, and each run of channels in it, q, k, g and dt_bias is
    one aligned access."""

    def fake_arguments(self) -> tuple[object, ...]:
        """The kernel's arguments up to the stream. TVM-FFI holds every launch to these."""
        batch, slots = cute.sym_int(), cute.sym_int64()
        h, hv, k, v = self.heads, self.value_heads, self.key_size, self.value_size
        in_runs = _aligned if self.aligned else _strided
        return (
            in_runs(self.dtype, batch, 1, h, k),
            in_runs(self.dtype, batch, 1, h, k),
            _strided(self.dtype, batch, 1, hv, v),
            in_runs(self.g_dtype, batch, 1, hv, k),
            _strided(self.beta_dtype, batch, 1, hv),
            _aligned(Float32, slots, hv, v, k, packed=(k, 1))
            if self.aligned
            else _strided(Float32, slots, hv, v, k),
            _strided(self.index_dtype, batch),
            None if self.a_log_dtype is None else _strided(self.a_log_dtype, hv),
            None if self.dt_bias_dtype is None else in_runs(self.dt_bias_dtype, hv * k),
            _strided(self.dtype, batch, 1, hv, v),
            Float32(1),
            Float32(0),
        )


def _strided(dtype: type[Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    strides = tuple(_stride(size, 1) for size in shape)
    return make_fake_tensor(dtype, shape, strides, assumed_align=dtype.width // 8)


def _aligned(dtype: type[Numeric], *shape: int | cute.SymInt, packed: tuple[int, ...] = (1,)) -> cute.Tensor:
    strides = (*(_stride(size, RUN) for size in shape[: -len(packed)]), *packed)
    return make_fake_tensor(dtype, shape, strides, assumed_align=RUN * dtype.width // 8)


def _stride(size: int | cute.SymInt, multiple: int) -> int | cute.SymInt:
    """An axis of one element is never stepped along, and TVM-FFI takes any stride for it."""
    return 0 if isinstance(size, int) and size == 1 else cute.sym_int64(divisibility=multiple)
