"""A convolution under context parallelism. A part's last inputs are the initial state of the part that follows it.

To `Exchange` they are a summary that forgets the state before it. Their gradients flow back the same way.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cula_core.errors import ArgumentError
from cula_kernels.runtime.autograd import DifferentiableEntry, kept_values
from cula_kernels.runtime.exchange import Description, Exchange, Summary
from cula_kernels.runtime.operators import Given, Values
from cula_kernels.runtime.parallel import PartStates, check_share, refusing_together, spread_states
from cula_kernels.runtime.partition import CPContext, context_of


def convolve_across_ranks(entry: DifferentiableEntry[Any], values: Values, context: Any) -> Any:
    """The entry's inputs come first, and then the weight. A traced graph cannot hold a context, so this ends it."""
    return (torch.compiler.disable(_joined) if is_dynamo_compiling() else _joined)(entry, values, context)


def _joined(entry: DifferentiableEntry[Any], values: Values, given_context: Any) -> Any:
    given, context = dict(zip(entry.names, values, strict=True)), context_of(entry.name, given_context)
    with refusing_together(entry.name, context):
        if given["initial_state"] is not None or given["output_final_state"]:
            raise ArgumentError(f"{entry.name}: cp_context excludes initial and final states")
        own: list[Any] = list((given | {"cu_seqlens": None}).values())
        prepared, _, tensors = entry.admit(tuple(own))
        check_share(entry.name, context, own[0])
        length, width = own[0].shape[1] // len(context.parts), _split(entry, own)[1].shape[1]
        if length < width - 1:
            raise ArgumentError(
                f"{entry.name}: each part has {length} tokens, but a width of {width} needs {width - 1}"
            )
    for place, tensor in zip(prepared.places, tensors, strict=True):
        own[place] = tensor
    return _ConvolvedAcrossRanks.apply(entry, context, tuple(own), prepared.places, *tensors)


class _ConvolvedAcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        entry: DifferentiableEntry[Any],
        context: CPContext,
        values: Values,
        places: Sequence[int],
        *tensors: Any,
    ) -> Any:
        entry.keep(ctx, values, places, tensors)
        (inputs, weight), leaving = _split(entry, values), []
        for part in context.parts:
            tokens = _last_tokens(context, part.sequences[-1], weight.shape[1])
            tail = torch.cat([x[0, tokens].flatten(1) for x in inputs], 1).T
            leaving.append(
                torch.nn.functional.pad(tail, (weight.shape[1] - tail.shape[1], 0)) if part.goes_on else None
            )
        ctx.context, ctx.halos = context, _passed_on(entry.name, context, weight, leaving, reverse=False)
        return entry.run(_starting_from(ctx, values))

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Values:
        entry, context, values = ctx.entry, ctx.context, kept_values(ctx)
        found = ctx.variables.copy().run(entry.differentiate, _starting_from(ctx, values), *seeds)
        (inputs, weight), d_initial = _split(entry, values), found[entry.names.index("initial_state")]
        with torch.no_grad():
            leaving = [d_initial[part.sequences[0]] if part.continues else None for part in context.parts]
            arrived = _passed_on(entry.name, context, weight, leaving, reverse=True)
            for part, halo in zip(context.parts, arrived, strict=True):
                if halo is not None:
                    tokens = _last_tokens(context, part.sequences[-1], weight.shape[1])
                    terms = halo.T[tokens.start - tokens.stop :].split([x[0, 0].numel() for x in inputs], 1)
                    for place, term in enumerate(terms):
                        found[place][0, tokens].flatten(1).add_(term)
        return None, None, None, None, *map(found.get, ctx.places)


def _split(
    entry: DifferentiableEntry[Any], values: Sequence[Any]
) -> tuple[Sequence[torch.Tensor], torch.Tensor]:
    """The inputs and the weight."""
    count = sum(not each.needs for each in entry.interface.results)
    return values[:count], values[count]


def _last_tokens(context: CPContext, sequence: int, width: int) -> slice:
    start, stop = context.bounds[sequence : sequence + 2]
    return slice(max(start, stop - width + 1), stop)


def _starting_from(ctx: Any, values: Values) -> Values:
    changes: Given = {
        "cu_seqlens": ctx.context.cu_seqlens(values[0].device),
        "initial_state": spread_states(ctx.context, ctx.halos, 0),
    }
    return tuple(map(changes.get, ctx.entry.names, values))


def _passed_on(
    name: str, context: CPContext, weight: torch.Tensor, leaving: PartStates, reverse: bool
) -> PartStates:
    """What reaches each of this rank's parts, given what leaves each: `[C, W]`, or None."""

    def summary(state: torch.Tensor) -> Summary:
        return Summary(state[None], weight.new_zeros(1, 1, 1))

    exchange = Exchange(
        name, context, weight.device, Description(name, reverse, context.bounds[-1], 1, *weight.shape)
    )
    arrived = exchange.entry_states(
        [None if each is None else summary(each) for each in leaving],
        lambda: summary(weight.new_empty(weight.shape)),
    )
    return [None if each is None else each[0] for each in arrived]
