"""Each public function as a torch operator, which is what `torch.compile` records. Eager calls go past it."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from cula_kernels.runtime.launch import new_drafts, new_output, new_states

P = ParamSpec("P")
R = TypeVar("R")

_TYPES = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    float | None: "float?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    Any: "Tensor?",
}
_HINTS = ("cu_seqlens_cpu",)
"""Left out of the operators: a CPU tensor among a graph's inputs would turn CUDA graphs off."""


def compilable(
    *results: str, updates_state: bool = False, detaches: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A decorator that sends the calls which `torch.compile` traces to `operator_of` the function."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        operator = operator_of(function, *results, updates_state=updates_state, detaches=detaches)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return operator(*args, **kwargs) if is_dynamo_compiling() else function(*args, **kwargs)

        return call

    return decorate


def operator_of(
    function: Callable[P, R], *results: str, updates_state: bool = False, detaches: bool = True
) -> Callable[P, R]:
    """Register `function` as `torch.ops.cula.<its name>`, and return a traceable function that calls that.

    `results` names what it returns, among `out`, `final_state` and `drafts`. An operator may return neither None
    nor one of its arguments, so an empty tensor stands for those. With `detaches`, results carry no gradient.
    """
    parameters, names = inspect.signature(function).parameters, operator_arguments(function)
    positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    known = list(parameters)
    written = [name for name in (*results, *["state"] * updates_state) if name in parameters]

    def run(*values: Any) -> Any:
        arguments = dict(zip(names, values, strict=True))
        returned: Any = function(**arguments)  # type: ignore[call-arg]
        tensors = dict(zip(results, returned if len(results) > 1 else [returned], strict=False))
        return _packed(
            [tensors[name] if _is_new(name, arguments) else values[0].new_empty(0) for name in results]
        )

    def describe(*values: Any) -> Any:
        arguments = dict(zip(names, values, strict=True))
        return _packed([_new(name, arguments) for name in results])

    schema = f"({declarations(function, written)}) -> ({', '.join(['Tensor'] * len(results))})"
    torch.library.custom_op(
        f"cula::{function.__name__}", run, mutates_args=written, schema=schema
    ).register_fake(describe)
    operator = getattr(torch.ops.cula, function.__name__).default

    def traced(*args: Any, **kwargs: Any) -> Any:
        arguments = {**defaults, **dict(zip(positional, args)), **kwargs}  # noqa: B905
        if sorted(arguments) != sorted(known) or len(args) > len(positional):
            return function(*args, **kwargs)  # for Python's own TypeError
        values = [
            _detached(arguments[name]) if detaches and name not in written else arguments[name]
            for name in names
        ]
        returned = operator(*values)
        tensors = returned if len(results) > 1 else [returned]
        return _packed(
            [
                tensors[i] if _is_new(name, arguments) else arguments.get(name)
                for i, name in enumerate(results)
            ]
        )

    return traced


def operator_arguments(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments of the operator of `function`."""
    return [name for name in inspect.signature(function).parameters if name not in _HINTS]


def declarations(function: Callable[..., Any], written: Sequence[str] = ()) -> str:
    """Those arguments, as a schema lists them."""
    parameters = inspect.signature(function).parameters
    return ", ".join(
        _declaration(name, _TYPES[parameters[name].annotation], written)
        for name in operator_arguments(function)
    )


def _declaration(name: str, kind: str, written: Sequence[str]) -> str:
    if name in written:
        kind = kind.replace("Tensor", f"Tensor(a{written.index(name)}!)")
    return f"{kind} {name}"


def _is_new(result: str, arguments: dict[str, Any]) -> bool:
    return bool(arguments["output_final_state"]) if result == "final_state" else arguments.get(result) is None


def _new(result: str, arguments: dict[str, Any]) -> torch.Tensor:
    q, v = arguments["q"], arguments["v"]
    if not _is_new(result, arguments):
        return q.new_empty(0)
    if result == "final_state":
        v_first = arguments["state_v_first"] or arguments.get("transpose_state_layout", False)
        return new_states(q, v, arguments["cu_seqlens"], v_first)
    return new_drafts(q, v) if result == "drafts" else new_output(v)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _packed(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None
