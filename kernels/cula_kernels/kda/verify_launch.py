"""`kda_verify`: decode's interface over the verify kernel."""

import torch

from cula_kernels.kda.call import kda_call
from cula_kernels.operators import compilable
from cula_kernels.speculative.launch import verify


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
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs that `kda_decode` would give for T draft tokens of each sequence, with the pool left alone.

    The arguments are those of `kda_decode`, with tokens `[N, T, ...]` and T from 1 to 8. Returns the output, and
    the fp32 `drafts`, `[N, T, HV, V + 2 K]`, from which `commit_drafts` advances the states.
    """
    call = kda_call(
        "kda_verify",
        {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state, "indices": indices},
        {"out": out, "drafts": drafts},
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        lower_bound=lower_bound,
        l2norm=use_qk_l2norm_in_kernel,
        gate=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
    )
    return verify(call)
