"""KDA's torch functions that go token by token: `fused_recurrent_kda`, `kda_decode` and `kda_verify`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cula_kernels.kda.decode import KdaTokenRule
from cula_kernels.kda.gate import gate_kind
from cula_kernels.runtime.arguments import Arguments, Expected
from cula_kernels.runtime.decode import run_decode
from cula_kernels.runtime.operators import compilable, positional_operator
from cula_kernels.runtime.recurrent import Given, TokenCall
from cula_kernels.runtime.sequences import SequenceCall, given_to_sequences, sequence_function
from cula_kernels.runtime.speculative import given_to_verify, run_verify

KDA_TENSORS = {
    "g": Expected("..., HV, K"),
    "beta": Expected("..., HV"),
    "A_log": Expected("HV", any_shape=True),
    "dt_bias": Expected("HV * K", any_shape=True),
}


def beta_ceiling_of(arguments: Arguments, beta_sigmoid: bool, allow_neg_eigval: bool) -> int:
    if allow_neg_eigval and not beta_sigmoid:
        arguments.refuse("allow_neg_eigval doubles the sigmoid of beta; set use_beta_sigmoid_in_kernel too")
    return (2 if allow_neg_eigval else 1) if beta_sigmoid else 0


def delta_call(
    rule: type[KdaTokenRule],
    own: Mapping[str, Expected],
    given: Given,
    flags: tuple[bool, ...],
    g: Any,
    beta: Any,
    A_log: Any,
    dt_bias: Any,
    lower_bound: Any,
) -> TokenCall:
    """The `Describe` of a delta rule with KDA's gate, given its first two arguments."""
    l2norm, has_gate, *of_beta = flags
    if not has_gate:
        A_log = dt_bias = lower_bound = None
    arguments = given.joined(
        own, {"g": g, "beta": beta}, {"A_log": A_log, "dt_bias": dt_bias}, {"lower_bound": lower_bound}
    )
    settings = (gate_kind(has_gate, lower_bound), bool(l2norm), beta_ceiling_of(arguments, *of_beta))
    return TokenCall(arguments, rule(*settings), "A_log", lower_bound or 0.0)


def with_beta_like(beta: Any, own: Mapping[str, Expected]) -> Mapping[str, Expected]:
    """Over whole sequences beta may have a number for each row of the state."""
    return {**own, "beta": Expected("..., HV, V")} if getattr(beta, "ndim", None) == 4 else own


_describe = partial(delta_call, KdaTokenRule, KDA_TENSORS)


def _plan_sequences(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    safe_gate: bool = False,
    cu_seqlens_cpu: torch.Tensor | None = None,
) -> SequenceCall:
    """Run Kimi Delta Attention token by token in fp32, with the arguments of fla's function.

    q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`, g is `[B, T, HV, K]`, and beta is `[B, T, HV]` or
    `[B, T, HV, V]`. Returns the output, and the final state in fp32 if `output_final_state`; as in fla, neither
    carries a gradient. Anything wrong with the arguments raises `ArgumentError` before a launch.
    """
    given = given_to_sequences("fused_recurrent_kda", (q, k, v), initial_state, cu_seqlens, scale)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    own = with_beta_like(beta, KDA_TENSORS)
    call = delta_call(KdaTokenRule, own, given, flags, g, beta, A_log, dt_bias, lower_bound)
    return SequenceCall(call, output_final_state, state_v_first or transpose_state_layout)


fused_recurrent_kda = sequence_function("fused_recurrent_kda", _plan_sequences)


def kda_decode(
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
    gate_activation: str = "sigmoid",
) -> torch.Tensor:
    """Advance N sequences by one KDA token each, updating their states in place.

    Args:
        q: `[N, 1, H, K]`, bf16 or fp16. K is 64, 96 or 128. All tokens may be `[1, N, ...]` instead.
        k: Like `q`.
        v: `[N, 1, HV, V]` in the dtype of `q`. V is 64, 128, 192 or 256, and H divides HV.
        g: `[N, 1, HV, K]`: the log-decay, or the gate's input with `use_gate_in_kernel`.
        beta: `[N, 1, HV]`: beta, or its logit with `use_beta_sigmoid_in_kernel`.
        state: The pool, `[slots, HV, V, K]` in fp32 or bf16. For one stored `[slots, HV, K, V]`, pass its `.mT`.
        indices: `[N]`, int32 or int64: each sequence's slot, none twice. One that is negative or
            past the pool is padding: its output is zero and no state is touched.
        A_log: HV numbers; zero if absent. Read only with `use_gate_in_kernel`.
        dt_bias: HV * K numbers; zero if absent. Read only with `use_gate_in_kernel`.
        scale: Multiplies the output; `K ** -0.5` if absent.
        lower_bound: With `use_gate_in_kernel`, picks the bounded gate over the softplus one.
        use_qk_l2norm_in_kernel: Normalise `q` and `k`.
        use_gate_in_kernel: Compute the log-decay from `g`, `A_log` and `dt_bias`.
        use_beta_sigmoid_in_kernel: Take the sigmoid of `beta`.
        out: Where to write the output; a new tensor if absent.
        allow_neg_eigval: Double the sigmoid of `beta`.
        null_slot: One more index that means padding.
        conv_state: `[slots, C, W - 1]` or `[slots, C, W]`: each channel's latest inputs, oldest first, updated in
            place. With it q, k and v first pass a causal convolution and SiLU. C counts their channels, in that order.
        conv_weight: `[C, W]`, with W from 2 to 8.
        conv_bias: `[C]`; zero if absent.
        output_gate: Shaped like `v`. With it or with `norm_weight`, each head's output passes a gated RMSNorm.
        norm_weight: `[V]` or `[HV * V]`; one if absent.
        norm_eps: Added to the mean square.
        gate_activation: Of `output_gate`: "sigmoid", or "silu", also called "swish".

    Returns:
        The output, in the shape and dtype of `v`.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    layer = (conv_state, conv_weight, conv_bias, output_gate, norm_weight, norm_eps, gate_activation)
    if is_dynamo_compiling():
        first = (q, k, v, g, beta, state, indices, A_log, dt_bias, scale, lower_bound)
        return _decode_operator(*first, *flags[:3], out, flags[3], null_slot, *layer)
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    tensors = (q, k, v, g, beta, state, indices, A_log, dt_bias, out)
    return run_decode("kda_decode", _describe, flags, tensors, scale, lower_bound, null_slot, layer)


_decode_operator = positional_operator(kda_decode, "out", updates_state=True)


@compilable("out", "drafts")
def kda_verify(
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
    """The outputs that `kda_decode` would give for T draft tokens of each sequence, with the pool left alone.

    The arguments that it shares with `kda_decode` mean the same, with tokens `[N, T, ...]` and T from 1 to 16.

    Args:
        drafts: Where to write the second result; a new tensor if absent.
        cu_seqlens: `[N + 1]`. With it the tokens are packed as `[1, tokens, ...]`, and a sequence has up to T.
        max_drafts: T for packed tokens. By default it is that of `drafts` or of `parents`, or else 16.
        parents: `[N, T]`: for each token the earlier one that it follows. Any other number makes it follow the state.

    Returns:
        The output, and the fp32 `drafts`, `[N, T, HV, V + 2 K]`, from which `commit_drafts` advances the states.
    """
    optional, numbers = (out, drafts, cu_seqlens, parents), (scale, null_slot, max_drafts)
    given = given_to_verify("kda_verify", (q, k, v, state, indices), optional, numbers)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return run_verify(_describe(given, flags, g, beta, A_log, dt_bias, lower_bound))
