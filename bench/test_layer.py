"""All that lies between a layer's projections, over 8192 tokens in bf16. And the convolution and the norm alone."""

# ruff: noqa: E402

import math
from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

import cula_kernels
from bench.device_clock import CLOCK, hold_to_target
from bench.sequences import IN_KERNEL, SIZE

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default"), pytest.mark.benchmark(timer=CLOCK)]

TOKENS = 8192
TARGETS_US = {
    ("kda", 32, 32, "forward"): 420,
    ("kda", 32, 32, "both"): 1750,
    ("kda", 8, 8, "forward"): 150,
    ("kda", 8, 8, "both"): None,
    ("gdn", 16, 32, "forward"): 310,
    ("gdn", 16, 32, "both"): 1300,
    ("gdn", 4, 8, "forward"): None,
    ("gdn", 4, 8, "both"): 470,
}
"""By family, H, HV and passes."""
OVER_A_COPY = 1.15
"""The most that the convolution or the norm may take, against a copy that moves as many bytes."""


def inputs(family, heads, value_heads, tokens=TOKENS):
    """The gates are drawn as models initialise them: some heads forget at once, and others hardly at all."""
    torch.manual_seed(0)
    randn, channels = partial(torch.randn, device="cuda", dtype=torch.bfloat16), 2 * heads + value_heads
    gates = (value_heads, SIZE) if family == "kda" else (value_heads,)
    steps = 10 ** (2 * torch.rand(math.prod(gates), device="cuda") - 3)
    return {
        "mixed": randn(1, tokens, channels * SIZE),
        "g": randn(1, tokens, *gates),
        "beta": randn(1, tokens, value_heads),
        "A_log": (1 + 15 * torch.rand(value_heads, device="cuda")).log(),
        "dt_bias": steps.expm1().log(),
        "conv_weight": randn(channels * SIZE, 4) / 2,
        "output_gate": randn(1, tokens, value_heads, SIZE),
        "norm_weight": 1 + randn(SIZE) / 10,
    }


def apart(q, k, v, g, **more):
    """With q, k and v as tensors of their own, autograd has no gradients to join."""
    function = cula_kernels.chunk_kda if g.ndim == 4 else cula_kernels.chunk_gated_delta_rule
    return function(q, k, v, g, **more, **dict.fromkeys(IN_KERNEL, True))[0]


def split(mixed, g):
    heads = (mixed.shape[2] // SIZE - g.shape[2]) // 2
    return mixed.unflatten(2, (-1, SIZE)).split([heads, heads, g.shape[2]], 2)


def one_call(mixed, g, **more):
    return apart(*split(mixed, g), g, **more)


def between_flas(mixed, g, conv_weight, output_gate, norm_weight, **more):
    """Our recurrence, with fla's convolution and norm."""
    convolve = pytest.importorskip("fla.modules.causal_conv1d").causal_conv1d
    normalise = pytest.importorskip("fla.modules.norm.fused_norm_gate").rms_norm_gated
    o = one_call(convolve(mixed, conv_weight, activation="silu")[0], g, **more)
    return normalise(o, output_gate, norm_weight, None, "sigmoid" if g.ndim == 4 else "swish")


def recurrence_alone(conv_weight, output_gate, norm_weight, **more):
    return one_call(**more)


def step_of(function, tensors, passes):
    if passes == "forward":
        return partial(function, **tensors)
    seed = torch.randn_like(function(**tensors))

    def step():
        leaves = {name: each.detach().requires_grad_() for name, each in tensors.items()}
        return torch.autograd.grad(function(**leaves), [*leaves.values()], seed, allow_unused=True)

    return step


@pytest.mark.parametrize("case", TARGETS_US, ids=lambda case: "-".join(map(str, case)))
@pytest.mark.parametrize("layer", [one_call, apart, between_flas, recurrence_alone])
def test_a_layer(benchmark, layer, case):
    tensors = inputs(*case[:3])
    if layer is apart:
        parts = split(tensors.pop("mixed"), tensors["g"])
        tensors |= {name: x.contiguous() for name, x in zip("qkv", parts, strict=True)}
    benchmark.group, step = f"layer_{case}", step_of(layer, tensors, case[3])
    benchmark.pedantic(CLOCK.replayer([step]), rounds=7, warmup_rounds=1)
    if layer is one_call and TARGETS_US[case]:
        hold_to_target(benchmark, TARGETS_US[case])


def convolution(mixed, conv_weight):
    return cula_kernels.causal_conv1d(mixed, conv_weight, activation="silu")[0]


def norm(o, output_gate, norm_weight):
    return cula_kernels.rms_norm_gated(o, output_gate, norm_weight, None)


@pytest.mark.parametrize("passes", ["forward", "both"])
@pytest.mark.parametrize("heads", [8, 32])
@pytest.mark.parametrize("part", [convolution, norm])
def test_a_part_alone(benchmark, part, heads, passes):
    x = inputs("kda", heads, heads)
    x["o"] = x["g"]
    names = ("mixed", "conv_weight") if part is convolution else ("o", "output_gate", "norm_weight")
    read, result = sum(x[name].nbytes for name in names), x[names[0]].nbytes
    moved = read + result if passes == "forward" else 3 * read + 2 * result
    source, copy = torch.zeros(2, moved // 32 * 4, device="cuda")
    benchmark.extra_info["copy_us"] = copy_us = CLOCK.median_us([partial(copy.copy_, source)], rounds=7)
    step = step_of(part, {name: x[name] for name in names}, passes)
    benchmark.pedantic(CLOCK.replayer([step]), rounds=7, warmup_rounds=1)
    hold_to_target(benchmark, OVER_A_COPY * copy_us)
