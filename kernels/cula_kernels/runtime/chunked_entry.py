"""The entry of a chunked function: one call, or a whole layer around it, on one rank or across many."""

from collections.abc import Callable
from typing import Any, Final

import torch
from torch.compiler import is_dynamo_compiling

from cula_core.errors import ArgumentError
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.autograd import DifferentiableEntry, kept_values
from cula_kernels.runtime.backward import BackwardCall, Gradients
from cula_kernels.runtime.chunked import ChunkedCall, ForwardCall
from cula_kernels.runtime.convolution import convolve_qkv
from cula_kernels.runtime.entry import Entry, Returned, autocast, parameters_of
from cula_kernels.runtime.launch import OutputAndState
from cula_kernels.runtime.memory import is_lazy
from cula_kernels.runtime.norm import normalise_output
from cula_kernels.runtime.operators import FINAL_STATE, OUTPUT, Interface, Values, requires_grad
from cula_kernels.runtime.parallel import Backflow, Rank
from cula_kernels.runtime.prefill import HOST_BOUNDS, KeepingCall

ChunkedResults = OutputAndState | tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]
"""The output and the final state; and with `return_intermediate_states`, those."""

LAYER_KEYWORDS: Final = (
    "conv_weight",
    "conv_bias",
    "output_gate",
    "norm_weight",
    "norm_eps",
    "gate_activation",
)
"""The last of a chunked function. They go to entries of their own, so that autograd keeps what lies between."""


class ChunkedEntry(DifferentiableEntry[Returned]):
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
        parameters = parameters_of(function)
        super().__init__(
            (
                function.__name__,
                {name: each for name, each in parameters.items() if name not in LAYER_KEYWORDS},
            ),
            Interface((OUTPUT, FINAL_STATE), (), True, differentiated, constants),
            self._prepare_forward,
            self._prepare_backward,
            seeds=("do", "d_final"),
        )
        self._prepare_chunks, self._gradients, self.backflow = prepare, gradients, backflow
        self._bounds_place, self._context_place = map(self.names.index, ("cu_seqlens", "cp_context"))
        keeps = "return_intermediate_states"
        self._keeps_place = self.names.index(keeps) if keeps in self.names else None

    def call(self, *values: Any) -> Returned:
        (conv_weight, conv_bias, output_gate, norm_weight, norm_eps, activation), values = (
            values[-6:],
            values[:-6],
        )
        if conv_weight is not None or conv_bias is not None:
            qkv = (autocast(values) if torch.is_autocast_enabled("cuda") else values)[:3]
            bounds, context = values[self._bounds_place], values[self._context_place]
            values = (*convolve_qkv(qkv, conv_weight, conv_bias, bounds, context), *values[3:])
        returned = self._recur(values)
        if output_gate is not None or norm_weight is not None:
            returned = (
                normalise_output(returned[0], output_gate, norm_weight, norm_eps, activation),
                *returned[1:],
            )
        results: Returned = returned
        return results

    def _recur(self, values: Values) -> Any:
        """A traced graph can neither hold a context nor know how many states are kept, so such a call ends it."""
        if values[self._context_place] is None and not self._keeps_states(values):
            return Entry.call(self, *values)
        return (torch.compiler.disable(self._untraced) if is_dynamo_compiling() else self._untraced)(values)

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
        call = self._prepare_chunks(arguments)
        return BackwardCall(call, self._gradients, arguments.roles_of(self.interface.differentiated))


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entry: ChunkedEntry[Any], rank: Rank, values: Values, *tensors: Any) -> Any:
        entry.keep(ctx, values, rank.prepared.places, tensors)
        ctx.rank, ctx.entries = rank, rank.entry_states(values)
        return entry.run(rank.starting_from(values, ctx.entries))[0]

    @staticmethod
    def backward(ctx: Any, do: Any) -> Values:
        found = ctx.variables.copy().run(_AcrossRanks.differentiate, ctx, kept_values(ctx), do)
        return None, None, None, *map(found.get, ctx.places)

    @staticmethod
    def differentiate(ctx: Any, values: Values, do: Any) -> Any:
        do = torch.zeros_like(values[2]) if do is None else do
        with torch.no_grad():
            d_final = ctx.rank.exit_gradients(values, do.clone() if is_lazy(do) else do, ctx.entry.backflow)
        return ctx.entry.differentiate(ctx.rank.starting_from(values, ctx.entries), do, d_final)
