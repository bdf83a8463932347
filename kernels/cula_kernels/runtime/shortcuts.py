"""Runs a call over whole sequences that is like an earlier one without checking or describing it again.

A model's layers repeat one call on new tensors. Two calls are alike if their settings are equal, and their tensors have
the same shapes, strides, dtypes, devices and alignment. Those decide every check and every integer but the addresses.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, wraps
from math import gcd
from operator import attrgetter, itemgetter
from typing import Any, Final, ParamSpec, Protocol

import torch

from cula_core import fingerprint
from cula_kernels.runtime.launch import card_at

P = ParamSpec("P")
_MOST: Final = 1024
_SETTINGS: Final = frozenset({type(None), bool, int, float})
_TENSORS: Final = frozenset({torch.Tensor, torch.nn.Parameter})
_REQUIRES_GRAD: Final = attrgetter("requires_grad")


class _Shortcut(Protocol):
    def run(self, tensors: Sequence[torch.Tensor], pointers: list[int]) -> Any: ...


class _Checked(Protocol):
    def record(self, arguments: Sequence[torch.Tensor]) -> tuple[Any, _Shortcut | None]: ...


known: dict[Hashable, _Shortcut] = {}


def repeat_call(plan: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The results, if there is a shortcut."""
    key, tensors, pointers = _likeness(plan, args, kwargs)
    return None if (shortcut := known.get(key)) is None else shortcut.run(tensors, pointers)


def run(plan: Callable[..., _Checked], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The results of the call that `plan` makes of these arguments."""
    key, tensors, pointers = _likeness(plan, args, kwargs)
    if (shortcut := known.get(key)) is not None:
        return shortcut.run(tensors, pointers)
    result, shortcut = plan(*args, **kwargs).record(tensors)
    if shortcut is not None:
        if len(known) >= _MOST:
            known.clear()
        known[key] = shortcut
    return result


def _likeness(
    plan: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Hashable, Any, list[int]]:
    """What like calls have in common, the tensors, and their addresses.

    A call with no like, such as one that autograd would record, has no tensors here.
    """
    values = (*args, *kwargs.values())
    if (form := _form(plan, *kwargs, *map(type, values))) is None:
        return None, (), []
    tensors = form.tensors(values)
    if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors)):
        return None, (), []
    try:
        pointers = [x.data_ptr() for x in tensors]
        facts = [(x.get_device(), x.shape, x.dtype, x.is_contiguous() or x.stride()) for x in tensors]
    except RuntimeError:  # a sparse or nested tensor
        return None, (), []
    if (index := facts[0][0]) < 0:
        return None, (), []
    card, alignments = card_at(index), gcd(16, *pointers) == 16 or tuple(x & 15 for x in pointers)
    return (form, card, fingerprint(card.arch), form.settings(values), alignments, *facts), tensors, pointers


@dataclass(frozen=True, eq=False)
class _Form:
    """Picks the tensors, and the other arguments, of the calls that have the same keywords and types."""

    tensors: Callable[[Any], Any]
    settings: Callable[[Any], Hashable]


@lru_cache(maxsize=_MOST)
def _form(_plan: Hashable, *names_and_types: Any) -> _Form | None:
    types = [each for each in names_and_types if not isinstance(each, str)]
    tensors, settings = (
        [i for i, each in enumerate(types) if each in kinds] for kinds in (_TENSORS, _SETTINGS)
    )
    if len(tensors) < 3 or len(tensors) + len(settings) < len(types):
        return None
    return _Form(itemgetter(*tensors), itemgetter(*settings) if settings else len)


def function_of(name: str, plan: Callable[P, _Checked]) -> Callable[P, Any]:
    """The function `name`, which checks its arguments with `plan` and runs the call."""
    plan.__qualname__ = name

    @wraps(plan, assigned=("__module__", "__doc__", "__qualname__"))
    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        return run(plan, args, kwargs)

    function.__name__ = name
    return function
