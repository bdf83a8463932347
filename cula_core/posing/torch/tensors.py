"""Making and moving tensors. All of them lie on the CPU, and a move between the host and the card is a copy.

So the side of each storage is noted as it is made. That of a computed result is not known: it is copied when a
side is asked for by name, as by `.cuda()`, and stays when it is sent to another tensor's `device`.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch.utils import _device

from cula_core.posing.card import posed
from cula_core.posing.patches import Patches
from cula_core.posing.torch.devices import POSED, is_posed, torch_asks

Side = Literal["card", "host"] | None

FACTORIES = (
    *("empty", "zeros", "ones", "full", "rand", "randn", "randint"),
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *("empty_strided", "empty_permuted", "arange", "linspace", "logspace", "eye", "randperm", "normal"),
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "tril_indices", "triu_indices"),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
)
METHODS = ("to", "clone", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")

_sides: WeakKeyDictionary[Any, Side] = WeakKeyDictionary()


def pose(patches: Patches) -> None:
    _device._device_constructors()  # it remembers the factories, and must see the real ones
    for owner, names in ((torch, FACTORIES), (torch.Tensor, METHODS)):
        for name in names:
            patches.wrap(owner, name, _placing)
    patches.replace(torch.Tensor, "cuda", _moving_to("cuda"))
    patches.replace(torch.Tensor, "cpu", _moving_to("cpu"))
    patches.replace(torch.Tensor, "pin_memory", lambda self, *_args, **_kwargs: self)
    patches.wrap(_device.DeviceContext, "__init__", _defaulting)
    patches.wrap(torch, "load", _loading)
    patches.replace(torch, "Generator", _Generator)


def storage_of(tensor: Any) -> Any:
    """The storage of a tensor that has plain memory on the CPU, or None."""
    dispatch = getattr(
        type(tensor), "__torch_dispatch__", None
    )  # a subclass that has its own may have no memory
    plain = dispatch is torch.Tensor.__torch_dispatch__ and tensor.is_cpu
    has_memory = plain and tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return tensor.untyped_storage() if has_memory and not torch._is_functional_tensor(tensor) else None


def _is_card(device: Any) -> bool:
    kinds = (str, torch.device)  # torch 2.6 cannot trace a union
    return isinstance(device, kinds) and str(device).startswith(("cuda", "cpu:0"))


def _on_cpu(value: Any) -> Any:
    return "cpu" if _is_card(value) else value


def _placing(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` makes or moves a tensor. `to` alone takes its device by position."""
    is_to = function.__name__ == "to"

    @wraps(function)
    def placing(*args: Any, **kwargs: Any) -> Any:
        if not posed:  # somebody imported the name during a pose, and kept it
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        device = args[1] if is_to and len(args) > 1 else kwargs.get("device")
        if type(device) is int or _is_card(device):
            if "device" in kwargs:
                kwargs["device"] = "cpu"
            else:
                args = (args[0], "cpu", *args[2:])
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling() or "out" in kwargs:
            return result
        return _settled(result, args[0] if args else None, device)

    return placing


def _settled(result: Any, source: Any, device: Any) -> Any:
    """`result`, which was made from `source` for `device`, or a copy if it shares memory with the other side."""
    if (storage := storage_of(result)) is None:
        return result
    goal = _side_named(device)
    if storage is storage_of(source):
        side, follows = _sides.get(storage), is_posed(device) or isinstance(device, torch.Tensor)
        if goal in (None, side) or (side is None and follows):
            return result
        result = result.clone()
    elif goal is None:
        goal = _side_of(source) if isinstance(source, torch.Tensor) else _default_side(device)
    elif goal == "card" and not storage.resizable():  # it is a NumPy array's
        result = result.clone()
    _sides[result.untyped_storage()] = goal
    return result


def _side_named(device: Any) -> Side:
    if isinstance(device, torch.Tensor):
        return _side_of(device)
    if type(device) is int or _is_card(device):
        return "card"
    # To torch's own code, every tensor's device is the CPU.
    return "host" if isinstance(device, str | torch.device) and not torch_asks() else None


def _side_of(tensor: Any) -> Side:
    return None if (storage := storage_of(tensor)) is None else _sides.get(storage)


def _default_side(device: Any) -> Side:
    if device is not None:
        return None
    modes = torch.overrides._get_current_function_mode_stack()
    defaults = [mode.device for mode in modes if isinstance(mode, _device.DeviceContext)]
    return "card" if defaults and is_posed(defaults[-1]) else "host"


def _moving_to(device: str) -> Callable[..., Any]:
    def move(self: Any, *_args: Any, memory_format: Any = torch.preserve_format, **_kwargs: Any) -> Any:
        return self.to(device, memory_format=memory_format)

    return move


def _defaulting(start: Callable[..., None]) -> Callable[..., None]:
    return lambda self, device: start(self, POSED if type(device) is int or _is_card(device) else device)


def _loading(load: Callable[..., Any]) -> Callable[..., Any]:
    """What was saved on a real card is loaded too."""

    @wraps(load)
    def loading(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return load(f, _on_cpu(map_location or "cpu") if posed else map_location, *args, **kwargs)

    return loading


class _GeneratorType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_on_cpu(device))


class _Generator(metaclass=_GeneratorType):
    """`torch.Generator`, always on the CPU."""
