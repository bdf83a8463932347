"""The pluggy side: each op's spec is a hook spec, and each backend's functions are its implementations."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import pluggy

from cula_core.errors import PluginError, UnknownNameError
from cula_core.spec import Op

# The hook of `Backend.implements_rest`. It has no spec, since plugins name its two parameters as they like.
REST = "implements rest"


class Hooks(pluggy.PluginManager):
    """Holds functions by op and backend. They carry no marks: `Backend.implements` has collected them."""

    def __init__(self) -> None:
        super().__init__("cula")
        self.ops: dict[str, Op[...]] = {}

    def specify(self, ops: Iterable[Op[...]]) -> None:
        """Make each op's spec a hook spec."""
        added = {op.name: op for op in ops}
        self.ops |= added
        self.add_hookspecs(_module("specs", {name: op.spec for name, op in added.items()}))
        for name, op in added.items():
            # pluggy overlooks keyword-only parameters, and an implementation may take those by position.
            getattr(self.hook, name).spec.argnames = tuple(op.signature.parameters)

    def implement(self, backend: str, functions: Mapping[str, Callable[..., Any]]) -> None:
        """Register a backend's functions by op. Raises `PluginError` for what pluggy rejects."""
        try:
            self.register(_module(backend, functions), backend)
            self.check_pending()
        except pluggy.PluginValidationError as error:
            raise PluginError(self._explain(functions) or " ".join(str(error).split())) from error

    def functions(self, hook: str) -> dict[str, Callable[..., Any]]:
        """The implementations of a hook, by backend. Calling the hook itself would run them all."""
        caller = getattr(self.hook, hook, None)
        return {each.plugin_name: each.function for each in caller.get_hookimpls()} if caller else {}

    def parse_hookspec_opts(self, module_or_class: Any, name: str) -> Any:
        return None if name.startswith("__") else {"firstresult": True}

    def parse_hookimpl_opts(self, plugin: Any, name: str) -> Any:
        return None if name.startswith("__") else {"optionalhook": name == REST}

    def _explain(self, functions: Mapping[str, Callable[..., Any]]) -> str | None:
        """pluggy's verdict in the words of ops."""
        for name in functions.keys() - {REST}:
            if name not in self.ops:
                return str(UnknownNameError("op", name, self.ops)).rstrip(".")
            for parameter in inspect.signature(functions[name]).parameters:
                if parameter not in self.ops[name].signature.parameters:
                    return stray_parameter(self.ops[name], parameter)
        return None


def stray_parameter(op: Op[...], name: str) -> str:
    return f"its {op.name} takes `{name}`, which is not a parameter of the op; the op takes {op.usage}"


def _module(name: str, callables: Mapping[str, Callable[..., Any]]) -> ModuleType:
    module = ModuleType(name)
    vars(module).update({hook: _function(each) for hook, each in callables.items()})
    return module


def _function(target: Callable[..., Any]) -> Callable[..., Any]:
    """pluggy takes only functions and methods, not such things as a `partial`."""
    if inspect.isfunction(target) or inspect.ismethod(target):
        return target

    def function(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    function.__wrapped__ = target  # type: ignore[attr-defined]
    return function
