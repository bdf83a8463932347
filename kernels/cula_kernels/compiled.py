"""The one way from a kernel's description to something that launches it: from memory, from disk or by compiling."""

import os
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from cutlass import cute
from cutlass.cute.runtime import make_fake_stream

import cula_core
from cula_core.dispatch import log
from cula_core.dsl.host_code import exporting
from cula_core.errors import ArgumentError
from cula_kernels.cache import entry_for
from cula_kernels.store import Entry

Launch = Callable[..., None]


class Kernel(Protocol):
    """A jit function whose last argument is the stream."""

    @property
    def options(self) -> str:
        """Options for `cute.compile`."""

    def fake_arguments(self) -> tuple[Any, ...]:
        """The arguments up to the stream."""


def as_target(kernel: Kernel) -> tuple[object, ...]:
    """What `cula compare`, `cula check` and `cula export` take."""
    return (kernel, *kernel.fake_arguments(), make_fake_stream())


def launcher(arch: str, make: Callable[..., Kernel], *form: Hashable) -> Launch:
    """The kernel `make(*form)`, compiled to run on its tensors' device, on torch's current stream there.

    `make` is a class, and `form` plain data whose `repr` says all of it: numbers, strings, DSL numeric classes,
    and frozen dataclasses or tuples of those.
    """
    return _launcher(arch, cula_core.fingerprint(arch), make, form)


def store(arch: str, make: Callable[..., Kernel], *form: Hashable) -> None:
    """See that the disk cache has the kernel, or say why it cannot."""
    if (entry := entry_for(cula_core.fingerprint(arch), make, form)) is None:
        raise ArgumentError("There is nowhere to keep a precompiled kernel: CULA_CACHE is off. Unset it.")
    with entry.turn():
        try:
            if entry.read() is None:
                entry.write(_object_code(compile_launch(make(*form), arch)))
        except OSError as error:
            raise ArgumentError(_unwritable(entry, error)) from None


def compile_launch(kernel: Kernel, arch: str) -> Launch:
    arguments = (*kernel.fake_arguments(), make_fake_stream(use_tvm_ffi_env_stream=True))
    options = f"--enable-tvm-ffi {kernel.options}"
    launch: Launch = cula_core.compile(kernel, *arguments, arch=arch, options=options).function
    return launch


@cache
def _launcher(arch: str, fingerprint: str, make: Callable[..., Kernel], form: tuple[Hashable, ...]) -> Launch:
    if (entry := entry_for(fingerprint, make, form)) is None:
        return compile_launch(make(*form), arch)
    if (launch := _load(entry)) is not None:
        return launch
    with entry.turn():
        if (launch := _load(entry)) is None:
            launch = compile_launch(make(*form), arch)
            try:
                entry.write(_object_code(launch))
            except OSError as error:
                log.warn(_unwritable(entry, error))
    return launch


def _object_code(function: Any) -> bytes:
    with exporting(function), TemporaryDirectory(prefix="cula-") as directory:
        function.export_to_c(f"{directory}/kernel.o", function_name="kernel")
        return Path(directory, "kernel.o").read_bytes()


def _load(entry: Entry) -> Launch | None:
    if (code := entry.read()) is None:
        return None
    # CuTeDSL loads from a path. This one holds the very bytes that were checked, and needs no disk.
    with os.fdopen(os.memfd_create("kernel"), "wb", buffering=0) as file:
        file.write(code)
        module = cute.runtime.load_module(f"/proc/self/fd/{file.fileno()}", enable_tvm_ffi=True)
    log.inform(f"loaded {entry.path}")
    launch: Launch = module.kernel
    return launch


def _unwritable(entry: Entry, error: OSError) -> str:
    return f"Cannot keep compiled kernels in {entry.directory} ({error}). Set CULA_CACHE_DIR to a writable place."
