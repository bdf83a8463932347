"""KDA's torch functions that go in chunks. `token_api` has those that go token by token."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from cula_kernels.chunked.problem import CHUNK
from cula_kernels.chunked.rule import ChunkRule
from cula_kernels.kda.backward.kernel import GradientKernel, SweepKernel
from cula_kernels.kda.backward.memory import STATE_CHUNKS
from cula_kernels.kda.gate import gate_kind
from cula_kernels.kda.prefill import KdaChunkRule
from cula_kernels.kda.token_api import KDA_TENSORS, beta_ceiling_of
from cula_kernels.runtime.arguments import NUMERIC, Arguments, Expected
from cula_kernels.runtime.autograd import differentiable
from cula_kernels.runtime.backward import Spans, run_backward, spans_of
from cula_kernels.runtime.chunked import ChunkedCall, Gradients, R, checked_shape
from cula_kernels.runtime.launch import card_of, new_output
from cula_kernels.runtime.parallel import backflow_of, shared_out
from cula_kernels.runtime.pool_prefill import PoolCall, pool_function

_SPAN_CHUNKS = (64, 32, 16, 8, 4)
_INVARIANT_SPAN = 16
"""A span starts from a rounded gradient, so with `batch_invariant` its length may not follow the batch."""
_SPAN_COST = 1.5
"""Of starting a span, in chunks."""
_WAVES = 6
"""The blocks that each multiprocessor should get, so that the last wave of them is a small share."""


def plan_chunk_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
    batch_invariant: bool = False,
) -> ChunkedCall[KdaChunkRule]:
    """Run Kimi Delta Attention over whole sequences, with the arguments of fla's `chunk_kda`.

    q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`, g is `[B, T, HV, K]` and beta is `[B, T, HV]`. Returns the
    output, and the final state in fp32 if `output_final_state`. Anything wrong with the arguments raises
    `ArgumentError` before a launch.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    inputs, v_first = {"q": q, "k": k, "v": v, "g": g, "beta": beta}, state_v_first or transpose_state_layout
    optional = {"A_log": A_log, "dt_bias": dt_bias, "initial_state": initial_state, "cu_seqlens": cu_seqlens}
    arguments = Arguments(
        "chunk_kda", inputs, optional, {"scale": scale, "lower_bound": lower_bound}, KDA_TENSORS
    )
    if use_gate_in_kernel and safe_gate and lower_bound is None:
        arguments.refuse("lower_bound is None, but the bounded gate and safe_gate need a negative one")
    call = delta_chunks(
        KdaChunkRule,
        arguments,
        scale=scale,
        lower_bound=lower_bound,
        l2norm=use_qk_l2norm_in_kernel,
        gate=use_gate_in_kernel,
        ceiling=beta_ceiling_of(arguments, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        batch_invariant=batch_invariant,
        v_first=v_first,
        output_final_state=output_final_state,
    )
    if return_intermediate_states:
        call = call.keeping(arguments, chunk_size, cu_seqlens_cpu)
    return shared_out(arguments, call, cp_context)


def delta_chunks(
    rule: Callable[..., R],
    arguments: Arguments,
    *,
    scale: float | None,
    lower_bound: float | None,
    l2norm: bool,
    gate: bool,
    ceiling: int,
    batch_invariant: bool,
    v_first: bool = True,
    output_final_state: bool = False,
) -> ChunkedCall[R]:
    """The call of a delta rule with KDA's gate, whose `rule` has the fields of KDA's."""
    if lower_bound is not None and not lower_bound < 0:
        arguments.refuse(
            f"lower_bound is {lower_bound}, but the bounded gate and safe_gate need a negative one"
        )
    shape, tensors = checked_shape(arguments, v_first), arguments.tensors
    return ChunkedCall(
        rule(shape, gate_kind(gate, lower_bound), *(NUMERIC[tensors[each].dtype] for each in ("g", "beta"))),
        {name: tensors[name] for name in ("q", "k", "v", "g", "beta")},
        initial_state=tensors.get("initial_state"),
        output_final_state=output_final_state,
        state_v_first=v_first,
        cu_seqlens=tensors.get("cu_seqlens"),
        scale=scale,
        constant=lower_bound or 0.0,
        parameters={"rates": tensors.get("A_log"), "dt_bias": tensors.get("dt_bias")},
        batch_invariant=batch_invariant,
        settings={"l2norm": int(bool(l2norm)), "beta_ceiling": ceiling},
    )


def _gradients(call: ChunkedCall[KdaChunkRule], do: torch.Tensor, d_final: torch.Tensor | None) -> Gradients:
    """The gradients of the arguments, from those of the results. `kda.backward` has the mathematics."""
    q, v, g = (call.inputs[name] for name in "qvg")
    (batch, length, heads, _), keys = v.shape, q.shape[3]
    dq, dk, dv, dg = q.new_empty(g.shape), q.new_empty(g.shape), new_output(v), new_output(g)
    dbeta = v.new_zeros(v.shape[:3], dtype=torch.float32)

    span = _INVARIANT_SPAN if call.batch_invariant else _span_chunks(call)
    spans = spans_of(call, span)
    span_blocks = min(
        spans, 2 * (batch * length // (span * CHUNK)) + -(-_WAVES * card_of(v).processors // heads)
    )
    has_gate = call.rule.gate != "ready"
    gate_sums = v.new_zeros((span_blocks, heads, 2, keys), dtype=torch.float32) if has_gate else None

    results = {"dq": dq, "dk": dk, "dv": dv, "dg": dg, "dbeta": dbeta}
    kernels, division = (SweepKernel, GradientKernel), Spans(STATE_CHUNKS, span, span_blocks)
    d_initial = run_backward(call, kernels, (do, d_final), results, division, gate_sums)
    if heads != q.shape[2]:
        dq, dk = (each.unflatten(2, (q.shape[2], -1)).sum(3) for each in (dq, dk))
    found: Gradients = {"q": dq, "k": dk, "v": dv, "g": dg, "beta": dbeta, "initial_state": d_initial}
    if gate_sums is not None:
        by_channel = gate_sums.sum(0)
        found |= {"dt_bias": by_channel[:, 0].flatten(), "A_log": by_channel[:, 1].sum(1)}
    return found


def _span_chunks(call: ChunkedCall[KdaChunkRule]) -> int:
    """The length of span with which the card ends soonest. Long ones start less often, and short ones end together."""
    v = call.inputs["v"]
    (batch, length, heads, _), processors = v.shape, max(card_of(v).processors, 1)

    def time(span: int) -> float:
        spans = batch * -(-length // (span * CHUNK)) * heads
        waves = -(-spans // processors) if call.sequences == batch else spans / processors + 1
        return float(waves * (min(span, length / CHUNK) + _SPAN_COST))

    return min(_SPAN_CHUNKS, key=time)


def delta_differentiated(arguments: dict[str, Any]) -> list[str]:
    gate = ["A_log", "dt_bias"] if arguments["use_gate_in_kernel"] else []
    return ["q", "k", "v", "g", "beta", "initial_state", *gate]


chunk_kda = differentiable(
    "chunk_kda", plan_chunk_kda, _gradients, delta_differentiated, backflow=backflow_of(SweepKernel)
)


def delta_prefill(
    name: str, rule: Callable[..., ChunkRule], own: Mapping[str, Expected], doc: str
) -> Callable[..., torch.Tensor]:
    """The prefill on a pool of a delta rule with KDA's gate. `own` describes its tensors."""

    def plan(
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor,
        state: torch.Tensor,
        indices: torch.Tensor,
        cu_seqlens: torch.Tensor,
        *,
        has_state: torch.Tensor | None = None,
        checkpoint_offsets: torch.Tensor | None = None,
        checkpoint_indices: torch.Tensor | None = None,
        A_log: torch.Tensor | None = None,
        dt_bias: torch.Tensor | None = None,
        scale: float | None = None,
        lower_bound: float | None = None,
        use_qk_l2norm_in_kernel: bool = False,
        use_gate_in_kernel: bool = False,
        use_beta_sigmoid_in_kernel: bool = False,
        allow_neg_eigval: bool = False,
        null_slot: int | None = None,
        batch_invariant: bool = False,
        out: torch.Tensor | None = None,
    ) -> PoolCall:
        if not use_gate_in_kernel:
            A_log = dt_bias = lower_bound = None
        required = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "cu_seqlens": cu_seqlens}
        optional = {"A_log": A_log, "dt_bias": dt_bias, "out": out}
        arguments = Arguments(name, required, optional, {"scale": scale, "lower_bound": lower_bound}, own)
        call = delta_chunks(
            rule,
            arguments,
            scale=scale,
            lower_bound=lower_bound,
            l2norm=use_qk_l2norm_in_kernel,
            gate=use_gate_in_kernel,
            ceiling=beta_ceiling_of(arguments, use_beta_sigmoid_in_kernel, allow_neg_eigval),
            batch_invariant=batch_invariant,
        )
        return PoolCall.checked(
            arguments, call, state, indices, has_state, checkpoint_offsets, checkpoint_indices, null_slot
        )

    plan.__doc__ = doc
    return pool_function(name, plan)


kda_prefill = delta_prefill(
    "kda_prefill",
    KdaChunkRule,
    KDA_TENSORS,
    """Run packed sequences of any lengths through KDA, updating their states in place. Returns the output.

    The tokens are `[1, T, ...]`, and `cu_seqlens` has the N + 1 bounds of the sequences. The arguments that are not
    named below are those of `kda_decode`. An empty sequence touches no state, and a padded row gives zeros.

    Args:
        has_state: bool `[N]`. False starts a sequence from zeros, whatever its slot holds.
        checkpoint_offsets: `[N, C]`. The state after that many of the sequence's tokens is also kept. An offset that
            is not a multiple of 16, or lies outside the sequence, keeps nothing.
        checkpoint_indices: `[N, C]`: the slots for those states. A padding index keeps nothing.
        batch_invariant: Make each sequence's bits independent of the rest of the batch.
    """,
)
