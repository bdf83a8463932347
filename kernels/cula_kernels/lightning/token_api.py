"""Lightning's torch functions that go token by token: the recurrent one, `lightning_decode` and `lightning_verify`."""

from numbers import Real
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cula_kernels.lightning.decode import LightningTokenRule
from cula_kernels.lightning.gate import layer_slope
from cula_kernels.runtime.arguments import Arguments, Expected
from cula_kernels.runtime.decode import run_decode
from cula_kernels.runtime.operators import compilable, positional_operator
from cula_kernels.runtime.recurrent import Given, TokenCall
from cula_kernels.runtime.sequences import SequenceCall, given_to_sequences, sequence_function
from cula_kernels.runtime.speculative import given_to_verify, run_verify

LIGHTNING_TENSORS = {"g_gamma": Expected("HV", (torch.float32,), any_shape=True)}


def _plan_sequences(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    state_v_first: bool = False,
    g_gamma: torch.Tensor | None = None,
) -> SequenceCall:
    """Run Lightning Attention token by token in fp32, forward only, with the arguments of fla's function.

    The tensors, the decay and the results are those of `chunk_lightning_attn`. With `reverse`, each sequence
    runs from its last token to its first.
    """
    given = given_to_sequences("fused_recurrent_lightning_attn", (q, k, v), initial_state, cu_seqlens, scale)
    arguments = given.joined(LIGHTNING_TENSORS, {}, {"g_gamma": g_gamma, "out": out})
    check_layer(arguments, layer_idx, num_layers)
    arguments.refuse_gradients()
    slope = slope_of(arguments, layer_idx, num_layers) if q.ndim == 4 and q.shape[2] else 0.0
    call = TokenCall(arguments, LightningTokenRule(), "g_gamma", slope)
    return SequenceCall(call, output_final_state, state_v_first, reverse)


fused_recurrent_lightning_attn = sequence_function(
    "fused_recurrent_lightning_attn", _plan_sequences, detaches=False
)


def lightning_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g_gamma: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    null_slot: int | None = None,
    conv_state: torch.Tensor | None = None,
    conv_weight: torch.Tensor | None = None,
    conv_bias: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "sigmoid",
) -> torch.Tensor:
    """Advance N sequences by one Lightning Attention token each, updating their states in place.

    `g_gamma` is each value head's log-decay, HV numbers in fp32. The other arguments, the result and the errors are
    those of `kda_decode`.
    """
    layer = (conv_state, conv_weight, conv_bias, output_gate, norm_weight, norm_eps, gate_activation)
    if is_dynamo_compiling():
        return _decode_operator(q, k, v, g_gamma, state, indices, scale, out, null_slot, *layer)
    tensors = (q, k, v, None, None, state, indices, g_gamma, None, out)
    return run_decode("lightning_decode", _describe, None, tensors, scale, None, null_slot, layer)


_decode_operator = positional_operator(lightning_decode, "out", updates_state=True)


@compilable("out", "drafts")
def lightning_verify(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g_gamma: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    drafts: torch.Tensor | None = None,
    null_slot: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    max_drafts: int | None = None,
    parents: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`kda_verify` for Lightning Attention, with the `g_gamma` of `lightning_decode`."""
    optional, numbers = (out, drafts, cu_seqlens, parents), (scale, null_slot, max_drafts)
    given = given_to_verify("lightning_verify", (q, k, v, state, indices), optional, numbers)
    return run_verify(_describe(given, None, None, None, g_gamma))


def _describe(given: Given, _flags: None, _g: None, _beta: None, g_gamma: Any, *_: None) -> TokenCall:
    return TokenCall(given.joined(LIGHTNING_TENSORS, {"g_gamma": g_gamma}), LightningTokenRule(), "g_gamma")


def check_layer(arguments: Arguments, layer_idx: int, num_layers: int) -> None:
    if not (
        isinstance(layer_idx, Real) and isinstance(num_layers, Real) and 0 <= layer_idx <= num_layers > 0
    ):
        arguments.refuse(
            f"layer {layer_idx!r} of {num_layers!r} has no decay; pass 0 <= layer_idx <= num_layers"
        )
    q, v = arguments.tensors["q"], arguments.tensors["v"]
    if q.ndim == v.ndim == 4 and q.shape[2] != v.shape[2]:
        arguments.refuse(f"q has {q.shape[2]} heads and v has {v.shape[2]}; give them the same number")


def slope_of(arguments: Arguments, layer_idx: int, num_layers: int) -> float:
    """0 where `g_gamma` gives the decay."""
    return (
        0.0
        if "g_gamma" in arguments.tensors
        else layer_slope(layer_idx, num_layers, arguments.tensors["q"].shape[2])
    )
