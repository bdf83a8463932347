"""The fake tensors that a jit function is compiled for. TVM-FFI holds every launch to them."""

from typing import TypeAlias

from cutlass import Numeric, cute
from cutlass.cute.runtime import make_fake_tensor

from cula_kernels.device.math import QUAD

Size: TypeAlias = int | cute.SymInt
Dtype = type[Numeric] | None
"""None for a tensor that is absent."""


def strided(dtype: Dtype, *shape: Size) -> cute.Tensor | None:
    if dtype is None:
        return None
    strides = tuple(_stride(size, 1) for size in shape)
    return make_fake_tensor(dtype, shape, strides, assumed_align=dtype.width // 8)


def aligned(
    dtype: Dtype, *shape: Size, packed: tuple[int, ...] = (1,), multiple: int = QUAD
) -> cute.Tensor | None:
    """A tensor whose last axes have the strides `packed`. Its start and its other strides are multiples."""
    if dtype is None:
        return None
    strides = (*(_stride(size, multiple) for size in shape[: -len(packed)]), *packed)
    return make_fake_tensor(dtype, shape, strides, assumed_align=multiple * dtype.width // 8)


def _stride(size: Size, multiple: int) -> Size:
    """An axis of one element is never stepped along, and TVM-FFI takes any stride for it."""
    return 0 if isinstance(size, int) and size == 1 else cute.sym_int64(divisibility=multiple)
