"""Lightning's torch functions: the chunked and the recurrent one, and those on a pool of states."""

from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cula_kernels.chunked.problem import Shape
from cula_kernels.lightning.decode import LightningTokenRule
from cula_kernels.lightning.gate import layer_slope
from cula_kernels.lightning.prefill import LightningChunkRule
from cula_kernels.runtime.arguments import Arguments, Expected
from cula_kernels.runtime.autograd import differentiable
from cula_kernels.runtime.chunked import ChunkedCall, Gradients, checked_shape
from cula_kernels.runtime.launch import OutputAndState
from cula_kernels.runtime.operators import compilable, operator_of
from cula_kernels.runtime.pool_prefill import PoolCall, pool_function
from cula_kernels.runtime.recurrent import TokenCall, run_decode, run_sequences
from cula_kernels.runtime.speculative import run_verify

_OWN = {"g_gamma": Expected("HV", (torch.float32,))}


def plan_chunk_lightning_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    chunk_size: int | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    state_v_first: bool = False,
    g_gamma: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> ChunkedCall[LightningChunkRule]:
    """Run Lightning Attention over whole sequences, with the arguments of fla's function.

    q and k are `[B, T, H, K]`, and v is `[B, T, H, V]`. Head h decays by `exp(-8 h / H * (1 - layer_idx /
    num_layers))` a token, unless `g_gamma` gives each head's log-decay. Returns the output, and the final state in
    fp32 if `output_final_state`. Anything wrong with the arguments raises `ArgumentError` before a launch.
    """
    inputs = {"q": q, "k": k, "v": v}
    optional = {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "g_gamma": g_gamma}
    arguments = Arguments("chunk_lightning_attn", inputs, optional, {"scale": scale}, _OWN)
    _check_layer(arguments, layer_idx, num_layers)
    shape = checked_shape(arguments, state_v_first)
    return ChunkedCall(
        LightningChunkRule(shape),
        inputs,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        scale=scale,
        constant=_slope(arguments, layer_idx, num_layers),
        parameters={"rates": g_gamma},
        batch_invariant=batch_invariant,
    )


def _gradients(
    call: ChunkedCall[LightningChunkRule], do: torch.Tensor, d_final: torch.Tensor | None
) -> Gradients:
    """dq is `scale * S^T do`, dk is `dS^T v` and dv is `dS k`. Each is the forward with its tensors in other roles."""
    q, k, v = (call.inputs[name] for name in "qkv")

    def run(
        reads: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *, reverse: bool, transposed: bool
    ) -> OutputAndState:
        return replace(
            call,
            rule=LightningChunkRule(Shape(keys.shape[3], values.shape[3], call.rule.shape.dtype)),
            inputs={"q": reads, "k": keys, "v": values},
            initial_state=d_final if reverse else call.initial_state,
            output_final_state=not transposed and call.initial_state is not None,
            state_v_first=bool(call.state_v_first) != transposed,
            scale=call.output_scale,
            settings={"reverse": int(reverse)},
        ).run()

    dq, _ = run(do, v, k, reverse=False, transposed=True)
    dk, _ = run(v, do, q, reverse=True, transposed=True)
    dv, d_initial = run(k, q, do, reverse=True, transposed=False)
    return {"q": dq, "k": dk, "v": dv, "initial_state": d_initial}


chunk_lightning_attn = differentiable(
    "chunk_lightning_attn",
    plan_chunk_lightning_attn,
    _gradients,
    lambda _: ["q", "k", "v", "initial_state"],
    constants=["g_gamma"],
)


def _plan_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g_gamma: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    *,
    has_state: torch.Tensor | None = None,
    checkpoint_offsets: torch.Tensor | None = None,
    checkpoint_indices: torch.Tensor | None = None,
    scale: float | None = None,
    null_slot: int | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
) -> PoolCall:
    """Run packed sequences of any lengths through Lightning Attention, updating their states in place.

    `g_gamma` is each value head's log-decay, `[HV]` in fp32. The other arguments, the result and the errors are
    those of `kda_prefill`.
    """
    inputs = {"q": q, "k": k, "v": v}
    required = {**inputs, "g_gamma": g_gamma, "cu_seqlens": cu_seqlens}
    arguments = Arguments("lightning_prefill", required, {"out": out}, {"scale": scale}, _OWN)
    call = ChunkedCall(
        LightningChunkRule(checked_shape(arguments, state_v_first=True)),
        inputs,
        initial_state=None,
        output_final_state=False,
        state_v_first=True,
        cu_seqlens=cu_seqlens,
        scale=scale,
        constant=0.0,
        parameters={"rates": g_gamma},
        batch_invariant=batch_invariant,
    )
    return PoolCall.checked(
        arguments, call, state, indices, has_state, checkpoint_offsets, checkpoint_indices, null_slot
    )


lightning_prefill = pool_function("lightning_prefill", _plan_prefill)


@compilable("out", "final_state", detaches=False)
def fused_recurrent_lightning_attn(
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
) -> OutputAndState:
    """Run Lightning Attention token by token in fp32, forward only, with the arguments of fla's function.

    The tensors, the decay and the results are those of `chunk_lightning_attn`. With `reverse`, each sequence
    runs from its last token to its first.
    """
    optional = {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "g_gamma": g_gamma, "out": out}
    arguments = Arguments(
        "fused_recurrent_lightning_attn", {"q": q, "k": k, "v": v}, optional, {"scale": scale}, _OWN
    )
    _check_layer(arguments, layer_idx, num_layers)
    arguments.refuse_gradients()
    arguments.check_sequences(state_v_first)
    call = TokenCall(
        arguments, LightningTokenRule(), scale, g_gamma, _slope(arguments, layer_idx, num_layers)
    )
    return run_sequences(call, output_final_state=output_final_state, v_first=state_v_first, reverse=reverse)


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
) -> torch.Tensor:
    """Advance N sequences by one Lightning Attention token each, updating their states in place.

    `g_gamma` is each value head's log-decay, `[HV]` in fp32. The other arguments, the result and the errors are
    those of `kda_decode`.
    """
    if is_dynamo_compiling():
        return _decode_operator(q, k, v, g_gamma, state, indices, scale=scale, out=out)
    return run_decode(
        _decode_call, None, q, k, v, None, None, state, indices, g_gamma, None, out, scale, None
    )


_decode_operator = operator_of(lightning_decode, "out", updates_state=True)


def _decode_call(_: None, *values: Any) -> TokenCall:
    q, k, v, _g, _beta, state, indices, g_gamma, _dt_bias, out, scale, _constant = values
    tensors = {"q": q, "k": k, "v": v, "g_gamma": g_gamma, "state": state, "indices": indices}
    arguments = Arguments("lightning_decode", tensors, {"out": out}, {"scale": scale}, _OWN)
    return TokenCall(arguments, LightningTokenRule(), scale, g_gamma)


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
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs that `lightning_decode` would give for T draft tokens of each sequence, with the pool left alone.

    The arguments are those of `lightning_decode`, with tokens `[N, T, ...]` and T from 1 to 8. Returns the
    output, and the fp32 `drafts`, `[N, T, HV, V + 2 K]`, from which `commit_drafts` advances the states.
    """
    tensors = {"q": q, "k": k, "v": v, "g_gamma": g_gamma, "state": state, "indices": indices}
    arguments = Arguments("lightning_verify", tensors, {"out": out, "drafts": drafts}, {"scale": scale}, _OWN)
    return run_verify(TokenCall(arguments, LightningTokenRule(), scale, g_gamma))


def _check_layer(arguments: Arguments, layer_idx: int, num_layers: int) -> None:
    if not (
        isinstance(layer_idx, Real) and isinstance(num_layers, Real) and 0 <= layer_idx <= num_layers > 0
    ):
        arguments.refuse(
            f"layer {layer_idx!r} of {num_layers!r} has no decay; pass 0 <= layer_idx <= num_layers"
        )
    q, v = arguments.tensors["q"], arguments.tensors["v"]
    if q.ndim == v.ndim == 4 and q.shape[2] != v.shape[2]:
        arguments.refuse(f"q has {q.shape[2]} heads and v has {v.shape[2]}; give them the same number")


def _slope(arguments: Arguments, layer_idx: int, num_layers: int) -> float:
    """0 where `g_gamma` gives the decay."""
    return (
        0.0
        if "g_gamma" in arguments.tensors
        else layer_slope(layer_idx, num_layers, arguments.tensors["q"].shape[2])
    )
