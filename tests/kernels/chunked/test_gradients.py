"""The backward passes against autograd through a float64 recurrence."""

# ruff: noqa: E402

from itertools import product

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_core
from tests.kernels.gradient_cases import (
    LIMITS,
    assert_gradients_match,
    gradients,
    seeds_for,
    training_call,
)
from tests.kernels.prefill_cases import TOKENS, families, form, make_call, reference, relative_rms

pytestmark = pytest.mark.gpu
FAMILIES = families("-backward")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 33, 63, 300])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_length(family, length):
    assert_gradients_match(training_call(family, length, batch=2, shift=-3))


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_sequences_with_empty_ones(family):
    call = training_call(family, lengths=[0, 1, 15, 0, 17, 63, 200, 64, 0], shift=-3)
    call["cu_seqlens"] = call["cu_seqlens"].int()
    found = assert_gradients_match(call, seeds := seeds_for(call))
    assert torch.equal(found["initial_state"][[0, 3, 8]], seeds[1][[0, 3, 8]])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="kda")
def test_either_result_alone_and_either_layout(family):
    call = training_call(family, 40, shift=-4) | {"state_v_first": True, "scale": 0.5}
    do, d_final = seeds_for(call)
    assert_gradients_match(call, (None, d_final))
    assert_gradients_match(call, (do, None))
    assert_gradients_match(call | {"initial_state": None, "output_final_state": False}, (do, None))


@pytest.mark.parametrize("shift", [0, -10])
@pytest.mark.parametrize("family", FAMILIES)
def test_segments_drop_no_history(family, shift):
    call = make_call(family, lengths=[1500, 0, 5, 2700], shift=shift)
    if family != "lightning":
        call["beta"] -= 3
    assert_gradients_match(call, head_sums=False)


@form("kda-backward")
@pytest.mark.parametrize("shift", [-10, 0, 10])
def test_the_bounded_gate_from_weak_to_its_bound(shift):
    assert_gradients_match(make_call("kda", 300, heads=8, shift=shift))


@form("softplus-backward")
@pytest.mark.parametrize("shift", [-10, 0, 5, 30])
def test_the_softplus_gate_however_steep(shift):
    call = training_call("kda", 200, gate="softplus", shift=shift)
    assert_gradients_match(call)
    # Steep and flat tokens side by side, in every channel.
    g = torch.where(torch.rand_like(call["g"]) < 0.1, 100, -8).to(call["g"].dtype)
    assert_gradients_match(call | {"g": g, "dt_bias": 0 * call["dt_bias"]})


@form("kda-64-backward")
def test_a_log_decay_of_minus_infinity_lets_no_gradient_through():
    call = make_call("kda", 60, sizes=(64, 64), gate="ready", shift=-5)
    call["g"][:, 21] = -torch.inf
    do, d_final = seeds_for(call)
    do[:, :21] = 0
    found = assert_gradients_match(call, (do, d_final))
    assert not any(found[name][:, :21].any() for name in TOKENS)
    assert not found["initial_state"].any()


@form("kda-backward")
@pytest.mark.simulated("sm_90a")
def test_beta_up_to_2_and_of_exactly_0():
    call = training_call("kda", 70, shift=-3)
    assert_gradients_match(call | {"allow_neg_eigval": True})
    call |= {"use_beta_sigmoid_in_kernel": False, "beta": call["beta"].sigmoid()}
    call["beta"][:, ::2] = 0
    assert_gradients_match(call)


@form("kda-backward")
def test_a_beta_of_any_size_gets_its_own_gradients():
    """Tokens of one size of beta are compared apart, or the largest would hide the others."""
    sizes = [1, 0.3, 2.0**-11, 2.0**-13, 1e-20, -0.01]
    call = make_call("kda", 96, heads=4, shift=-3) | {"use_beta_sigmoid_in_kernel": False}
    call["beta"][:] = torch.tensor(sizes * 16, device="cuda")[:, None]
    seeds = seeds_for(call)
    found, exact = gradients(call, seeds), gradients(call, seeds, reference)
    for name, first in product(("k", "v", "beta"), range(len(sizes))):
        ours, theirs = (each[name][:, first :: len(sizes)] for each in (found, exact))
        assert relative_rms(ours, theirs) <= LIMITS[name], (name, sizes[first])


@form("kda-backward")
@pytest.mark.parametrize("size", [0, 1e-4, 1e4])
def test_l2norm_at_any_size(size):
    call = make_call("kda", 50, heads=8, shift=-2)
    call["q"][:, ::2] *= size
    call["k"][:, ::3] *= size
    assert_gradients_match(call)


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_of_any_size(family, size):
    call = training_call(family, 50, shift=5)
    assert_gradients_match(call, [size * each for each in seeds_for(call)])


@form("kda-backward")
@pytest.mark.simulated("sm_90a")
def test_grouped_values_and_absent_gate_parameters():
    call = make_call("kda", 70, heads=6, value_heads=18)
    assert_gradients_match(call)
    assert_gradients_match({name: x for name, x in call.items() if name not in ("A_log", "dt_bias")})


@pytest.mark.parametrize(
    ("family", "sizes", "dtype", "gate", "backend"),
    [
        pytest.param(*case, marks=form("-".join(map(str, (case[0], *case[1], case[4], "backward")))))
        for case in [
            ("kda", (128, 128), torch.float16, "ready", "asm"),
            ("kda", (64, 64), torch.bfloat16, "ready", "cute"),
            ("kda", (64, 128), torch.float16, "softplus", "primitives"),
            ("kda", (128, 64), torch.float16, "bounded", "asm"),
            ("lightning", (64, 128), torch.float16, None, "asm"),
        ]
    ],
)
def test_other_forms_and_backends(family, sizes, dtype, gate, backend, compiles):
    if backend == "primitives":
        pytest.importorskip("cutlass.experimental.primitives", reason="needs CuTeDSL 4.7")
    with cula_core.use(backend), cula_core.record() as decisions:
        options = {"sizes": sizes, "dtype": dtype, "gate": gate}
        assert_gradients_match(training_call(family, lengths=[33, 0, 90], shift=3, **options))
        assert_gradients_match(make_call(family, lengths=[1100], shift=-6, **options), head_sums=False)
    assert {each.backend for each in decisions if each.op == "mma_sync"} == {backend}
