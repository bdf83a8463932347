"""The device that a posed tensor names. To torch it is `cpu:0`, and to everyone else `cuda:0`.

So every function of torch takes it, whether it is patched or not.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensor

from cula_core.posing.patches import Patches

POSED, _CUDA, _CPU = torch.device("cpu", 0), torch.device("cuda", 0), torch.device("cpu")
_equals, _hash = torch.device.__eq__, torch.device.__hash__

# `tp_flags` is the 19th word of a type after its object header.
_FLAGS, _IMMUTABLE = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p), 1 << 8


def pose(patches: Patches) -> None:
    flags = ctypes.c_ulong.from_address(id(torch.device) + _FLAGS)
    flags.value &= ~_IMMUTABLE
    patches.callback(lambda: setattr(flags, "value", flags.value | _IMMUTABLE))
    patches.wrap(torch.device, "type", lambda real: property(_as_cuda(real.__get__)))
    for name in ("__str__", "__repr__"):
        patches.wrap(torch.device, name, _as_cuda)
    patches.replace(torch.device, "__hash__", lambda device: _hash(_CUDA if is_posed(device) else device))
    patches.replace(torch.device, "__eq__", _is_equal)
    patches.replace(torch.device, "__ne__", object.__ne__)
    for kind in (FakeTensor, torch.Tensor):
        patches.wrap(kind, "device", _posing_device)
    patches.replace(torch.Tensor, "is_cuda", property(lambda self: self.is_cpu and not torch_asks()))
    patches.replace(torch.Tensor, "get_device", lambda self: 0 if self.is_cpu and not torch_asks() else -1)


def torch_asks() -> bool:
    """Whether the nearest caller outside cula_core is torch's own code."""
    if torch.compiler.is_dynamo_compiling():  # it is tracing the user's code, and has no frames to show
        return False
    frame = sys._getframe(1)
    while is_ours(frame.f_globals) and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


def is_ours(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith("cula_core.")


def is_posed(device: Any) -> bool:
    return _equals(POSED, device) is True


def _as_cuda(describe: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda device: describe(_CUDA if is_posed(device) and not torch_asks() else device)


def _is_equal(device: Any, other: Any) -> Any:
    if is_posed(device) == is_posed(other):
        return _equals(device, other)
    meant = _CPU if torch_asks() else _CUDA
    return _equals(meant, other) if is_posed(device) else _equals(device, meant)


def _posing_device(real: Any) -> property:
    def device(tensor: Any) -> Any:
        found = real.__get__(tensor)
        return POSED if _equals(found, _CPU) and not torch_asks() else found

    return property(device, getattr(real, "fset", None))
