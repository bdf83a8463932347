"""A key for compile caches: it changes whenever an op could compile differently."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from uuid import uuid4

from cula_core.dispatch.backend import Backend, Implementation
from cula_core.dispatch.reach import Reach
from cula_core.dispatch.registry import Origin
from cula_core.dispatch.scope import Regime, current_regime
from cula_core.dispatch.sources import is_as_imported, source_digest
from cula_core.dispatch.spelling import digest, is_given
from cula_core.dsl.build import current_build
from cula_core.dsl.target import target

# Stands for code that another process could not tell from its own.
_THIS_PROCESS = uuid4().hex

# No context variable: a GPU is posed for every thread.
_pose = ""


def fingerprint(arch: str | None = None) -> str:
    """A digest of the CuTeDSL build, the target, the policy in force and the code of every backend.

    It is the same in every process and on every machine that has those four alike.
    """
    return _fingerprint(arch or target(), current_regime(), _pose)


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


def is_trustworthy() -> bool:
    """Whether the files that the fingerprint stands for are still those of the code that this process has loaded."""
    registry = current_regime().registry
    packages = {
        each
        for name, backend in registry.backends.items()
        for each in _packages(backend, registry.origins[name])
    }
    return all(map(is_as_imported, {"cula_core", *packages}))


@lru_cache(maxsize=1024)
def _fingerprint(arch: str, regime: Regime, pose: str) -> str:
    build, registry = current_build(), regime.registry
    parts = [str(build), str(build.cuda), target(arch), _package_digest("cula_core"), registry.salt, pose]
    parts += [text for layer in regime.layers if (text := str(layer))]
    parts += [_backend_digest(backend, registry.origins[name]) for name, backend in registry.backends.items()]
    return digest("\0".join(parts))


@lru_cache(maxsize=256)
def _backend_digest(backend: Backend, origin: Origin) -> str:
    served = [(each.op, each.priority) for each in _implementations(backend) if each.function]
    parts = [repr((backend.name, backend.priority, backend.emulates, origin.version, served))]
    parts += map(_package_digest, _packages(backend, origin))
    if origin.module and not is_given(origin.module):
        parts.append(_reach_digest(backend))
    return " ".join(parts)


def _reach_digest(backend: Backend) -> str:
    """Of what a plugin's functions call and read, in whichever package."""
    reach = Reach(_functions(backend), importing=True)
    return _THIS_PROCESS if reach.doubts else digest(" ".join([reach.spelling, *reach.bindings.values()]))


_was_as_imported = cache(is_as_imported)


def _package_digest(package: str) -> str:
    """Files that changed while this process ran may not be what it imported, and then say nothing of its code."""
    return source_digest(package) + ("" if _was_as_imported(package) else _THIS_PROCESS)


def _packages(backend: Backend, origin: Origin) -> list[str]:
    """Those of an installed backend. One that was registered has a salt instead."""
    modules = {origin.module, *(getattr(function, "__module__", "") for function in _functions(backend))}
    return sorted({module.partition(".")[0] for module in modules if module}) if origin.module else []


def _implementations(backend: Backend) -> list[Implementation]:
    return [*backend.implementations, *filter(None, [backend.general])]


def _functions(backend: Backend) -> list[object]:
    own = [function for each in _implementations(backend) for function in (each.function, each.refuse)]
    return [backend.refuse, *(op.spec for op in backend.declared), *own]
