"""A chunked call under context parallelism, forward and backward.

A rank summarises the sequence that leaves each of its parts, the ranks work out the state that enters each part, and
each then makes an ordinary call from there. The backward pass does the same for the state's gradient, the other way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch

from cula_core.errors import ArgumentError
from cula_kernels.chunked.backward import BothWaysKernel
from cula_kernels.chunked.pieces import PieceKernel, Pieces
from cula_kernels.chunked.problem import CHUNK, NO_PROBLEM, flatten, unflatten
from cula_kernels.runtime.chunked import BLANK_PROBLEM, ChunkedCall, ForwardCall
from cula_kernels.runtime.entry import Entry
from cula_kernels.runtime.exchange import Description, Exchange, Summary
from cula_kernels.runtime.launch import Tensors
from cula_kernels.runtime.operators import Given, Values
from cula_kernels.runtime.partition import CPContext, context_of
from cula_kernels.runtime.prepared import PreparedCall

Backflow = Callable[[ChunkedCall[Any], Tensors], tuple[ChunkedCall[Any], Tensors]]
"""From a call and the tensors of its backward pass, those whose summary in reverse is that of the state's gradient."""

PartStates = list[torch.Tensor | None]
"""For each of a rank's parts, the state that flows into it, or in reverse the state's gradient."""

_SHORTEST_PIECE = 8
"""In chunks. Shorter ones would cost more to compose than they save."""


def backflow_of(kernel: type[BothWaysKernel]) -> Backflow:
    """For a recurrence whose backward pass starts with `kernel`, which takes do in the place of v."""
    return lambda call, tensors: (
        replace(call, rule=kernel(call.rule).retracer()),
        tensors | {"v": tensors["do"]},
    )


@dataclass(frozen=True)
class Rank:
    """This rank's share of a call. Its methods take the values that `joining` gave."""

    entry: Entry[Any]
    context: CPContext
    prepared: PreparedCall

    @classmethod
    def joining(cls, entry: Entry[Any], values: Values) -> "tuple[Rank, Values]":
        """Check the call, and tell the other ranks if it is wrong. Also gives its values with no context."""
        given = dict(zip(entry.names, values, strict=True))
        context = context_of(entry.name, given["cp_context"])
        with refusing_together(entry.name, context):
            if any(given.get(name) for name in ("output_final_state", "return_intermediate_states")) or (
                given["initial_state"] is not None
            ):
                raise ArgumentError(
                    f"{entry.name}: cp_context excludes initial, final and intermediate states"
                )
            alone = {
                "cp_context": None,
                "cu_seqlens": None,
                "state_v_first": False,
                "transpose_state_layout": False,
            }
            own = list(_changed(given, alone))
            prepared, _, tensors = entry.admit(tuple(own))
            check_share(entry.name, context, given["v"])
        for place, tensor in zip(prepared.places, tensors, strict=True):
            own[place] = tensor
        return cls(entry, context, prepared), tuple(own)

    def entry_states(self, values: Values) -> PartStates:
        return self._flowing_in(*self._call(values), reverse=False)

    def starting_from(self, values: Values, entries: PartStates) -> Values:
        """Those of the ordinary call that runs this rank's tokens."""
        given = dict(zip(self.entry.names, values, strict=True))
        bounds = self.context.cu_seqlens(given["v"].device)
        return _changed(
            given, {"cu_seqlens": bounds, "initial_state": spread_states(self.context, entries, 0)}
        )

    def exit_gradients(self, values: Values, do: torch.Tensor, backflow: Backflow) -> torch.Tensor | None:
        """Those of that call's final states."""
        call, tensors = self._call(values)
        return spread_states(
            self.context, self._flowing_in(*backflow(call, tensors | {"do": do}), reverse=True), -1
        )

    def _call(self, values: Values) -> tuple[ChunkedCall[Any], Tensors]:
        tensors = dict(zip(self.prepared.roles, self.prepared.pick(values), strict=True))
        return cast(ForwardCall, self.prepared.call).call, tensors

    def _flowing_in(self, call: ChunkedCall[Any], tensors: Tensors, reverse: bool) -> PartStates:
        v, shape, bounds = tensors["v"], call.rule.shape, self.context.bounds
        own = Description(self.entry.name, reverse, v.shape[1], v.shape[2], shape.key_size, shape.value_size)
        exchange = Exchange(self.entry.name, self.context, v.device, own)
        summaries = []
        for part in self.context.parts:
            leaving, leaves = (
                (part.sequences[0], part.continues) if reverse else (part.sequences[-1], part.goes_on)
            )
            span = slice(bounds[leaving], bounds[leaving + 1])
            summaries.append(_summarise(call, tensors, span, reverse) if leaves else None)
        return exchange.entry_states(summaries, partial(_new_summaries, call, v))


def spread_states(context: CPContext, states: PartStates, end: int) -> torch.Tensor | None:
    """A state for each of the rank's sequences: these for the one at that end of each part, and otherwise zeros."""
    spread = None
    for part, state in zip(context.parts, states, strict=True):
        if state is not None:
            if spread is None:
                spread = state.new_zeros((len(context.bounds) - 1, *state.shape), dtype=torch.float32)
            spread[part.sequences[end]] = state
    return spread


@contextmanager
def refusing_together(name: str, context: CPContext) -> Iterator[None]:
    """Tell the other ranks if this block finds the call wrong."""
    try:
        yield
    except ArgumentError:
        Exchange(name, context, torch.device("cuda", torch.cuda.current_device()), None).descriptions()
        raise


def _changed(given: Given, changes: Given) -> Values:
    return tuple(changes.get(name, value) for name, value in given.items())


def check_share(name: str, context: CPContext, v: torch.Tensor) -> None:
    if v.shape[:2] != (1, context.bounds[-1]):
        raise ArgumentError(
            f"{name}: B and T are {len(v)} and {v.shape[1]}, but cp_context gives this rank 1 and {context.bounds[-1]}"
        )
    if not v.is_meta and torch.cuda.is_current_stream_capturing():
        raise ArgumentError(
            f"{name}: a call with cp_context cannot be captured in a graph, since the ranks first compare calls"
        )


def _new_summaries(call: ChunkedCall[Any], v: torch.Tensor, *count: int) -> Summary:
    keys = call.rule.shape.key_size
    sizes = (keys, v.shape[3]), (keys, keys) if call.rule.mixes_channels else (1, 1)
    return Summary(*(v.new_empty((*count, v.shape[2], *each), dtype=torch.float32) for each in sizes))


def _summarise(call: ChunkedCall[Any], tensors: Tensors, span: slice, reverse: bool) -> Summary:
    """Of those tokens, cut into enough pieces to fill the card."""
    tensors = tensors | {
        role: x[:, span] for role, x in tensors.items() if role in ("q", "k", "v", "g", "beta")
    }
    v, chunks = tensors["v"], -(-(span.stop - span.start) // CHUNK)
    length = max(-(-chunks // max(call.card.processors // v.shape[2], 1)), _SHORTEST_PIECE)
    pieces = _new_summaries(call, v, -(-chunks // length))
    anchor = tensors["scratch"] = pieces.added.view(torch.uint8).flatten()
    layout = call.integers(BLANK_PROBLEM, tensors)
    problem = layout.complete(layout.filled(tensors, {"sequences": 1, "length": v.shape[1]}), tensors)
    addresses = (each.data_ptr() for each in pieces)
    integers = flatten(Pieces(unflatten(NO_PROBLEM, problem), len(pieces.added), length, *addresses))
    call.card.launcher(PieceKernel, call.rule, reverse)(anchor, list(integers), call.scale, call.constant)
    return _composed(Summary(*(each.flip(0) for each in pieces)) if reverse else pieces)


def _composed(pieces: Summary) -> Summary:
    """All of them in turn, by halving."""
    while (count := len(pieces.added)) > 1:
        earlier, later = (Summary(*(each[first : count & ~1 : 2] for each in pieces)) for first in (0, 1))
        joined = later.after(earlier)
        if count & 1:
            joined = Summary(*(torch.cat([a, b[-1:]]) for a, b in zip(joined, pieces, strict=True)))
        pieces = joined
    return Summary(*(each[0].float() for each in pieces))
