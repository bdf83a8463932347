"""From a checked call of `chunk_kda` and the gradients of its results, to those of its arguments."""

import torch

from cula_kernels.chunked.launch import Addresses, Prefill, reachable
from cula_kernels.chunked.problem import CHUNK
from cula_kernels.device import device_of
from cula_kernels.kda.backward.checkpoints import count_slots
from cula_kernels.kda.backward.kernel import GradientKernel, SweepKernel
from cula_kernels.kda.backward.problem import STATE_CHUNKS, Backward
from cula_kernels.kda.prefill import Kda
from cula_kernels.results import Gradients, new_output

_SPAN_CHUNKS = (64, 32, 16, 8, 4)
_WAVES = 6
"""The blocks that each multiprocessor should get, so that the last wave of them is a small share."""


def gradients(call: Prefill[Kda], do: torch.Tensor, d_final: torch.Tensor | None) -> Gradients:
    q, v, g = (call.inputs[name] for name in "qvg")
    (batch, length, heads, values), keys = v.shape, q.shape[3]
    dq, dk, dv, dg = q.new_empty(g.shape), q.new_empty(g.shape), new_output(v), new_output(g)
    dbeta = v.new_zeros(v.shape[:3], dtype=torch.float32)
    d_initial = None if call.initial_state is None else call.new_states()

    def slots(chunks: int) -> int:
        return count_slots(call.sequences, length, chunks, packed=call.cu_seqlens is not None)

    def checkpoints(chunks: int) -> torch.Tensor:
        return v.new_empty((slots(chunks), heads, keys, values), dtype=torch.bfloat16)

    span = span_chunks(batch * length * heads, device_of(v).processors)
    gate_sums = v.new_zeros((slots(span), heads, 2, keys), dtype=torch.float32)

    def launch() -> None:
        addresses = Addresses()
        problem = call.problem(addresses, new_output(v), None, side_by_side=2)
        factors = v.new_empty((batch, length, heads, 4), dtype=torch.float32)
        tokens = {
            "do": reachable(do),
            "dq": dq,
            "dk": dk,
            "dv": dv,
            "dg": dg,
            "dbeta": dbeta,
            "factors": factors,
        }
        backward = Backward(
            problem,
            **{name: addresses.tokens(each) for name, each in tokens.items()},
            d_final=addresses.states(d_final, call.state_v_first),
            d_initial=addresses.states(d_initial, call.state_v_first),
            workspace=addresses.of(call.new_summaries(problem.segments)),
            states=addresses.of(checkpoints(STATE_CHUNKS)),
            adjoints=addresses.of(checkpoints(span)),
            span_chunks=span,
            spans=slots(span),
            gate_sums=addresses.of(gate_sums),
        )
        for kernel in (SweepKernel, GradientKernel):
            call.launch(kernel, backward, dv)

    if call.sequences:
        launch()
    else:
        dq, dk, dv, dg = (each.zero_() for each in (dq, dk, dv, dg))
    if heads != q.shape[2]:
        dq, dk = (each.unflatten(2, (q.shape[2], -1)).sum(3) for each in (dq, dk))
    by_channel = gate_sums.sum(0)
    gate = {"dt_bias": by_channel[:, 0].flatten(), "A_log": by_channel[:, 1].sum(1)}
    return {"q": dq, "k": dk, "v": dv, "g": dg, "beta": dbeta, "initial_state": d_initial, **gate}


def span_chunks(tokens: int, processors: int) -> int:
    """The longest span that leaves enough of them, given the tokens of all heads."""
    return next(
        (each for each in _SPAN_CHUNKS if tokens >= each * CHUNK * _WAVES * processors), _SPAN_CHUNKS[-1]
    )
