"""One backend's implementation of one op, checked against the op's spec."""

import inspect
from collections.abc import Mapping
from typing import Any

from cula_core.dispatch.backend import Backend, Call, Implementation
from cula_core.errors import PluginError
from cula_core.spec import Op
from cula_core.spec.operands import spell


class Route:
    """Answers whether a backend serves a call, and calls it."""

    def __init__(self, op: Op[...], backend: Backend, implementation: Implementation) -> None:
        self.op, self.backend, self.implementation = op, backend, implementation
        self.is_general = implementation is backend.general
        if implementation.function is None or self.is_general:
            self.parameters = tuple(op.signature.parameters)
        else:
            self.parameters = _checked_parameters(op, implementation.function)

    def refusal(self, call: Call) -> str | None:
        """Why this route cannot serve `call`, or None if it can. Raises what a predicate raises."""
        if reason := _ask(self.backend.refuse, call):
            return reason
        for name, parameter in self.op.signature.parameters.items():
            if name not in self.parameters:
                if name in call.types:
                    return f"its {self.op.name} takes no `{name}`"
                if call.modifiers.get(name, parameter.default) != parameter.default:
                    return f"its {self.op.name} cannot express {name}={spell(call.modifiers[name])}"
        return _ask(self.implementation.refuse, call)

    def emit(self, call: Call, operands: Mapping[str, Any]) -> Any:
        """Run the implementation on operands in normal form."""
        function = self.implementation.function
        assert function is not None
        if self.is_general:
            return function(call, operands)
        arguments = {**call.modifiers, **operands}
        return function(**{name: arguments.get(name) for name in self.parameters})


def _ask(predicate: Any, call: Call) -> str | None:
    reason = None if predicate is None else predicate(call)
    if reason is not None and not (isinstance(reason, str) and reason):
        raise TypeError(f"a predicate returns a reason or None, not {reason!r}")
    return reason


def _checked_parameters(op: Op[...], function: Any) -> tuple[str, ...]:
    """pluggy would accept misspelt keywords and swapped operands."""
    theirs, ours = inspect.signature(function).parameters, op.signature.parameters

    def reject(problem: str) -> PluginError:
        return PluginError(f"its {op.name} {problem}; the op takes {op.usage}")

    for name, parameter in theirs.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise reject(f"takes {parameter}, which would swallow modifiers that it does not know")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise reject(f"makes `{name}` positional-only")
        if name not in ours:
            raise reject(f"takes `{name}`, which is not a parameter of the op")
    if missing := [name for name, p in ours.items() if p.default is p.empty and name not in theirs]:
        raise reject(f"lacks `{missing[0]}`")
    positional = [name for name, p in ours.items() if p.kind is not p.KEYWORD_ONLY and name in theirs]
    if list(theirs)[: len(positional)] != positional:
        raise reject(f"has its operands in the order ({', '.join(theirs)})")
    return tuple(theirs)
