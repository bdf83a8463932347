"""Kernels of vLLM, SGLang and cuDNN's frontend, as TARGETs. None needs the rest of its library's dependencies."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import torch

_GDN = "vllm.model_executor.layers.mamba.ops.gdn_chunk_cutedsl"
_KDA = "sglang.kernels.ops.attention.linear.kda_blackwell"


def _compile(package, module):
    """Compile the one kernel class of a module, for 16 heads of 128, without running its packages' own code."""
    parts = package.split(".")
    for name in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
        sys.modules[name] = module_from_spec(find_spec(name))
    found = vars(import_module(f"{package}.{module}")).items()
    (kernel,) = [value for name, value in found if name.startswith("Sm100") and name.endswith("Kernel")]
    kernel.compile(16, 16, 128, 128)


def vllm_solve():
    _compile(_GDN, "kernel_kkt_inv_uw")


def vllm_states():
    _compile(_GDN, "kernel_h")


def vllm_outputs():
    _compile(_GDN, "kernel_o")


def sglang_solve():
    _compile(_KDA, "kernel_kkt_inv_uw")


def sglang_states():
    _compile(_KDA, "kernel_h")


def sglang_outputs():
    _compile(_KDA, "kernel_o")


def _mxfp8(size=256):
    """Two square matrices, and their scales in the tiles that the tensor core reads."""
    matrix = torch.ones(1, size, size).to(torch.float8_e4m3fn).cuda().permute(1, 2, 0)
    tiles = torch.full((1, size // 128, size // 128, 32, 4, 4), 127, dtype=torch.uint8)
    scales = tiles.view(torch.float8_e8m0fnu).cuda().permute(3, 4, 1, 5, 2, 0)
    return matrix, matrix, scales, scales


def cudnn_amax():
    from cudnn import gemm_amax_wrapper_sm100

    gemm_amax_wrapper_sm100(*_mxfp8())


def cudnn_srelu():
    from cudnn import gemm_srelu_wrapper_sm100

    gemm_srelu_wrapper_sm100(*_mxfp8(), torch.ones(256, 1, 1, device="cuda"), sf_vec_size=32)


def cudnn_swiglu():
    from cudnn import gemm_swiglu_wrapper_sm100

    a, b, scale_a, scale_b = _mxfp8()
    gemm_swiglu_wrapper_sm100(
        a, b, sfa_tensor=scale_a, sfb_tensor=scale_b, sf_vec_size=32, ab12_dtype=torch.bfloat16
    )
