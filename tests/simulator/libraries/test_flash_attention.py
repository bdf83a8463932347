"""FlashAttention-4, unchanged."""

import pytest

from cula_core.simulator import HazardError
from tests.simulator.libraries.support import assert_near, need, random, torch
from tests.simulator.support import without


def attention(*inputs, **options):
    return pytest.importorskip("flash_attn.cute").flash_attn_func(*inputs, **options)[0]


def reference(*inputs, causal=False):
    heads_first = (each.double().transpose(1, 2) for each in inputs)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)


@pytest.mark.parametrize(
    ("tokens", "size", "causal"), [(256, 128, False), (700, 128, False), (333, 64, True)]
)
@pytest.mark.simulated("sm_90a", tokens=256)
@pytest.mark.simulated("sm_100a", tokens=[256, 700])
def test_forward(tokens, size, causal):
    """The keys grow, so that the running maximum moves and the output is rescaled."""
    q, k, v = (random(1, tokens, 2, size) for _ in "qkv")
    k *= torch.linspace(0.5, 4, tokens, device="cuda")[:, None, None]
    assert_near(attention(q, k, v, causal=causal), reference(q, k, v, causal=causal))


BACKWARD_ON_SM100 = [
    # Its blocks exit with no wait for their last TMA store of dK and dV.
    "early-exit flash_attn/cute/flash_bwd_sm100.py:5747",
    # The second block of a pair hands dS to the first one's MMA through an arrival of the scope `cta`.
    "scope flash_attn/cute/flash_bwd_sm100.py:4614",
]


@pytest.mark.cula_simulate(waive=BACKWARD_ON_SM100)
@pytest.mark.parametrize(("tokens", "size", "deterministic"), [(200, 64, False), (400, 128, True)])
def test_backward(tokens, size, deterministic):
    """If it is deterministic, its blocks take turns at dQ through flags in global memory."""
    if deterministic:
        need(9, 10)
    *inputs, gradient = (random(1, tokens, 1, size) for _ in "qkvg")
    exact = [each.requires_grad_().detach().double().requires_grad_() for each in inputs]
    attention(*inputs, deterministic=deterministic).backward(gradient)
    reference(*exact).backward(gradient.double())
    for ours, theirs in zip(inputs, exact, strict=True):
        assert_near(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    ("major", "opcode", "kind"),
    [
        (9, "fence.proxy.async", "proxy-fence"),
        (9, "wgmma.wait_group", "early-read"),
        (10, "tcgen05.wait::st", "early-read"),
        (10, "fence.proxy.async", "proxy-fence"),
    ],
)
@pytest.mark.simulated("sm_90a", major=9)
@pytest.mark.simulated("sm_100a", major=10)
def test_it_is_reported_without_one_kind_of_its_synchronisation(major, opcode, kind, request):
    need(major)
    if not request.config.option.cula_simulate:
        pytest.skip("is about the simulator's reports")
    with without(opcode), pytest.raises(HazardError) as caught:
        attention(*(random(1, 256, 2, 128) for _ in "qkv"))
    assert kind in {each.kind for each in caught.value.hazards}
