"""The ops and backends of this process, held by pluggy."""

import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import importlib_metadata
import pluggy

from cula_core.dispatch.backend import API, Backend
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
    """An unchanging set of ops and backends."""

    def __init__(self, plugins: Iterable[tuple[Origin, Backend]], failures: Iterable[Failure] = ()) -> None:
        self.plugins = list(plugins)
        self.failures = list(failures)
        self._import_failures = tuple(self.failures)
        # A rejected plugin takes its ops with it, which may fail another plugin that serves them.
        admitted = list(self.plugins)
        while failure := self._admit(admitted):
            self.failures.append(failure)
            admitted = [plugin for plugin in admitted if plugin[0] is not failure.origin]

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
        for failure in self.failures:
            if failure.origin.name == name:
                raise PluginError(f"The {failure}. Repair it, or stop naming it{where}.")
        raise UnknownNameError("backend", name, self.backends, where)

    def routes(self, op: Op[...]) -> dict[str, Route]:
        """The routes to `op`, by backend. pluggy's own call is never used: it would run them all."""
        implementations = getattr(self._manager.hook, op.name).get_hookimpls()
        return {hook.plugin_name: hook.function() for hook in implementations}

    def extended(self, backend: Backend) -> "Registry":
        """This registry and one more backend. Raises if that one is rejected."""
        origin = Origin(backend.name, "", "this process", "")
        registry = Registry([*self.plugins, (origin, backend)], self._import_failures)
        for failure in registry.failures:
            if failure.origin is origin:
                raise PluginError(f"The backend {backend.name!r} is rejected: {failure.reason}.")
        return registry

    def _admit(self, plugins: list[tuple[Origin, Backend]]) -> Failure | None:
        """Register `plugins`, stopping at the first that breaks the contract."""
        self._manager = pluggy.PluginManager("cula")
        self.ops: dict[str, Op[...]] = {}
        self.origins: dict[str, Origin] = {}
        for op in import_module("cula_core.ops").CATALOGUE:
            self._add_op(op)
        for step in (self._declare, self._implement):
            for origin, backend in plugins:
                try:
                    step(origin, backend)
                except PluginError as error:
                    return Failure(origin, str(error))
        ranked = sorted((backend for _, backend in plugins), key=lambda b: (-b.priority, b.name))
        self.backends = {backend.name: backend for backend in ranked}
        return None

    def _add_op(self, op: Op[...]) -> None:
        self.ops[op.name] = op
        self._manager.add_hookspecs(SimpleNamespace(**{op.name: _hookspec(op.spec)}))  # type: ignore[arg-type]

    def _declare(self, origin: Origin, backend: Backend) -> None:
        if backend.api != API:
            raise PluginError(f"it is written for plugin API {backend.api!r}, and cula-core has API {API}")
        if not (isinstance(backend.name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", backend.name)):
            raise PluginError(f"its name {backend.name!r} is not lower-case letters, digits and underscores")
        if backend.name != origin.name:
            raise PluginError(f"it calls itself {backend.name!r}; give the entry point the same name")
        if type(backend.priority) is not int:
            raise PluginError(f"its priority {backend.priority!r} is not an integer")
        if backend.name in self.origins:
            raise PluginError(f"{self.origins[backend.name].distribution} already has a backend of that name")
        self.origins[backend.name] = origin
        for op in backend.declared:
            if op.name in self.ops or op.name in vars(import_module("cula_core.ops")):
                raise PluginError(f"it declares the op {op.name}, but that name is taken")
            if not re.fullmatch(r"[a-z][a-z0-9_]*", op.name) or not op.samples:
                raise PluginError(f"its op {op.name} needs a lower-case name and at least one sample")
            try:
                for sample in op.samples:
                    op.form(op.request(sample))
            except Exception as error:
                raise PluginError(f"a sample of its op {op.name} fails: {error}") from error
            self._add_op(op)

    def _implement(self, origin: Origin, backend: Backend) -> None:
        routes: dict[str, Route] = {}
        for implementation in backend.implementations:
            if implementation.op not in self.ops:
                raise PluginError(str(UnknownNameError("op", implementation.op, self.ops)).rstrip("."))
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
    found = []
    for point in importlib_metadata.entry_points(group=GROUP):
        assert point.dist is not None
        found.append(
            (Origin(point.name, point.value.partition(":")[0], point.dist.name, point.dist.version), point)
        )
    found.sort(key=lambda entry: (entry[0].distribution != "cula-core", entry[0].distribution, entry[0].name))
    plugins, failures = [], []
    for origin, point in found:
        try:
            backend: Any = point.load()
        except (Exception, SystemExit) as error:
            failures.append(
                Failure(origin, f"importing {point.value} raised {type(error).__name__}: {error}")
            )
            continue
        if isinstance(backend, Backend):
            plugins.append((origin, backend))
        else:
            failures.append(Failure(origin, f"{point.value} is a {type(backend).__name__}, not a Backend"))
    return Registry(plugins, failures)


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
        return _installed
