"""`fused_recurrent_kda`: fla's interface over the recurrent kernel."""

import torch

from cula_kernels.checks import check_sequences
from cula_kernels.kda.call import kda_call
from cula_kernels.operators import compilable
from cula_kernels.recurrent.launch import scan
from cula_kernels.results import Result


@compilable("out", "final_state")
def fused_recurrent_kda(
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
) -> Result:
    """Run Kimi Delta Attention token by token in fp32, with the arguments of fla's function.

    q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`, g is `[B, T, HV, K]`, and beta is `[B, T, HV]` or
    `[B, T, HV, V]`. Returns the output, and the final state in fp32 if `output_final_state`; as in fla, neither
    carries a gradient. Anything wrong with the arguments raises `ArgumentError` before a launch.
    """
    call = kda_call(
        "fused_recurrent_kda",
        {"q": q, "k": k, "v": v, "g": g, "beta": beta},
        {"initial_state": initial_state, "cu_seqlens": cu_seqlens},
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        lower_bound=lower_bound,
        l2norm=use_qk_l2norm_in_kernel,
        gate=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
    )
    v_first = state_v_first or transpose_state_layout
    check_sequences(call.arguments, v_first, beta_per_row=beta.ndim == 4)
    return scan(call, output_final_state=output_final_state, v_first=v_first)
