"""Whether a tensor's memory is its value, and whether two tensors share any."""

from functools import lru_cache
from operator import mul
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]
"""A shape, its strides and the bytes of an element."""
_MOST_WORK: Any = 10_000
"""The candidates that a search for a shared byte tries. After that it counts as found."""


def disguise_of(tensor: torch.Tensor) -> str | None:
    """What `tensor` is, if a kernel that read its address by its strides would not find its value."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        return "a tensor under a torch.func transform"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout != torch.strided:
        return f"a {tensor.layout}"
    if _is_wrapper(tensor):
        return f"a {type(tensor).__name__}, whose memory is not its value"
    if tensor.is_neg() or tensor.is_conj():
        return "a lazily negated or conjugated view"
    return "a zero tensor with no memory" if tensor._is_zerotensor() else None


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a copy may have no disguise. That of a collective's pending result has none, but a DTensor's has."""
    return bool(tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor() or _is_wrapper(tensor))


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage has been cut short, as FSDP's is between uses."""
    needed = tensor.storage_offset() * tensor.element_size() + extent_of(tensor)
    return bool(tensor.numel() and tensor.untyped_storage().nbytes() < needed)


def extent_of(tensor: torch.Tensor) -> int:
    """The bytes from its first to just past its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    strides = tensor.stride()
    return int((sum(map(mul, tensor.shape, strides)) - sum(strides) + 1) * tensor.element_size())


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether an axis steps less far than those within it reach."""
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tensors may interleave and share nothing, as an engine's two pools do in its pages."""
    first, second = ((each.shape, each.stride(), each.element_size()) for each in (a, b))
    return _share_memory(first, second, b.data_ptr() - a.data_ptr())


@lru_cache(maxsize=1024)
def _share_memory(first: _Layout, second: _Layout, distance: int) -> bool:
    origin = 1 << 60
    return bool(np.may_share_memory(_array(first, origin), _array(second, origin + distance), _MOST_WORK))


def _array(layout: _Layout, address: int) -> np.ndarray:
    """One that lies where the tensor would. Nothing reads it."""
    shape, strides, size = layout
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": tuple(shape),
        "strides": tuple(size * each for each in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
