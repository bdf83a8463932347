"""A decode step with its layer's convolution and gated norm, against the three steps in float64."""

# ruff: noqa: E402

import re

import pytest

from cula_core.errors import ArgumentError

torch = pytest.importorskip("torch", exc_type=ImportError)

from tests.kernels.pool_cases import (
    FAMILIES,
    TOKENS,
    assert_layer_right,
    assert_matches,
    cloned,
    decode,
    layer_reference,
    make_call,
    with_layer,
)

gpu = pytest.mark.gpu


@gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="gdn")
def test_steps_in_a_row_with_padding_from_one_compile(family, compiles):
    for batch in (5, 1, 4):
        call = with_layer(make_call(batch, family=family)) | {"null_slot": 0}
        call["indices"][0] = 1 if batch == 1 else 0
        call["indices"][3:4] = -1
        for _ in range(2):
            assert_layer_right(call)
    assert len(compiles) == 1


@gpu
@pytest.mark.parametrize(
    ("shape", "options", "layer"),
    [
        ((2, 2, 128, 128), {"pool_dtype": torch.bfloat16}, {"channels_last": True}),
        ((1, 3, 128, 64), {"by_channel": True}, {"history": 4}),
        ((2, 2, 96, 192), {"family": "gdn", "dtype": torch.float16}, {"width": 2, "history": 1}),
        ((1, 2, 64, 256), {"pool_dtype": torch.bfloat16, "by_channel": True}, {"normalises": False}),
        ((1, 2, 128, 256), {"family": "lightning", "by_channel": True}, {"convolves": False}),
        ((1, 9, 64, 64), {"family": "gdn"}, {}),
    ],
    ids=["narrow", "by channel", "wide values", "no norm", "no convolution", "too many heads for a cluster"],
)
def test_other_forms(shape, options, layer):
    assert_layer_right(with_layer(make_call(2, *shape, **options), **layer))


@gpu
def test_parts_of_the_norm_and_of_the_convolution_are_optional():
    call = with_layer(make_call(2, 1, 2, 64, 64)) | {"norm_eps": 0.5, "gate_activation": "swish"}
    by_head = {
        "norm_weight": torch.randn(2 * 64, device="cuda").bfloat16(),
        "conv_state": call["conv_state"].float(),
    }
    for absent, changes in ((("conv_bias", "norm_weight"), {}), (("output_gate",), by_head)):
        assert_layer_right({name: x for name, x in (call | changes).items() if name not in absent})


@gpu
def test_views_of_a_packed_projection_on_the_second_axis():
    call = with_layer(make_call(3))
    across = cloned(call) | {name: call[name].transpose(0, 1) for name in (*TOKENS, "output_gate")}
    q, k, v = torch.cat([across[name] for name in "qkv"], dim=2).split([2, 2, 4], dim=2)
    version = across["conv_state"]._version
    assert torch.equal(decode(**across | {"q": q, "k": k, "v": v}), decode(**call).transpose(0, 1))
    assert all(torch.equal(across[name], call[name]) for name in ("state", "conv_state"))
    assert across["conv_state"]._version > version


@gpu
@pytest.mark.hardware
@pytest.mark.parametrize("value_heads", [16, 48])
def test_a_graph_of_overlapping_steps_replays_with_new_slots(value_heads):
    call = with_layer(make_call(40, 16, value_heads, family="gdn"))
    decode(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(8):
            o = decode(**call)
    for padded in range(3):
        call["indices"].copy_(torch.randperm(43)[:40])[padded] = -1
        stepwise = cloned(call)
        for _ in range(8):
            expected, kept = layer_reference(stepwise)
            decode(**stepwise)
        graph.replay()
        assert_matches(call, o, expected)
        assert torch.equal(call["state"], stepwise["state"])
        assert torch.equal(call["conv_state"], kept)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_mistakes_are_named_and_nothing_is_written(device):
    call = with_layer(make_call(device=device)) | {"norm_eps": 1e-5, "gate_activation": "sigmoid"}
    if device == "cuda":
        decode(**call)
    before = cloned(call)
    for name, spoil, message in (
        ("conv_weight", lambda x: None, "conv_state needs conv_weight"),
        ("conv_state", lambda x: None, "needs both conv_state and conv_weight"),
        ("conv_weight", lambda x: x[:, None], "which of a Conv1d is weight[:, 0]"),
        ("conv_weight", lambda x: x[1:], "pass [C, W] = [1024, 4]"),
        ("conv_state", lambda x: x.mT, "with the channels last; pass conv_state.mT"),
        ("conv_state", lambda x: x[1:], "pass [slots, C, W - 1] = [8, 1024, 3]"),
        ("conv_state", lambda x: x.half(), "conv_state is torch.float16"),
        ("conv_bias", lambda x: x[1:], "pass [C] = [1024]"),
        ("output_gate", lambda x: x[:, 0], "pass [N, 1, HV, V] = [5, 1, 4, 128]"),
        ("norm_weight", lambda x: x[1:], "pass [V] = [128] or [HV * V] = [512]"),
        ("norm_eps", lambda x: None, "norm_eps is None"),
        ("gate_activation", lambda x: "relu", "gate_activation is 'relu'; pass 'sigmoid', 'silu' or 'swish'"),
    ):
        with pytest.raises(ArgumentError, match=re.escape(message)):
            decode(**call | {name: spoil(call[name])})
    assert all(torch.equal(call[name], before[name]) for name in ("state", "conv_state"))
