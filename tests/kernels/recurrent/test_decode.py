"""The decode functions against the float64 recurrence."""

# ruff: noqa: E402

import itertools

import pytest

import cula_core

torch = pytest.importorskip("torch", exc_type=ImportError)

from tests.kernels.pool_cases import (
    FAMILIES,
    OUTPUT_ERROR,
    STATE_ERROR,
    TOKENS,
    assert_matches,
    cloned,
    decode,
    make_call,
    reference,
    relative_rms,
)

pytestmark = pytest.mark.gpu

SIZES = list(itertools.product([64, 96, 128], [64, 128, 192, 256]))
GATES = ["ready", "softplus", "bounded"]


def check(call):
    expected = reference(call)
    assert_matches(call, decode(**call), expected)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["cute", "primitives", "asm"])
def test_each_backend(backend, dtype, gate, compiles):
    with cula_core.use(backend), cula_core.record() as decisions:
        check(make_call(dtype=dtype, gate=gate))
    served = {decision.op for decision in decisions if decision.backend == backend}
    assert served >= {"ld_global", "st_global", "shfl"}


@pytest.mark.parametrize(("heads", "value_heads"), [(1, 1), (3, 9), (64, 64)])
def test_head_counts(heads, value_heads):
    check(make_call(7, heads, value_heads))


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_head_sizes_and_pools(sizes, pool_dtype, by_channel):
    family = FAMILIES[SIZES.index(sizes) % 3]
    check(make_call(3, 1, 3, *sizes, family=family, pool_dtype=pool_dtype, by_channel=by_channel))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.simulated("sm_90a", gate="softplus")
def test_gdn_with_any_gate_and_a_doubled_beta(gate):
    call = make_call(family="gdn", gate=gate) | {"allow_neg_eigval": True}
    call["g"][0], call["g"][1] = (-100, 0) if gate == "ready" else (100, -100)
    check(call)


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_on_the_second_axis_share_the_kernel_and_the_bits(family, compiles):
    for batch in (1, 5, 3):
        call = make_call(batch, family=family)
        across = cloned(call) | {name: call[name].transpose(0, 1) for name in call.keys() & TOKENS}
        assert torch.equal(decode(**across), decode(**call).transpose(0, 1))
        assert torch.equal(across["state"], call["state"])
    assert len(compiles) == 1


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_gates_and_wide_indices(dtype, gate):
    call = make_call(dtype=dtype, gate_dtype=dtype, index_dtype=torch.int64, gate=gate, transforms=False)
    check(call | {name: call[name].to(dtype) for name in ("A_log", "dt_bias") if name in call})


@pytest.mark.parametrize("backend", ["cute", "primitives", "asm"])
@pytest.mark.parametrize(("key_size", "value_size"), list(itertools.product([64, 128], repeat=2)))
def test_lightning(key_size, value_size, backend, compiles):
    call = make_call(3, 3, 6, key_size, value_size, family="lightning")
    call["g_gamma"][:2] = torch.tensor([0.0, -200.0])
    with cula_core.use(backend), cula_core.record() as decisions:
        check(call)
    assert {decision.backend for decision in decisions if decision.op == "shfl"} == {backend}


@pytest.mark.parametrize("flag", ["use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel"])
def test_one_transform_alone(flag):
    check(make_call() | {flag: False})


@pytest.mark.parametrize("gate", ["softplus", "bounded"])
@pytest.mark.parametrize("absent", [["A_log"], ["dt_bias"], ["A_log", "dt_bias"]], ids=str)
def test_absent_gate_parameters_are_zero(absent, gate):
    check({name: x for name, x in make_call(gate=gate).items() if name not in absent})


def test_gate_parameters_are_unread_with_a_ready_gate():
    check(make_call(gate="bounded") | {"use_gate_in_kernel": False})


@pytest.mark.simulated("sm_90a")
def test_model_parameters_are_accepted():
    call = make_call()
    expected = reference(call)
    call |= {name: torch.nn.Parameter(call[name]) for name in ("A_log", "dt_bias")}
    assert_matches(call, decode(**call), expected)


@pytest.mark.parametrize("gate", ["softplus", "bounded"])
@pytest.mark.parametrize("spread", [10, 1e4])
@pytest.mark.simulated("sm_90a", gate="softplus")
def test_extreme_gates(spread, gate):
    call = make_call(gate=gate)
    check(call | {"g": spread * call["g"], "beta": spread * call["beta"]})


def test_slow_decay_with_a_large_rate():
    call = make_call()
    check(call | {"g": call["g"] - 12, "A_log": call["A_log"] + 10})


@pytest.mark.simulated("sm_90a")
def test_zero_query_and_key_stay_zero():
    call = make_call()
    call["q"][0] = call["k"][1] = 0
    expected = reference(call)
    o = decode(**call)
    assert_matches(call, o, expected)
    assert not o[0].any()


@pytest.mark.parametrize("gate", GATES)
def test_error_stays_small_over_many_tokens(gate):
    first = make_call(gate=gate, slots=5)
    pool, exact = first["state"], first["state"].double()
    for _ in range(200):
        token = make_call(gate=gate, slots=5)
        expected_o, exact = reference(token | {"state": exact})
        o = decode(**token | {"state": pool})
    assert relative_rms(o, expected_o) < OUTPUT_ERROR
    assert relative_rms(pool, exact) < STATE_ERROR
