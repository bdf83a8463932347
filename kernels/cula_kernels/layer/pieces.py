"""A few neighbouring channels that one thread moves at once, at integer addresses."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.device.math import QUAD, Floats, Words, narrow


def address_in(tensor: cute.Tensor, *index: Any) -> Int64:
    """Of an element. Axes that `index` leaves out are at 0."""
    offset = sum(Int64(i) * stride for i, stride in zip(index, tensor.stride, strict=False))
    return Int64(tensor.iterator.toint()) + offset * (tensor.element_type.width // 8)


def load_piece(address: Int64, dtype: type[Numeric], count: int) -> Words:
    """The words of `count` elements, which `widen` takes."""
    words = count * dtype.width // 32
    num: Any = min(words, QUAD)
    return tuple(word for i in range(0, words, num) for word in ops.ld_global(address + 4 * i, num=num))


def store_piece(address: Int64, dtype: type[Numeric], values: Sequence[Float32]) -> None:
    words: Floats = tuple(values) if dtype is Float32 else narrow(values, dtype)
    for i in range(0, len(words), QUAD):
        ops.st_global(address + 4 * i, words[i : i + QUAD])
