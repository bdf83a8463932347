"""The backend, and the pieces that its families share."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import cute

from cula_core.plugin import Backend, Call, here, raw

backend = Backend("cute", priority=400, api=1, rehearsed=True)


def lacks(module: Any, name: str) -> str | None:
    """The reason to refuse if this build's `module` has no `name`."""
    return (
        None
        if hasattr(module, name)
        else f"this build has no {module.__name__.removeprefix('cutlass.')}.{name}"
    )


def needs(module: Any, name: str) -> Callable[[Call], str | None]:
    """A predicate that accepts wherever `module` has `name`."""
    return lambda _: lacks(module, name)


def fragment(words: Sequence[Any], dtype: Any) -> Any:
    """A flat register tensor of `dtype` that holds the bits of `words`."""
    tensor = cute.make_rmem_tensor(len(words), type(words[0]))
    tensor.store(cute.TensorSSA(raw.to_vector(words), (len(words),), type(words[0])))
    return cute.recast_tensor(tensor, dtype)


def nested(tensor: Any) -> Any:
    """A flat tensor as a copy atom takes it."""
    return cute.make_tensor(tensor.iterator, cute.make_layout(((cute.size(tensor), 1),)))


def registers(tensor: Any, dtype: Any) -> tuple[Any, ...]:
    """The bits of a register tensor, as 32-bit values of `dtype`."""
    return raw.recast(tensor.load(loc=here()).ir_value(), dtype)
