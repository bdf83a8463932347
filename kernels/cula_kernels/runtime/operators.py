"""Each public function as a torch operator, which is what `torch.compile` records. Eager calls go past it."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from cula_kernels.runtime.launch import new_drafts, new_output, new_states
from cula_kernels.speculative.commit import MAX_DRAFTS

P = ParamSpec("P")
R = TypeVar("R")

_TYPES = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    float | None: "float?",
    float: "float",
    str: "str",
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
    """A decorator that sends the calls which `torch.compile` traces to `operator_of` the function.

    Under autocast, a function over whole sequences gets fp32 q, k and v in autocast's dtype.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        operator = operator_of(function, *results, updates_state=updates_state, detaches=detaches)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> R:
            if "final_state" in results and torch.is_autocast_enabled("cuda"):
                args = (*map(_autocast, args[:3]), *args[3:])
                kwargs = {
                    key: _autocast(each) if key in ("q", "k", "v") else each for key, each in kwargs.items()
                }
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
    written = [name for name in (*results, *["state", "conv_state"] * updates_state) if name in parameters]

    def named(values: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out the last arguments where they are the defaults."""
        return defaults | dict(zip(names, values, strict=False))

    def run(*values: Any) -> Any:
        arguments = named(values)
        returned: Any = function(**arguments)  # type: ignore[call-arg]
        tensors = dict(zip(results, returned if len(results) > 1 else [returned], strict=False))
        return _packed(
            [tensors[name] if _is_new(name, arguments) else values[0].new_empty(0) for name in results]
        )

    def describe(*values: Any) -> Any:
        arguments = named(values)
        return _packed([_new(name, arguments) for name in results])

    schema = f"({declarations(function, written, with_defaults=detaches)}) -> ({', '.join(['Tensor'] * len(results))})"
    qualified = f"cula::{function.__name__}"
    if detaches:
        # In torch 2.11 `custom_op` fails where a written argument is left at its default. It would only add the bump of
        # the version counters, which the functions do themselves.
        torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(qualified, "CompositeExplicitAutograd", torch.no_grad()(run))
    else:
        torch.library.custom_op(qualified, run, mutates_args=written, schema=schema)
    torch.library.register_fake(qualified, describe)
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


def positional_operator(function: Callable[..., R], *results: str, updates_state: bool) -> Callable[..., R]:
    """`operator_of`, taking every argument by position."""
    operator, names = (
        operator_of(function, *results, updates_state=updates_state),
        operator_arguments(function),
    )
    return lambda *values: operator(**dict(zip(names, values)))  # noqa: B905


def operator_arguments(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments of the operator of `function`."""
    return [name for name in inspect.signature(function).parameters if name not in _HINTS]


def declarations(
    function: Callable[..., Any], written: Sequence[str] = (), *, with_defaults: bool = False
) -> str:
    """Those arguments, as a schema lists them. Defaults keep a recorded call valid when a function gains a keyword."""
    parameters = inspect.signature(function).parameters
    return ", ".join(
        _declaration(parameters[name], written, with_defaults) for name in operator_arguments(function)
    )


def _declaration(parameter: inspect.Parameter, written: Sequence[str], with_default: bool) -> str:
    name, kind = parameter.name, _TYPES[parameter.annotation]
    if name in written:
        kind = kind.replace("Tensor", f"Tensor(a{written.index(name)}!)")
    has_default = with_default and parameter.default is not parameter.empty
    return f"{kind} {name}={parameter.default!r}" if has_default else f"{kind} {name}"


def draft_room(length: Any, *tensors: torch.Tensor | None) -> int:
    """T for the drafts of packed tokens: `max_drafts`, or else that of the first `[N, T, ...]` tensor that is given."""
    lengths = [each.shape[1] for each in tensors if each is not None and each.ndim > 1]
    room: int = length if length is not None else lengths[0] if lengths else MAX_DRAFTS
    return room


def _is_new(result: str, arguments: dict[str, Any]) -> bool:
    return bool(arguments["output_final_state"]) if result == "final_state" else arguments.get(result) is None


def _new(result: str, arguments: dict[str, Any]) -> torch.Tensor:
    q, v = arguments["q"], arguments["v"]
    if not _is_new(result, arguments):
        return q.new_empty(0)
    if result == "final_state":
        v_first = arguments["state_v_first"] or arguments.get("transpose_state_layout", False)
        return new_states(q, v, arguments["cu_seqlens"], v_first)
    if result != "drafts":
        return new_output(v)
    if arguments["cu_seqlens"] is None:
        return new_drafts(q, v, *v.shape[:2])
    return new_drafts(
        q, v, arguments["indices"].shape[0], draft_room(arguments["max_drafts"], arguments["parents"])
    )


def _autocast(value: Any) -> Any:
    is_single = isinstance(value, torch.Tensor) and value.dtype == torch.float32
    return value.to(torch.get_autocast_dtype("cuda")) if is_single else value


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _packed(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None
