"""What is in force in this context: the policy, the registry and the recordings."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from cula_core.dispatch import policy
from cula_core.dispatch.backend import Backend
from cula_core.dispatch.decision import Decision
from cula_core.dispatch.registry import Registry, installed

T = TypeVar("T")

# `os.environ.get` takes six times as long for an unset variable, which shows in the host time of a launch.
_getenv = ctypes.PyDLL(None).getenv
_getenv.restype = ctypes.c_char_p

_settings: ContextVar[tuple[str, ...]] = ContextVar("cula_settings", default=())
_registry: ContextVar[Registry | None] = ContextVar("cula_registry", default=None)
recordings: ContextVar[tuple[list[Decision], ...]] = ContextVar("cula_recordings", default=())


@dataclass(frozen=True, eq=False)
class Regime:
    """A registry and the layers of a policy, the innermost first. Compared by identity, for fast caches."""

    registry: Registry
    layers: tuple[policy.Layer, ...]


def current_regime() -> Regime:
    """The regime in force. Kernel launches call this through `fingerprint`, so it must stay quick."""
    return _regime(_registry.get(), _settings.get(), _getenv(b"CULA_BACKEND"))


def current_registry() -> Registry:
    """The registry in force."""
    return _registry.get() or installed()


@contextmanager
def use(backend: str) -> Iterator[None]:
    """Apply a policy to the ops traced inside, over any outer `use` and over `CULA_BACKEND`."""
    policy.parse(backend, current_registry(), "use()")
    with _holding(_settings, (backend, *_settings.get())):
        yield


@contextmanager
def record() -> Iterator[list[Decision]]:
    """Collect a `Decision` for each op traced inside."""
    decisions: list[Decision] = []
    with _holding(recordings, (*recordings.get(), decisions)):
        yield decisions


@contextmanager
def registered(backend: Backend) -> Iterator[None]:
    """Add a backend that is not installed, for the code inside."""
    with _holding(_registry, current_registry().extended(backend)):
        yield


@contextmanager
def fresh_fingerprint() -> Iterator[None]:
    """Make every cache that is keyed on `fingerprint` miss, so that its kernels are traced inside."""
    with _holding(_registry, current_registry().salted()):
        yield


@lru_cache(maxsize=256)
def _regime(extended: Registry | None, settings: tuple[str, ...], variable: bytes | None) -> Regime:
    registry = extended or installed()
    layers = [policy.parse(text, registry, "use()") for text in settings]
    return Regime(registry, (*layers, policy.parse(os.fsdecode(variable or b""), registry, "CULA_BACKEND")))


@contextmanager
def _holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
