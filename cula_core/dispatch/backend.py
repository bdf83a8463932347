"""What a plugin declares: a backend, its implementations and its predicates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeAlias, TypeVar

from cula_core.dsl.build import Build
from cula_core.spec import Form, Op, Sample

API = 1
"""The version of the plugin contract that this cula-core has."""

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")


@dataclass(frozen=True)
class Call:
    """What a predicate sees. `types` holds the operands that were given, as backends would get them."""

    op: str
    arch: str
    build: Build
    modifiers: Mapping[str, Any]
    types: Mapping[str, Any]
    form: Form
    vectorized: bool = False


# Returns the reason to refuse a call, or None to accept it.
Predicate: TypeAlias = Callable[[Call], str | None]


@dataclass(frozen=True)
class Implementation:
    """How a backend serves one op. Without a `function` it only says why it does not.

    A call for which `because` gives a reason ranks at `priority`, in place of the backend's.
    """

    op: str
    function: Callable[..., Any] | None
    refuse: Predicate | None
    priority: int | None = None
    because: Predicate | None = None


@dataclass(eq=False)
class Backend:
    """A named way of emitting ops, published through the entry-point group `cula.backends`.

    Of the backends that accept a call, the one with the highest `priority` serves it. `api` is the version
    of the plugin contract that the backend was written for. `refuse` is asked before each implementation's
    own predicate. A backend that `emulates` skips the target check, and serves only where a policy names it.
    A `rehearsed` backend's functions are first traced into a throwaway kernel, and refuse if that fails.
    """

    name: str
    priority: int = field(kw_only=True)
    api: int = field(kw_only=True)
    refuse: Predicate | None = field(default=None, kw_only=True)
    emulates: bool = field(default=False, kw_only=True)
    rehearsed: bool = field(default=False, kw_only=True)
    implementations: list[Implementation] = field(default_factory=list, init=False, repr=False)
    general: Implementation | None = field(default=None, init=False, repr=False)
    declared: list[Op[...]] = field(default_factory=list, init=False, repr=False)

    def implements(
        self,
        op: str | None = None,
        *,
        refuse: Predicate | None = None,
        priority: int | None = None,
        because: str | Predicate | None = None,
    ) -> Callable[[F], F]:
        """Register a function for the op of its name, or for `op`. It has the op's parameters.

        `priority` ranks this one route apart from its backend, for the reason `because`. A predicate in that
        place picks the calls: those for which it returns None keep the backend's priority.
        """
        if callable(op):
            raise TypeError("write @backend.implements(), with the parentheses")
        if (priority is None) != (not because):
            raise TypeError("a route's own `priority` and its reason, `because`, go together")
        why = _always(because) if isinstance(because, str) else because

        def register(function: F) -> F:
            _require_function(function, op or "an op")
            self.implementations.append(
                Implementation(op or function.__name__, function, refuse, priority, why)
            )
            return function

        return register

    def implements_rest(self, *, refuse: Predicate | None = None) -> Callable[[F], F]:
        """Register `function(call, operands)` for every op that has no implementation of its own."""

        def register(function: F) -> F:
            _require_function(function, "the remaining ops")
            self.general = Implementation("*", function, refuse)
            return function

        return register

    def declines(self, *ops: str, because: str) -> None:
        """Say why this backend does not serve `ops`. `explain` and the log show the reason."""
        self.implementations += [Implementation(op, None, _always(because)) for op in ops]

    def declares(self, *samples: Sample) -> Callable[[Callable[P, Form]], Op[P]]:
        """Add a new op to `cula_core.ops`. The function is its spec."""
        if not all(isinstance(sample, Sample) for sample in samples):
            raise TypeError("write @backend.declares(Sample(...)), with one Sample for each form to test")

        def register(spec: Callable[P, Form]) -> Op[P]:
            self.declared.append(op := Op(spec, samples))
            return op

        return register


def _always(reason: str) -> Predicate:
    return lambda _: reason


def _require_function(function: object, what: str) -> None:
    if not callable(function):
        raise TypeError(f"the implementation of {what} is a {type(function).__name__}, not a function")
