"""Keys that repeat, and betas near 2: the chunks in which factors in bf16 would let errors build up."""

# ruff: noqa: E402

from itertools import product
from typing import NamedTuple

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from tests.kernels import pool_cases
from tests.kernels.chunked.test_pool import assert_kept, keeping
from tests.kernels.gradient_cases import assert_gradients_match, errors, gradients, seeds_for
from tests.kernels.prefill_cases import ERROR, TOKENS, families, make_call, reference, relative_rms, run, same

pytestmark = pytest.mark.gpu
FAMILIES = families(names=("kda", "gdn"))


class Head(NamedTuple):
    """`period` keys in turn, each plus `noise`. A beta of None is random, up to 1."""

    beta: float | None
    log_decay: float
    period: int = 1
    noise: float = 0

    @property
    def limit(self):
        return 0.05 if self.beta and self.beta > 1 else 0.02


HARDEST = [
    Head(1, -2e-3),
    Head(None, -3e-4, period=3, noise=0.01),
    Head(1.9, -1e-2),
    Head(1.999, -1e-4, period=2),
    Head(2, 0, noise=0.03),
    Head(2, -3e-4, period=23),
]
ALL = [
    Head(*each)
    for each in product(
        (0.1, 0.29, None, 1, 1.5, 1.9, 1.95, 1.999, 2),
        (0, -3e-4, -2e-3, -0.02, -0.25),
        (1, 2, 8, 16),
        (0, 0.03, 0.3),
    )
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def repeating(family, heads, length, **form):
    """The gate is in the kernel and beta is not, so that the call compiles nothing of its own."""
    call = make_call(family, lengths=[length], heads=len(heads), **form)
    call |= {"initial_state": None, "use_beta_sigmoid_in_kernel": False, "beta": call["beta"].sigmoid()}
    call |= {"g": 0 * call["g"], "A_log": 0 * call["A_log"]}
    for i, head in enumerate(heads):
        k = call["k"][0, :, i]
        k.copy_(k[torch.arange(length, device="cuda") % head.period] + head.noise * k)
        rate = torch.tensor(-head.log_decay + 1e-12)
        call["dt_bias"].view(len(heads), -1)[i] = (
            (rate / 5).logit() if family == "kda" else rate.expm1().log()
        )
        if head.beta is not None:
            call["beta"][..., i] = head.beta
    return call


def with_exact_betas(call, heads):
    """bf16 has no 1.999, but a logit in bf16 comes close."""
    betas = call["beta"].float()
    for i, head in enumerate(heads):
        betas[..., i] = betas[..., i] if head.beta is None else head.beta
    logits = (betas / 2).logit().clamp(max=30).to(call["beta"].dtype)
    return call | {"beta": logits, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}


def hardest(family, length, heads=HARDEST, **form):
    return with_exact_betas(repeating(family, heads, length, **form), heads)


def errors_by_head(call):
    (o, state), (expected_o, expected_state) = run(call), reference(call)
    return [
        max(relative_rms(o[:, :, i], expected_o[:, :, i]), relative_rms(state[:, i], expected_state[:, i]))
        for i in range(o.shape[2])
    ]


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize("processors", [2, 16], ids=["alone", "paired"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_hardest_are_as_accurate_as_random_keys(family, processors, card):
    card.processors = processors
    assert max(errors_by_head(hardest(family, 200))) < ERROR


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_sequence(family, card):
    card.processors = 64
    call = hardest(family, 1100, [Head(1.999, -1e-4), Head(1.9, -1e-3, period=2)])
    assert max(errors_by_head(call)) < ERROR
    seeds = seeds_for(call)
    measured = errors(gradients(call, seeds), gradients(call, seeds, reference))
    assert max(measured[name] for name in TOKENS) < 0.05
    assert min(each.summarised for each in card.plans()) > 1


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_that_follows_a_steep_token_within_its_chunk(family):
    call = hardest(family, 32, [Head(1, -2e-3), Head(1.9, -1e-2)])
    call["g"][:, 17] = 100
    assert max(errors_by_head(call)) < ERROR


@pytest.mark.parametrize("family", families("-96-fp16", names=("kda", "gdn")))
def test_fp16_keys_are_not_rounded_to_bf16(family):
    """Without decay, the gradient of g would be too small for fp16."""
    heads = [head for head in HARDEST if head.log_decay]
    call = hardest(family, 120, heads, sizes=(96, 64), dtype=torch.float16)
    assert max(errors_by_head(call)) < 1e-3
    assert_gradients_within(call, heads)
    timid = [Head(0.1, 0, noise=0.03)] * len(heads)
    assert max(errors_by_head(hardest(family, 120, timid, sizes=(96, 64), dtype=torch.float16))) < 1e-3


@pytest.mark.hardware
@pytest.mark.parametrize("length", [2048, 8192])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_is_within_its_limit(family, dtype, length):
    """No chunk shows a cycle of 16 keys. Their products round fp16 keys to bf16, which the next test covers."""
    heads, sizes = ALL[:: 1 if length == 2048 else 7], (128, 128)
    if dtype == torch.float16:
        heads, sizes = [head for head in heads if head.period < 16], (96, 64)
    call = hardest(family, length, heads, sizes=sizes, dtype=dtype)
    found = dict(zip(heads, errors_by_head(call), strict=True))
    for limit in (0.02, 0.05):
        worst = max((head for head in heads if head.limit == limit), key=found.get)
        print(f"{worst} has {found[worst]:.4f}")
    assert {head: error for head, error in found.items() if not error <= head.limit} == {}


@pytest.mark.parametrize("family", families("-96-fp16", names=("kda", "gdn")))
def test_a_cycle_that_no_chunk_shows_in_a_cut_sequence(family):
    heads = [Head(1, -3e-4, period=16), Head(1.9, 0, period=16)]
    found = errors_by_head(hardest(family, 2048, heads, sizes=(96, 64), dtype=torch.float16))
    assert all(error <= head.limit for error, head in zip(found, heads, strict=True)), found


def assert_gradients_within(call, heads, names=TOKENS):
    seeds = seeds_for(call)
    found, expected = gradients(call, seeds), gradients(call, seeds, reference)
    is_gdn = call["g"].ndim == 3
    for (i, head), name in product(enumerate(heads), names):
        # fp32 rounds the slope of a sigmoid to 0 where it rounds the sigmoid to 1.
        if (name, head.beta) != ("beta", 2) and (name, is_gdn) != ("g", True):
            assert relative_rms(found[name][:, :, i], expected[name][:, :, i]) <= head.limit, (head, name)
    if is_gdn and "g" in names:
        assert_gdn_gate_gradient(found["g"], expected["g"], (call["v"] * expected["v"]).sum(-1), heads)


def assert_gdn_gate_gradient(found, expected, terms, heads):
    """It is one sum over all channels, in which what a repeated key overwrites cancels.

    With a beta up to 1 it may cancel altogether, and is then judged by its `terms`. Above that it changes slowly, so
    one head's can be small by chance, and the heads are judged together.
    """
    slopes = torch.tensor([1e-12 - head.log_decay for head in heads], device="cuda")
    errors, sizes = ((x / slopes).norm(dim=(0, 1)) for x in (found - expected, expected))
    reflects = torch.tensor([head.limit > 0.02 for head in heads], device="cuda")
    assert (errors <= 0.05 * sizes.maximum(terms.norm(dim=(0, 1))))[~reflects].all()
    assert errors[reflects].norm() <= 0.05 * sizes[reflects].norm()


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(family):
    assert_gradients_within(hardest(family, 100), HARDEST)


@pytest.mark.hardware
@pytest.mark.parametrize("names", [("q", "k", "v", "beta"), ("g",)], ids="-".join)
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_of_a_long_sequence(family, names, request):
    if (family, names) == ("gdn", ("g",)):
        reason = (
            "one head has 0.068: the second kernel reads r, dv and the states in bf16, and their sum cancels"
        )
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert_gradients_within(hardest(family, 2048), HARDEST, names)


@pytest.mark.parametrize(("noise", "shift"), [(0.1, -1), (0.1, 0), (0.01, -1), (0.01, 0)])
@pytest.mark.parametrize("family", FAMILIES[:1])
def test_gradients_under_strong_gates_with_beta_near_1(family, noise, shift):
    call = make_call(family, 200, heads=8, shift=shift) | {"initial_state": None}
    call |= {"k": call["k"][:, :1] + noise * call["k"], "beta": torch.full_like(call["beta"], 8)}
    assert_gradients_match(call, (seeds_for(call)[0], None))


@pytest.mark.parametrize(("noise", "shift"), [(0.1, -10), (0.1, -3), (0.1, 0), (0, -3), (0, 0), (0, 5)])
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_random_gates_and_betas_keep_the_usual_limits(family, noise, shift):
    call = make_call(family, 200, heads=8, shift=shift)
    call["k"] = call["k"][:, :1] + noise * call["k"]
    assert max(map(relative_rms, run(call), reference(call))) < ERROR
    assert_gradients_match(call)


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize("family", FAMILIES)
def test_runs_of_one_key_among_other_tokens_have_the_same_bits_in_any_plan(family, card):
    """A beta of 0 lies within a run. In KDA half of the channels fade quickly."""
    call = make_call(family, lengths=[190], heads=3, shift=-8) | {"allow_neg_eigval": True}
    for run_of_one in (slice(10, 70), slice(112, 128), slice(150, 190)):
        call["k"][:, run_of_one], call["beta"][:, run_of_one] = call["k"][:, :1], 6
    call["beta"][:, 40] = -torch.inf
    if family == "kda":
        call["dt_bias"][::2] += 8
    card.processors = 2
    alone = run(call)
    assert max(map(relative_rms, alone, reference(call))) < 2 * ERROR
    card.processors = 8
    assert same(run(call), alone)


@pytest.mark.simulated("sm_90a", family="kda")
@pytest.mark.parametrize("family", families("-pool", names=("kda", "gdn")))
def test_on_a_pool_with_checkpoints(family):
    call = hardest(family, 150, HARDEST[2:4], sizes=(64, 128)) | {"state_v_first": True}
    call["initial_state"] = torch.randn(1, 2, 128, 64, device="cuda")
    o, state, kept = keeping(call, offsets := [[64, 77, 150]])
    assert max(map(relative_rms, (o, state), reference(call))) < ERROR
    assert_kept(call, offsets, kept)


@pytest.mark.parametrize("family", FAMILIES)
def test_verified_drafts(family):
    """Their kernel has no factors in bf16. The state goes through eight rounds."""
    call = pool_cases.make_call(2, 1, 1, family=family, length=16) | {"allow_neg_eigval": True}
    call |= {
        "k": call["k"][:, :1].repeat(1, 16, 1, 1),
        "beta": 0 * call["beta"] + 8,
        "dt_bias": call["dt_bias"] - 8,
    }
    exact = call | {"state": call["state"].double()}
    for _ in range(8):
        expected, exact["state"] = pool_cases.reference(exact)
        assert relative_rms(pool_cases.speculate(**call), expected) < ERROR
    assert relative_rms(call["state"], exact["state"]) < 1e-3
