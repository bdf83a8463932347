"""From a chunked call and the gradients of its results to the launches of `chunked.backward`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cula_kernels.chunked.backward import BackwardProblem, count_spans
from cula_kernels.chunked.checkpoints import count_checkpoints
from cula_kernels.chunked.problem import flatten
from cula_kernels.runtime.chunked import ChunkedCall, address_of, reachable, states_of, tokens_of
from cula_kernels.runtime.launch import new_output


class Spans(NamedTuple):
    """How the tokens are divided. See `BackwardProblem`."""

    state_chunks: int
    chunks: int
    blocks: int


def spans_of(call: ChunkedCall[Any], chunks: int) -> int:
    batch, length = call.inputs["v"].shape[:2]
    return count_spans(call.sequences, batch * length, length, chunks, packed=call.cu_seqlens is not None)


def run_backward(
    call: ChunkedCall[Any],
    kernels: Sequence[Any],
    seeds: tuple[torch.Tensor, torch.Tensor | None],
    results: Mapping[str, torch.Tensor],
    spans: Spans,
    gate_sums: torch.Tensor | None,
) -> torch.Tensor | None:
    """Fill `results`, whose keys are fields of `BackwardProblem`, and return the gradient of the initial state.

    `seeds` are the gradients of the output and of the final state.
    """
    (do, d_final), v = seeds, call.inputs["v"]
    batch, length, heads, values = v.shape
    d_initial = None if call.initial_state is None else call.new_states()
    if not call.sequences:
        for each in results.values():
            each.zero_()
        return d_initial

    def checkpoints(chunks: int, edges: torch.Tensor | None) -> int:
        count = count_checkpoints(batch * length, chunks, 0 if edges is None else call.sequences)
        return address_of(v.new_empty((count, heads, call.rule.shape.key_size, values), dtype=torch.bfloat16))

    room = call.room(directions=2)
    scratch = v.new_empty(room.tables + 2 * room.workspace, dtype=torch.uint8)
    factors = v.new_empty((batch, length, heads, 4), dtype=torch.float32)
    tokens = {**results, "do": reachable(do), "factors": factors}
    initial = states_of(call.initial_state, call.state_v_first)
    backward = BackwardProblem(
        call.problem(room, scratch, new_output(v))._replace(initial=initial),
        **{name: tokens_of(each) for name, each in tokens.items()},
        d_final=states_of(d_final, call.state_v_first),
        d_initial=states_of(d_initial, call.state_v_first),
        workspace=address_of(scratch, room.tables + room.workspace),
        states=checkpoints(spans.state_chunks, call.initial_state),
        d_states=checkpoints(spans.chunks, d_final),
        span_chunks=spans.chunks,
        spans=spans_of(call, spans.chunks),
        span_blocks=spans.blocks,
        gate_sums=address_of(gate_sums),
    )
    integers = list(map(int, flatten(backward)))
    for kernel in kernels:
        call.launcher(kernel)(scratch, integers, call.output_scale, float(call.constant))
    return d_initial
