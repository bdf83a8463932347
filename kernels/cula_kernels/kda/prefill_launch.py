"""`chunk_kda`: fla's interface over the chunked KDA kernel."""

from typing import Any

import torch

from cula_kernels.arguments import NUMERIC, Arguments
from cula_kernels.chunked.autograd import differentiable
from cula_kernels.chunked.launch import Prefill, checked_shape
from cula_kernels.kda.backward.launch import gradients
from cula_kernels.kda.call import beta_ceiling
from cula_kernels.kda.prefill import Kda
from cula_kernels.kda.rule import gate_kind


def plan_chunk_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
) -> Prefill[Kda]:
    """Run Kimi Delta Attention over whole sequences, with the arguments of fla's `chunk_kda`.

    q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`, g is `[B, T, HV, K]` and beta is `[B, T, HV]`. Returns the
    output, and the final state in fp32 if `output_final_state`. Anything wrong with the arguments raises
    `ArgumentError` before a launch.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    inputs, v_first = {"q": q, "k": k, "v": v, "g": g, "beta": beta}, state_v_first or transpose_state_layout
    optional = {"A_log": A_log, "dt_bias": dt_bias, "initial_state": initial_state, "cu_seqlens": cu_seqlens}
    arguments = Arguments("chunk_kda", inputs, optional, {"scale": scale, "lower_bound": lower_bound})
    if return_intermediate_states or cp_context is not None:
        arguments.refuse("return_intermediate_states and cp_context have no kernel here; use fla's chunk_kda")
    ceiling = beta_ceiling(arguments, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel and (safe_gate if lower_bound is None else not lower_bound < 0):
        arguments.refuse(
            f"lower_bound is {lower_bound}, but the bounded gate and safe_gate need a negative one"
        )
    shape = checked_shape(arguments, v_first)
    return Prefill(
        Kda(shape, gate_kind(use_gate_in_kernel, lower_bound), NUMERIC[g.dtype], NUMERIC[beta.dtype]),
        inputs,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=v_first,
        cu_seqlens=cu_seqlens,
        scale=scale,
        gate=lower_bound or 0.0,
        parameters={"rates": A_log, "dt_bias": dt_bias},
        settings={"l2norm": int(bool(use_qk_l2norm_in_kernel)), "beta_ceiling": ceiling},
    )


def _differentiated(arguments: dict[str, Any]) -> list[str]:
    gate = ["A_log", "dt_bias"] if arguments["use_gate_in_kernel"] else []
    return ["q", "k", "v", "g", "beta", "initial_state", *gate]


chunk_kda = differentiable("chunk_kda", plan_chunk_kda, gradients, _differentiated)
