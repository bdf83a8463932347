"""A key for compile caches: it changes whenever an op could compile differently."""

import hashlib
import sys
from functools import cache, lru_cache
from pathlib import Path

from cula_core.dispatch.backend import Backend
from cula_core.dispatch.registry import Origin
from cula_core.dispatch.scope import Scope, current_scope
from cula_core.dsl.build import current_build
from cula_core.dsl.target import target


def fingerprint(arch: str | None = None) -> str:
    """A digest of the CuTeDSL build, the target, the policy in force and the code of every backend.

    It is the same in every process and on every machine that has those four alike.
    """
    return _fingerprint(arch or target(), current_scope())


@lru_cache(maxsize=1024)
def _fingerprint(arch: str, scope: Scope) -> str:
    build, registry = current_build(), scope.registry
    parts = [str(build), str(build.cuda), target(arch), _source_digest("cula_core")]
    parts += [text for layer in scope.layers if (text := str(layer))]
    parts += [_backend_digest(backend, registry.origins[name]) for name, backend in registry.backends.items()]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _backend_digest(backend: Backend, origin: Origin) -> str:
    implementations = [*backend.implementations, *filter(None, [backend.general])]
    modules = {origin.module, *(getattr(each.function, "__module__", "") for each in implementations)}
    packages = sorted({module.partition(".")[0] for module in modules if module})
    return f"{backend.name} {backend.priority} {origin.version} {' '.join(map(_source_digest, packages))}"


@cache
def _source_digest(package: str) -> str:
    """A digest of the Python files of a top-level package or module."""
    module = sys.modules.get(package)
    files = {
        path.relative_to(root).as_posix(): path
        for root in getattr(module, "__path__", ())
        for path in Path(root).rglob("*.py")
    }
    if not files and (file := getattr(module, "__file__", None)):
        files = {package: Path(file)}
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        if path.is_file():
            digest.update(name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()
