"""For the few ops that need more of a call than its static side: a constant's value, or where an address is from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec

from cula_core.dispatch.scope import current_registry
from cula_core.dsl import origin, trace
from cula_core.errors import ArgumentError
from cula_core.spec import Form, Op, Sample

P = ParamSpec("P")

# Gets a call's arguments by name, and returns those that it replaces.
Settle = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class _Hooks:
    settle: Settle | None
    on_host: Callable[..., Any] | None
    on_result: Callable[[Any], None] | None


class _HookedOp(Op[P]):
    def __init__(self, spec: Callable[P, Form], samples: Iterable[Sample], hooks: _Hooks) -> None:
        super().__init__(spec, samples)
        self._hooks = hooks

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        hooks, ip = self._hooks, kwargs.pop("ip", None)
        loc = kwargs.pop("loc", None) or (trace.caller_location() if trace.tracing() else None)
        call: Callable[..., Any] = super().__call__
        if current_registry().ops[self.name] is not self:  # a plugin's op of this name has its own parameters
            return call(*args, **kwargs, loc=loc, ip=ip)
        if hooks.on_host is None:
            trace.require_kernel(f"ops.{self.name}")
        arguments = self._bind(args, kwargs)
        if hooks.on_host is not None and not trace.in_kernel():
            form = self.form(self.describe((), arguments)[0])
            with self._named_in_errors():
                return hooks.on_host(form, **arguments)
        with self._named_in_errors():
            arguments |= hooks.settle(arguments) if hooks.settle else {}
        result = call(**arguments, loc=loc, ip=ip)
        if hooks.on_result:
            hooks.on_result(result)
        return result

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except ArgumentError as error:
            raise ArgumentError(f"ops.{self.name}: {error}.") from None


def hooked_operation(
    *samples: Sample,
    settle: Settle | None = None,
    on_host: Callable[..., Any] | None = None,
    on_result: Callable[[Any], None] | None = None,
) -> Callable[[Callable[P, Form]], Op[P]]:
    """As `operation`. `settle` sees the arguments before the spec does, and `on_result` what the op returns.

    Outside a kernel, `on_host(form, **arguments)` computes the result.
    """
    return lambda spec: _HookedOp(spec, samples, _Hooks(settle, on_host, on_result))


def cluster_space(*addresses: str) -> Settle:
    """Choose the `shared::cluster` form where one of these operands is from `mapa`."""

    def settle(arguments: dict[str, Any]) -> dict[str, Any]:
        local = arguments["space"] in ("shared", "global")
        remote = local and any(origin.is_remote(arguments[name]) for name in addresses)
        return {"space": "shared::cluster"} if remote else {}

    return settle
