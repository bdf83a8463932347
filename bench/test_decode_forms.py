"""Decode on other pools, for Gated DeltaNet and fused with its layer, each beside plain decode of the same heads."""

# ruff: noqa: E402

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

from bench.device_clock import CLOCK, hold_to_target
from bench.serving import CHANNELS, GATE, HEADS, SIZE, WIDTH, gdn_tokens, layer, pools, shuffled, tokens
from cula_kernels import gdn_decode, kda_decode

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]

NARROW_RATIO, FUSED_RATIO, SAME_RATIO = 0.56, 1.1, 1.05
LEAST_GAIN = 1.5
HOST_TARGET_US = 15


def randn(*shape):
    return torch.randn(*shape, device="cuda").bfloat16()


def plain(batch, dtype=torch.float32, by_channel=False):
    x = tokens(batch)
    step = partial(kda_decode, **x, **GATE, indices=shuffled(batch), out=torch.empty_like(x["v"]))
    return [partial(step, state=pool.mT if by_channel else pool) for pool in pools(batch, dtype)]


def gdn(batch):
    x = gdn_tokens(batch)
    step = partial(gdn_decode, **x, indices=shuffled(batch), out=torch.empty_like(x["v"]))
    return [partial(step, state=pool) for pool in pools(batch)]


def fused(batch):
    shared = layer(batch)
    return [partial(step, **shared | {"conv_state": shared["conv_state"].clone()}) for step in plain(batch)]


def fla_three_kernels():
    """At batch 1 the views of the convolution's result are contiguous, so nothing is copied."""
    convolve = pytest.importorskip("fla.modules.causal_conv1d.ops").causal_conv1d_update
    recur = pytest.importorskip("fla.ops.kda.fused_recurrent").fused_recurrent_kda_fwd
    normalise = pytest.importorskip("fla.modules.norm.fused_norm_gate").rms_norm_gated
    x, raw, weight, slots = tokens(1), randn(1, 1, CHANNELS), randn(CHANNELS, WIDTH), shuffled(1)
    gate, norm_weight = randn(1, 1, HEADS, SIZE), randn(SIZE)

    def step(pool, history):
        mixed, _ = convolve(raw, history, weight=weight, activation="silu")
        qkv = dict(zip("qkv", mixed.view(1, 1, -1, SIZE).split(HEADS, dim=2), strict=True))
        o, _ = recur(**x | qkv, **GATE, initial_state=pool, ssm_state_indices=slots, state_v_first=True)
        normalise(o, gate, norm_weight, None, "sigmoid")

    return [partial(step, pool, randn(1, CHANNELS, WIDTH)) for pool in pools(1)]


FORMS = {
    "bf16": (partial(plain, dtype=torch.bfloat16), {256: NARROW_RATIO}),
    "bf16 by channel": (partial(plain, dtype=torch.bfloat16, by_channel=True), {256: NARROW_RATIO}),
    "fp32 by channel": (partial(plain, by_channel=True), {16: SAME_RATIO, 256: SAME_RATIO}),
    "gdn": (gdn, dict.fromkeys((1, 16, 256), SAME_RATIO)),
    "fused": (fused, {16: FUSED_RATIO}),
}


@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch", [1, 16, 256])
def test_device_time(benchmark, batch, form):
    benchmark.group = f"GPU time a call, batch {batch}"
    calls, ratios = FORMS[form]
    benchmark.extra_info["plain_us"] = base = CLOCK.median_us(plain(batch), rounds=20)
    benchmark.pedantic(CLOCK.replayer(calls(batch)), rounds=50, warmup_rounds=5)
    if batch in ratios:
        hold_to_target(benchmark, ratios[batch] * base)


@pytest.mark.benchmark(timer=CLOCK)
def test_the_fused_step_beside_flas_three_kernels(benchmark):
    benchmark.extra_info["fla_us"] = fla = CLOCK.median_us(fla_three_kernels())
    benchmark.pedantic(CLOCK.replayer(fused(1)), rounds=50, warmup_rounds=5)
    hold_to_target(benchmark, fla / LEAST_GAIN)


@pytest.mark.benchmark(group="host time an eager call")
@pytest.mark.parametrize("output", ["given", "allocated"])
@pytest.mark.parametrize("form", ["gdn", "fused"])
def test_host_time(benchmark, form, output):
    call = partial(FORMS[form][0](1)[0], **({} if output == "given" else {"out": None}))
    benchmark.pedantic(call, rounds=200, iterations=200, warmup_rounds=20)
    hold_to_target(benchmark, HOST_TARGET_US)
