"""How tensors reach a library's kernels: by their addresses, through DLPack, and through its CUDA operators."""

import ctypes
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch

from cula_core.posing import memory
from cula_core.posing.patches import Patches
from cula_core.posing.torch.tensors import storage_of

_DLPACK_CUDA = 2
_TORCHS_OWN = ("aten", "prims", "_inductor_test")

# By a custom operator's name: its library, its CUDA kernel, and whether that takes the dispatcher's keys.
_cuda_kernels: dict[str, tuple[Callable[[], Any], Callable[..., Any], bool]] = {}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def pose(patches: Patches) -> None:
    patches.wrap(torch.Tensor, "data_ptr", _exposing)
    patches.wrap(torch.Tensor, "__dlpack__", _exporting)
    patches.enter_context(_cuda_kernels_for_cpu())


def pose_to_tvm_ffi(patches: Patches) -> None:
    """It reads a torch tensor through a table of C functions, which would tell the truth."""
    import tvm_ffi

    def converting(convert: Callable[..., Any]) -> Callable[..., Any]:
        def from_dlpack(value: Any, **options: Any) -> Any:
            is_posed = isinstance(value, torch.Tensor) and value.is_cpu
            return convert(cuda_capsule(value) if is_posed else value, **options)

        return from_dlpack

    patches.wrap(tvm_ffi, "from_dlpack", converting)


def cuda_capsule(tensor: Any) -> Any:
    """The DLPack capsule of a CPU tensor, changed to say that it is on CUDA device 0."""
    _expose(tensor)
    return _on_cuda(torch.utils.dlpack.to_dlpack(tensor.detach()))


def _on_cuda(capsule: Any) -> Any:
    ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _DLPACK_CUDA
    return capsule


def _expose(tensor: Any) -> None:
    if (storage := storage_of(tensor)) is not None:
        memory.expose(storage)


def _exposing(data_ptr: Callable[[Any], int]) -> Callable[[Any], int]:
    @wraps(data_ptr)
    def exposing(self: Any) -> int:
        _expose(self)
        return data_ptr(self)

    return exposing


def _exporting(export: Callable[..., Any]) -> Callable[..., Any]:
    def capsule(self: Any, *, stream: Any = None, **_versions: Any) -> Any:
        _expose(self)
        return _on_cuda(export(self)) if self.is_cpu else export(self, stream=stream)

    return capsule


@contextmanager
def _cuda_kernels_for_cpu() -> Iterator[None]:
    """A custom operator's CUDA kernel also serves the CPU, if it was registered in this block or an earlier one.

    torch's dispatcher stacks the kernels of a key, so taking ours away uncovers the library's own.
    """
    register = torch.library.Library.impl

    def lend(name: str) -> None:
        owner, function, with_keyset = _cuda_kernels[name]
        if getattr(owner(), "m", None) is not None:  # or the library has been destroyed
            ours = torch._C._dispatch_library("IMPL", name.partition("::")[0], "")
            ours.impl(name, "CPU", function, with_keyset)
            stack.callback(ours.reset)

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key
        if key not in ("CPU", "CUDA") or library.ns in _TORCHS_OWN:
            register(library, op_name, fn, dispatch_key, **options)
            return
        name = f"{library.ns}::{(op_name if isinstance(op_name, str) else op_name.name()).split('::')[-1]}"
        with _overriding():
            register(library, op_name, fn, dispatch_key, **options)
            if key == "CUDA":
                _cuda_kernels[name] = weakref.ref(library), fn, options.get("with_keyset", False)
            if name in _cuda_kernels:
                lend(name)

    with ExitStack() as stack, patch.object(torch.library.Library, "impl", impl):
        with _overriding():
            for name in _cuda_kernels:
                lend(name)
        yield


@contextmanager
def _overriding() -> Iterator[None]:
    """torch warns when one kernel covers another."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
