"""The `fused_recurrent_` functions against the float64 recurrence."""

# ruff: noqa: E402

import re

import pytest

from cula_core.errors import ArgumentError

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_kernels import fused_recurrent_gated_delta_rule, fused_recurrent_kda, fused_recurrent_lightning_attn
from tests.kernels.pool_cases import OUTPUT_ERROR, STATE_ERROR, as_kda
from tests.kernels.prefill_cases import TOKENS, make_call, reference, relative_rms

gpu = pytest.mark.gpu
families = pytest.mark.parametrize("family", ["kda", "lightning"])


def run(call):
    return (fused_recurrent_kda if "g" in call else fused_recurrent_lightning_attn)(**call)


def assert_right(call, result=None):
    (o, states), (expected_o, expected_states) = result or run(call), reference(call)
    assert (o.shape, o.dtype, states.shape) == (expected_o.shape, call["v"].dtype, expected_states.shape)
    assert states.is_contiguous()
    assert relative_rms(o, expected_o) < OUTPUT_ERROR
    assert max(map(relative_rms, states, expected_states)) < STATE_ERROR


def same(a, b):
    return all(map(torch.equal, a, b))


@gpu
@families
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.simulated("sm_90a")
def test_a_like_call_on_other_tensors_is_not_checked_again(family, v_first, launches):
    call = make_call(family, 2, batch=2) | {"state_v_first": v_first}
    for factor in (1, -2, 3):
        assert_right(call | {name: factor * call[name] for name in ("v", "initial_state")})
    assert len(launches) == 1
    assert_right(call | {"scale": 0.5})
    assert len(launches) == 2


@gpu
@pytest.mark.simulated("sm_90a")
def test_a_like_call_writes_its_own_out_and_still_refuses_gradients():
    call = make_call("lightning", 2)
    for _ in range(2):
        out = torch.zeros_like(call["v"])
        result = run(call | {"out": out})
        assert result[0] is out
        assert out._version == 1
        assert_right(call, result)
    with pytest.raises(ArgumentError, match="q requires a gradient"):
        run(call | {"q": call["q"].detach().requires_grad_(), "out": out})


@gpu
@families
def test_every_length_batch_and_scale_from_one_compile(family, compiles):
    for length, batch, scale in ((1, 3, 1), (2, 1, 0.25), (37, 2, -1.5)):
        assert_right(make_call(family, length, batch=batch) | {"scale": scale})
    assert len(compiles) == 1


@gpu
@families
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("sizes", [(64, 64), (64, 256), (96, 192), (128, 64)], ids=str)
def test_head_sizes_and_state_layouts(family, sizes, v_first):
    call = make_call(family, lengths=[3, 0, 9], sizes=sizes, dtype=torch.float16)
    if v_first:
        call |= {"initial_state": call["initial_state"].mT.contiguous(), "state_v_first": True}
    o, states = run(call)
    assert_right(call, (o, states))
    assert torch.equal(states[1], call["initial_state"][1])


@gpu
@pytest.mark.parametrize("gate", ["ready", "softplus", "bounded"])
def test_kda_gates_with_grouped_values(gate):
    assert_right(make_call("kda", 9, value_heads=6, gate=gate))


@gpu
@pytest.mark.parametrize("key_size", [64, 128])
def test_kda_with_a_doubled_beta_for_each_row(key_size):
    call = make_call("kda", 9, sizes=(key_size, 128))
    assert_right(call | {"beta": torch.randn_like(call["v"]), "allow_neg_eigval": True})


@gpu
@pytest.mark.parametrize("lengths", [None, [4, 0, 7]], ids=str)
@pytest.mark.simulated("sm_90a")
def test_lightning_in_reverse_with_its_own_decays(lengths):
    call = make_call("lightning", 9, lengths=lengths)
    call |= {"reverse": True, "g_gamma": -torch.rand(2, device="cuda")}
    out = torch.full_like(call["v"], torch.nan).transpose(1, 2).contiguous().transpose(1, 2)
    result = run(call | {"out": out})
    assert result[0] is out
    assert_right(call, result)


@gpu
@families
@pytest.mark.simulated("sm_90a", family="kda")
def test_states_are_optional(family):
    call = make_call(family, 5) | {"initial_state": None}
    o, states = run(call)
    assert_right(call, (o, states))
    alone, nothing = run(call | {"output_final_state": False})
    assert torch.equal(alone, o)
    assert nothing is None


@gpu
@families
@pytest.mark.simulated("sm_90a", family="kda")
def test_tokens_outside_the_bounds_give_zeros_and_bounds_are_clamped(family):
    call = make_call(family, lengths=[6, 6])

    def bounded(*bounds):
        return call | {"cu_seqlens": torch.tensor(bounds, device="cuda")}

    result = run(bounded(2, 5, 9))
    assert_right(bounded(2, 5, 9), result)
    assert not result[0][:, [0, 1, 9, 10, 11]].any()
    assert same(run(bounded(-3, 6, 1 << 40)), run(call))


@gpu
@pytest.mark.parametrize("empty", [2, 254, 300])
@pytest.mark.simulated("sm_90a")
def test_bounds_are_read_as_their_running_maximum(empty):
    call = make_call("lightning", lengths=[6, 4], heads=1, sizes=(64, 64)) | {"initial_state": None}
    o, states = run(call | {"cu_seqlens": torch.tensor([0, 6, *[0] * empty, 10], device="cuda")})
    assert_right(call, (o, states[[0, -1]]))
    assert not states[1:-1].any()


def gdn_call(**options):
    call = make_call("kda", lengths=[5, 0, 4], value_heads=4, **options)
    biases = {"dt_bias": call["dt_bias"][:4]} if "dt_bias" in call else {}
    return {name: x for name, x in call.items() if name != "lower_bound"} | biases | {"g": call["g"][..., 0]}


@gpu
@pytest.mark.parametrize(("gate", "sizes"), [("ready", (128, 128)), ("softplus", (96, 192))], ids=str)
def test_gated_delta_rule(gate, sizes):
    call = gdn_call(gate=gate, sizes=sizes)
    assert_right(as_kda(call), fused_recurrent_gated_delta_rule(**call))


@gpu
def test_gated_delta_rule_with_no_gate_with_no_beta_and_with_a_gate_for_each_channel():
    call = gdn_call(gate="ready")
    gk = -torch.rand_like(as_kda(call)["g"])
    for given, meant in (
        ({"g": None, "beta": None}, {"g": 0 * gk, "beta": torch.ones_like(call["beta"])}),
        ({"g": None, "gk": gk}, {"g": gk}),
    ):
        assert_right(call | meant, fused_recurrent_gated_delta_rule(**call | given))


@pytest.mark.parametrize("name", ["gk", "gv"])
def test_gated_delta_rule_refuses_a_second_gate(name):
    call = gdn_call(device="cpu")
    with pytest.raises(ArgumentError, match="gv, and gk beside g, have no kernel"):
        fused_recurrent_gated_delta_rule(**call, **{name: call["v"]})


@gpu
@families
@pytest.mark.simulated("sm_90a", family="kda")
def test_views_give_the_bits_of_contiguous_tensors(family):
    call = make_call(family, 4, batch=2)
    for start, step in ((8, 1), (1, 1), (0, 2)):
        views = {}
        for name in {*TOKENS, "initial_state", "dt_bias"} & call.keys():
            size = call[name].shape[-1]
            wide = call[name].new_zeros(*call[name].shape[:-1], 2 * size + 16)
            views[name] = wide[..., start : start + step * size : step].copy_(call[name])
        assert same(run(call | views), run(call))


@gpu
@families
def test_nothing_to_do(family):
    call = make_call(family, 0, batch=2)
    assert torch.equal(run(call)[1], call["initial_state"])
    assert not run(call | {"initial_state": None})[1].any()
    assert run(make_call(family, batch=0))[1].shape == (0, 2, 128, 128)


@gpu
@pytest.mark.hardware
@families
def test_a_graph_on_a_side_stream_replays_with_new_lengths(family):
    call = make_call(family, lengths=[10, 6, 4])
    run(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(call)
    for bounds in ([0, 10, 16, 20], [3, 4, 15, 15]):
        call["cu_seqlens"].copy_(torch.tensor(bounds))
        graph.replay()
        assert_right(call, result)


@gpu
@families
@pytest.mark.hardware
def test_offsets_past_32_bits(family, needs_gib):
    needs_gib(30)
    call = make_call(family, 3)
    far = call["v"].new_empty(1, 3, 2**31 + 512)
    k, v = far[..., :512].view(1, 3, 4, 128).split(2, 2)
    assert same(run(call | {"k": k.copy_(call["k"]), "v": v.copy_(call["v"])}), run(call))


@gpu
def test_kda_takes_parameters_that_require_gradients():
    call = make_call("kda", 2)
    assert not run(call | {"A_log": call["A_log"].requires_grad_()})[0].requires_grad


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("kda", {"beta": torch.zeros(1, 5, 2, 64)}, "pass [B, T, HV, V] = [1, 5, 2, 128]"),
        ("kda", {"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False}, "allow_neg_eigval doubles"),
        ("kda", {"initial_state": torch.zeros(2, 2, 128, 128)}, "pass [N, HV, K, V] = [1, 2, 128, 128]"),
        ("kda", {}, "q is on cpu"),
        ("lightning", {"out": torch.zeros(1, 4, 2, 128).bfloat16()}, "out has shape [1, 4, 2, 128]"),
        ("lightning", {"g_gamma": torch.zeros(2, requires_grad=True)}, "forward only"),
        ("lightning", {"layer_idx": 25}, "layer 25 of 24 has no decay"),
    ],
)
def test_refuses(family, changes, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        run(make_call(family, 5, device="cpu") | changes)
