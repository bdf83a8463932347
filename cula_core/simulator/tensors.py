"""Makes CPU tensors pass for CUDA ones.

These are patches of attributes, since a torch function mode is off in backward passes and custom ops. Torch's
own Python code is told the truth, so that it goes on choosing its CPU paths.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from cula_core.simulator.device import Device, storages

_FACTORIES = (
    *("empty", "zeros", "ones", "full", "rand", "randn", "randint"),
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *("empty_strided", "arange", "linspace", "logspace", "eye", "randperm", "normal", "tensor", "as_tensor"),
)
_METHODS = ("to", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")
_MEMORY = 4 << 30
_DLPACK_CUDA = 2

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextmanager
def posing_as_cuda(device: Device) -> Iterator[None]:
    tensor = torch.Tensor
    with ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(patch.object(owner, name, value))

        for owner, names in ((torch, _FACTORIES), (tensor, _METHODS)):
            for name in names:
                replace(owner, name, _on_cpu(getattr(owner, name), poison="empty" in name))
        for name in ("data_ptr", "__dlpack__"):
            replace(tensor, name, _exposing(getattr(tensor, name)))
        replace(tensor, "cuda", lambda self, *_args, **_kwargs: self)
        replace(tensor, "is_cuda", property(lambda self: self.is_cpu and not _torch_asks()))
        replace(tensor, "get_device", lambda self: 0 if self.is_cpu and not _torch_asks() else -1)
        replace(torch, "Generator", _Generator)
        for name, answer in _answers(device).items():
            replace(torch.cuda, name, _outside_torch(answer, getattr(torch.cuda, name)))
        stack.enter_context(_device_type_as_cuda())
        yield


def as_cuda_dlpack(value: Any) -> Any:
    """`value`, with each CPU tensor in it as a TVM-FFI tensor that says that it is on CUDA device 0."""
    import tvm_ffi

    if isinstance(value, tuple | list):
        return tuple(map(as_cuda_dlpack, value))
    if not isinstance(value, torch.Tensor) or not value.is_cpu:
        return value
    _expose(value)
    capsule = torch.utils.dlpack.to_dlpack(value.detach())
    ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _DLPACK_CUDA
    return tvm_ffi.from_dlpack(capsule)


def _answers(device: Device) -> dict[str, Any]:
    major, minor = device.capability
    properties = SimpleNamespace(
        name=f"simulated {device.arch}",
        major=major,
        minor=minor,
        multi_processor_count=device.processors,
        total_memory=_MEMORY,
        shared_memory_per_block_optin=device.shared_capacity,
    )
    return {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "device": nullcontext(),
        "current_stream": SimpleNamespace(cuda_stream=0, synchronize=lambda: None),
        "is_current_stream_capturing": False,
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "mem_get_info": (_MEMORY, _MEMORY),
        "synchronize": None,
        "set_device": None,
    }


def _torch_asks() -> bool:
    """Whether the caller's caller is torch's own code."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] == "torch"


def _outside_torch(answer: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: original(*args, **kwargs) if _torch_asks() else answer


@contextmanager
def _device_type_as_cuda() -> Iterator[None]:
    """`torch.device` is an immutable type, so this writes to its dictionary."""
    (attributes,) = gc.get_referents(torch.device.__dict__)
    original = attributes["type"]

    def kind(device: Any) -> Any:
        real = original.__get__(device)
        return "cuda" if real == "cpu" and not _torch_asks() else real

    def install(descriptor: Any) -> None:
        attributes["type"] = descriptor
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))

    install(property(kind))
    try:
        yield
    finally:
        install(original)


def _cpu_for_cuda(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _on_cpu(function: Callable[..., Any], *, poison: bool) -> Callable[..., Any]:
    """With `poison`, new floats are NaN, so that an output that the kernel skips cannot pass."""

    @wraps(function)
    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else _cpu_for_cuda(kwargs["device"])
        result = function(*map(_cpu_for_cuda, args), **kwargs)
        if poison and not torch.compiler.is_compiling() and _is_real(result) and result.is_floating_point():
            result.untyped_storage().fill_(255)
        return result

    return on_cpu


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


class _GeneratorType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_cpu_for_cuda(device))


class _Generator(metaclass=_GeneratorType):
    """`torch.Generator`, always on the CPU."""
