"""Gates and their parameters, huge or infinite, give the limit of their formula in every kernel of every family."""

# ruff: noqa: E402

from math import inf

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from tests.kernels import pool_cases
from tests.kernels.gradient_cases import LIMITS, gradients, seeds_for
from tests.kernels.prefill_cases import ERROR, form, make_call, reference, relative_rms, run

pytestmark = pytest.mark.gpu

HEADS = [
    *((a_log, 0, None) for a_log in (0, 89, inf, -200, -inf)),
    *((0, bias, None) for bias in (inf, -inf, 3e38)),
    *((0, 0, g) for g in (inf, -inf, -3e38)),
    (89, -91, None),
    (inf, -300, None),
    (100, 1e30, -inf),
    (-200, 0, inf),
    (-inf, 1e30, None),
]
"""`A_log`, what is added to `dt_bias`, and the g of every third token."""
GATES = [
    pytest.param(family, gate, marks=form(f"{family}-{gate}-extremes"))
    for family, gate in (("kda", "bounded"), ("kda", "softplus"), ("gdn", "softplus"))
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def extreme(call):
    for i, (a_log, bias, g) in enumerate(HEADS):
        call["A_log"][i] = a_log
        call["dt_bias"].view(len(HEADS), -1)[i] += bias
        if g is not None:
            call["g"][:, ::3, i] = g
    call["beta"][:, 1::4], call["beta"][:, 2::8] = inf, -inf
    return call


def tamed(call):
    """In float64, with numbers in the place of infinities that are so large that nothing tells them apart."""
    sizes = {"A_log": 500.0, "dt_bias": 1e89, "g": 1e89, "beta": 1e3, "g_gamma": 1e3, "output_gate": 1e3}
    given = sizes.keys() & call.keys()
    return call | {x: call[x].double().nan_to_num(posinf=sizes[x], neginf=-sizes[x]) for x in given}


def assert_each_head(found, expected, axis, limit=ERROR):
    errors = list(map(relative_rms, found.unbind(axis), expected.unbind(axis)))
    assert {i: error for i, error in enumerate(errors) if not error < limit} == {}


def assert_both_passes(call):
    (o, state), (expected_o, expected_state) = run(call), reference(tamed(call))
    assert_each_head(o, expected_o, 2)
    assert_each_head(state, expected_state, 1)
    found, expected = gradients(call, seeds := seeds_for(call)), gradients(tamed(call), seeds, reference)
    errors = {name: relative_rms(found[name], x) for name, x in expected.items() if x.norm() > 1e-15}
    assert {name: error for name, error in errors.items() if not error <= LIMITS[name]} == {}
    assert all(found[name].abs().max() < 1e-12 for name in found.keys() - errors.keys())


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(("family", "gate"), GATES)
def test_in_chunks(family, gate):
    small = {"sizes": (64, 64), "dtype": torch.float16} if (family, gate) == ("kda", "softplus") else {}
    assert_both_passes(extreme(make_call(family, 37, heads=len(HEADS), gate=gate, shift=-1, **small)))


@pytest.mark.parametrize(("family", "gate"), GATES)
def test_in_chunks_of_one_repeated_key(family, gate):
    call = extreme(make_call(family, 37, heads=len(HEADS), gate=gate, shift=-1))
    call["k"] = call["k"][:, :1].expand_as(call["k"])
    assert_each_head(run(call)[0], reference(tamed(call))[0], 2, 0.02)


@pytest.mark.simulated("sm_90a")
@form("kda")
@pytest.mark.parametrize("lower_bound", [-inf, -1e38, -1e-40])
def test_any_lower_bound(lower_bound):
    call = make_call("kda", 20, heads=1) | {"lower_bound": lower_bound}
    call["g"][:, ::2] = -inf
    expected = reference(tamed(call) | {"lower_bound": max(lower_bound, -1e300)})
    assert max(map(relative_rms, run(call), expected)) < ERROR
    assert all(each.isfinite().all() for each in gradients(call, seeds_for(call)).values())


@pytest.mark.simulated("sm_90a")
@form("kda")
def test_a_bias_that_cancels_g_leaves_half_of_the_bound_at_any_rate():
    call = make_call("kda", 20, heads=4) | {"lower_bound": -0.2}
    call["A_log"], call["dt_bias"][:] = torch.tensor([9, 20, 40, inf], device="cuda"), -0.7109375
    call["g"][:] = 0.7109375
    assert_each_head(run(call)[1], reference(tamed(call))[1], 1)


@pytest.mark.simulated("sm_90a", kernel="decode")
@pytest.mark.parametrize("kernel", ["decode", "layer", "verify", "recurrent"])
@pytest.mark.parametrize(("family", "gate"), GATES)
def test_token_by_token(family, gate, kernel):
    if kernel == "recurrent":
        call = extreme(make_call(family, 7, heads=len(HEADS), gate=gate))
        name = "fused_recurrent_kda" if family == "kda" else "fused_recurrent_gated_delta_rule"
        assert_each_head(getattr(cula_kernels, name)(**call)[1], reference(tamed(call))[1], 1, 1e-4)
        return
    length = 7 if kernel == "verify" else 1
    call = extreme(pool_cases.make_call(1, 1, len(HEADS), family=family, gate=gate, length=length, slots=1))
    if kernel == "layer":
        call = pool_cases.with_layer(call) | {"gate_activation": "silu"}
        call["output_gate"][..., ::2] = -inf
    o, pool = pool_cases.layer_reference(tamed(call))[0]
    assert_each_head((pool_cases.speculate if kernel == "verify" else pool_cases.decode)(**call), o, 2)
    assert_each_head(call["state"], pool, 1, 1e-4)


@pytest.mark.simulated("sm_90a")
@form("lightning")
def test_lightning_at_any_slope():
    slopes = torch.tensor([-inf, -3e38, -1e4, -0.0], device="cuda")
    assert_both_passes(make_call("lightning", 37, heads=4) | {"g_gamma": slopes})
    call = pool_cases.make_call(1, 4, 4, family="lightning", length=3, slots=1) | {"g_gamma": slopes}
    expected = pool_cases.reference(tamed(call))
    pool_cases.assert_matches(call, pool_cases.speculate(**call), expected)
