"""What a target gets in the place of a compiled function, or of a Triton kernel. A call is only noted."""

import errno
import inspect
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from cutlass import cute

_PLACEHOLDER = b"A kernel that cula captured: "


class StoredKernel(BaseException):
    """A library loaded a kernel that it compiled earlier. Libraries delete an entry whose load raises `Exception`."""


class Inert:
    """Stands for a compiled function. It can be stored only where that is thrown away."""

    def __init__(self, function: Any, note: Callable[[Sequence[Any], Mapping[str, Any]], None]) -> None:
        self._function, self._note = function, note

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self._note(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__tvm_ffi", "_function")):  # the first would give the function that launches
            raise AttributeError(name)
        return getattr(self._function, name)

    def to(self, device: Any = None) -> "Inert":
        return self

    def run_compiled_program(self, addresses: Sequence[Any]) -> None:
        self._note(addresses, {})

    def export_to_c(self, *args: Any, **kwargs: Any) -> None:
        """CuTeDSL takes a file for a TVM-FFI function, and a directory and a name for any other."""
        path, *names = *args, *kwargs.values()
        if not Path(path).resolve().is_relative_to(Path(tempfile.gettempdir()).resolve()):
            raise OSError(errno.EROFS, "a command of cula is only looking at this kernel", str(path))
        _stored[content := _PLACEHOLDER + b"%d\n" % id(self)] = self
        (Path(path, f"{names[0]}.o") if Path(path).is_dir() else Path(path)).write_bytes(content)


_stored: dict[bytes, Inert] = {}


class _Module:
    """Stands for a loaded file, which has one function."""

    def __init__(self, file_path: str, *_args: Any, **_kwargs: Any) -> None:
        if (function := _stored.get(Path(file_path).read_bytes())) is None:
            raise StoredKernel(file_path)
        self._function = function

    def __getattr__(self, _name: str) -> Inert:
        return self._function

    __getitem__ = __getattr__


@contextmanager
def loading_stand_ins() -> Iterator[None]:
    """In this block a stand-in that was stored loads as itself, and any other file raises `StoredKernel`."""
    with patch.object(cute.runtime, "load_module", _Module):
        try:
            yield
        finally:
            _stored.clear()


@contextmanager
def grounding_triton(note: Callable[[str, str, list[Any]], None]) -> Iterator[None]:
    """`note` hears the name, the digest and the arguments of each launch, once for each tuning that it may have."""
    runtime = sys.modules["triton.runtime"]

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        parameters = inspect.signature(kernel.fn).parameters
        given = dict(zip(parameters, args, strict=False)) | kwargs
        bound = {name: given.pop(name, each.default) for name, each in parameters.items()}
        options = dict(sorted(given.items()))
        note(
            kernel.fn.__name__,
            kernel.cache_key,
            [*bound.values(), grid(bound) if callable(grid) else grid, options],
        )

    def run_each(tuner: Any, /, *args: Any, **kwargs: Any) -> None:
        for configuration in tuner.configs:
            tuner.fn.run(*args, **kwargs | configuration.all_kwargs())

    # Triton's digest of a kernel and of all that it calls would change when a line moves.
    unplaced = property(lambda _: 1, lambda *_: None)
    with (
        patch.object(runtime.JITFunction, "run", run),
        patch.object(runtime.JITFunction, "starting_line_number", unplaced, create=True),
        patch.object(runtime.Autotuner, "run", run_each),
    ):
        yield
