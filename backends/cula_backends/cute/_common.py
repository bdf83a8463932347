"""The backend, and the pieces that its families share."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import cute

from cula_core.plugin import Backend, Call, raw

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
    for i, word in enumerate(words):
        tensor[i] = word
    return cute.recast_tensor(tensor, dtype)


def registers(tensor: Any, dtype: Any) -> tuple[Any, ...]:
    """The bits of a register tensor, as 32-bit values of `dtype`."""
    flat = cute.recast_tensor(cute.make_tensor(tensor.iterator, cute.make_layout(cute.size(tensor))), dtype)
    return tuple(raw.reinterpret(flat[i], dtype) for i in range(cute.size(flat)))
