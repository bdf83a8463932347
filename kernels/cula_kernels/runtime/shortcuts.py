"""Runs a chunked call that is like an earlier one without checking or describing it again.

A model's layers repeat one call on new tensors. Two calls are alike if their settings are equal, and their tensors have
the same shapes, strides, dtypes, devices and alignment. Those decide every check and every integer but the addresses.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Final, ParamSpec, Protocol

import torch

from cula_core import fingerprint
from cula_kernels.runtime.chunked import Shortcut
from cula_kernels.runtime.launch import card_at

P = ParamSpec("P")
_MOST: Final = 1024
_SETTINGS: Final = frozenset({type(None), bool, int, float})
_TENSORS: Final = frozenset({torch.Tensor, torch.nn.Parameter})

known: dict[Hashable, Shortcut] = {}


class _Checked(Protocol):
    def record(self, arguments: list[torch.Tensor]) -> tuple[Any, Shortcut | None]: ...


def run(plan: Callable[..., _Checked], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The results of the call that `plan` makes of these arguments, the first of which is q."""
    facts: list[Hashable] = [plan, *kwargs]
    tensors, pointers = [], []
    for value in (*args, *kwargs.values()):
        if (kind := type(value)) in _SETTINGS:
            facts += (kind, value)
        elif kind in _TENSORS and value.layout is torch.strided:
            tensors.append(value)
            pointers.append(pointer := value.data_ptr())
            facts += (value.shape, value.stride(), value.dtype, value.get_device(), pointer & 15)
        else:
            return plan(*args, **kwargs).record([])[0]
    q = args[0] if args else kwargs.get("q")
    if type(q) not in _TENSORS or (index := q.get_device()) < 0:
        return plan(*args, **kwargs).record([])[0]
    card = card_at(index)
    key = (card, fingerprint(card.arch), *facts)
    if (shortcut := known.get(key)) is not None:
        return shortcut.run(q, tensors, pointers)
    result, shortcut = plan(*args, **kwargs).record(tensors)
    if shortcut is not None:
        if len(known) >= _MOST:
            known.clear()
        known[key] = shortcut
    return result


def function_of(name: str, plan: Callable[P, _Checked]) -> Callable[P, Any]:
    """The function `name`, which checks its arguments with `plan` and runs the call."""
    plan.__qualname__ = name

    @wraps(plan, assigned=("__module__", "__doc__", "__qualname__"))
    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        return run(plan, args, kwargs)

    function.__name__ = name
    return function
