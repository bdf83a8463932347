"""The backend, and calls that adapt to a binding's signature: it differs even between one release's flavours."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from cula_core.plugin import Backend, Call, raw


def _superseded(call: Call) -> str | None:
    return (
        None if call.build.before("4.7") else "from 4.7 on, `primitives` reaches the same bindings publicly"
    )


backend = Backend("nvvm", priority=100, api=1, refuse=_superseded, rehearsed=True)


def needs(*names: str) -> Callable[[Call], str | None]:
    """A predicate that accepts wherever one of these bindings exists."""
    return lambda _: None if _find(names) is not None else f"this build has no nvvm.{names[0]} binding"


def takes(binding: str, parameter: str) -> bool:
    """Whether a binding has this parameter in this build."""
    return parameter in _parameters(_find((binding,)))


def build(names: str | tuple[str, ...], **arguments: Any) -> Any:
    """Call the first binding of `names` that exists.

    A key such as `tmem_addr__taddr` lists a parameter's names across builds. `res` and `num` are passed only
    where the binding takes them, since it infers them elsewhere. Any other argument that is not None must fit.
    """
    function = _find((names,) if isinstance(names, str) else names)
    parameters, keywords = _parameters(function), {}
    for key, value in arguments.items():
        name = next((name for name in key.split("__") if name in parameters), key)
        if value is not None and (name in parameters or key not in ("res", "num")):
            keywords[name] = value.ir_value() if hasattr(value, "ir_value") else value
    return function(**keywords)


def member(enums: str | tuple[str, ...], spelling: object, prefix: str = "") -> Any:
    """The member of an NVVM enum for a PTX modifier, or None for an absent one. The bindings mix cases."""
    if spelling is None:
        return None
    members = {
        name.lower(): each
        for name, each in _find((enums,) if isinstance(enums, str) else enums).__members__.items()
    }
    return members[f"{prefix}{spelling}".replace("::", "_").lower()]


def _find(names: tuple[str, ...]) -> Any:
    return next((getattr(raw.nvvm(), name) for name in names if hasattr(raw.nvvm(), name)), None)


@cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
