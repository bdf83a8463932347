"""A key for compile caches: it changes whenever an op could compile differently."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

from cula_core.dispatch.backend import Backend
from cula_core.dispatch.registry import Origin
from cula_core.dispatch.scope import Scope, current_scope
from cula_core.dsl.build import current_build
from cula_core.dsl.target import target

# A larger file, such as a library of compiled kernels, counts by its size.
_MAX_READ = 1 << 20

# No context variable: a GPU is posed for every thread.
_pose = ""


def fingerprint(arch: str | None = None) -> str:
    """A digest of the CuTeDSL build, the target, the policy in force and the code of every backend.

    It is the same in every process and on every machine that has those four alike.
    """
    return _fingerprint(arch or target(), current_scope(), _pose)


@contextmanager
def fingerprinting_pose(name: str) -> Iterator[None]:
    """In this block a GPU is posed, and the fingerprint is that pose's own. Equal names share their kernels."""
    global _pose
    before, _pose = _pose, name
    try:
        yield
    finally:
        _pose = before


def is_posed() -> bool:
    """Whether what is compiled now is for a GPU that is not there."""
    return bool(_pose)


@lru_cache(maxsize=1024)
def _fingerprint(arch: str, scope: Scope, pose: str) -> str:
    build, registry = current_build(), scope.registry
    parts = [str(build), str(build.cuda), target(arch), source_digest("cula_core"), registry.salt, pose]
    parts += [text for layer in scope.layers if (text := str(layer))]
    parts += [_backend_digest(backend, registry.origins[name]) for name, backend in registry.backends.items()]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _backend_digest(backend: Backend, origin: Origin) -> str:
    implementations = [*backend.implementations, *filter(None, [backend.general])]
    functions = [backend.refuse, *(op.spec for op in backend.declared)]
    functions += [function for each in implementations for function in (each.function, each.refuse)]
    modules = {origin.module, *(getattr(function, "__module__", "") for function in functions)}
    packages = sorted({module.partition(".")[0] for module in modules if module})
    served = [(each.op, each.priority) for each in implementations if each.function]
    settings = (backend.name, backend.priority, backend.emulates, origin.version, served)
    return " ".join([repr(settings), *map(source_digest, packages)])


@cache
def source_digest(package: str) -> str:
    """A digest of the files of a top-level package or module, data included: PTX may be kept in any."""
    module = sys.modules.get(package)
    files = {
        path.relative_to(root).as_posix(): path
        for root in getattr(module, "__path__", ())
        for path in Path(root).rglob("*")
        if not any(part.startswith((".", "__pycache__")) for part in path.relative_to(root).parts)
    }
    if not files and (file := getattr(module, "__file__", None)):
        files = {package: Path(file)}
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        with suppress(OSError):  # what cannot be read here, the backend cannot read either
            if path.is_file():
                size = path.stat().st_size
                digest.update(
                    f"{name!a} {size}\0".encode() + (path.read_bytes() if size <= _MAX_READ else b"")
                )
    return digest.hexdigest()
