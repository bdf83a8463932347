"""The ops and backends of this process, held by pluggy."""

import threading
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import importlib_metadata
from packaging.utils import canonicalize_name

from cula_core.dispatch import contract, log
from cula_core.dispatch.backend import Backend, Implementation
from cula_core.dispatch.hooks import REST, Hooks
from cula_core.dispatch.route import Route, check_signature
from cula_core.errors import PluginError, UnknownNameError
from cula_core.spec import Op

GROUP = "cula.backends"

catalogue: dict[str, object] = {}
"""Every name of `cula_core.ops`, which fills this as it is imported. Importing the plugin API does that too."""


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
        """The routes to `op`, by backend."""
        if op.name not in self._routes:
            functions, routes = self.hooks.functions(REST) | self.hooks.functions(op.name), {}
            for name, backend in self.backends.items():
                if implementation := self._own[name].get(op.name, backend.general):
                    routes[name] = Route(
                        op, backend, implementation, implementation.function and functions[name]
                    )
            self._routes[op.name] = routes
        return self._routes[op.name]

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
        self.hooks = Hooks()
        self.ops = self.hooks.ops
        self.origins: dict[str, Origin] = {}
        self._own: dict[str, dict[str, Implementation]] = {}
        self._routes: dict[str, dict[str, Route]] = {}
        declared = {op.name for _, backend in plugins for op in backend.declared}
        self._replaced = (declared - contract.RESERVED) & {op.name for op in _own_ops()}
        self.hooks.specify(op for op in _own_ops() if op.name not in self._replaced)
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

    def _declare(self, origin: Origin, backend: Backend) -> None:
        contract.check(backend, origin.name)
        if backend.name in self.origins:
            raise PluginError(f"{self.origins[backend.name].distribution} already has a backend of that name")
        self.origins[backend.name] = origin
        for op in backend.declared:
            if op.name in self.ops or op.name in catalogue.keys() - self._replaced:
                raise PluginError(f"it declares the op {op.name}, but that name is taken")
            self.hooks.specify([op])

    def _implement(self, origin: Origin, backend: Backend) -> None:
        own = self._own[backend.name] = {}
        for each in backend.implementations:
            if each.op in own:
                raise PluginError(f"it implements {each.op} twice")
            if each.op not in self._replaced or origin.distribution != "cula-core":
                own[each.op] = each
        functions = {str(name): each.function for name, each in own.items() if each.function}
        rest = {REST: backend.general.function} if backend.general and backend.general.function else {}
        self.hooks.implement(backend.name, functions | rest)
        for name, each in own.items():
            if name not in self.ops:  # an op that it declines, of which pluggy hears nothing
                raise PluginError(str(UnknownNameError("op", str(name), self.ops)).rstrip("."))
            if each.function:
                check_signature(self.ops[name], each.function)


def _own_ops() -> list[Op[...]]:
    return [each for each in catalogue.values() if isinstance(each, Op)]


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
