"""A card may start blocks in any order. Here the last starts first, on a card with no room to wait for a later one."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cutlass import Int32, cute
from cutlass.cute.runtime import from_dlpack

from cula_core import ops
from tests.kernels.gradient_cases import assert_gradients_match
from tests.kernels.prefill_cases import assert_matches, families, make_call

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.cula_simulate(reverse=True, processors=1),
    pytest.mark.simulated("sm_90a"),
]


@cute.kernel
def queue_up(places: cute.Tensor):
    places[1 + cute.arch.block_idx()[0]] = ops.atom(places.iterator, Int32(1))


@cute.jit
def three_blocks(places: cute.Tensor):
    queue_up(places).launch(grid=(3, 1, 1), block=(1, 1, 1))


def test_the_simulator_starts_the_last_block_first(request):
    if not request.config.getoption("--cula-simulate"):
        pytest.skip("a card chooses its own order")
    three_blocks(from_dlpack(places := torch.zeros(4, dtype=torch.int32, device="cuda")))
    assert places.tolist() == [3, 2, 1, 0]


def lasting(family, length, heads):
    torch.manual_seed(0)
    call = make_call(family, length, heads=heads, shift=-10)
    return call if family == "lightning" else call | {"beta": call["beta"] - 3}


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("family", families(names=("kda", "lightning")))
def test_blocks_that_hand_a_state_over(family, paired, card):
    """KDA's pairs are clusters, and Lightning's are not."""
    if paired and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper pairs its blocks")
    card.processors = 8 if paired else 2
    assert_matches(lasting(family, *((490, 5) if paired else (150, 3))))
    assert [(each.is_paired, each.handovers > 0) for each in card.plans()] == [(paired, True)]


@pytest.mark.parametrize("family", families(names=("gdn",)))
def test_a_chain_in_both_directions(family, card):
    card.processors = 32
    assert_matches(call := lasting(family, 1300, 1))
    assert_gradients_match(call, head_sums=False)
    assert min(each.summarised for each in card.plans()) > 1
