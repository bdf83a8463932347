"""The backend, and the pieces that its families share."""

import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import cutlass

from cula_core.plugin import Backend, Call

_MODULE = "cutlass.experimental.primitives"

try:
    prims: Any = import_module(_MODULE)
except ModuleNotFoundError as error:
    if not _MODULE.startswith(error.name or "?"):
        raise
    prims = None


def _absent(call: Call) -> str | None:
    return f"CuTeDSL {call.build} has no Primitives, which arrived in 4.7" if prims is None else None


backend = Backend("primitives", priority=300, api=1, refuse=_absent, rehearsed=True)


def lacks(name: str) -> str | None:
    """The reason to refuse if this build's Primitives have no `name`."""
    return None if hasattr(prims, name) else f"this build's Primitives have no {name}"


def needs(name: str) -> Callable[[Call], str | None]:
    """A predicate that accepts wherever Primitives have `name`."""
    return lambda _: lacks(name)


def takes(name: str, parameter: str) -> bool:
    """Whether a primitive has this parameter in this build."""
    return parameter in inspect.signature(getattr(prims, name)).parameters


def member(enum: str, spelling: object, prefix: str = "") -> Any:
    """The member of a Primitives enum for a PTX modifier, or None for an absent one."""
    if spelling is None:
        return None
    return getattr(prims, enum)[f"{prefix}{spelling}".replace("::", "_").upper()]


def vector(values: Sequence[Any]) -> Any:
    """A register group as Primitives take it."""
    return cutlass.Vector.from_elements(tuple(values), type(values[0]))
