"""Real kernels of other libraries, as TARGETs. Each returns its results, so that a GPU can compare them."""

import hashlib
import sys
from unittest.mock import patch

import torch

from cula_core.dsl import trace


def _random(*shape, dtype=torch.bfloat16, **keywords):
    return torch.randn(*shape, device="cuda", dtype=dtype, **keywords)


def attention():
    from flash_attn.cute import flash_attn_func

    return flash_attn_func(*(_random(2, 512, 8, 128) for _ in "qkv"), causal=True)[:1]


def attention_backward():
    from flash_attn.cute import flash_attn_func

    inputs = [_random(2, 512, 8, 64, requires_grad=True) for _ in "qkv"]
    output = flash_attn_func(*inputs, deterministic=True)[0]
    output.backward(_random(*output.shape))
    return [output, *(each.grad for each in inputs)]


def gemm_relu():
    from quack.gemm_interface import gemm_act

    return gemm_act(_random(1024, 512), _random(512, 768), activation="relu", tuned=False)


def gemm_stochastic():
    from quack import RoundingMode
    from quack.gemm_interface import gemm

    return [
        gemm(_random(1024, 512), _random(512, 768), tuned=False, rounding_mode=RoundingMode.RS, sr_seed=1)
    ]


def gemm_swiglu():
    from quack.gemm_interface import gemm_act

    return gemm_act(_random(1024, 512), _random(512, 768), activation="swiglu", tuned=False)


def kda_backward():
    """cuLA's launcher reads sequence lengths from the GPU, so this calls the compile that it ends in."""
    from cula.ops.kda.sm100.bwd_wy_dqkg import _get_compiled_bwd_wy

    _get_compiled_bwd_wy(4, 4, 128, 128, 128**-0.5, 64, torch.float32)


def outcome(name):
    """On a GPU: a digest of a target's results, and the number of calls of cula-core that tracing it made."""
    torch.manual_seed(0)
    with patch.object(trace, "emitting_at", wraps=trace.emitting_at) as emitting:
        results = [each.detach().cpu() for each in globals()[name]() if each is not None]
    assert all(each.isfinite().all() and each.any() for each in results)
    bits = b"".join(each.contiguous().view(torch.uint8).numpy().tobytes() for each in results)
    return hashlib.sha256(bits).hexdigest(), emitting.call_count


if __name__ == "__main__":
    for target in sys.argv[1:]:
        print(target, *outcome(target), flush=True)
