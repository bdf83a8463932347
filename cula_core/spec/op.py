"""An op: a named hook whose spec turns a call into an instruction form."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import update_wrapper
from typing import (
    Any,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    get_args,
    get_origin,
    get_type_hints,
)

from cula_core.dsl import scalars, trace
from cula_core.errors import ArgumentError
from cula_core.spec.form import Form
from cula_core.spec.operands import Operand, Registers, declared_kind, kind_of, spell

P = ParamSpec("P")


@dataclass(frozen=True, init=False)
class Sample:
    """A call with classes in place of operands, as `explain` takes it."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        object.__setattr__(self, "args", args)
        object.__setattr__(self, "kwargs", kwargs)


class Request(NamedTuple):
    """The static side of a call: for each parameter, in order, the operand's kind or the modifier's value."""

    op: "Op[...]"
    values: tuple[Any, ...]

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.op.signature.parameters, self.values, strict=True))

    def __str__(self) -> str:
        shown = [
            f"{name}={spell(value)}"
            for name, value in self.arguments.items()
            if value != self.op.signature.parameters[name].default
        ]
        return f"{self.op.name}({', '.join(shown)})"


class Op(Generic[P]):
    """Calling an op inside a kernel emits its instruction through the best backend."""

    dispatcher: ClassVar[Callable[["Op[...]", tuple[Any, ...], Mapping[str, Any]], Any]]
    """Carries out a call. Specs know nothing of backends, so `dispatch.emit` supplies it."""

    def __init__(self, spec: Callable[P, Form], samples: Iterable[Sample]) -> None:
        update_wrapper(self, spec)
        self.spec: Callable[..., Form] = spec
        self.name = spec.__name__
        self.family = spec.__module__.rpartition(".")[2]
        self.samples = tuple(samples)
        self.signature = inspect.signature(spec)
        self.hints = get_type_hints(spec, include_extras=True)
        marks = {
            name: {self.hints.get(name), *get_args(self.hints.get(name))}
            for name in self.signature.parameters
        }
        self.groups = frozenset(name for name in marks if Registers in marks[name])
        self.operands = tuple(name for name in marks if marks[name] & {Operand, Registers})
        self._defaults = {name: parameter.default for name, parameter in self.signature.parameters.items()}
        self._choices = {name: choices(self.hints.get(name)) for name in self._defaults}
        self._shapes: set[tuple[object, ...]] = set()
        self._forms: dict[Request, Form] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        loc, ip = kwargs.pop("loc", None), kwargs.pop("ip", None)
        trace.require_kernel(f"ops.{self.name}")
        with trace.emitting_at(loc or trace.caller_location(), ip):
            return Op.dispatcher(self, args, kwargs)

    def describe(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], kind: Callable[[Any], Any] = kind_of
    ) -> tuple[Request, dict[str, Any]]:
        """The static side of a call, and its arguments by name. Emits nothing."""
        arguments = self._bind(args, kwargs)
        values = []
        for name, value in arguments.items():
            try:
                if name in self.operands:
                    value = kind(value)
                    if name in self.groups and value is not None and not isinstance(value, tuple):
                        value = (value,)
                elif value is not self._defaults[name]:
                    _check_modifier(value, self.hints.get(name, Any), self._choices[name])
            except ArgumentError as error:
                raise ArgumentError(f"ops.{self.name}: `{name}`: {error}.") from None
            values.append(value)
        return Request(self, tuple(values)), arguments

    def request(self, sample: Sample) -> Request:
        """The request that a sample stands for."""
        return self.describe(sample.args, sample.kwargs, declared_kind)[0]

    def form(self, request: Request) -> Form:
        """The form that `request` asks for, with its operands checked."""
        if request not in self._forms:
            self._forms[request] = self._checked_form(request.arguments)
        return self._forms[request]

    @property
    def usage(self) -> str:
        """The signature without annotations."""
        parts = []
        for parameter in self.signature.parameters.values():
            if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
                parts.append("*")
            default = "" if parameter.default is parameter.empty else f"={spell(parameter.default)}"
            parts.append(parameter.name + default)
        return f"({', '.join(parts)})"

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name. `Signature.bind` is slow, so it checks each shape of call only once."""
        if (shape := (len(args), *kwargs)) not in self._shapes:
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise ArgumentError(f"ops.{self.name}: {error}. It takes {self.usage}.") from None
            self._shapes.add(shape)
        return {**self._defaults, **dict(zip(self._defaults, args, strict=False)), **kwargs}

    def _checked_form(self, arguments: dict[str, Any]) -> Form:
        subject = ""
        try:
            for name in self.operands:
                required = self.signature.parameters[name].default is not None
                require(arguments[name] is not None or not required, f"`{name}` cannot be None")
            form = self.spec(**arguments)
            for name in self.operands:
                subject = f"`{name}` "
                if name in form.operands:
                    form.operands[name].check(arguments[name])
                else:
                    require(arguments[name] is None, f"is not an operand of {form.instruction}; leave it out")
        except ArgumentError as error:
            raise ArgumentError(f"ops.{self.name}: {subject}{error}.") from None
        return form

    def __repr__(self) -> str:
        return f"<op {self.name}{self.usage}>"


def operation(*samples: Sample) -> Callable[[Callable[P, Form]], Op[P]]:
    """Make an op of a spec. The samples are its conformance cases; the first is its default example."""
    return lambda spec: Op(spec, samples)


def require(condition: object, problem: str) -> None:
    """Reject the call that a spec is checking, unless `condition` holds."""
    if not condition:
        raise ArgumentError(problem)


def choices(hint: Any) -> tuple[Any, ...] | None:
    """The values that a modifier's annotation allows, or None if it does not list them."""
    if get_origin(hint) is Literal:
        return get_args(hint)
    if hint is bool:
        return (False, True)
    if hint is type(None):
        return (None,)
    members = [choices(member) for member in get_args(hint)]
    if not members or None in members:
        return None
    return tuple(value for member in members for value in member or ())


def _check_modifier(value: Any, hint: Any, allowed: tuple[Any, ...] | None) -> None:
    if value is not None and not isinstance(value, (str, int, float, type)):
        raise ArgumentError(
            f"a modifier is part of the instruction, so it must be a Python constant, not {type(value).__name__}"
        )
    if allowed is not None:
        if value not in allowed or type(value) is not type(allowed[allowed.index(value)]):
            raise ArgumentError(f"{spell(value)} is not one of {', '.join(map(spell, allowed))}")
    elif hint is type:
        require(
            scalars.is_dtype(value), f"{spell(value)} is not a DSL numeric class, such as cutlass.Float32"
        )
    elif hint is not Any:
        expected = get_args(hint) or (hint,)
        require(type(value) in expected, f"{spell(value)} is not of type {spell(expected[0])}")
