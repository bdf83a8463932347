"""The libraries that run whole sequences. From a case and its arguments, each makes a call that gives the output.

One that is not installed, or has no kernel for the case, skips.
"""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import cula_kernels
from bench.sequences import LOWER_BOUND, SIZE


def cula(case, call):
    function = cula_kernels.chunk_kda if case.family == "KDA" else cula_kernels.chunk_lightning_attn
    return lambda: function(**call, state_v_first=True)[0]


def cula_saving(case, call):
    return cula(case, call | {"disable_recompute": True})


def fla(case, call):
    ops = pytest.importorskip("fla.ops")
    function = ops.chunk_kda if case.family == "KDA" else ops.chunk_lightning_attn
    return lambda: function(**call)[0]


def flashkda(case, call):
    """vLLM's build of it, which needs nothing else of vLLM."""
    if (case.family, case.gate) != ("KDA", "bounded") or not (package := find_spec("vllm")):
        pytest.skip("needs vllm, and KDA with the bounded gate")
    torch.ops.load_library(Path(next(iter(package.submodule_search_locations)), "_flashkda_C.abi3.so"))
    library, o, sequences = torch.ops._flashkda_C, torch.empty_like(call["v"]), len(case.lengths)
    scratch = o.new_empty(library.get_workspace_size(o.shape[1], case.heads, sequences), dtype=torch.uint8)
    initial, final = torch.zeros(2, sequences, case.heads, SIZE, SIZE, device="cuda")
    tokens, gate = _tokens(call), (call["A_log"], call["dt_bias"].view(-1, SIZE), LOWER_BOUND)

    def run():
        states = {"initial_state": initial, "final_state": final}
        library.fwd(*tokens, SIZE**-0.5, o, scratch, *gate, cu_seqlens=call["cu_seqlens"], **states)
        return o

    return run


def cudnn(case, call):
    if case.family != "KDA" or case.gate == "softplus":
        pytest.skip("needs KDA with the bounded gate")
    function = pytest.importorskip("cudnn.linear_attention.ops").kimi_delta_attention
    options = {"plan_name": "kda_hopper_cuda", "output_final_state": call["output_final_state"]}
    if case.gate == "bounded":
        options |= dict.fromkeys(("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "safe_gate"), True)
        options |= {"gate_lower_bound": LOWER_BOUND, "a_log": call["A_log"]}
        options["dt_bias"] = call["dt_bias"].view(-1, SIZE)
    return lambda: function(*(x.squeeze(0) for x in _tokens(call)), call["cu_seqlens"], **options)[0][None]


def _tokens(call):
    return [call[name] for name in ("q", "k", "v", "g", "beta")]
