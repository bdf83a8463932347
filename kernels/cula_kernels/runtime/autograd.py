"""The entry of a chunked function that has gradients. Its backward pass is an entry too, and keeps only the inputs."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, Final

import torch
from torch.compiler import is_dynamo_compiling

from cula_core.errors import ArgumentError
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.backward import BackwardCall, Gradients
from cula_kernels.runtime.chunked import ChunkedCall, ForwardCall
from cula_kernels.runtime.entry import DerivativeError, Entry, Returned, autocast, count_modes
from cula_kernels.runtime.launch import OutputAndState
from cula_kernels.runtime.memory import is_lazy
from cula_kernels.runtime.operators import (
    FINAL_STATE,
    OUTPUT,
    Given,
    Interface,
    Result,
    Values,
    refuse_gradients,
    requires_grad,
)
from cula_kernels.runtime.parallel import Backflow, Rank
from cula_kernels.runtime.prefill import HOST_BOUNDS, KeepingCall

ChunkedResults = OutputAndState | tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]
"""The output and the final state; and with `return_intermediate_states`, those."""

_SEEDS: Final = {
    name: inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
    for name, kind in (("do", torch.Tensor), ("d_final", torch.Tensor | None))
}


class DifferentiableEntry(Entry[Returned]):
    """`differentiated` are the arguments that get gradients, and `constants` those that may not require one."""

    def __init__(
        self,
        function: Callable[..., Returned],
        prepare: Callable[[Arguments], ChunkedCall[Any]],
        gradients: Callable[[ChunkedCall[Any]], Gradients],
        backflow: Backflow,
        differentiated: tuple[str, ...],
        constants: tuple[str, ...] = (),
    ) -> None:
        interface = Interface((OUTPUT, FINAL_STATE), (), True, differentiated, constants)
        super().__init__(function, interface, self._prepare_forward)
        self._prepare_chunks, self._gradients, self.backflow = prepare, gradients, backflow
        self._differentiated = [self.names.index(name) for name in differentiated]
        self._context_place = self.names.index("cp_context")
        keeps = "return_intermediate_states"
        self._keeps_place = self.names.index(keeps) if keeps in self.names else None
        results = tuple(Result(partial(_new_gradient, name), needs=name) for name in differentiated)
        backward = f"{self.name}_backward", {**_SEEDS, **self.parameters}
        self._backward: Entry[Any] = Entry(backward, Interface(results, as_list=True), self._prepare_backward)
        torch.library.impl(f"cula::{self.name}", "Autograd", self._operator_with_gradients)

    def call(self, *values: Any) -> Returned:
        """A traced graph can neither hold a context nor know how many states are kept, so such a call ends it."""
        if values[self._context_place] is None and not self._keeps_states(values):
            return Entry.call(self, *values)
        untraced = torch.compiler.disable(self._untraced) if is_dynamo_compiling() else self._untraced
        returned: Returned = untraced(values)
        return returned

    def run(self, values: Values) -> Any:
        prepared, run, tensors = self.admit(values)
        if prepared.wants_gradients:
            return _Recorded.apply(self, values, prepared.places, run, *tensors)
        return run(tensors)

    def differentiate(self, values: Values, do: Any, d_final: Any) -> dict[int, torch.Tensor | None]:
        """The gradients of the arguments, by their places."""
        do = torch.zeros_like(values[2]) if do is None else do
        found = _first_derivatives(self.name, self._backward.call, do, d_final, *values)
        return dict(zip(self._differentiated, found, strict=True))

    def keep(self, ctx: Any, values: Values, places: Sequence[int], tensors: Sequence[Any]) -> None:
        """For `_kept`. `tensors` take those places among the `values`."""
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.entry, ctx.places, ctx.settings = self, places, list(values)
        # Autograd has threads of its own, which would not see a policy that `use` has set.
        ctx.variables = copy_context()
        for place in self.tensor_places:
            ctx.settings[place] = None

    def _keeps_states(self, values: Values) -> bool:
        return self._keeps_place is not None and bool(values[self._keeps_place])

    def _untraced(self, values: Values) -> Any:
        values = autocast(values) if torch.is_autocast_enabled("cuda") else values
        if values[self._context_place] is not None:
            rank, values = Rank.joining(self, values)
            return _AcrossRanks.apply(self, rank, values, *rank.prepared.pick(values)), None
        if torch.is_grad_enabled() and any(map(requires_grad, values)):
            raise ArgumentError(
                f"{self.name}: return_intermediate_states has no backward pass; call it under torch.no_grad()"
            )
        return self.run(values)

    def _prepare_forward(self, arguments: Arguments) -> ForwardCall | KeepingCall:
        if not arguments.given.get("return_intermediate_states"):
            return ForwardCall(self._prepare_chunks(arguments), arguments.tensors)
        if arguments.given["cu_seqlens"] is not None:
            arguments.take(HOST_BOUNDS)
        return KeepingCall(arguments, self._prepare_chunks(arguments))

    def _prepare_backward(self, arguments: Arguments) -> BackwardCall:
        call, roles = self._prepare_chunks(arguments), {name: role for role, name in arguments.names.items()}
        return BackwardCall(
            call, self._gradients, [roles.get(name, name) for name in self.interface.differentiated]
        )

    def _operator_with_gradients(self, *operands: Any) -> Any:
        """`register_autograd` would send every call of a compiled graph through the dispatcher a second time."""
        if not (torch.is_grad_enabled() and any(map(requires_grad, operands))):
            return self._below_autograd(operands) if count_modes() else self.operator.launch(*operands)
        values = self.operator.values_of(operands)
        refuse_gradients(self.name, dict(zip(self.names, values, strict=True)), self.interface.constants)
        places, tensors = self.tensor_places, [values[place] for place in self.tensor_places]
        return _Recorded.apply(self, values, places, lambda _: self._below_autograd(operands), *tensors)

    def _below_autograd(self, operands: Values) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.operator.overload(*operands)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        entry: DifferentiableEntry[Any],
        values: Values,
        places: Sequence[int],
        run: Any,
        *tensors: Any,
    ) -> Any:
        entry.keep(ctx, values, places, tensors)
        return run(tensors)

    @staticmethod
    def backward(ctx: Any, do: Any, d_final: Any) -> Values:
        if d_final is not None and d_final.ndim == 1:  # of what stands for None among an operator's results
            d_final = None
        found = ctx.variables.copy().run(ctx.entry.differentiate, _kept(ctx), do, d_final)
        return None, None, None, None, *map(found.get, ctx.places)


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entry: DifferentiableEntry[Any], rank: Rank, values: Values, *tensors: Any) -> Any:
        entry.keep(ctx, values, rank.prepared.places, tensors)
        ctx.rank, ctx.entries = rank, rank.entry_states(values)
        return entry.run(rank.starting_from(values, ctx.entries))[0]

    @staticmethod
    def backward(ctx: Any, do: Any) -> Values:
        found = ctx.variables.copy().run(_AcrossRanks.differentiate, ctx, _kept(ctx), do)
        return None, None, None, *map(found.get, ctx.places)

    @staticmethod
    def differentiate(ctx: Any, values: Values, do: Any) -> Any:
        do = torch.zeros_like(values[2]) if do is None else do
        with torch.no_grad():
            d_final = ctx.rank.exit_gradients(values, do.clone() if is_lazy(do) else do, ctx.entry.backflow)
        return ctx.entry.differentiate(ctx.rank.starting_from(values, ctx.entries), do, d_final)


def _kept(ctx: Any) -> Values:
    values = ctx.settings.copy()
    for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
        values[place] = tensor
    return tuple(values)


def _first_derivatives(name: str, compute: Callable[..., Any], *values: Any) -> Any:
    """`compute(*values)`. In a graph its results depend on all the values, so that no second derivative skips them."""
    return _FirstDerivatives.apply(name, compute, *values) if torch.is_grad_enabled() else compute(*values)


class _FirstDerivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[..., Any], *values: Any) -> Any:
        ctx.function = name
        return compute(*values)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise DerivativeError(f"{ctx.function}: cannot differentiate twice; there are first derivatives only")


def _new_gradient(name: str, given: Given) -> torch.Tensor:
    return given[name].new_empty(given[name].shape)
