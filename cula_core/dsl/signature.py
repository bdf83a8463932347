"""Which parameters of a jit function are passed when it runs, and what a call gives to each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_origin

import cutlass


def is_constexpr(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return "Constexpr" in annotation
    return cutlass.Constexpr in (annotation, get_origin(annotation))


@dataclass(frozen=True)
class Signature:
    """A jit function, with the arguments of its compile. `kwargs` may also hold CuTeDSL's own keywords."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @cached_property
    def examples(self) -> dict[str, Any]:
        """What the compile was given for each parameter that is no constant, in order."""
        signature = inspect.signature(self.function)
        open_ended = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        own = {key: value for key, value in self.kwargs.items() if open_ended or key in signature.parameters}
        bound = signature.bind_partial(*self.args, **own)
        bound.apply_defaults()
        return {
            name: value
            for index, (name, value) in enumerate(bound.arguments.items())
            if not is_constexpr(signature.parameters[name].annotation)
            and not (index == 0 and name in ("self", "cls"))
        }

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters
        defaults = {name: parameters[name].default for name in self.examples}
        return {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty}

    def passed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments of a call of the compiled function, in the order of the parameters. Any others follow."""
        positional, named, passed = list(args), dict(kwargs), []
        for name, example in self.examples.items():
            if name in named:
                passed.append(named.pop(name))
            elif getattr(example, "use_tvm_ffi_env_stream", False):  # the function finds this one itself
                passed.append(example)
            else:
                passed.append(positional.pop(0) if positional else self.defaults.get(name))
        return [*passed, *positional, *([named] if named else [])]
