"""The ops and backends of this process, held by pluggy."""

import threading
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import importlib_metadata
import pluggy
from packaging.utils import canonicalize_name

from cula_core.dispatch import contract, log
from cula_core.dispatch.backend import Backend
from cula_core.dispatch.route import Route
from cula_core.errors import PluginError, UnknownNameError
from cula_core.spec import Op

GROUP = "cula.backends"

_hookspec, _hookimpl = pluggy.HookspecMarker("cula"), pluggy.HookimplMarker("cula")


@dataclass(frozen=True)
class Origin:
    """Where a backend comes from: an entry point of a distribution."""

    name: str
    module: str
    distribution: str
    version: str


@dataclass(frozen=True)
class Failure:
    """A plugin that did not load. It costs only itself."""

    origin: Origin
    reason: str

    def __str__(self) -> str:
        origin = self.origin
        return (
            f"backend {origin.name!r} of {origin.distribution} {origin.version} did not load: {self.reason}"
        )


class Registry:
    """An unchanging set of ops and backends.

    `unloaded` holds the failures by the name that a policy would use. `salt` goes into the fingerprint, and
    is empty for the installed backends.
    """

    def __init__(self, plugins: Iterable[tuple[Origin, Backend]], failures: Iterable[Failure] = ()) -> None:
        self.plugins = list(plugins)
        self.salt = ""
        self._import_failures = tuple(failures)
        self.failures = [*self._import_failures, *self._settle()]
        self.unloaded = {f.origin.name: f for f in self.failures if f.origin.name not in self.backends}

    def op(self, name: str) -> Op[...]:
        """The op called `name`, in any case and with or without `ops.` or PTX's dots."""
        key = str(name).strip().lower().removeprefix("ops.").replace(".", "_")
        if key not in self.ops:
            raise UnknownNameError("op", str(name), self.ops)
        return self.ops[key]

    def backend(self, name: str, where: str = "") -> Backend:
        """The backend called `name`."""
        if name in self.backends:
            return self.backends[name]
        if name in self.unloaded:
            raise PluginError(f"The {self.unloaded[name]}. Repair it, or stop naming it{where}.")
        raise UnknownNameError("backend", name, self.backends, where)

    def routes(self, op: Op[...]) -> dict[str, Route]:
        """The routes to `op`, by backend. pluggy's own call is never used: it would run them all."""
        implementations = getattr(self._manager.hook, op.name).get_hookimpls()
        return {hook.plugin_name: hook.function() for hook in implementations}

    def extended(self, backend: Backend) -> "Registry":
        """This registry and one more backend. Raises if that one is rejected."""
        if not isinstance(backend, Backend):
            raise PluginError(f"Only a Backend can be registered, not a {type(backend).__name__}.")
        origin = Origin(str(backend.name), "", "this process", "")
        registry = Registry([*self.plugins, (origin, backend)], self._import_failures)
        for failure in registry.failures:
            if failure.origin is origin:
                raise PluginError(f"The backend {backend.name!r} is rejected: {failure.reason}.")
        # Source files do not determine such a backend: it may be a closure, or typed into a notebook.
        return registry.salted()

    def salted(self) -> "Registry":
        """The same ops and backends, under a fingerprint that no cache has seen."""
        registry = copy(self)
        registry.salt = uuid4().hex
        return registry

    def _settle(self) -> list[Failure]:
        """Admit every plugin that can be, and return the failures of the others."""
        failures: list[Failure] = []

        def all_but(rejected: list[Failure]) -> list[tuple[Origin, Backend]]:
            return [plugin for plugin in self.plugins if not any(plugin[0] is f.origin for f in rejected)]

        # A rejected plugin takes its ops with it, which may fail another plugin that serves them.
        while failure := self._admit(all_but(failures)):
            failures.append(failure)
        if len(failures) > 1:
            # One may have lost its name, or an op's, to a plugin that was rejected afterwards.
            for failure in tuple(failures):
                others = [each for each in failures if each is not failure]
                if self._admit(all_but(others)) is None:
                    failures = others
            self._admit(all_but(failures))
        return failures

    def _admit(self, plugins: list[tuple[Origin, Backend]]) -> Failure | None:
        """Register `plugins`, stopping at the first that breaks the contract."""
        self._manager = pluggy.PluginManager("cula")
        self.ops: dict[str, Op[...]] = {}
        self.origins: dict[str, Origin] = {}
        self._add_ops(*import_module("cula_core.ops").CATALOGUE)
        for step in (self._declare, self._implement):
            for origin, backend in plugins:
                try:
                    step(origin, backend)
                except PluginError as error:
                    return Failure(origin, str(error))
                except (Exception, SystemExit) as error:
                    return Failure(origin, f"registering it raised {contract.describe(error)}")
        ranked = sorted((backend for _, backend in plugins), key=lambda b: (-b.priority, b.name))
        self.backends = {backend.name: backend for backend in ranked}
        return None

    def _add_ops(self, *ops: Op[...]) -> None:
        self.ops |= {op.name: op for op in ops}
        self._manager.add_hookspecs(SimpleNamespace(**{op.name: _hookspec(op.spec) for op in ops}))  # type: ignore[arg-type]

    def _declare(self, origin: Origin, backend: Backend) -> None:
        contract.check(backend, origin.name)
        if backend.name in self.origins:
            raise PluginError(f"{self.origins[backend.name].distribution} already has a backend of that name")
        self.origins[backend.name] = origin
        for op in backend.declared:
            if op.name in self.ops or op.name in vars(import_module("cula_core.ops")):
                raise PluginError(f"it declares the op {op.name}, but that name is taken")
            self._add_ops(op)

    def _implement(self, origin: Origin, backend: Backend) -> None:
        routes: dict[str, Route] = {}
        for implementation in backend.implementations:
            if implementation.op not in self.ops:
                raise PluginError(str(UnknownNameError("op", str(implementation.op), self.ops)).rstrip("."))
            if implementation.op in routes:
                raise PluginError(f"it implements {implementation.op} twice")
            routes[implementation.op] = Route(self.ops[implementation.op], backend, implementation)
        if backend.general is not None:
            routes = {name: Route(op, backend, backend.general) for name, op in self.ops.items()} | routes
        hooks = {name: _hook(route) for name, route in routes.items()}
        self._manager.register(type("Hooks", (), hooks), backend.name)


def _hook(route: Route) -> Callable[[], Route]:
    return _hookimpl(lambda: route)


def discover() -> Registry:
    """Load the installed entry points, one at a time and in an order that installation cannot change."""
    failures: list[Failure] = []
    found = list(_entry_points(failures))
    found.sort(key=lambda entry: (entry[0].distribution != "cula-core", entry[0].distribution, entry[0].name))
    plugins = []
    for origin, point in found:
        try:
            backend: Any = point.load()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failures.append(Failure(origin, f"importing {point.value} raised {contract.describe(error)}"))
            continue
        if isinstance(backend, Backend):
            plugins.append((origin, backend))
        else:
            failures.append(Failure(origin, f"{point.value} is a {type(backend).__name__}, not a Backend"))
    return Registry(plugins, failures)


def _entry_points(failures: list[Failure]) -> Iterator[tuple[Origin, importlib_metadata.EntryPoint]]:
    """Read each distribution alone: `entry_points()` raises if the metadata of any one is malformed."""
    seen = set()
    for distribution in importlib_metadata.distributions():
        name, version = "an unnamed distribution", "(no version)"
        try:
            if GROUP not in (distribution.read_text("entry_points.txt") or ""):
                continue
        except (OSError, ValueError):
            continue  # nothing shows it to be a plugin
        try:
            name, version = distribution.name or name, distribution.version or version
            if canonicalize_name(name) not in seen:
                seen.add(canonicalize_name(name))
                for point in distribution.entry_points.select(group=GROUP):
                    yield Origin(point.name, point.module, name, version), point
        except Exception as error:
            reason = f"reading its metadata raised {contract.describe(error)}"
            failures.append(Failure(Origin("?", "", name, version), reason))


_lock = threading.RLock()
_installed: Registry | None = None
_loading = False


def installed() -> Registry:
    """The registry of the installed backends, loaded once."""
    global _installed, _loading
    if _installed is not None:
        return _installed
    with _lock:
        if _loading:
            raise PluginError(
                "A plugin cannot resolve ops or look up another plugin's ops while it is imported."
            )
        if _installed is None:
            _loading = True
            try:
                _installed = discover()
            finally:
                _loading = False
            for failure in _installed.failures:
                log.warn(f"The {failure}. The other backends still work.")
        return _installed
