"""Gated DeltaNet's torch functions that go token by token: the recurrent one, `gdn_decode` and `gdn_verify`."""

from functools import partial

import torch
from torch.compiler import is_dynamo_compiling

from cula_core.errors import ArgumentError
from cula_kernels.gdn.decode import GdnTokenRule
from cula_kernels.kda.decode import KdaTokenRule
from cula_kernels.kda.token_api import KDA_TENSORS, delta_call, with_beta_like
from cula_kernels.runtime.arguments import Expected
from cula_kernels.runtime.decode import run_decode
from cula_kernels.runtime.operators import compilable, positional_operator
from cula_kernels.runtime.sequences import SequenceCall, given_to_sequences, sequence_function
from cula_kernels.runtime.speculative import given_to_verify, run_verify

GDN_TENSORS = KDA_TENSORS | {"g": Expected("..., HV"), "dt_bias": Expected("HV", any_shape=True)}

_describe = partial(delta_call, GdnTokenRule, GDN_TENSORS)


def _plan_sequences(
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
) -> SequenceCall:
    """Run Gated DeltaNet token by token in fp32, forward only, with the arguments of fla's function.

    g is `[B, T, HV]`, and dt_bias has HV numbers. An absent g is no decay, and an absent beta is one. `gk`, a log-decay
    for each channel, may stand in place of g. The rest is as in `fused_recurrent_kda`.
    """
    name = "fused_recurrent_gated_delta_rule"
    if gv is not None or (gk is not None and g is not None):
        raise ArgumentError(
            f"{name}: gv, and gk beside g, have no kernel; pass g or gk alone, or use fla's function"
        )
    if use_gate_in_kernel and g is None:
        raise ArgumentError(f"{name}: use_gate_in_kernel computes the log-decay from g; pass g")
    if isinstance(v, torch.Tensor):
        g = v.new_zeros(()).expand(v.shape[:3]) if g is None and gk is None else g
        beta = v.new_ones(()).expand(v.shape[:3]) if beta is None else beta
    rule, own, gate = (GdnTokenRule, GDN_TENSORS, g) if gk is None else (KdaTokenRule, KDA_TENSORS, gk)
    given = given_to_sequences(name, (q, k, v), initial_state, cu_seqlens, scale)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = delta_call(rule, with_beta_like(beta, own), given, flags, gate, beta, A_log, dt_bias, None)
    return SequenceCall(call, output_final_state, state_v_first or transpose_state_layout)


fused_recurrent_gated_delta_rule = sequence_function("fused_recurrent_gated_delta_rule", _plan_sequences)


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
) -> torch.Tensor:
    """Advance N sequences by one Gated DeltaNet token each, updating their states in place.

    g is `[N, 1, HV]`, and dt_bias has HV numbers. The other arguments, the result and the errors are those of
    `kda_decode`.
    """
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    layer = (conv_state, conv_weight, conv_bias, output_gate, norm_weight, norm_eps, gate_activation)
    if is_dynamo_compiling():
        first = (q, k, v, g, beta, state, indices, A_log, dt_bias, scale, lower_bound)
        return _decode_operator(*first, *flags[:3], out, flags[3], null_slot, *layer)
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    tensors = (q, k, v, g, beta, state, indices, A_log, dt_bias, out)
    return run_decode("gdn_decode", _describe, flags, tensors, scale, lower_bound, null_slot, layer)


_decode_operator = positional_operator(gdn_decode, "out", updates_state=True)


@compilable("out", "drafts")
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
) -> tuple[torch.Tensor, torch.Tensor]:
    """`kda_verify` for Gated DeltaNet: g is `[N, T, HV]`, and dt_bias has HV numbers."""
    optional, numbers = (out, drafts, cu_seqlens, parents), (scale, null_slot, max_drafts)
    given = given_to_verify("gdn_verify", (q, k, v, state, indices), optional, numbers)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return run_verify(_describe(given, flags, g, beta, A_log, dt_bias, lower_bound))
