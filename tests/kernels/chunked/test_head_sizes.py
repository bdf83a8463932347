"""Keys of 96 channels, and values that take more than one launch, through every chunked kernel."""

# ruff: noqa: E402

from itertools import product

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from tests.kernels.gradient_cases import assert_gradients_match, training_call
from tests.kernels.prefill_cases import ERROR, assert_matches, form, make_call, reference, relative_rms

pytestmark = pytest.mark.gpu
SIMULATED = [("kda", 96, 128), ("lightning", 96, 192), ("gdn", 96, 192)]
"""These take every path between them, so the other forms are left to a real card."""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def case(*form_):
    marks = [form("-".join(map(str, form_))), *[pytest.mark.hardware] * (form_ not in SIMULATED)]
    return pytest.param(*form_, marks=marks)


@pytest.mark.parametrize(
    ("family", "keys", "values"),
    [case(*each) for each in product(("kda", "gdn", "lightning"), (64, 96, 128), (64, 128, 192, 256))],
)
@pytest.mark.simulated("sm_90a", family=["lightning", "gdn"])
def test_both_passes_with_a_sequence_that_is_cut(family, keys, values, card):
    card.processors = 24
    call = make_call(family, lengths=[1400, 21], heads=1, sizes=(keys, values), shift=-6)
    assert_matches(call)
    assert all(each.summarised for each in card.plans())
    assert_gradients_match(call, head_sums=False)
    call = training_call(family, 20, sizes=(keys, values), shift=-3) | {"state_v_first": True}
    call["initial_state"] = call["initial_state"].mT.contiguous()
    assert_matches(call)
    assert_gradients_match(call)


@form("gdn-96-192")
@pytest.mark.simulated("sm_90a")
def test_hopper_takes_192_values_of_gated_deltanet_in_one_launch(launches):
    assert_matches(make_call("gdn", lengths=[20], heads=1, sizes=(96, 192)))
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert [rule.shape.value_size for _, rule in launches] == ([192] if is_hopper else [128, 64])


@form("gdn-wide-pool")
@pytest.mark.parametrize("transposed", [False, True], ids=["VK", "KV"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_a_pool_of_wide_states(dtype, transposed):
    call = make_call("gdn", lengths=[32, 3], sizes=(96, 256), shift=-4)
    pool = torch.randn(4, 2, 256, 96, device="cuda").to(dtype)
    pool = pool.mT.contiguous().mT if transposed else pool
    before, indices = pool.clone(), torch.tensor([2, 0], device="cuda")
    offsets, slots = torch.tensor([[[32], [0]], [[3], [-1]]], device="cuda")
    expected, finals = reference(call | {"initial_state": pool[indices].mT})
    del call["initial_state"], call["output_final_state"]
    o = cula_kernels.gdn_prefill(
        **call, state=pool, indices=indices, checkpoint_offsets=offsets, checkpoint_indices=slots
    )
    assert max(relative_rms(o, expected), relative_rms(pool[indices], finals.mT)) < ERROR
    assert torch.equal(pool[3], pool[2])
    assert torch.equal(pool[1], before[1])
