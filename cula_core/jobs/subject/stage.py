"""The setting in which a target's code runs: a card of the chosen architecture, and empty caches.

A library asks torch and CuTeDSL about its GPU, and looks in caches of its own before it compiles. It is told the
same on every machine, it finds nothing to load, and what it stores is thrown away.
"""

import errno
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from cutlass import cute

from cula_core.posing.card import Card, describing


class StoredKernel(BaseException):
    """A library loaded a kernel that it compiled earlier. Libraries delete an entry whose load raises `Exception`."""


class Inert:
    """Stands for a compiled function. A call does nothing, and it can be stored only where that is thrown away."""

    def __init__(self, function: Any = None) -> None:
        self._function = function

    def __call__(self, *_args: Any, **_kwargs: Any) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__tvm_ffi", "_function")):  # the first would give the function that launches
            raise AttributeError(name)
        return getattr(self._function, name)

    def to(self, _device: Any = None) -> "Inert":
        return self

    def export_to_c(self, *args: Any, **kwargs: Any) -> None:
        """CuTeDSL takes a file for a TVM-FFI function, and a directory and a name for any other."""
        path, *names = *args, *kwargs.values()
        if not _is_temporary(path):
            raise OSError(errno.EROFS, "a command of cula is only looking at this kernel", str(path))
        (Path(path, f"{names[0]}.o") if Path(path).is_dir() else Path(path)).write_bytes(_PLACEHOLDER)


class _InertModule:
    def __getattr__(self, _name: str) -> Inert:
        return Inert()

    __getitem__ = __getattr__


_PLACEHOLDER = b"A kernel that cula captured.\n"


@contextmanager
def staged(arch: str) -> Iterator[None]:
    """Run a target's code in this block."""
    card = Card.typical(arch)
    with ExitStack() as stack:
        stack.enter_context(describing(card))
        stack.enter_context(empty_caches())
        stack.enter_context(patch.object(cute.runtime, "load_module", _load_module))

        def pose() -> None:
            from cula_core.posing import tensors as posing

            stack.enter_context(posing.posing_as_cuda(card))
            stack.enter_context(posing.posing_to_libraries())

        def ground_triton() -> None:
            runtime = sys.modules["triton.runtime"]
            for kind in (runtime.JITFunction, runtime.Autotuner):
                stack.enter_context(patch.object(kind, "run", Inert.__call__))

        stack.enter_context(_once_imported("torch", pose))
        stack.enter_context(_once_imported("triton", ground_triton))
        yield


@contextmanager
def empty_caches() -> Iterator[None]:
    """Move the usual places for a cache, and any that a variable names, to a directory that is then removed."""
    with tempfile.TemporaryDirectory(prefix="cula-", ignore_cleanup_errors=True) as scratch:
        home = Path(scratch, "home")
        home.mkdir()
        with suppress(OSError, RuntimeError):  # there may be no home directory
            for entry in Path.home().iterdir():
                if entry.name != ".cache":
                    (home / entry.name).symlink_to(entry)
        named = [name for name in os.environ if name.endswith(("_CACHE_DIR", "_CACHE_HOME", "_CACHE_PATH"))]
        variables = {name: tempfile.mkdtemp(dir=scratch) for name in named}
        with (
            patch.dict(os.environ, variables, HOME=str(home), TMPDIR=scratch, CULA_CACHE="off"),
            patch.object(tempfile, "tempdir", scratch),
        ):
            yield


def _is_temporary(path: Any) -> bool:
    return Path(path).resolve().is_relative_to(Path(tempfile.gettempdir()).resolve())


def _load_module(file_path: str, *_args: Any, **_kwargs: Any) -> _InertModule:
    if Path(file_path).read_bytes() != _PLACEHOLDER:
        raise StoredKernel(file_path)
    return _InertModule()


@contextmanager
def _once_imported(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Do `action` as soon as the module is there. Most targets need no torch, which takes seconds to import."""

    class Finder:
        def find_spec(self, asked: str, *_where: Any) -> ModuleSpec | None:
            if asked != name:
                return None
            sys.meta_path.remove(self)
            if (spec := find_spec(name)) is not None:
                loader: Any = spec.loader
                execute = loader.exec_module

                def execute_and_act(module: Any) -> None:
                    execute(module)
                    action()

                loader.exec_module = execute_and_act
            return spec

    finder = Finder()
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)
