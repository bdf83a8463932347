"""The one way from a kernel's description to something that launches it."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, Protocol

from cutlass.cute.runtime import make_fake_stream

import cula_core

Launch = Callable[..., None]


class Kernel(Protocol):
    """A jit function whose last argument is the stream."""

    @property
    def options(self) -> str:
        """Options for `cute.compile`."""

    def fake_arguments(self) -> tuple[Any, ...]:
        """The arguments up to the stream."""


def launcher(arch: str, make: Callable[..., Kernel], *form: Hashable) -> Launch:
    """The kernel `make(*form)`, compiled to run on its tensors' device, on torch's current stream there.

    `form` is plain data: numbers, strings, DSL numeric classes, and frozen dataclasses or tuples of those.
    """
    return _compiled(arch, cula_core.fingerprint(arch), make, form)


@cache
def _compiled(
    arch: str, _fingerprint: str, make: Callable[..., Kernel], form: tuple[Hashable, ...]
) -> Launch:
    kernel = make(*form)
    arguments = (*kernel.fake_arguments(), make_fake_stream(use_tvm_ffi_env_stream=True))
    options = f"--enable-tvm-ffi {kernel.options}"
    launch: Launch = cula_core.compile(kernel, *arguments, arch=arch, options=options).function
    return launch
