"""The values of every attention kernel that ships, in few enough compiles for CI to run on the simulator.

Each test checks that the launches it is there for took place. `blackwell` has the value tests of the GEMMs.
"""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from cula_kernels.runtime.chunked import ChunkedCall
from tests.kernels import pool_cases, prefill_cases
from tests.kernels.gradient_cases import assert_gradients_match
from tests.kernels.prefill_cases import families, form, make_call, reference, relative_rms

pytestmark = pytest.mark.gpu
GATES = [("kda", "bounded"), ("kda", "softplus"), ("kda", "ready"), ("lightning", None)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def problems(monkeypatch):
    """Those of the chunked launches during the test."""
    made, problem = [], ChunkedCall.problem
    monkeypatch.setattr(ChunkedCall, "problem", lambda *a, **k: made.append(problem(*a, **k)) or made[-1])
    return made


@pytest.mark.parametrize(("family", "gate"), GATES)
def test_decode(family, gate):
    call = pool_cases.make_call(2, 1, 2, family=family, gate=gate)
    for _ in ("checked in Python", "by the shortcut"):
        expected = pool_cases.reference(call)
        pool_cases.assert_matches(call, pool_cases.decode(**call), expected)


@pytest.mark.parametrize("length", [3, 8], ids=["few", "many"])
@pytest.mark.parametrize("family", families())
def test_verify_and_commit(family, length):
    call = pool_cases.make_call(2, 1, 2, family=family, length=length)
    call["counts"] = torch.tensor([length, 2], dtype=torch.int32, device="cuda")
    expected = pool_cases.reference(call)
    pool_cases.assert_matches(call, pool_cases.speculate(**call), expected)


@pytest.mark.parametrize("family", families())
def test_sequences_token_by_token(family):
    call = make_call(family, lengths=[5, 0, 3])
    name = "fused_recurrent_kda" if family == "kda" else "fused_recurrent_lightning_attn"
    errors = list(map(relative_rms, getattr(cula_kernels, name)(**call), reference(call)))
    assert errors[0] < pool_cases.OUTPUT_ERROR
    assert errors[1] < pool_cases.STATE_ERROR


@pytest.mark.parametrize("family", families())
def test_prefill_and_its_gradients(family):
    call = make_call(family, lengths=[70, 0, 17], shift=-3)
    prefill_cases.assert_matches(call)
    assert_gradients_match(call)


@pytest.mark.parametrize("family", families())
def test_segments_forward_and_backward(family, problems):
    """Under weak gates and a small beta, every segment's summary shows in the result."""
    call = make_call(family, 1030, heads=1 if family == "kda" else 2, shift=-10)
    if family == "kda":
        call["beta"] -= 3
    else:
        call["g_gamma"] = torch.tensor([-0.001, -0.01], device="cuda")
    prefill_cases.assert_matches(call)
    assert_gradients_match(call)
    assert min(each.segments for each in problems) > 1


@form("lightning")
def test_lightning_with_one_block_a_head_and_with_two(problems):
    for heads in (2, torch.cuda.get_device_properties(0).multi_processor_count // 2 + 1):
        prefill_cases.assert_matches(make_call("lightning", 18, heads=heads))
    assert [each.split for each in problems] == [1, 0]


@form("softplus")
def test_gates_too_steep_for_one_product():
    call = make_call("kda", 50, sizes=(64, 64), dtype=torch.float16, gate="softplus")
    call["g"] = torch.where(torch.rand_like(call["g"]) < 0.1, 100, call["g"] - 3)
    prefill_cases.assert_matches(call)
    assert_gradients_match(call)
