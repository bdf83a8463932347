"""Gated DeltaNet over 8192 tokens at K = V = 128 in bf16, beside its peers. One that is not installed skips."""

# ruff: noqa: E402

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

import torch.nn.functional as F

import cula_kernels
from bench.device_clock import CLOCK, hold_to_target, peak_mib

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default"), pytest.mark.benchmark(timer=CLOCK)]

SIZE, TOKENS = 128, 8192
TARGETS_US = {(16, 32): (230, 1250), (16, 64): (335, 2000), (2, 8): (108, 480)}
"""By H and HV: for the forward pass, and for both."""
MIXED = (8129,) + (1,) * 63 + (0,) * 64
MIXED_EXTRA_US = 110
"""What 63 decodes and 64 padded rows may add to a prompt."""

either_gate = pytest.mark.parametrize("strength", ["strong", "weak"])
each_shape = pytest.mark.parametrize("heads", TARGETS_US, ids=lambda heads: "h{}-{}".format(*heads))


def inputs(heads, strength, lengths=(TOKENS,), sizes=(SIZE, SIZE)):
    """q and k are normalised, and the log-decay and beta made in fp32, beforehand."""
    generator = torch.Generator("cuda").manual_seed(0)
    randn = partial(torch.randn, device="cuda", generator=generator)
    (key_heads, value_heads), tokens = heads, sum(lengths)
    q, k = F.normalize(randn(2, 1, tokens, key_heads, sizes[0]), dim=-1).bfloat16()
    bias = randn(value_heads) - 10 * (strength == "weak")
    g = -(0.1 * randn(value_heads)).exp() * F.softplus(randn(1, tokens, value_heads) + bias)
    tensors = [q, k, randn(1, tokens, value_heads, sizes[1]).bfloat16(), g, randn(g.shape).sigmoid()]
    return tensors, torch.tensor([0, *lengths], device="cuda").cumsum(0).int()


def cula(tensors, bounds, final, module=cula_kernels):
    function = module.chunk_gated_delta_rule
    return tensors, lambda *each: function(*each, cu_seqlens=bounds, output_final_state=final)[0]


def fla(tensors, bounds, final):
    return cula(tensors, bounds, final, pytest.importorskip("fla.ops"))


def flashinfer(tensors, bounds, final, **options):
    function = pytest.importorskip("flashinfer.gdn_prefill").chunk_gated_delta_rule
    options |= {"cu_seqlens": bounds.long(), "output_final_state": final, "backend": "flashinfer"}
    q, k, v, g, beta = (each[0] for each in tensors)
    return [q, k, v, g.exp(), beta], lambda *each: function(*each, **options)[0]


def flashinfer_unsplit(tensors, bounds, final):
    return flashinfer(tensors, bounds, final, use_cp=False)


def cudnn(tensors, bounds, final):
    """It has no grouped values, so q and k are repeated beforehand."""
    function = pytest.importorskip("cudnn.linear_attention.ops").gated_delta_net
    options = {"plan_name": "gdn_hopper_cuda", "output_final_state": final}
    repeated = [each[0].repeat_interleave(tensors[2].shape[2] // each.shape[2], 1) for each in tensors]
    return repeated, lambda *each: function(*each, bounds, **options)[0]


def training_step(kernel, heads, strength, **shape):
    tensors, function = kernel(*inputs(heads, strength, **shape), False)
    leaves, do = [each.detach().requires_grad_() for each in tensors], torch.randn_like(tensors[2])
    return lambda: torch.autograd.grad(function(*leaves), leaves, do)


def forward(kernel, heads, strength):
    tensors, function = kernel(*inputs(heads, strength), True)
    return partial(function, *tensors)


@either_gate
@each_shape
@pytest.mark.parametrize("kernel", [cula, flashinfer, flashinfer_unsplit, cudnn, fla])
def test_gdn_forward(benchmark, kernel, heads, strength):
    benchmark.group, call = f"gdn_{heads}_{strength}", forward(kernel, heads, strength)
    benchmark.extra_info |= {"kernel": kernel.__name__, "peak_mib": peak_mib(call)}
    benchmark.pedantic(CLOCK.replayer([call]), rounds=7, warmup_rounds=1)
    if kernel is cula:
        hold_to_target(benchmark, TARGETS_US[heads][0])
    else:
        theirs, ours = (each().float().flatten() for each in (call, forward(cula, heads, strength)))
        assert (theirs - ours).norm() / ours.norm() < 0.02


@either_gate
@each_shape
@pytest.mark.parametrize("kernel", [cula, cudnn, fla])
def test_gdn_training(benchmark, kernel, heads, strength):
    step = training_step(kernel, heads, strength)
    benchmark.group = f"gdn_training_{heads}_{strength}"
    benchmark.extra_info |= {"kernel": kernel.__name__, "peak_mib": peak_mib(step)}
    benchmark.pedantic(CLOCK.replayer([step]), rounds=5, warmup_rounds=1)
    if kernel is cula:
        hold_to_target(benchmark, TARGETS_US[heads][1])


def on_a_pool(strength, lengths):
    tensors, bounds = inputs((4, 12), strength, lengths)
    slots = torch.where(bounds.diff() > 0, torch.randperm(len(lengths), device="cuda"), -1)
    pool = torch.randn(len(lengths), 12, SIZE, SIZE, device="cuda")
    return partial(cula_kernels.gdn_prefill, *tensors, pool, slots, bounds, out=torch.empty_like(tensors[2]))


@either_gate
def test_gdn_mixed_batch(benchmark, strength):
    alone, mixed = ([on_a_pool(strength, lengths) for _ in range(4)] for lengths in ((TOKENS,), MIXED))
    benchmark.extra_info["prompt_alone_us"] = alone_us = CLOCK.median_us(alone, rounds=9)
    benchmark.pedantic(CLOCK.replayer(mixed), rounds=9, warmup_rounds=1)
    hold_to_target(benchmark, alone_us + MIXED_EXTRA_US)
