"""The entry of a chunked function: one call, or a whole layer around it, on one rank or across many."""

import inspect
from collections.abc import Callable
from typing import Any, Final

import torch
from torch.compiler import is_dynamo_compiling

from cula_core.errors import ArgumentError
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.runtime.arguments import Arguments, Parameters
from cula_kernels.runtime.autograd import DifferentiableEntry, kept_values
from cula_kernels.runtime.backward import BackwardCall, Gradients
from cula_kernels.runtime.chunked import ChunkedCall, ForwardCall
from cula_kernels.runtime.convolution import convolve_qkv
from cula_kernels.runtime.entry import Entry, Returned, autocast, parameters_of
from cula_kernels.runtime.launch import OutputAndState
from cula_kernels.runtime.layer_entry import LayerEntry, Saver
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
"""The last of a chunked function. They go to other entries."""


def _optional(name: str) -> Parameters:
    kind = inspect.Parameter.KEYWORD_ONLY
    return {name: inspect.Parameter(name, kind, default=None, annotation=torch.Tensor | None)}


class ChunkedEntry(DifferentiableEntry[Returned]):
    """`differentiated` are the arguments that get gradients, and `constants` those that may not require one.

    `saving` is the forward kernel for `disable_recompute`. A recurrence that `takes_excess` gets that of its
    convolution as a last argument, `excess`.
    """

    def __init__(
        self,
        function: Callable[..., Returned],
        prepare: Callable[[Arguments], ChunkedCall[Any]],
        gradients: Callable[[ChunkedCall[Any]], Gradients],
        backflow: Backflow,
        differentiated: tuple[str, ...],
        constants: tuple[str, ...] = (),
        saving: type[PrefillKernel] | None = None,
        takes_excess: bool = False,
    ) -> None:
        parameters = parameters_of(function)
        own = {name: each for name, each in parameters.items() if name not in LAYER_KEYWORDS}
        own |= _optional("excess") if takes_excess else {}
        interface = Interface((OUTPUT, FINAL_STATE), (), True, differentiated, constants)
        passes = interface, self._prepare_forward, self._prepare_backward, ("do", "d_final")
        super().__init__((function.__name__, own), *passes)
        saver = (
            Saver(saving, DifferentiableEntry((f"{self.name}_saved", {**own, **_optional("saved")}), *passes))
            if saving
            else None
        )
        self._layer, self._takes_excess = LayerEntry(self, parameters, prepare, saver), takes_excess
        self._saves_place = self.names.index("disable_recompute") if saving else None
        self._prepare_chunks, self._gradients, self.backflow = prepare, gradients, backflow
        self._bounds_place, self._context_place = map(self.names.index, ("cu_seqlens", "cp_context"))
        keeps = "return_intermediate_states"
        self._keeps_place = self.names.index(keeps) if keeps in self.names else None

    def call(self, *values: Any) -> Returned:
        (conv_weight, conv_bias, output_gate, norm_weight, norm_eps, activation), values = (
            layer := values[-6:],
            values[:-6],
        )
        convolves, saves = conv_weight is not None or conv_bias is not None, False
        if (place := self._saves_place) is not None and values[place]:
            saves = self._may_save(values, conv_weight, conv_bias)
            values = (*values[:place], saves, *values[place + 1 :])
        if (convolves or saves) and self._is_plain(values):
            y, o, final = self._layer.call(*values, *layer)[:3]
            return (o if y is None else y), final  # type: ignore[return-value]
        excess = None
        if convolves:
            qkv = (autocast(values) if torch.is_autocast_enabled("cuda") else values)[:3]
            bounds, context = values[self._bounds_place], values[self._context_place]
            q, k, v, excess = convolve_qkv(
                qkv, conv_weight, conv_bias, bounds, context, with_excess=self._takes_excess
            )
            values = q, k, v, *values[3:]
        returned = self._recur((*values, excess) if self._takes_excess else values)
        if output_gate is not None or norm_weight is not None:
            returned = (
                normalise_output(returned[0], output_gate, norm_weight, norm_eps, activation),
                *returned[1:],
            )
        results: Returned = returned
        return results

    def _may_save(self, values: Values, *others: Any) -> bool:
        """Saving changes the output's last bits, which `batch_invariant` rules out, and needs V in one launch."""
        has_backward = torch.is_grad_enabled() and any(map(requires_grad, (*values, *others)))
        is_narrow = isinstance(v := values[2], torch.Tensor) and v.ndim == 4 and v.shape[3] <= 128
        return has_backward and is_narrow and not values[self.names.index("batch_invariant")]

    def _recur(self, values: Values) -> Any:
        if self._is_plain(values):
            return Entry.call(self, *values)
        return (torch.compiler.disable(self._untraced) if is_dynamo_compiling() else self._untraced)(values)

    def _is_plain(self, values: Values) -> bool:
        """A traced graph can neither hold a context nor know how many states are kept, so such a call ends it."""
        keeps = self._keeps_place is not None and bool(values[self._keeps_place])
        return values[self._context_place] is None and not keeps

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
        if arguments.given.get("saved") is not None:
            arguments.take_any_shape("saved")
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
