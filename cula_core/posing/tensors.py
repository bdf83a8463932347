"""Makes torch's CPU tensors pass for CUDA ones, on a card that is not there.

These are patches of attributes, since a torch function mode is off in backward passes and custom ops. Torch's
own Python code is told the truth, so that it goes on choosing its CPU paths.
"""

import ctypes
import gc
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import _device

from cula_core.posing.card import Card

FACTORIES = (
    *("empty", "zeros", "ones", "full", "rand", "randn", "randint"),
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *("empty_strided", "arange", "linspace", "logspace", "eye", "randperm", "normal", "tensor", "as_tensor"),
    *("asarray", "scalar_tensor", "tril_indices", "triu_indices"),
)
METHODS = ("to", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")
_MEMORY = 4 << 30
_DLPACK_CUDA = 2
_TORCHS_OWN = ("aten", "prims", "_inductor_test")

# By a custom operator's name: its library, its CUDA kernel, and whether that takes the dispatcher's keys.
_cuda_kernels: dict[str, tuple[Callable[[], Any], Callable[..., Any], bool]] = {}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextmanager
def posing_as_cuda(card: Card) -> Iterator[None]:
    """In this block `device="cuda"` makes a CPU tensor, which says that it is on `card`."""
    tensor = torch.Tensor
    _device._device_constructors()  # it remembers the factories, and must see the real ones
    with ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(patch.object(owner, name, value))

        for owner, names in ((torch, (*FACTORIES, "set_default_device")), (tensor, METHODS)):
            for name in names:
                replace(owner, name, _on_cpu(getattr(owner, name)))
        for name in ("cuda", "pin_memory"):
            replace(tensor, name, lambda self, *_args, **_kwargs: self)
        replace(tensor, "is_cuda", property(lambda self: self.is_cpu and not _torch_asks()))
        replace(tensor, "get_device", lambda self: 0 if self.is_cpu and not _torch_asks() else -1)
        replace(_device.DeviceContext, "__init__", _on_cpu(_device.DeviceContext.__init__))
        replace(torch, "Generator", _Generator)
        for name, answer in _answers(card).items():
            replace(torch.cuda, name, _outside_torch(answer, getattr(torch.cuda, name)))
        stack.enter_context(_device_type_as_cuda())
        yield


@contextmanager
def posing_to_libraries() -> Iterator[None]:
    """What a library needs besides: its tensors leave through DLPack as CUDA ones, and its CUDA operators run."""
    tensor, export = torch.Tensor, torch.Tensor.__dlpack__

    def capsule(self: Any, *, stream: Any = None, **_versions: Any) -> Any:
        return as_cuda_capsule(export(self)) if self.is_cpu else export(self, stream=stream)

    with ExitStack() as stack:
        stack.enter_context(patch.object(tensor, "__dlpack__", capsule))
        stack.enter_context(_cuda_kernels_for_cpu())
        stack.enter_context(patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True))
        if find_spec("tvm_ffi"):
            import tvm_ffi

            # It reads a torch tensor through a table of C functions, which would tell the truth.
            convert = tvm_ffi.from_dlpack
            posing = lambda value, **options: convert(  # noqa: E731
                capsule(value.detach()) if isinstance(value, tensor) else value, **options
            )
            stack.enter_context(patch.object(tvm_ffi, "from_dlpack", posing))
        yield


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


def as_cuda_capsule(capsule: Any) -> Any:
    """The DLPack `capsule` of a CPU tensor, changed to say that it is on CUDA device 0."""
    ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _DLPACK_CUDA
    return capsule


def _answers(card: Card) -> dict[str, Any]:
    major, minor = card.capability
    properties = SimpleNamespace(
        name=f"simulated {card.arch}",
        major=major,
        minor=minor,
        multi_processor_count=card.processors,
        total_memory=_MEMORY,
        shared_memory_per_block_optin=card.shared_capacity,
        shared_memory_per_multiprocessor=card.shared_capacity + 1024,
        L2_cache_size=card.l2_cache,
        warp_size=32,
    )
    waits = dict.fromkeys(("synchronize", "wait_event", "wait_stream"), lambda *_: None)
    stream = SimpleNamespace(cuda_stream=0, **waits)
    return {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "device": nullcontext(),
        "current_stream": stream,
        "default_stream": stream,
        "is_current_stream_capturing": False,
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "mem_get_info": (_MEMORY, _MEMORY),
        "synchronize": None,
        "set_device": None,
    }


def _torch_asks() -> bool:
    """Whether the nearest caller outside this module is torch's own code."""
    frame = sys._getframe(2)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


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


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else _cpu_for_cuda(kwargs["device"])
        return function(*map(_cpu_for_cuda, args), **kwargs)

    return on_cpu


class _GeneratorType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_cpu_for_cuda(device))


class _Generator(metaclass=_GeneratorType):
    """`torch.Generator`, always on the CPU."""
