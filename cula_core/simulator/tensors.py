"""Tensors as the simulator's global memory: which storages a kernel may touch, and what new ones hold."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch

from cula_core.posing import tensors as posing
from cula_core.posing.card import Card
from cula_core.simulator import native
from cula_core.simulator.device import active, storages


@contextmanager
def as_global_memory(card: Card) -> Iterator[None]:
    with ExitStack() as stack:

        def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
            stack.enter_context(patch.object(owner, name, wrapper(getattr(owner, name))))

        for name in ("data_ptr", "__dlpack__"):
            wrap(torch.Tensor, name, _exposing)
        stack.enter_context(posing.posing_as_cuda(card))
        stack.enter_context(posing.posing_to_libraries())
        for owner, names in ((torch, posing.FACTORIES), (torch.Tensor, posing.METHODS)):
            for name in (each for each in names if "empty" in each):
                wrap(owner, name, _poisoning)
        if not active:
            library = ctypes.c_void_p(ctypes.CDLL("libc10.so")._handle)
            native.runtime().sim_align_allocations(library, True)
            stack.callback(native.runtime().sim_align_allocations, library, False)
        yield


def as_tvm_ffi(value: Any) -> Any:
    """`value`, with each CPU tensor in it as a TVM-FFI tensor that says that it is on CUDA device 0."""
    import tvm_ffi

    if isinstance(value, tuple | list):
        return tuple(map(as_tvm_ffi, value))
    if not isinstance(value, torch.Tensor) or not value.is_cpu:
        return value
    _expose(value)
    return tvm_ffi.from_dlpack(posing.as_cuda_capsule(torch.utils.dlpack.to_dlpack(value.detach())))


def _poisoning(function: Callable[..., Any]) -> Callable[..., Any]:
    """New floats are NaN, so that an output that the kernel skips cannot pass."""

    @wraps(function)
    def poisoning(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not torch.compiler.is_compiling() and _is_real(result) and result.is_floating_point():
            result.untyped_storage().fill_(255)
        return result

    return poisoning


def _is_real(tensor: Any) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.is_cpu and tensor.layout == torch.strided


def _expose(tensor: Any) -> None:
    if _is_real(tensor):
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage


def _exposing(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def exposing(self: Any, *args: Any, **kwargs: Any) -> Any:
        _expose(self)
        return method(self, *args, **kwargs)

    return exposing
