"""`cached`: compiled functions from memory, from disk or by compiling, under a key that misses nothing.

Memory goes by the fingerprint and the key. An entry on disk is named after those and the packages' files, and holds
what its trace depended on, which the process that loads it must have alike.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial, update_wrapper
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from inspect import isclass
from typing import Any
from weakref import WeakSet

from cutlass import cute

from cula_core.binary import keys
from cula_core.binary.artifact import compile
from cula_core.binary.dependencies import Dependencies, Global, Witness
from cula_core.binary.store import Entry
from cula_core.dispatch import log
from cula_core.dispatch.fingerprint import fingerprint, is_posed, is_trustworthy
from cula_core.dispatch.sources import source_digest
from cula_core.dispatch.spelling import Speller, digest, is_given
from cula_core.dsl import settings
from cula_core.dsl.compiler import code_settings
from cula_core.dsl.directories import cache_directory
from cula_core.dsl.host_code import tvm_ffi_object
from cula_core.errors import ArgumentError, UnsupportedError

Describe = Callable[..., Sequence[Any]]
"""From a key to `(jit_function, *compile_arguments)`."""

Compiled = Callable[..., Any]
Key = tuple[Hashable, ...]

DEFAULT_SIZE = 4 << 30
_CLOSE_ON_EXEC = 1


@dataclass(slots=True)
class _Shelf:
    """The functions of keys that are equal, as `(1,)` and `(1.0,)` are. `only` is one that needs no more checks."""

    only: Compiled | None = None
    kept: list[tuple[Key, Compiled, list[Global]]] = field(default_factory=list)


class CachedFunction:
    """What `cached` makes of a function. Calling it with a key gives that key's compiled function."""

    def __init__(self, describe: Describe, packages: Sequence[str], options: str) -> None:
        update_wrapper(self, describe)
        self._describe, self._options = describe, options
        self._sources = _sources([describe], packages)
        self._shelf = lru_cache(maxsize=None, typed=True)(lambda *_: _Shelf())
        self._witness = Witness()
        self._modules: set[str] = set()
        _RELOADS.listen(self)

    def __call__(self, *key: Hashable, arch: str | None = None) -> Compiled:
        try:
            shelf = self._shelf(arch, fingerprint(arch), *key)
        except TypeError:
            list(keys.definitions_in(key))  # an unhashable key gets its own error
            raise
        if shelf.only is not None:
            return shelf.only
        for known, function, interactive in shelf.kept:
            if keys.are_same(known, key) and (not interactive or _are_unchanged(interactive)):
                return function
        function, dependencies = self._load_or_compile(arch, key)
        self._modules |= dependencies.modules
        shelf.kept.append((key, function, interactive := dependencies.interactive()))
        if keys.is_plain(key) and not interactive:
            shelf.only = function
        return function

    def precompile(self, *key: Hashable, arch: str | None = None) -> None:
        """See that the disk has the function, or raise `ArgumentError`. It needs no GPU."""
        entry = self._entry(arch, key)
        if isinstance(entry, str):
            raise ArgumentError(f"Cannot precompile {self._describe.__qualname__}: {entry}.")
        with entry.turn():
            if _read(entry) is None and (problem := _write(entry, *self._compile(arch, key))):
                raise ArgumentError(problem)

    def cache_clear(self) -> None:
        """Forget what is in memory."""
        self._shelf.cache_clear()

    def _load_or_compile(self, arch: str | None, key: Key) -> tuple[Compiled, Dependencies]:
        entry = self._entry(arch, key)
        if isinstance(entry, str):
            log.inform(f"{self._describe.__qualname__} stays in memory: {entry}")
            return self._compile(arch, key)
        if loaded := _load(entry):
            return loaded
        with entry.turn():
            if loaded := _load(entry):
                return loaded
            function, dependencies = self._compile(arch, key)
            if problem := _write(entry, function, dependencies):
                (log.inform if dependencies.doubts else log.warn)(problem)
        return function, dependencies

    def _compile(self, arch: str | None, key: Key) -> tuple[Compiled, Dependencies]:
        def trace() -> tuple[Compiled, Sequence[Any]]:
            described = self._describe(*key)
            if not (isinstance(described, (tuple, list)) and described and callable(described[0])):
                raise ArgumentError(
                    f"{self._describe.__name__} returned {type(described).__name__}, with no function first. "
                    "A cached function must return (jit_function, *compile_arguments)."
                )
            return compile(
                *described, arch=arch, options=f"--enable-tvm-ffi {self._options}"
            ).function, described

        return self._witness.watch((self._describe, key), trace)

    def _entry(self, arch: str | None, key: Key) -> Entry | str:
        """The key's place on disk, or why it has none."""
        definitions, tvm_ffi = list(keys.definitions_in(key)), _tvm_ffi_version()
        if not settings.switch("CULA_CACHE", default=True):
            return "CULA_CACHE is off"
        if is_posed():
            return "the GPU is a simulated one"
        if not all(self._sources):
            return "its source is in no file"
        speller = Speller()
        try:
            spelt = speller.spell((self._describe, key))
        except Exception as error:  # what a function closes over can raise anything
            return f"reading its key raised {error!r}"
        if speller.doubts:
            return speller.doubts[0]
        _size()  # a bad setting is named before the compile
        code = self._sources, _sources(definitions, ()), self._options, code_settings()
        name = digest(repr((fingerprint(arch), code, platform.machine(), tvm_ffi, spelt)))
        classes: list[Any] = list(filter(isclass, key))
        label = (classes[0] if classes else self._describe).__name__
        return Entry(cache_directory("kernels"), f"{label}-{name}")


def cached(describe: Describe | None = None, /, *, packages: Sequence[str] = (), options: str = "") -> Any:
    """A decorator for a function that takes a key and returns `(jit_function, *compile_arguments)`.

    The decorated function takes the key and `arch=`, and returns the function compiled for TVM-FFI. It keeps that in
    memory and on disk, for as long as the fingerprint and all the code that the function reaches stay the same.

    Args:
        packages: Other packages, all of whose files count. The function's own package counts already.
        options: Options for `cute.compile`.
    """
    names = (packages,) if isinstance(packages, str) else packages
    make = partial(CachedFunction, packages=names, options=options)
    return make if describe is None else make(describe)


class _Reloads:
    """A finder that finds nothing. `importlib.reload` asks it, and so it can have kernels of the old code forgotten."""

    def __init__(self) -> None:
        self._functions: WeakSet[CachedFunction] = WeakSet()

    def listen(self, function: CachedFunction) -> None:
        self._functions.add(function)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, _path: object = None, target: object = None) -> None:
        if target is not None:
            for function in [each for each in self._functions if name in each._modules]:
                function.cache_clear()


_RELOADS = _Reloads()


def _are_unchanged(interactive: list[Global]) -> bool:
    return all(names.get(name) is value for names, name, value in interactive)


def _sources(values: Sequence[Any], packages: Sequence[str]) -> list[str]:
    """The digests of `packages` and of those that define `values`. One with no files, as in a notebook, is empty."""
    modules = [each.__module__ for value in values for each in keys.definitions_in(value)]
    return [_source(name) for name in (*(each for each in modules if not is_given(each)), *packages)]


def _source(module: str) -> str:
    if module in sys.modules and not hasattr(sys.modules[module], "__file__"):
        return ""
    run_as = getattr(getattr(sys.modules.get(module), "__spec__", None), "name", "")
    name = (run_as if "." in run_as else module).partition(".")[0]  # `python -m` runs a package's module
    if name not in sys.modules and module in sys.modules:
        return source_digest(module)
    try:
        import_module(name)
    except ImportError as error:
        raise ArgumentError(
            f"cached cannot read the source of {module!r} ({error}). Name an importable one."
        ) from None
    return source_digest(name)


@lru_cache(maxsize=1)
def _tvm_ffi_version() -> str:
    try:
        return version("apache-tvm-ffi")
    except PackageNotFoundError:
        raise UnsupportedError("cached compiles for TVM-FFI. Run `pip install apache-tvm-ffi`.") from None


def _size() -> int:
    return settings.size("CULA_CACHE_SIZE", default=DEFAULT_SIZE)


def _read(entry: Entry) -> tuple[bytes, Dependencies] | None:
    """The entry's object code, if this process would compile the same."""
    line, _, code = (entry.read() or b"").partition(b"\n")
    if (dependencies := Dependencies.decode(line)) is None:
        return None
    if (change := dependencies.change()) is not None:
        log.inform(f"{entry.path} is out of date: {change}")
        return None
    return code, dependencies


def _load(entry: Entry) -> tuple[Compiled, Dependencies] | None:
    if (found := _read(entry)) is None:
        return None
    code, dependencies = found
    # CuTeDSL loads from a path. This one holds the very bytes that were checked, and needs no disk.
    with os.fdopen(_file_in_memory(), "wb", buffering=0) as file:
        file.write(code)
        module = cute.runtime.load_module(f"/proc/self/fd/{file.fileno()}", enable_tvm_ffi=True)
    log.inform(f"loaded {entry.path}")
    return module.kernel, dependencies


def _file_in_memory() -> int:
    """conda-forge's Python has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kernel", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _write(entry: Entry, function: Compiled, dependencies: Dependencies) -> str | None:
    """Why the function could not be kept, if it could not."""
    if dependencies.doubts:
        return f"Cannot keep {entry.key} on disk: {dependencies.doubts[0]}."
    if not is_trustworthy():
        return f"Cannot keep {entry.key} on disk: cula-core or a backend changed while this process ran."
    try:
        entry.write(dependencies.encode() + b"\n" + tvm_ffi_object(function, "kernel"))
        entry.trim(_size())
    except OSError as error:
        return f"Cannot keep compiled kernels in {entry.directory} ({error}). Set CULA_CACHE_DIR to a writable place."
    return None
