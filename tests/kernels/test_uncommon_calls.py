"""Layouts, types and options that few calls have, and that so take paths of their own."""

# ruff: noqa: E402

import math

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from tests.kernels import pool_cases, prefill_cases
from tests.kernels.gradient_cases import assert_gradients_match, gradients, seeds_for, training_call
from tests.kernels.pool_cases import cloned, packed
from tests.kernels.prefill_cases import ERROR, relative_rms, same

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def spread(x):
    """The same values, in every other element of memory."""
    return x.new_zeros(*x.shape, 2)[..., 1].copy_(x)


def tensors_of(call):
    return [name for name, x in call.items() if torch.is_tensor(x)]


def test_any_tensor_of_a_chunked_call_may_be_strided_in_both_passes():
    call = prefill_cases.make_call("kda", lengths=[18, 3], shift=-3)
    results, found = prefill_cases.run(call), gradients(call, seeds := seeds_for(call))
    for name in tensors_of(call):
        strided = call | {name: spread(call[name])}
        assert same(prefill_cases.run(strided), results), name
        assert same(gradients(strided, seeds).values(), found.values()), name


def test_the_gates_parameters_may_have_the_type_of_q():
    call = prefill_cases.make_call("kda", 20, shift=-3)
    narrow = {name: call[name].bfloat16() for name in ("A_log", "dt_bias")}
    widened = {name: x.float() for name, x in narrow.items()}
    assert same(prefill_cases.run(call | narrow), prefill_cases.run(call | widened))


def test_any_tensor_of_a_prefill_on_a_pool_may_be_strided():
    call = pool_cases.make_call(2, 2, 2, length=20, gate="bounded", gate_dtype=torch.bfloat16)
    call = packed(call, [20, 3]) | {
        "indices": integers(3, 1),
        "has_state": integers(0, 1).bool(),
        "checkpoint_offsets": integers([0, 16], [0, 0]),
        "checkpoint_indices": integers([-1, 4], [-1, -1]),
    }
    call["out"] = torch.full_like(call["v"], torch.nan)
    cula_kernels.kda_prefill(**(expected := cloned(call)))
    for name in tensors_of(call):
        strided = cloned(call) | {name: spread(call[name])}
        assert cula_kernels.kda_prefill(**strided) is strided["out"]
        assert all(torch.equal(strided[each], expected[each]) for each in ("out", "state")), name


@pytest.mark.parametrize("by_channel", [False, True], ids=["VK", "KV"])
@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_fp16_values_that_take_two_launches_on_every_kind_of_pool(pool_dtype, by_channel):
    pool = {"pool_dtype": pool_dtype, "by_channel": by_channel}
    call = pool_cases.make_call(2, 2, 2, 64, 256, family="lightning", length=20, dtype=torch.float16, **pool)
    call["g_gamma"] /= 20
    expected_o, expected_pool = pool_cases.reference(call)
    o = cula_kernels.lightning_prefill(**packed(call, [20, 20]))
    assert relative_rms(o.view(expected_o.shape), expected_o) < ERROR
    assert max(map(relative_rms, call["state"], expected_pool)) < ERROR


def test_entries_of_a_path_past_its_count_are_not_accepted():
    call = pool_cases.make_call(3, length=3) | {"counts": integers(0, 1, 2)}
    expected = pool_cases.reference(call)
    o = pool_cases.speculate(**call, path=integers(*[[0, 1, 2]] * 3))
    pool_cases.assert_matches(call, o, expected)


@pytest.mark.parametrize("family", ["kda", "gdn"])
def test_the_gradients_of_a_doubled_beta(family):
    assert_gradients_match(training_call(family, 20, shift=-3) | {"allow_neg_eigval": True})


def test_history_that_has_faded_but_not_vanished_crosses_every_cut(card):
    """The initial state is all that there is, and it shrinks to 2^-40 over the sequence."""
    card.processors, length = 8, 2000
    call = prefill_cases.make_call("lightning", length, heads=1)
    call |= {"v": 0 * call["v"], "g_gamma": torch.tensor([-40 * math.log(2) / length], device="cuda")}
    o, expected = prefill_cases.run(call)[0], prefill_cases.reference(call)[0]
    assert card.plans()[0].summarised > 1
    assert max(map(relative_rms, o.split(100, 1), expected.split(100, 1))) < ERROR
