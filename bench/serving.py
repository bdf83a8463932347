"""The inputs of the serving benchmarks: H = HV = 64 and K = V = 128, in bf16."""

import torch

HEADS, SIZE = 64, 128
CHANNELS, WIDTH = 3 * HEADS * SIZE, 4
GATE = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "lower_bound": -5.0}


def tokens(batch, length=1):
    x = {name: torch.randn(batch, length, HEADS, SIZE, device="cuda").bfloat16() for name in "qkvg"}
    return x | {
        "beta": torch.rand(batch, length, HEADS, device="cuda").bfloat16(),
        "A_log": 0.1 * torch.randn(HEADS, device="cuda"),
        "dt_bias": torch.randn(HEADS * SIZE, device="cuda"),
    }


def lightning_tokens(batch, length=1):
    x = tokens(batch, length)
    return {name: x[name] for name in "qkv"} | {"g_gamma": -torch.rand(HEADS, device="cuda")}


def gdn_tokens(batch, length=1):
    """With 16 heads of q and k, and the flags of the softplus gate."""
    x = tokens(batch, length)
    narrowed = {
        "q": x["q"][:, :, :16],
        "k": x["k"][:, :, :16],
        "g": x["g"][..., 0],
        "dt_bias": x["dt_bias"][:HEADS],
    }
    return x | {name: each.contiguous() for name, each in narrowed.items()} | GATE | {"lower_bound": None}


def layer(batch):
    """The fused step's convolution and norm, with vLLM's layouts and dtypes."""
    return {
        "conv_state": torch.randn(batch, WIDTH - 1, CHANNELS, device="cuda").bfloat16().mT,
        "conv_weight": torch.randn(CHANNELS, WIDTH, device="cuda"),
        "output_gate": torch.randn(batch, 1, HEADS, SIZE, device="cuda").bfloat16(),
        "norm_weight": torch.randn(SIZE, device="cuda"),
    }


def pools(batch, dtype=torch.float32):
    """At least 256 MiB of states, taken in turn as a model's layers take theirs."""
    count = max(2, (256 << 20) // (dtype.itemsize * batch * HEADS * SIZE * SIZE))
    return [torch.randn(batch, HEADS, SIZE, SIZE, device="cuda", dtype=dtype) for _ in range(count)]


def shuffled(batch):
    return torch.randperm(batch, device="cuda").int()
