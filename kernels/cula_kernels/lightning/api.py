"""Lightning's torch functions that go in chunks. `token_api` has those that go token by token."""

from dataclasses import replace
from typing import Any

import torch

from cula_kernels.chunked.problem import Shape
from cula_kernels.lightning.prefill import LightningChunkRule
from cula_kernels.lightning.token_api import LIGHTNING_TENSORS, check_layer, slope_of
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.autograd import differentiable
from cula_kernels.runtime.chunked import ChunkedCall, Gradients, checked_shape
from cula_kernels.runtime.launch import OutputAndState
from cula_kernels.runtime.parallel import shared_out
from cula_kernels.runtime.pool_prefill import PoolCall, pool_function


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
    cp_context: Any = None,
) -> ChunkedCall[LightningChunkRule]:
    """Run Lightning Attention over whole sequences, with the arguments of fla's function.

    q and k are `[B, T, H, K]`, and v is `[B, T, H, V]`. Head h decays by `exp(-8 h / H * (1 - layer_idx /
    num_layers))` a token, unless `g_gamma` gives each head's log-decay. Returns the output, and the final state in
    fp32 if `output_final_state`. Anything wrong with the arguments raises `ArgumentError` before a launch.
    """
    inputs = {"q": q, "k": k, "v": v}
    optional = {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "g_gamma": g_gamma}
    arguments = Arguments("chunk_lightning_attn", inputs, optional, {"scale": scale}, LIGHTNING_TENSORS)
    check_layer(arguments, layer_idx, num_layers)
    shape = checked_shape(arguments, state_v_first)
    call = ChunkedCall(
        LightningChunkRule(shape),
        inputs,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        scale=scale,
        constant=slope_of(arguments, layer_idx, num_layers),
        parameters={"rates": g_gamma},
        batch_invariant=batch_invariant,
    )
    return shared_out(arguments, call, cp_context)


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


def _backflow(call: ChunkedCall[Any], do: torch.Tensor) -> ChunkedCall[Any]:
    return replace(call, inputs={"q": call.inputs["k"], "k": call.inputs["q"], "v": do})


chunk_lightning_attn = differentiable(
    "chunk_lightning_attn",
    plan_chunk_lightning_attn,
    _gradients,
    lambda _: ["q", "k", "v", "initial_state"],
    constants=["g_gamma"],
    backflow=_backflow,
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
    arguments = Arguments("lightning_prefill", required, {"out": out}, {"scale": scale}, LIGHTNING_TENSORS)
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
