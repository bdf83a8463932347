"""`cached`: compiled functions from memory, from disk or by compiling, under a key that misses nothing."""

import hashlib
import os
import platform
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache, partial, update_wrapper
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from inspect import isclass, isfunction
from pathlib import Path
from typing import Any, cast

from cutlass import cute

from cula_core.binary.artifact import compile
from cula_core.binary.store import Entry
from cula_core.dispatch import log
from cula_core.dispatch.fingerprint import fingerprint, is_posed, source_digest
from cula_core.dsl.directories import cache_directory
from cula_core.dsl.host_code import tvm_ffi_object
from cula_core.dsl.settings import switch
from cula_core.errors import ArgumentError, UnsupportedError

Describe = Callable[..., Sequence[Any]]
"""From a key to `(jit_function, *compile_arguments)`."""

# These variables change the code, and CuTeDSL reads them on import too.
_CODE_SETTINGS = tuple(
    os.environ.get(f"CUTE_DSL_{name}")
    for name in ("COMPILER_OPT", "DEBUG", "ENABLE_ASSERTIONS", "ENABLE_PYIR", "LINEINFO")
)
_UNREAD_PACKAGES = {"cutlass", "torch", *sys.stdlib_module_names}


class CachedFunction:
    """What `cached` makes of a function. Calling it with a key gives that key's compiled function."""

    def __init__(self, describe: Describe, packages: Sequence[str], options: str) -> None:
        update_wrapper(self, describe)
        self._describe, self._options = describe, options
        # Read now, so that the key describes the code that this process runs even if an upgrade replaces it.
        self._sources = [_source(name) for name in ("cula_core", describe.__module__, *packages)]
        self._identity = _spelled(describe)
        self._in_memory = lru_cache(maxsize=None, typed=True)(self._load_or_compile)

    def __call__(self, *key: Hashable, arch: str | None = None) -> Callable[..., Any]:
        try:
            return self._in_memory(arch, fingerprint(arch), *key)
        except TypeError:
            _spelled(key)  # an unhashable key gets its own error
            raise

    def precompile(self, *key: Hashable, arch: str | None = None) -> None:
        """See that the disk has the function, or raise `ArgumentError`. It needs no GPU."""
        if (entry := self._entry(fingerprint(arch), key)) is None:
            raise ArgumentError(
                "There is nowhere to keep a precompiled kernel: CULA_CACHE is off. Unset it."
                if all(self._sources)
                else f"Cannot precompile {self._identity}: its source is in no file. Move it into a module."
            )
        with entry.turn():
            try:
                if entry.read() is None:
                    entry.write(tvm_ffi_object(self._compile(arch, key), "kernel"))
            except OSError as error:
                raise ArgumentError(_unwritable(entry, error)) from None

    def cache_clear(self) -> None:
        """Forget what is in memory."""
        self._in_memory.cache_clear()

    def _load_or_compile(self, arch: str | None, fingerprint: str, *key: Hashable) -> Callable[..., Any]:
        if (entry := self._entry(fingerprint, key)) is None:
            return self._compile(arch, key)
        if (function := _load(entry)) is not None:
            return function
        with entry.turn():
            if (function := _load(entry)) is None:
                function = self._compile(arch, key)
                try:
                    entry.write(tvm_ffi_object(function, "kernel"))
                except OSError as error:
                    log.warn(_unwritable(entry, error))
        return function

    def _compile(self, arch: str | None, key: tuple[Hashable, ...]) -> Callable[..., Any]:
        described = self._describe(*key)
        if not (isinstance(described, (tuple, list)) and described and callable(described[0])):
            raise ArgumentError(
                f"{self._describe.__name__} returned {type(described).__name__}, with no function first. "
                "A cached function must return (jit_function, *compile_arguments)."
            )
        artifact = compile(*described, arch=arch, options=f"--enable-tvm-ffi {self._options}")
        function: Callable[..., Any] = artifact.function
        return function

    def _entry(self, fingerprint: str, key: tuple[Hashable, ...]) -> Entry | None:
        """The key's place on disk, or None if it has none."""
        code = (self._identity, self._sources, self._options, _CODE_SETTINGS)
        parts = (fingerprint, code, platform.machine(), _tvm_ffi_version(), _spelled(key))
        if is_posed() or not (switch("CULA_CACHE", default=True) and all(self._sources)):
            return None
        label = next((each for each in cast(Any, key) if isclass(each)), self._describe).__name__
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
        return Entry(cache_directory("kernels"), f"{label}-{digest}")


def cached(describe: Describe | None = None, /, *, packages: Sequence[str] = (), options: str = "") -> Any:
    """A decorator for a function that takes a key and returns `(jit_function, *compile_arguments)`.

    The decorated function takes the key and `arch=`, and returns the function compiled for TVM-FFI. It keeps that in
    memory and on disk, for as long as the fingerprint and the source stay the same.

    Args:
        packages: Other packages or modules whose source goes into the kernel. The function's own counts already.
        options: Options for `cute.compile`.
    """
    names = (packages,) if isinstance(packages, str) else packages
    make = partial(CachedFunction, packages=names, options=options)
    return make if describe is None else make(describe)


def _source(module: str) -> str:
    """The digest of the package that holds `module`, or nothing if that has no files, as in a notebook."""
    name = module.partition(".")[0]
    try:
        package = sys.modules.get(name) or sys.modules.get(module) or import_module(name)
    except ImportError as error:
        raise ArgumentError(
            f"cached cannot read the source of {module!r} ({error}). Name an importable one."
        ) from None
    has_files = hasattr(package, "__path__") or Path(getattr(package, "__file__", None) or "").is_file()
    return source_digest(package.__name__) if has_files else ""


def _spelled(value: Any) -> str:
    """Text that is the same in every process for this value, and for no other."""
    kind = type(value)
    if isinstance(value, Enum):
        return f"{_spelled(kind)}.{value.name}"
    if value is None or kind in (bool, int, float, str, bytes):
        return repr(value)
    if (kind.__module__, kind.__name__) == ("torch", "dtype"):
        return str(value)
    if (isclass(value) or isfunction(value)) and "<" not in value.__qualname__:
        unread = value.__module__.partition(".")[0] in _UNREAD_PACKAGES
        return f"{value.__module__}.{value.__qualname__}{'' if unread else f'@{_source(value.__module__)}'}"
    if isinstance(value, tuple):
        return f"{_spelled(kind)}({', '.join(map(_spelled, value))})"
    if is_dataclass(kind) and isinstance(value, Hashable) and not isclass(value):
        return _spelled((kind, *(getattr(value, each.name) for each in fields(kind))))
    what = value.__qualname__ if isclass(value) or isfunction(value) else f"a {kind.__name__}"
    raise ArgumentError(
        f"cached cannot tell {what} from another in a later process. Use numbers, strings, None, dtypes, enums, "
        "classes and functions at the top of a module, and tuples or frozen dataclasses of those."
    )


@lru_cache(maxsize=1)
def _tvm_ffi_version() -> str:
    try:
        return version("apache-tvm-ffi")
    except PackageNotFoundError:
        raise UnsupportedError("cached compiles for TVM-FFI. Run `pip install apache-tvm-ffi`.") from None


def _load(entry: Entry) -> Callable[..., Any] | None:
    if (code := entry.read()) is None:
        return None
    # CuTeDSL loads from a path. This one holds the very bytes that were checked, and needs no disk.
    with os.fdopen(os.memfd_create("kernel"), "wb", buffering=0) as file:
        file.write(code)
        module = cute.runtime.load_module(f"/proc/self/fd/{file.fileno()}", enable_tvm_ffi=True)
    log.inform(f"loaded {entry.path}")
    function: Callable[..., Any] = module.kernel
    return function


def _unwritable(entry: Entry, error: OSError) -> str:
    return f"Cannot keep compiled kernels in {entry.directory} ({error}). Set CULA_CACHE_DIR to a writable place."
