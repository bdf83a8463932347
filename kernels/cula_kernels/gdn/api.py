"""Gated DeltaNet's torch functions that go in chunks. `token_api` has those that go token by token."""

from typing import Any

import torch

from cula_kernels.gdn.backward.kernel import GdnGradientKernel, GdnSweepKernel
from cula_kernels.gdn.backward.memory import SPAN_CHUNKS
from cula_kernels.gdn.prefill import GdnChunkRule
from cula_kernels.gdn.token_api import GDN_TENSORS
from cula_kernels.kda.api import delta_chunks, delta_differentiated, delta_prefill
from cula_kernels.kda.token_api import beta_ceiling_of
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.autograd import differentiable
from cula_kernels.runtime.backward import Spans, run_backward, spans_of
from cula_kernels.runtime.chunked import ChunkedCall, Gradients
from cula_kernels.runtime.launch import card_of, new_output
from cula_kernels.runtime.parallel import backflow_of, shared_out


def plan_chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    chunk_indices: torch.Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
    batch_invariant: bool = False,
) -> ChunkedCall[GdnChunkRule]:
    """Run Gated DeltaNet over whole sequences, with the arguments of fla's `chunk_gated_delta_rule`.

    q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`, and g and beta are `[B, T, HV]`. Returns the output, and the
    final state in fp32 if `output_final_state`. Anything wrong with the arguments raises `ArgumentError` before a
    launch.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    optional = {"A_log": A_log, "dt_bias": dt_bias, "initial_state": initial_state, "cu_seqlens": cu_seqlens}
    arguments = Arguments("chunk_gated_delta_rule", inputs, optional, {"scale": scale}, GDN_TENSORS)
    call = delta_chunks(
        GdnChunkRule,
        arguments,
        scale=scale,
        lower_bound=None,
        l2norm=use_qk_l2norm_in_kernel,
        gate=use_gate_in_kernel,
        ceiling=beta_ceiling_of(arguments, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        batch_invariant=batch_invariant,
        v_first=state_v_first or transpose_state_layout,
        output_final_state=output_final_state,
    )
    if return_intermediate_states:
        call = call.keeping(arguments, chunk_size, cu_seqlens_cpu)
    return shared_out(arguments, call, cp_context)


def _gradients(call: ChunkedCall[GdnChunkRule], do: torch.Tensor, d_final: torch.Tensor | None) -> Gradients:
    """The gradients of the arguments, from those of the results. `gdn.backward` has the mathematics."""
    q, v, has_gate = call.inputs["q"], call.inputs["v"], call.rule.gate != "ready"
    # A view of one buffer could not be a result of the operator.
    dg, dbeta, *by_rate = (v.new_zeros(v.shape[:3], dtype=torch.float32) for _ in range(2 + has_gate))
    results = {"dq": new_output(q), "dk": new_output(q), "dv": new_output(v), "dg": dg, "dbeta": dbeta}
    blocks = min(spans_of(call, SPAN_CHUNKS) * q.shape[2], max(card_of(v).processors, 1))
    kernels, spans = (GdnSweepKernel, GdnGradientKernel), Spans(SPAN_CHUNKS, SPAN_CHUNKS, blocks)
    d_initial = run_backward(call, kernels, (do, d_final), results, spans, by_rate[0] if has_gate else None)
    found: Gradients = {name[1:]: each for name, each in results.items()}
    if has_gate:
        found |= {"dt_bias": dg.sum((0, 1)), "A_log": by_rate[0].sum((0, 1))}
    return found | {"initial_state": d_initial}


chunk_gated_delta_rule = differentiable(
    "chunk_gated_delta_rule",
    plan_chunk_gated_delta_rule,
    _gradients,
    delta_differentiated,
    backflow=backflow_of(GdnSweepKernel),
)
gdn_prefill = delta_prefill(
    "gdn_prefill",
    GdnChunkRule,
    GDN_TENSORS,
    """`kda_prefill` for Gated DeltaNet: g is `[1, T, HV]`, and dt_bias has HV numbers.""",
)
