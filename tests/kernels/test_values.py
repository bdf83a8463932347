"""The values of every attention kernel that ships, in few enough compiles for CI to run on the simulator.

`chunked` has those of the plan and of prefill on a pool, and `blackwell` those of the GEMMs.
"""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from tests.kernels import pool_cases, prefill_cases
from tests.kernels.gradient_cases import assert_gradients_match, training_call
from tests.kernels.prefill_cases import families, form, make_call, reference, relative_rms

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a")]
GATES = [("kda", "bounded"), ("kda", "softplus"), ("kda", "ready"), ("lightning", None)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("family", "gate"), GATES)
def test_decode(family, gate):
    call = pool_cases.make_call(2, 1, 2, family=family, gate=gate)
    for _ in ("prepared", "repeated"):
        expected = pool_cases.reference(call)
        pool_cases.assert_matches(call, pool_cases.decode(**call), expected)


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize(
    ("family", "sizes", "pool_dtype"),
    [("kda", (128, 128), torch.bfloat16), ("gdn", (96, 192), torch.float32)],
    ids=str,
)
def test_decode_alone_and_with_its_layer(family, sizes, pool_dtype, by_channel):
    call = pool_cases.make_call(3, 1, 2, *sizes, family=family, pool_dtype=pool_dtype, by_channel=by_channel)
    call["null_slot"] = int(call["indices"][1])
    for each in (call, pool_cases.with_layer(call)):
        pool_cases.assert_layer_right(each)


@pytest.mark.parametrize("family", families(names=("kda", "lightning")))
def test_verify_and_commit(family):
    """Of trees for KDA, and of chains on a bf16 pool stored `[K, V]` for Lightning."""
    pool = {} if family == "kda" else {"pool_dtype": torch.bfloat16, "by_channel": True}
    for length in (3, 8, 16):
        call = pool_cases.make_call(2, 1, 1, family=family, length=length, **pool)
        call = pool_cases.random_trees(call) if family == "kda" else call
        call["counts"] = torch.tensor([length, 2], dtype=torch.int32, device="cuda")
        expected = (pool_cases.tree_reference if family == "kda" else pool_cases.reference)(call)
        pool_cases.assert_matches(call, pool_cases.speculate(**call), expected)


@pytest.mark.parametrize("family", families(names=("kda", "lightning")))
def test_sequences_token_by_token(family):
    call = make_call(family, lengths=[5, 0, 3])
    name = "fused_recurrent_kda" if family == "kda" else "fused_recurrent_lightning_attn"
    errors = list(map(relative_rms, getattr(cula_kernels, name)(**call), reference(call)))
    assert errors[0] < pool_cases.OUTPUT_ERROR
    assert errors[1] < pool_cases.STATE_ERROR


@pytest.mark.parametrize("family", families())
@pytest.mark.simulated("sm_90a")
@pytest.mark.simulated("sm_80", "sm_100a", "sm_120a", family="kda")
def test_prefill_and_its_gradients(family):
    call = training_call(family, lengths=[70, 0, 17], shift=-3)
    prefill_cases.assert_matches(call)
    assert_gradients_match(call)


@form("softplus")
def test_gates_too_steep_for_one_product():
    call = training_call("kda", 50, sizes=(64, 64), dtype=torch.float16, gate="softplus")
    call["g"] = torch.where(torch.rand_like(call["g"]) < 0.1, 100, call["g"] - 3)
    prefill_cases.assert_matches(call)
    assert_gradients_match(call)


@form("softplus")
def test_nothing_crosses_a_token_that_decays_every_channel_away():
    """Sequence i has that token at place i of its second chunk."""
    call = make_call(
        "kda", 40, batch=16, heads=1, sizes=(64, 64), dtype=torch.float16, gate="softplus", shift=-3
    )
    places = torch.arange(40, device="cuda") - 16 - torch.arange(16, device="cuda")[:, None]
    call["g"][places == 0] = 1000
    call["v"] = torch.where(places[..., None, None] < 0, 1e4 * call["v"].sign(), 0)
    o, state = prefill_cases.run(call)
    prefill_cases.assert_matches(call, (o, state))
    assert not o[places >= 0].any()
    assert not state.any()
