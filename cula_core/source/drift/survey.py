"""Import all of the CuTeDSL at hand, and list what it has. This runs in a child process."""

import enum
import inspect
import pkgutil
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from unittest.mock import MagicMock

from cula_core.dsl.build import identify
from cula_core.source.drift import notices, signature
from cula_core.source.drift.api import ANYTHING, BASES, ITSELF, Entry, Namespaces

# The facts must not depend on what else is installed, so these get stand-ins.
_OPTIONAL = ("torch", "tvm_ffi", "tvm_ffi.core")
# Modules whose names are not listed: those that need JAX or NumPy, and the tracer's own machinery.
_UNLISTED = ("cutlass.jax", "cutlass.base_dsl.utils.numpy", "cutlass.base_dsl.pyir_")
_BINDINGS = "cutlass._mlir"


class _Member(NamedTuple):
    value: Any
    warning: str = ""
    needs_import: bool = False


def survey() -> tuple[str, Namespaces]:
    """The build's name, and its names."""
    sys.modules.update({name: MagicMock() for name in _OPTIONAL})
    warnings.simplefilter("ignore")
    build = identify()
    modules: dict[str, dict[str, _Member]] = {}
    _load("cutlass", modules)
    return str(build), _Survey(modules).namespaces


def _load(name: str, modules: dict[str, dict[str, _Member]]) -> None:
    """Add the module and those under it. A package is read first, so that it shows what it imports itself."""
    modules[name] = {ITSELF: _Member(None), ANYTHING: _Member(None)}
    if name.startswith(_UNLISTED):
        return
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module = import_module(name)
    except NotImplementedError:  # the flavour has the files, and refuses to load them
        del modules[name]
        return
    except Exception:  # it needs something that is not installed
        return
    own = [text for text in notices.deprecations(caught) if name.rpartition(".")[2] in text]
    members = modules[name] = {ITSELF: _Member(None, next(iter(own), "")), **dict(_members(module))}
    for child in sorted(each.name for each in pkgutil.iter_modules(getattr(module, "__path__", []))):
        path = f"{name}.{child}"
        if path != _BINDINGS and not child.startswith("__"):
            _load(path, modules)
        if path in modules:
            members.setdefault(child, _Member(ModuleType(path), needs_import=True))


def _members(module: ModuleType) -> Iterator[tuple[str, _Member]]:
    held = dict(vars(module))
    yield from ((name, _Member(value)) for name, value in held.items() if not name.startswith("__"))
    if "__getattr__" not in held:
        return
    # `dir` need not list what a module serves on demand, but its source spells each such name.
    for name in sorted({*dir(module), *re.findall(r"[A-Za-z_]\w*", inspect.getsource(module))} - {*held}):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                value = getattr(module, name)
            except Exception:
                continue
        if not name.startswith("__"):
            warned = [] if isinstance(value, ModuleType) else notices.deprecations(caught)
            yield name, _Member(value, next(iter(warned), ""))


class _Survey:
    """Describes each object once, at its home, and as an alias wherever else a module holds it."""

    def __init__(self, modules: dict[str, dict[str, _Member]]) -> None:
        self._modules = modules
        places = defaultdict(list)
        for module, members in modules.items():
            for name, member in members.items():
                places[id(member.value)].append((module, name))
        self._homes = {key: min(found, key=self._distance) for key, found in places.items()}
        self.namespaces: Namespaces = {}
        for module, members in modules.items():
            self.namespaces[module] = {name: self._entry(module, name) for name in members}
        for name, loaded in list(sys.modules.items()):
            # CuTeDSL registers some modules under a second name.
            if _is_ours(name) and name not in modules and isinstance(loaded, ModuleType):
                self.namespaces[name] = {ITSELF: Entry("value"), ANYTHING: Entry("value")}

    def _distance(self, place: tuple[str, str]) -> tuple[object, ...]:
        module, name = place
        value, warning, _ = self._modules[module][name]
        own_name, own_module = (getattr(value, key, None) for key in ("__name__", "__module__"))
        return bool(warning), own_module != module, own_name != name, -module.count("."), place

    def _entry(self, module: str, name: str) -> Entry:
        value, warning, needs_import = self._modules[module][name]
        if isinstance(value, ModuleType) and value.__name__ in self._modules:
            return Entry("submodule" if needs_import else "module", value.__name__, warning)
        if not _has_identity(value):
            return Entry("value", warning=warning)
        home, home_name = self._homes[id(value)]
        if (home, home_name) != (module, name):
            detail = home if home_name == name else f"{home} {home_name}"
            return Entry("alias", detail, warning or notices.of_object(value))
        entry = self._describe(f"{module}:{name}", value)
        return entry._replace(warning=warning or entry.warning)

    def _describe(self, key: str, value: Any) -> Entry:
        if inspect.isclass(value):
            self.namespaces[key] = self._attributes(key, value)
            return Entry(
                "class", _constructor(value), notices.of_object(value), notices.retired(value.__init__)
            )
        if inspect.isroutine(value) and not key.rpartition(":")[2].startswith("_"):
            return Entry("function", _signatures(value), notices.of_object(value), notices.retired(value))
        return Entry("value")

    def _attributes(self, key: str, cls: type) -> dict[str, Entry]:
        family = [*cls.__mro__[1:], *type(cls).__mro__]
        bases = [base for base in family if id(base) in self._homes and _has_identity(base)]
        nearest = [base for base in bases if not any(base in other.__mro__[1:] for other in bases)]
        entries = {BASES: Entry("value", " ".join(":".join(self._homes[id(base)]) for base in nearest))}
        if any("__getattr__" in vars(meta) for meta in type(cls).__mro__ if meta is not enum.EnumMeta):
            entries[ANYTHING] = Entry("value")
        # What a base in Python's own library gives depends on the version of Python, and `Api` knows it.
        for owner in [
            *(base for base in reversed(family) if base not in bases and not _is_python(base)),
            cls,
        ]:
            for name in vars(owner):
                if not name.startswith("_"):
                    entries[name] = self._attribute(key, cls, name) if owner is cls else Entry("value")
        members: Mapping[str, object] = cls.__members__ if isinstance(cls, enum.EnumMeta) else {}
        for name, member in members.items():
            entries[name] = Entry("value", "" if _is_ours(cls.__module__) else str(member))
        return entries

    def _attribute(self, key: str, cls: type, name: str) -> Entry:
        held = vars(cls)[name]
        if isinstance(held, type) and held.__qualname__ == f"{cls.__qualname__}.{name}":
            return self._describe(f"{key}:{name}", held)
        if isinstance(held, (staticmethod, classmethod)) or inspect.isfunction(held):
            return self._describe(f"{key}:{name}", getattr(cls, name))
        return Entry("value")


def _is_ours(module: str) -> bool:
    return f"{module}.".startswith("cutlass.") and not f"{module}.".startswith(f"{_BINDINGS}.")


def _is_python(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in sys.stdlib_module_names


def _has_identity(value: Any) -> bool:
    """Whether two names that hold `value` are two spellings of one thing of CuTeDSL's."""
    if isinstance(value, (dict, enum.EnumMeta)):
        return isinstance(value, dict) or value.__module__.startswith("cutlass.")
    if type(value).__module__ == "typing":
        return "cutlass." in repr(value)
    defined = value if inspect.isclass(value) or inspect.isroutine(value) else type(value)
    return _is_ours(getattr(defined, "__module__", None) or "")


def _constructor(cls: type) -> str:
    metaclass_decides = type(cls).__call__ is not type.__call__
    if metaclass_decides or not inspect.isfunction(cls.__init__):  # type: ignore[misc]
        return signature.ANY
    return _signatures(cls.__init__.__get__(cls))  # type: ignore[misc]


def _signatures(function: Any) -> str:
    try:
        return signature.write(notices.overloads(function) or [_true_signature(function)])
    except (TypeError, ValueError):
        return signature.ANY


def _true_signature(function: Any) -> inspect.Signature:
    """That of the first wrapper that does not just pass its arguments on. CuTeDSL fakes some `__signature__`s."""
    for layer in notices.layers(function):
        bare = FunctionType(layer.__code__, {}, None, layer.__defaults__, layer.__closure__)
        bare.__kwdefaults__ = layer.__kwdefaults__
        found = inspect.signature(bare.__get__(object()) if inspect.ismethod(function) else bare)
        if not {"*_", "**"} <= {*signature.write([found]).split(",")}:
            return found
    return signature.read(signature.ANY)
