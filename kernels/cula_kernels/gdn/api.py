"""Gated DeltaNet's torch functions. They are prepared as KDA's are, with other rules and a gate for each head."""

from dataclasses import dataclass, replace
from typing import Any, Final

import torch

from cula_core.errors import ArgumentError
from cula_kernels.gdn.backward.kernel import GdnGradientKernel, GdnSweepKernel
from cula_kernels.gdn.backward.memory import SPAN_CHUNKS
from cula_kernels.gdn.decode import GdnTokenRule
from cula_kernels.gdn.prefill import GdnChunkRule
from cula_kernels.kda.delta_api import DELTA_DIFFERENTIATED, KDA, DeltaRule
from cula_kernels.runtime.arguments import Arguments, Expected
from cula_kernels.runtime.backward import BothWaysLaunches, Buffer, Differentiate, Spans, spans_of
from cula_kernels.runtime.chunked import Batch, ChunkedCall
from cula_kernels.runtime.chunked_entry import ChunkedEntry, ChunkedResults
from cula_kernels.runtime.decode import DECODE
from cula_kernels.runtime.entry import Entry
from cula_kernels.runtime.launch import OutputAndState, Tensors
from cula_kernels.runtime.parallel import backflow_of
from cula_kernels.runtime.prefill import PREFILL
from cula_kernels.runtime.sequences import SEQUENCES, SequenceCall
from cula_kernels.runtime.speculative import VerifyEntry
from cula_kernels.runtime.terms import GateSumming
from cula_kernels.runtime.verify_states import VERIFY_STATES


def chunk_gated_delta_rule(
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
    conv_weight: torch.Tensor | None = None,
    conv_bias: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "silu",
) -> ChunkedResults:
    """Run Gated DeltaNet over whole sequences, with the arguments of fla's function. It is differentiable.

    g is `[B, T, HV]`, dt_bias has HV numbers, and the gate in the kernel is the softplus one. `chunk_indices` is
    accepted, and not needed. The other arguments, the results and the errors are those of `chunk_kda`.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    return _CHUNKS.call(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, cu_seqlens, cu_seqlens_cpu,
        chunk_indices, cp_context, return_intermediate_states, disable_recompute, use_graph, max_num_seqs,
        use_gate_in_kernel, A_log, dt_bias, chunk_size, transpose_state_layout, batch_invariant, conv_weight,
        conv_bias, output_gate, norm_weight, norm_eps, gate_activation,
    )  # fmt: skip


def fused_recurrent_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor | None = None,
    gk: torch.Tensor | None = None,
    gv: torch.Tensor | None = None,
    beta: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> OutputAndState:
    """Run Gated DeltaNet token by token in fp32, forward only, with the arguments of fla's function.

    g is `[B, T, HV]`, and dt_bias has HV numbers. An absent g is no decay, and an absent beta is one. `gk`, a log-decay
    for each channel, may stand in place of g. The rest is as in `fused_recurrent_kda`.
    """
    if use_gate_in_kernel and g is None:
        raise ArgumentError(f"{_SEQUENCES.name}: use_gate_in_kernel computes the log-decay from g; pass g")
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    if isinstance(v, torch.Tensor):
        g = v.new_zeros(()).expand(v.shape[:3]) if g is None and gk is None else g
        beta = v.new_ones(()).expand(v.shape[:3]) if beta is None else beta
    return _SEQUENCES.call(
        q, k, v, g, gk, gv, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first,
        cu_seqlens, transpose_state_layout,
    )  # fmt: skip


def gdn_prefill(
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
    journal: torch.Tensor | None = None,
    checkpoint_states: torch.Tensor | None = None,
    conv_state: torch.Tensor | None = None,
    conv_weight: torch.Tensor | None = None,
    conv_bias: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "silu",
) -> torch.Tensor:
    """`kda_prefill` for Gated DeltaNet: g is `[1, T, HV]`, and dt_bias has HV numbers."""
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _PREFILL.call(
        q, k, v, g, beta, state, indices, cu_seqlens, has_state, checkpoint_offsets, checkpoint_indices,
        A_log, dt_bias, scale, lower_bound, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, null_slot, batch_invariant, out, journal,
        checkpoint_states, conv_state, conv_weight, conv_bias, output_gate, norm_weight, norm_eps,
        gate_activation,
    )  # fmt: skip


def gdn_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    out: torch.Tensor | None = None,
    allow_neg_eigval: bool = False,
    null_slot: int | None = None,
    conv_state: torch.Tensor | None = None,
    conv_weight: torch.Tensor | None = None,
    conv_bias: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "silu",
    journal: torch.Tensor | None = None,
    has_journal: torch.Tensor | None = None,
    flush: torch.Tensor | None = None,
) -> torch.Tensor:
    """Advance N sequences by one Gated DeltaNet token each, updating their states in place.

    g is `[N, 1, HV]`, and dt_bias has HV numbers. The other arguments, the result and the errors are those of
    `kda_decode`.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _DECODE.call(
        q, k, v, g, beta, state, indices, A_log, dt_bias, scale, lower_bound, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, out, allow_neg_eigval, null_slot, conv_state,
        conv_weight, conv_bias, output_gate, norm_weight, norm_eps, gate_activation, journal, has_journal,
        flush,
    )  # fmt: skip


def gdn_verify(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    out: torch.Tensor | None = None,
    drafts: torch.Tensor | None = None,
    allow_neg_eigval: bool = False,
    null_slot: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    max_drafts: int | None = None,
    parents: torch.Tensor | None = None,
    journal: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`kda_verify` for Gated DeltaNet: g is `[N, T, HV]`, and dt_bias has HV numbers."""
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _VERIFY.call(
        q, k, v, g, beta, state, indices, A_log, dt_bias, scale, lower_bound, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, out, drafts, allow_neg_eigval, null_slot, cu_seqlens,
        max_drafts, parents, journal,
    )  # fmt: skip


def gdn_verify_states(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    out: torch.Tensor | None = None,
    allow_neg_eigval: bool = False,
    null_slot: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    parents: torch.Tensor | None = None,
    accepted: torch.Tensor | None = None,
    token_states: torch.Tensor | None = None,
    token_indices: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "silu",
) -> torch.Tensor:
    """`kda_verify_states` for Gated DeltaNet: g is `[N, T, HV]`, and dt_bias has HV numbers."""
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _VERIFY_STATES.call(
        q, k, v, g, beta, state, indices, A_log, dt_bias, scale, lower_bound, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, out, allow_neg_eigval, null_slot, cu_seqlens, parents,
        accepted, token_states, token_indices, output_gate, norm_weight, norm_eps, gate_activation,
    )  # fmt: skip


def _prepare_sequences(arguments: Arguments) -> SequenceCall:
    """With a log-decay for each channel, the recurrence is KDA."""
    g, gk, gv = (arguments.given[name] for name in ("g", "gk", "gv"))
    if gv is not None or (gk is not None and g is not None):
        arguments.refuse("gv, and gk beside g, have no kernel; pass g or gk alone, or use fla's function")
    return (_GDN if gk is None else _BY_CHANNEL).sequences(arguments)


@dataclass(frozen=True)
class _Gradients:
    """`gdn.backward` has the mathematics. The gate's parameters get a term from each span."""

    call: ChunkedCall[GdnChunkRule]

    def fill(self, tensors: Tensors) -> Differentiate:
        q, v, is_packed = tensors["q"], tensors["v"], "cu_seqlens" in tensors
        results = {f"d{role}": Buffer(tensors[role].shape, tensors[role].dtype) for role in "qkv"} | {
            f"d{role}": Buffer(v.shape[:3], tensors[role].dtype, is_zeroed=is_packed)
            for role in ("g", "beta")
        }
        count = spans_of(Batch.of(tensors), SPAN_CHUNKS)
        if summing := GateSumming.of(self.call):
            results["gate_sums"] = Buffer((count, 2, v.shape[2]), torch.float32, is_zeroed=is_packed)
        blocks = min(count * q.shape[2], max(self.call.card.processors, 1))
        kernels, spans = (GdnSweepKernel, GdnGradientKernel), Spans(SPAN_CHUNKS, SPAN_CHUNKS, blocks)
        launches = BothWaysLaunches(self.call, kernels, tensors, results, spans)

        def differentiate(tensors: Tensors) -> Tensors:
            found = launches.launch(tensors)
            if summing:
                found |= summing.gradients(*found.pop("gate_sums").chunk(2, 1))
            return found

        return differentiate


_GDN: Final = DeltaRule(
    GdnTokenRule,
    GdnChunkRule,
    {**KDA.tensors, "g": Expected("..., HV"), "dt_bias": Expected("HV", any_shape=True)},
)
_BY_CHANNEL: Final = replace(KDA, tensors={**KDA.tensors, "gk": Expected("..., HV, K", role="g")})
_CHUNKS: Final = ChunkedEntry(
    chunk_gated_delta_rule, _GDN.chunks, _Gradients, backflow_of(GdnSweepKernel), DELTA_DIFFERENTIATED
)
_SEQUENCES: Final = Entry(fused_recurrent_gated_delta_rule, SEQUENCES, _prepare_sequences)
_PREFILL: Final = Entry(gdn_prefill, PREFILL, _GDN.prefill)
_DECODE: Final = Entry(gdn_decode, DECODE, _GDN.decode)
_VERIFY: Final = VerifyEntry(gdn_verify, _GDN.verify)
_VERIFY_STATES: Final = Entry(gdn_verify_states, VERIFY_STATES, _GDN.verify_states)
