"""A chunked recurrence as a differentiable function: eager, under autocast and under `torch.compile`."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial, reduce, wraps
from typing import Any, ParamSpec

import torch
from torch.autograd.function import once_differentiable
from torch.compiler import is_dynamo_compiling

from cula_core.errors import ArgumentError
from cula_kernels.runtime import shortcuts
from cula_kernels.runtime.chunked import ChunkedCall, Gradients
from cula_kernels.runtime.launch import OutputAndState
from cula_kernels.runtime.operators import declarations, operator_arguments, operator_of
from cula_kernels.runtime.parallel import Backflow, Parallel

P = ParamSpec("P")
_Values = tuple[Any, ...]
"""The arguments of a call, in the order of its operator's."""


def differentiable(
    name: str,
    plan: Callable[P, ChunkedCall[Any]],
    gradients: Callable[[ChunkedCall[Any], torch.Tensor, torch.Tensor | None], Gradients],
    differentiated: Callable[[dict[str, Any]], list[str]],
    constants: Sequence[str] = (),
    *,
    backflow: Backflow,
) -> Callable[P, OutputAndState]:
    """The public function that checks a call with `plan` and runs it. fla's dispatch needs the check by itself.

    `differentiated` names the arguments that have gradients in a call, and `constants` those that may not require
    one. Only the arguments are kept for the backward pass. A call with a `cp_context` needs `backflow`.
    """
    gradients = partial(_by_slices, gradients)
    signature, names = inspect.signature(plan), operator_arguments(plan)
    parameters = list(signature.parameters)
    forward, context_at = shortcuts.function_of(name, plan), parameters.index("cp_context")

    def keeps_states(args: _Values, kwargs: dict[str, Any]) -> bool:
        return bool(dict(zip(parameters, args), **kwargs).get("return_intermediate_states"))  # noqa: B905

    def across_ranks(args: _Values, kwargs: dict[str, Any]) -> OutputAndState:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        wrong = [each for each in constants if torch.is_grad_enabled() and _requires_grad(given[each])]
        return Parallel(name, plan, gradients, backflow).run(given, differentiated(given), wrong), None

    def named(values: _Values) -> dict[str, Any]:
        return dict(zip(names, values, strict=True))

    def wanted(values: _Values) -> dict[str, torch.Tensor]:
        arguments = named(values)
        return {each: arguments[each] for each in differentiated(arguments) if arguments[each] is not None}

    def backward(do: torch.Tensor, d_final: torch.Tensor | None, *values: Any) -> list[torch.Tensor]:
        with torch.autocast("cuda", enabled=False):
            found: Any = gradients(plan(**named(values)), do, d_final)  # type: ignore[call-arg]
        return [
            found[each].to(tensor.dtype).reshape(tensor.shape).contiguous()
            for each, tensor in wanted(values).items()
        ]

    def describe(_do: Any, _d_final: Any, *values: Any) -> list[torch.Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor in wanted(values).values()]

    def keep(ctx: Any, inputs: _Values, output: Any = None) -> None:
        for each in constants:
            if _requires_grad(named(inputs)[each]):
                raise ArgumentError(
                    f"{name}: {each} requires a gradient, but it gets none here or in fla; detach it"
                )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in inputs))
        ctx.settings = [None if isinstance(each, torch.Tensor) else each for each in inputs]

    def differentiate(compute: Any, ctx: Any, do: Any, d_final: Any) -> _Values:
        pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
        values = tuple(setting if tensor is None else tensor for tensor, setting in pairs)
        arguments = named(values)
        do = torch.zeros_like(arguments["v"]) if do is None else do
        found = compute(do, d_final if arguments["output_final_state"] else None, *values)
        return tuple(map(dict(zip(wanted(values), found, strict=True)).get, names))

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *values: Any) -> Any:
            keep(ctx, values)
            # Autograd has threads of its own, which would not see a policy that `use` has set.
            ctx.context = copy_context()
            return forward(**named(values))  # type: ignore[call-arg]

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, do: Any, d_final: Any) -> _Values:
            found: _Values = ctx.context.copy().run(differentiate, backward, ctx, do, d_final)
            return found

    traced = operator_of(forward, "out", "final_state", detaches=False)
    schema = f"(Tensor do, Tensor? d_final, {declarations(plan)}) -> Tensor[]"
    operator = torch.library.custom_op(f"cula::{name}_backward", backward, mutates_args=(), schema=schema)
    operator.register_fake(describe)
    torch.library.register_autograd(
        f"cula::{name}", lambda *arguments: differentiate(operator, *arguments), setup_context=keep
    )

    @wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled("cuda"):
            args = (*map(_autocast, args[:3]), *args[3:])
            kwargs = {
                key: _autocast(each) if key in ("q", "k", "v") else each for key, each in kwargs.items()
            }
        if not is_dynamo_compiling() and (found := shortcuts.repeat_call(plan, args, kwargs)):
            return found
        if (args[context_at] if len(args) > context_at else kwargs.get("cp_context")) is not None:
            return torch.compiler.disable(across_ranks)(args, kwargs)
        if is_dynamo_compiling():
            # The shape of the kept states follows the lengths, which a traced graph cannot know.
            return (torch.compiler.disable(forward) if keeps_states(args, kwargs) else traced)(
                *args, **kwargs
            )
        if not (torch.is_grad_enabled() and any(map(_requires_grad, (*args, *kwargs.values())))):
            return forward(*args, **kwargs)
        if keeps_states(args, kwargs):
            raise ArgumentError(
                f"{name}: return_intermediate_states has no backward pass; call it under torch.no_grad()"
            )
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        result: OutputAndState = Eager.apply(*map(bound.arguments.get, names))
        return result

    return call


def _by_slices(
    gradients: Callable[..., Gradients],
    call: ChunkedCall[Any],
    do: torch.Tensor,
    d_final: torch.Tensor | None,
) -> Gradients:
    """Each slice of the values gives its own gradients of v and of the state, and a term of all the others."""
    if len(slices := call.rule.shape.slices()) == 1:
        return gradients(call, do, d_final)
    parts: list[Any] = [
        gradients(call.sliced(rows), do[..., rows], call.state_rows(d_final, rows)) for rows in slices
    ]
    axes = {"v": 3, "initial_state": 2 if call.state_v_first else 3}

    def joined(name: str) -> torch.Tensor:
        each = [part[name] for part in parts]
        return torch.cat(each, axes[name]) if name in axes else reduce(torch.Tensor.add_, each)

    return {name: None if first is None else joined(name) for name, first in parts[0].items()}


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _autocast(value: Any) -> Any:
    is_single = isinstance(value, torch.Tensor) and value.dtype == torch.float32
    return value.to(torch.get_autocast_dtype("cuda")) if is_single else value
