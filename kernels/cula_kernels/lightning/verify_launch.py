"""`lightning_verify`: decode's interface over the verify kernel."""

import torch

from cula_kernels.arguments import Arguments
from cula_kernels.lightning.rule import LightningRule
from cula_kernels.operators import compilable
from cula_kernels.recurrent.call import Call
from cula_kernels.speculative.launch import verify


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
    arguments = Arguments("lightning_verify", tensors, {"out": out, "drafts": drafts}, {"scale": scale})
    return verify(Call(arguments, LightningRule(), scale, 0.0))
