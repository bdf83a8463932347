"""A chunked call under context parallelism, forward and backward.

A rank summarises the sequence that leaves each of its parts, the ranks work out the state that enters each part, and
each then runs its own tokens from there. The backward pass does the same for the state's gradient, the other way.
"""

from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from cula_core.errors import ArgumentError
from cula_kernels.chunked.backward import BothWaysKernel
from cula_kernels.chunked.pieces import PieceKernel, Pieces
from cula_kernels.chunked.problem import CHUNK, flatten
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.chunked import ChunkedCall, Gradients, R, Room, address_of
from cula_kernels.runtime.exchange import Description, Exchange, Summary
from cula_kernels.runtime.launch import card_of
from cula_kernels.runtime.partition import CPContext, context_of

Backflow = Callable[[ChunkedCall[Any], torch.Tensor], ChunkedCall[Any]]
"""From a call and the gradient of its output, the call whose summary in reverse is that of the state's gradient."""

_SHORTEST_PIECE = 8
"""In chunks. Shorter ones would cost more to compose than they save."""


def backflow_of(kernel: type[BothWaysKernel]) -> Backflow:
    """For a recurrence whose backward pass starts with `kernel`, which takes do in the place of v."""
    return lambda call, do: replace(call, rule=kernel(call.rule).retracer(), inputs=call.inputs | {"v": do})


def shared_out(arguments: Arguments, call: ChunkedCall[R], cp_context: Any) -> ChunkedCall[R]:
    """`call` on this rank's sequences, if there is a context."""
    if cp_context is None:
        return call
    context, v = context_of(arguments.function, cp_context), call.inputs["v"]
    if call.initial_state is not None or call.output_final_state or call.kept_interval:
        arguments.refuse("cp_context excludes initial, final and intermediate states")
    if v.shape[:2] != (1, context.bounds[-1]):
        arguments.refuse(
            f"B and T are {len(v)} and {v.shape[1]}, but cp_context gives this rank 1 and {context.bounds[-1]}"
        )
    if not v.is_meta and torch.cuda.is_current_stream_capturing():
        arguments.refuse(
            "a call with cp_context cannot be captured in a graph, since the ranks first compare calls"
        )
    return replace(call, cu_seqlens=context.cu_seqlens(v.device), state_v_first=False)


@dataclass(frozen=True)
class Parallel:
    """The parts of a recurrence that a context-parallel call needs."""

    name: str
    plan: Callable[..., ChunkedCall[Any]]
    gradients: Callable[[ChunkedCall[Any], torch.Tensor, torch.Tensor | None], Gradients]
    backflow: Backflow

    def run(self, arguments: dict[str, Any], differentiated: list[str], constants: list[str]) -> torch.Tensor:
        context = context_of(self.name, arguments["cp_context"])
        try:
            self.plan(**arguments)
            if constants:
                raise ArgumentError(
                    f"{self.name}: {constants[0]} requires a gradient, but gets none; detach it"
                )
        except ArgumentError:
            device = torch.device("cuda", torch.cuda.current_device())
            Exchange(self.name, context, device, None).descriptions()
            raise
        tensors = {key: each for key, each in arguments.items() if isinstance(each, torch.Tensor)}
        settings = {key: each for key, each in arguments.items() if key not in tensors} | {
            "cp_context": context
        }
        o: torch.Tensor = _Function.apply(self, settings, list(tensors), differentiated, *tensors.values())
        return o

    def entry_states(
        self, call: ChunkedCall[Any], context: CPContext, reverse: bool
    ) -> list[torch.Tensor | None]:
        """For each of the rank's parts, the state that flows into it, or in reverse the state's gradient."""
        v, shape, bounds = call.inputs["v"], call.rule.shape, context.bounds
        own = Description(self.name, reverse, v.shape[1], v.shape[2], shape.key_size, shape.value_size)
        exchange = Exchange(self.name, context, v.device, own)
        summaries = []
        for part in context.parts:
            leaving, leaves = (
                (part.sequences[0], part.continues) if reverse else (part.sequences[-1], part.goes_on)
            )
            summaries.append(
                _summarise(call, bounds[leaving], bounds[leaving + 1], reverse) if leaves else None
            )
        return exchange.entry_states(summaries, partial(_new_summaries, call))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parallel: Parallel,
        settings: dict[str, Any],
        names: list[str],
        wanted: list[str],
        *tensors: Any,
    ) -> torch.Tensor:
        call, context = (
            parallel.plan(**settings, **dict(zip(names, tensors, strict=True))),
            settings["cp_context"],
        )
        with torch.autocast("cuda", enabled=False):
            entries = parallel.entry_states(call, context, reverse=False)
        ctx.save_for_backward(*tensors)
        # Autograd has threads of its own, which would not see a policy that `use` has set.
        ctx.kept = copy_context(), parallel, settings, names, wanted, entries
        return replace(call, initial_state=_spread(call, context, entries, 0)).run()[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        variables, parallel, settings, names, wanted, entries = ctx.kept
        tensors, context = dict(zip(names, ctx.saved_tensors, strict=True)), settings["cp_context"]

        def differentiate() -> Gradients:
            call = parallel.plan(**settings, **tensors)
            exits = parallel.entry_states(parallel.backflow(call, do), context, reverse=True)
            call = replace(call, initial_state=_spread(call, context, entries, 0))
            found: Gradients = parallel.gradients(call, do, _spread(call, context, exits, -1))
            return found

        with torch.autocast("cuda", enabled=False):
            found = variables.copy().run(differentiate)
        own = (
            found[key].to(each.dtype).reshape(each.shape) if key in wanted else None
            for key, each in tensors.items()
        )
        return None, None, None, None, *own


def _spread(
    call: ChunkedCall[Any], context: CPContext, states: list[torch.Tensor | None], end: int
) -> torch.Tensor | None:
    """A state for each of the rank's sequences: these for the one at that end of each part, and otherwise zeros."""
    if all(each is None for each in states):
        return None
    spread = call.new_states().zero_()
    for part, state in zip(context.parts, states, strict=True):
        if state is not None:
            spread[part.sequences[end]] = state
    return spread


def _new_summaries(call: ChunkedCall[Any], *count: int) -> Summary:
    v, keys = call.inputs["v"], call.rule.shape.key_size
    sizes = (keys, v.shape[3]), (keys, keys) if call.rule.mixes_channels else (1, 1)
    return Summary(*(v.new_empty((*count, v.shape[2], *each), dtype=torch.float32) for each in sizes))


def _summarise(call: ChunkedCall[Any], start: int, stop: int, reverse: bool) -> Summary:
    """Of the tokens from `start` to `stop`, cut into enough pieces to fill the card."""
    call = replace(
        call, inputs={key: each[:, start:stop] for key, each in call.inputs.items()}, cu_seqlens=None
    )
    v, chunks = call.inputs["v"], -(-(stop - start) // CHUNK)
    card = card_of(v)
    length = max(-(-chunks // max(card.processors // v.shape[2], 1)), _SHORTEST_PIECE)
    pieces = _new_summaries(call, -(-chunks // length))
    anchor = pieces.added.view(torch.uint8).flatten()
    problem = call.problem(Room(0, 0, 0, 0), anchor, v)
    integers = flatten(Pieces(problem, len(pieces.added), length, *map(address_of, pieces)))
    card.launcher(PieceKernel, call.rule, reverse)(
        anchor, list(map(int, integers)), call.output_scale, float(call.constant)
    )
    if reverse:
        pieces = Summary(*(each.flip(0) for each in pieces))
    while (count := len(pieces.added)) > 1:
        earlier, later = (Summary(*(each[first : count & ~1 : 2] for each in pieces)) for first in (0, 1))
        joined = later.after(earlier)
        pieces = (
            Summary(*(torch.cat([a, b[-1:]]) for a, b in zip(joined, pieces, strict=True)))
            if count & 1
            else joined
        )
    return Summary(*(each[0] for each in pieces))
