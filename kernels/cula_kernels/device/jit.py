"""The jit function that launches a kernel, and the arguments that it is compiled for."""

from abc import ABC, abstractmethod
from typing import Any

from cutlass.cute.runtime import make_fake_stream

Bundle: Any = tuple
"""Annotates a tuple that is passed to a kernel. CuTeDSL takes the bare class, and mypy wants it to have a type."""


class JitFunction(ABC):
    """Its `__call__` is a `@cute.jit` function whose last argument is the stream."""

    compile_options = ""
    """`cula_core.compile` passes these to CuTeDSL, so every command builds what ships."""

    @abstractmethod
    def fake_arguments(self) -> tuple[Any, ...]:
        """The arguments up to the stream."""

    def as_target(self) -> tuple[object, ...]:
        """What `cula compare`, `cula check` and `cula export` take."""
        return (self, *self.fake_arguments(), make_fake_stream())
