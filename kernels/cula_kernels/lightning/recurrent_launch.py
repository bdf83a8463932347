"""`fused_recurrent_lightning_attn`: fla's interface over the recurrent kernel."""

import torch

from cula_kernels.arguments import Arguments
from cula_kernels.checks import check_sequences
from cula_kernels.lightning.layers import checked_slope
from cula_kernels.lightning.rule import LightningRule
from cula_kernels.operators import compilable
from cula_kernels.recurrent.call import Call
from cula_kernels.recurrent.launch import scan
from cula_kernels.results import Result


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
) -> Result:
    """Run Lightning Attention token by token in fp32, forward only, with the arguments of fla's function.

    The tensors, the decay and the results are those of `chunk_lightning_attn`. With `reverse`, each sequence
    runs from its last token to its first.
    """
    optional = {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "g_gamma": g_gamma, "out": out}
    arguments = Arguments(
        "fused_recurrent_lightning_attn", {"q": q, "k": k, "v": v}, optional, {"scale": scale}
    )
    slope = checked_slope(arguments, layer_idx, num_layers)
    arguments.refuse_gradients()
    check_sequences(arguments, state_v_first)
    call = Call(arguments, LightningRule(), scale, slope / q.shape[2])
    return scan(call, output_final_state=output_final_state, v_first=state_v_first, reverse=reverse)
