"""One backend's implementation of one op, checked against the op's spec."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from cula_core.dispatch import contract
from cula_core.dispatch.backend import Backend, Call, Implementation
from cula_core.dispatch.hooks import stray_parameter
from cula_core.dsl.rehearsal import rehearsing
from cula_core.errors import PluginError, UnsupportedError
from cula_core.spec import Op
from cula_core.spec.operands import kind_of, spell

REHEARSAL_FAILED = "it does not fit this build"

# What a call raises when the function, enum or member behind it has changed.
_MISFITS = (TypeError, AttributeError, LookupError, NameError, ImportError)


class Route:
    """Answers whether a backend serves a call, and calls it."""

    def __init__(
        self,
        op: Op[...],
        backend: Backend,
        implementation: Implementation,
        function: Callable[..., Any] | None,
    ) -> None:
        self.op, self.backend, self.implementation, self.function = op, backend, implementation, function
        self.is_general = implementation is backend.general
        signature = op.signature if function is None or self.is_general else inspect.signature(function)
        self.parameters = tuple(signature.parameters)

    def rank(self, call: Call) -> tuple[int, str | None]:
        """This route's priority for `call`, with the reason if that is not its backend's."""
        priority, reason = self.implementation.priority, _ask(self.implementation.because, call)
        return (priority, reason) if priority is not None and reason else (self.backend.priority, None)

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

    def rehearse(self, call: Call, on_target: bool) -> str | None:
        """Trace `call` into a throwaway kernel, and return why that failed, or None.

        Only inside a compile does CuTeDSL see the call's target. Without `on_target`, its other errors mean nothing.
        """
        if not (self.backend.rehearsed or call.vectorized):
            return None
        form = call.form
        dtypes = [slot.dtype for slot in form.operands.values() for _ in range(slot.count or 1)]
        try:
            with rehearsing(dtypes, call.vectorized) as rehearsal:
                result = self.emit(call, form.deal(rehearsal.arguments))
                if form.result and not form.result.holds(result):
                    raise TypeError(f"the result is {spell(kind_of(result))}, not {form.result}")
                if not (form.composite or rehearsal.operations()):
                    raise TypeError("it emits nothing")
                rehearsal.verify()
                if call.vectorized and (impure := rehearsal.impure_operations()):
                    return f"CuTeDSL cannot vectorise its {impure[0]}"
        except UnsupportedError as error:
            return str(error).partition(". ")[0]
        except Exception as error:
            if on_target or any(isinstance(each, _MISFITS) for each in (error, error.__context__)):
                return f"{REHEARSAL_FAILED}: {contract.describe(error)[:300]}"
        return None

    def emit(self, call: Call, operands: Mapping[str, Any]) -> Any:
        """Run the implementation on operands in normal form."""
        assert self.function is not None
        if self.is_general:
            return self.function(call, operands)
        arguments = {**call.modifiers, **operands}
        return self.function(**{name: arguments.get(name) for name in self.parameters})


def _ask(predicate: Any, call: Call) -> str | None:
    reason = None if predicate is None else predicate(call)
    if reason is not None and not (isinstance(reason, str) and reason):
        raise TypeError(f"a predicate returns a reason or None, not {reason!r}")
    return reason


def check_signature(op: Op[...], function: Any) -> None:
    """What pluggy lets through: it checks only the names of positional parameters that have no default."""
    theirs, ours = inspect.signature(function).parameters, op.signature.parameters

    def reject(problem: str) -> PluginError:
        return PluginError(f"its {op.name} {problem}; the op takes {op.usage}")

    for name, parameter in theirs.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise reject(f"takes {parameter}, which would swallow modifiers that it does not know")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise reject(f"makes `{name}` positional-only")
        if name not in ours:
            raise PluginError(stray_parameter(op, name))
    if missing := [name for name, p in ours.items() if p.default is p.empty and name not in theirs]:
        raise reject(f"lacks `{missing[0]}`")
    positional = [name for name, p in ours.items() if p.kind is not p.KEYWORD_ONLY and name in theirs]
    if list(theirs)[: len(positional)] != positional:
        raise reject(f"has its operands in the order ({', '.join(theirs)})")
