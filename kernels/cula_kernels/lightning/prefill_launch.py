"""`chunk_lightning_attn`: fla's interface over the chunked Lightning kernel."""

import torch

from cula_kernels.arguments import Arguments
from cula_kernels.chunked.autograd import differentiable
from cula_kernels.chunked.launch import Prefill, checked_shape
from cula_kernels.lightning.backward import gradients
from cula_kernels.lightning.layers import checked_slope
from cula_kernels.lightning.prefill import Lightning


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
) -> Prefill[Lightning]:
    """Run Lightning Attention over whole sequences, with the arguments of fla's function.

    q and k are `[B, T, H, K]`, and v is `[B, T, H, V]`. Head h decays by `exp(-8 h / H * (1 - layer_idx /
    num_layers))` a token, unless `g_gamma` gives each head's log-decay. Returns the output, and the final state in
    fp32 if `output_final_state`. Anything wrong with the arguments raises `ArgumentError` before a launch.
    """
    inputs = {"q": q, "k": k, "v": v}
    optional = {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "g_gamma": g_gamma}
    arguments = Arguments("chunk_lightning_attn", inputs, optional, {"scale": scale})
    slope = checked_slope(arguments, layer_idx, num_layers)
    shape = checked_shape(arguments, state_v_first)
    return Prefill(
        Lightning(shape),
        inputs,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        scale=scale,
        gate=slope / q.shape[2],
        parameters={"rates": g_gamma},
    )


chunk_lightning_attn = differentiable(
    "chunk_lightning_attn", plan_chunk_lightning_attn, gradients, lambda _: ["q", "k", "v", "initial_state"]
)
