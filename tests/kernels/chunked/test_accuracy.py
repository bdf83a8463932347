"""Chunked prefill against a float64 recurrence. Tests that share a compiled kernel share an xdist group."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_core
from cula_kernels import kda_decode
from tests.kernels.prefill_cases import (
    ERROR,
    assert_matches,
    families,
    form,
    make_call,
    reference,
    relative_rms,
    run,
)

pytestmark = pytest.mark.gpu
FAMILIES = families()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 63, 300])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", length=17)
def test_any_length(family, length):
    assert_matches(make_call(family, length, batch=2))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="kda")
def test_packed_sequences_with_empty_ones(family):
    call = make_call(family, lengths=[0, 1, 15, 0, 17, 63, 200, 0])
    call["cu_seqlens"] = call["cu_seqlens"].int()
    assert_matches(call, result := run(call))
    assert torch.equal(result[1][[0, 3, 7]], call["initial_state"][[0, 3, 7]])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a")
def test_states_with_v_first_and_without_an_initial_one(family):
    call = make_call(family, 40) | {"state_v_first": True, "scale": 0.5}
    assert_matches(call)
    assert_matches(call | {"initial_state": None})
    assert run(call | {"output_final_state": False})[1] is None


@pytest.mark.parametrize("shift", [0, -10])
@pytest.mark.parametrize("family", FAMILIES)
def test_segments_drop_no_history(family, shift):
    """With two heads, these sequences are cut into segments. Under weak gates the initial state outlives them."""
    call = make_call(family, lengths=[1500, 0, 5, 2700], shift=shift)
    if family != "lightning":
        call["beta"] -= 3
    assert_matches(call)


@form("kda")
@pytest.mark.parametrize("shift", [-10, 0, 10])
def test_the_bounded_gate_from_weak_to_its_bound(shift):
    assert_matches(make_call("kda", 600, heads=40, shift=shift))


@form("softplus")
@pytest.mark.parametrize("shift", [-10, 0, 5, 100])
def test_the_softplus_gate_down_to_minus_100_a_token(shift):
    call = make_call("kda", 1100, gate="softplus", shift=shift)
    assert_matches(call)
    # Steep and flat tokens side by side, in every channel.
    steep = torch.rand_like(call["g"]) < 0.1
    assert_matches(
        call | {"g": torch.where(steep, 100, -8).to(call["g"].dtype), "dt_bias": 0 * call["dt_bias"]}
    )


@form("kda")
@pytest.mark.parametrize("allow_neg_eigval", [False, True])
@pytest.mark.simulated("sm_90a")
def test_nearly_repeated_keys_with_beta_near_1(allow_neg_eigval):
    call = make_call("kda", 200, shift=-10) | {"allow_neg_eigval": allow_neg_eigval}
    call["k"] = call["k"][:, :1] + 0.01 * call["k"]
    call["beta"] = torch.full_like(call["beta"], 0.2 if allow_neg_eigval else 8)
    assert_matches(call)


@form("kda")
@pytest.mark.parametrize("size", [0, 1e-4, 1e4])
@pytest.mark.simulated("sm_90a")
def test_l2norm_at_any_size(size):
    call = make_call("kda", 50, shift=10)
    call["q"][:, ::2] *= size
    call["k"][:, ::3] *= size
    assert_matches(call)


@form("kda")
@pytest.mark.simulated("sm_90a")
def test_grouped_values_and_absent_gate_parameters():
    call = make_call("kda", 70, heads=2, value_heads=6)
    assert_matches(call)
    assert_matches({name: x for name, x in call.items() if name not in ("A_log", "dt_bias")})


@pytest.mark.parametrize(
    ("family", "sizes", "dtype", "gate", "backend"),
    [
        pytest.param(*case, marks=form("-".join(map(str, (case[0], *case[1], case[4])))))
        for case in [
            ("kda", (128, 128), torch.float16, "ready", "asm"),
            ("kda", (64, 64), torch.bfloat16, "ready", "cute"),
            ("kda", (64, 128), torch.float16, "softplus", "primitives"),
            ("kda", (128, 64), torch.bfloat16, "bounded", "asm"),
            ("lightning", (128, 128), torch.float16, None, "primitives"),
            ("lightning", (64, 64), torch.bfloat16, None, "cute"),
            ("lightning", (64, 128), torch.float16, None, "asm"),
            ("lightning", (128, 64), torch.bfloat16, None, "asm"),
        ]
    ],
)
def test_other_forms_and_backends(family, sizes, dtype, gate, backend, compiles):
    if backend == "primitives":
        pytest.importorskip("cutlass.experimental.primitives", reason="needs CuTeDSL 4.7")
    with cula_core.use(backend), cula_core.record() as decisions:
        for lengths, shift in (([33, 0, 90], 8), ([1100], -6)):
            assert_matches(
                make_call(family, lengths=lengths, sizes=sizes, dtype=dtype, gate=gate, shift=shift)
            )
    assert {each.backend for each in decisions if each.op == "mma_sync"} == {backend}


@form("kda")
def test_prefill_then_decode():
    call = make_call("kda", 53, batch=3, shift=-3) | {"state_v_first": True}
    expected_o, expected_state = reference(call)
    tokens = {name: call[name] for name in ("q", "k", "v", "g", "beta")}
    _, pool = run(call | {name: x[:, :50] for name, x in tokens.items()})
    settings = {
        name: x for name, x in call.items() if name.startswith(("use_", "A_log", "dt_bias", "lower_bound"))
    }
    indices = torch.arange(3, device="cuda")
    steps = [
        kda_decode(*(x[:, t : t + 1] for x in tokens.values()), pool, indices, **settings)
        for t in (50, 51, 52)
    ]
    assert relative_rms(torch.cat(steps, 1), expected_o[:, 50:]) < ERROR
    assert relative_rms(pool, expected_state) < ERROR
