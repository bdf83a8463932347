"""The dtypes that engines bring: pools in fp16, and Lightning's q, k and v in fp32."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_core.errors import ArgumentError
from tests.kernels import pool_cases, prefill_cases
from tests.kernels.chunked.test_pool import assert_kept, batch, keeping, prefill, tensor
from tests.kernels.pool_cases import FAMILIES, OUTPUT_ERROR, STATE_ERROR, decode, make_call, speculate
from tests.kernels.prefill_cases import ERROR, families, relative_rms

pytestmark = pytest.mark.gpu
HALF_STATE_ERROR = 0.00025
"""One rounding to fp16 gives 0.00021, and one to bf16 eight times that."""
STEPS = pytest.mark.parametrize(("step", "length"), [(decode, 1), (speculate, 3)], ids=["decode", "drafts"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.simulated("sm_90a", family="gdn", by_channel=False)
@pytest.mark.simulated("sm_90a", family="lightning", by_channel=True)
@pytest.mark.parametrize("by_channel", [False, True], ids=["VK", "KV"])
@STEPS
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_on_an_fp16_pool(family, step, length, by_channel):
    call = make_call(3, 1, 2, family=family, length=length, pool_dtype=torch.float16, by_channel=by_channel)
    call["indices"][1] = -1
    before, (expected, pool) = call["state"].clone(), pool_cases.reference(call)
    assert relative_rms(step(**call), expected) < OUTPUT_ERROR
    live = torch.isin(torch.arange(len(pool), device="cuda"), call["indices"])
    assert relative_rms(call["state"][live], pool[live]) < HALF_STATE_ERROR
    assert torch.equal(call["state"][~live], before[~live])


@pytest.mark.simulated("sm_90a", family="lightning")
@pytest.mark.parametrize("processors", [2, 32], ids=["whole", "cut"])
@pytest.mark.parametrize("family", families("-fp16-pool"))
def test_prefill_on_an_fp16_pool_rounds_what_an_fp32_pool_gets(family, processors, card):
    card.processors = processors
    call, offsets = batch(family, [1100, 5]), [[7, 512], [0, 5]]
    call["initial_state"] = call["initial_state"].mT.half().float()
    o, *states = keeping(call, offsets, torch.float16)
    wide_o, *wide = keeping(call, offsets)
    assert bool(card.plans()[0].summarised) == (processors > 2)
    assert torch.equal(o, wide_o)
    assert all(torch.equal(each, other.half()) for each, other in zip(states, wide, strict=True))
    assert_kept(call, offsets, states[1])


def single(call):
    """With bits that bf16 lacks."""
    return call | {name: torch.randn(call[name].shape, device="cuda") for name in "qkv"}


@pytest.mark.simulated("sm_90a")
@STEPS
def test_lightning_steps_in_fp32(step, length):
    call = single(make_call(3, 1, 2, family="lightning", length=length))
    expected, pool = pool_cases.reference(call)
    o = step(**call)
    assert o.dtype == torch.float32
    assert max(relative_rms(o, expected), relative_rms(call["state"], pool)) < STATE_ERROR


def test_lightning_in_fp32_takes_a_gate_and_a_norm_in_bf16():
    call = single(make_call(3, 2, 2, family="lightning"))
    gate, weight = torch.randn_like(call["v"]).bfloat16(), torch.randn(128, device="cuda").bfloat16()
    o, _ = pool_cases.reference(call)
    expected = o * (o.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight * gate.double().sigmoid()
    assert relative_rms(decode(**call, output_gate=gate, norm_weight=weight), expected) < STATE_ERROR


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("family", families("-pool", names=("lightning",)))
def test_lightning_prefill_in_fp32(family, has_out):
    call = single(batch(family, [70, 1, 30]))
    pool = call["initial_state"] = call["initial_state"].mT
    expected, pool = prefill_cases.reference(call), pool.clone()
    out = torch.empty_like(call["v"]) if has_out else None
    o = prefill(call, pool, tensor([0, 1, 2]), out=out)
    assert (o.dtype, o is out) == (torch.float32, has_out)
    assert max(map(relative_rms, (o, pool), expected)) < ERROR


def test_the_delta_rules_refuse_fp32():
    with pytest.raises(ArgumentError, match=r"q is torch\.float32"):
        decode(**single(make_call()))
