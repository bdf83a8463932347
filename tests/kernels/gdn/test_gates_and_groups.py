"""What is particular to Gated DeltaNet's chunked kernels, against float64. `chunked` has the tests of every family."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_core
from tests.kernels.gradient_cases import (
    ENOUGH_HEADS,
    LIMITS,
    assert_gradients_match,
    errors,
    gradients,
    seeds_for,
    training_call,
)
from tests.kernels.prefill_cases import (
    TOKENS,
    assert_matches,
    form,
    make_call,
    reference,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_both_passes(call, **judging):
    assert_matches(call)
    assert_gradients_match(call, **judging)


@form("gdn")
@pytest.mark.parametrize("shift", [-10, -3, 0, 5, 30])
def test_the_softplus_gate_however_steep(shift):
    assert_both_passes(make_call("gdn", 150, heads=2, value_heads=8, shift=shift))


@form("gdn")
def test_steep_and_flat_tokens_side_by_side():
    call = training_call("gdn", 200)
    g = torch.where(torch.rand_like(call["g"]) < 0.1, 100, -8).to(call["g"].dtype)
    assert_both_passes(call | {"g": g, "dt_bias": 0 * call["dt_bias"]})


@form("gdn-ready")
@pytest.mark.parametrize("g", [0, -1e-4, -20, -100])
def test_a_constant_gate_from_none_to_minus_100(g):
    call = make_call("gdn", 130, gate="ready")
    call["g"] = torch.full_like(call["g"], g)
    assert_matches(call)
    found, expected = gradients(call, seeds := seeds_for(call)), gradients(call, seeds, reference)
    for name, error in errors(found, expected).items():
        # What has passed through a decay of e^-100 is no normal fp32.
        assert error <= LIMITS[name] or max(found[name].abs().max(), expected[name].abs().max()) < 1e-38


@form("gdn-ready")
def test_a_log_decay_of_minus_infinity_lets_no_gradient_through():
    call = make_call("gdn", 100, gate="ready", shift=-5)
    call["g"][:, 70] = -torch.inf
    do, d_final = seeds_for(call)
    do[:, :70] = 0
    found = assert_gradients_match(call, (do, d_final))
    assert not any(found[name][:, :70].any() for name in TOKENS)
    assert not found["initial_state"].any()


@form("gdn")
@pytest.mark.simulated("sm_90a")
def test_grouped_values_where_a_block_has_many_spans(card):
    card.processors = 3
    call = make_call("gdn", lengths=[0, 130, 0, 0, 1, 64, 65], heads=6, value_heads=18, shift=-3)
    assert_both_passes(call)
    assert_both_passes({name: x for name, x in call.items() if name not in ("A_log", "dt_bias")})


@form("gdn")
def test_beta_up_to_2_and_of_exactly_0():
    call = training_call("gdn", 70, shift=-3)
    assert_both_passes(call | {"allow_neg_eigval": True})
    call |= {"use_beta_sigmoid_in_kernel": False, "beta": call["beta"].sigmoid()}
    call["beta"][:, ::2] = 0
    assert_both_passes(call)


@form("gdn")
@pytest.mark.parametrize("size", [0, 1e-4, 1e4])
def test_l2norm_at_any_size(size):
    call = make_call("gdn", 50, heads=8, shift=-2)
    call["q"][:, ::2] *= size
    call["k"][:, ::3] *= size
    assert_both_passes(call)


@pytest.mark.parametrize(
    ("sizes", "dtype", "gate", "backend"),
    [
        pytest.param(*case, marks=form("gdn-" + case[3]))
        for case in [
            ((96, 64), torch.float16, "ready", "asm"),
            ((64, 64), torch.bfloat16, "ready", "cute"),
            ((64, 128), torch.float16, "softplus", "primitives"),
        ]
    ],
    ids=["asm", "cute", "primitives"],
)
def test_other_forms_and_backends(sizes, dtype, gate, backend, compiles):
    if backend == "primitives":
        pytest.importorskip("cutlass.experimental.primitives", reason="needs CuTeDSL 4.7")
    with cula_core.use(backend), cula_core.record() as decisions:
        options = {"sizes": sizes, "dtype": dtype, "gate": gate, "heads": 1}
        assert_both_passes(
            make_call("gdn", lengths=[33, 0, 90], value_heads=ENOUGH_HEADS, shift=3, **options)
        )
        assert_both_passes(
            make_call("gdn", lengths=[1100], value_heads=2, shift=-6, **options), head_sums=False
        )
    assert {each.backend for each in decisions if each.op == "mma_sync"} == {backend}
