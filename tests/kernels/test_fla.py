"""Our functions beside fla's, and behind its dispatch."""

# ruff: noqa: E402

import inspect
import warnings
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from cula_core.errors import UnsupportedError
from cula_kernels.runtime.launch import Card
from tests.kernels import layer_cases, pool_cases
from tests.kernels.gradient_cases import assert_gradients_match, errors, training_call
from tests.kernels.prefill_cases import ERROR, assert_matches, bf16_autocast, families, make_call
from tests.support import posing_as

# fla and Triton warn on import.
pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture
def fla():
    return pytest.importorskip("fla.ops", reason="needs fla-core and triton")


@pytest.fixture
def calls(fla, monkeypatch):
    monkeypatch.setattr("cula_kernels.integrations.fla._warned", set())
    cula_kernels.fla.enable()
    cula_kernels.fla.calls(reset=True)
    return cula_kernels.fla.calls


@pytest.fixture
def their_chunk_kda(fla, monkeypatch):
    """Stands in for fla's kernels, which need a real card."""
    module = inspect.getmodule(inspect.unwrap(fla.chunk_kda))
    monkeypatch.setattr(module, "ChunkKDAFunction", SimpleNamespace(apply=lambda *_: "fla's result"))


def positional(each):
    parameters = inspect.signature(each).parameters.values()
    return [(x.name, x.default) for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize(
    "name", [name for name in cula_kernels.__all__ if name.startswith(("chunk_", "fused_recurrent_"))]
)
def test_the_arguments_are_those_of_fla(name, fla):
    assert positional(getattr(cula_kernels, name)) == positional(getattr(fla, name))


@pytest.mark.gpu
@pytest.mark.parametrize("family", families(names=("kda", "lightning")))
@pytest.mark.simulated("sm_90a")
def test_fla_runs_and_trains_on_our_kernels_and_ignores_strays(family, fla, calls):
    function, name = (
        (fla.chunk_kda, "chunk_kda") if family == "kda" else (fla.chunk_lightning_attn, "chunk_simple_gla")
    )
    call = training_call(family, 40)
    assert_matches(call, function(**call, use_cache=True, norm_weight=call["v"]))
    assert_gradients_match(call, function=lambda call: function(**call))
    assert calls() == {name: (2, 0)}


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_parameters_in_a_models_shapes_get_gradients_in_those_shapes(fla, calls):
    call = make_call("kda", 20)
    found = []
    for shapes in ((2, 256), ((1, 1, 2, 1), (2, 128))):
        shaped = [
            call[name].view(shape).requires_grad_()
            for name, shape in zip(("A_log", "dt_bias"), shapes, strict=True)
        ]
        o, _ = fla.chunk_kda(**call | dict(zip(("A_log", "dt_bias"), shaped, strict=True)))
        found.append(torch.autograd.grad(o.float().square().sum(), shaped))
    assert [each.shape for each in found[1]] == [(1, 1, 2, 1), (2, 128)]
    assert all(torch.equal(flat, each.flatten()) for flat, each in zip(*found, strict=True))
    assert calls() == {"chunk_kda": (2, 0)}


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_short_prompts_with_fp32_queries_and_keys_under_autocast(fla, calls):
    call = make_call("kda", 5)
    with bf16_autocast():
        result = fla.fused_recurrent_kda(
            **call | {name: call[name].float() for name in "qk"}, use_cache=True, norm_weight=call["v"]
        )
    assert_matches(call, result)
    assert calls() == {"fused_recurrent_kda": (1, 0)}


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_gated_delta_rule_token_by_token(fla, calls):
    call = make_call("kda", 5, gate="softplus")
    call |= {"g": call["g"][..., 0], "dt_bias": call["dt_bias"][:2]}
    del call["lower_bound"]
    assert_matches(pool_cases.as_kda(call), fla.fused_recurrent_gated_delta_rule(**call))
    assert calls() == {"fused_recurrent_gated_delta_rule": (1, 0)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["chunk_simple_gla", "fused_recurrent_simple_gla"])
@pytest.mark.simulated("sm_90a")
def test_simple_gla_with_a_constant_gate_as_ling_gives_it(name, fla, calls):
    call = make_call("lightning", 20, batch=2)
    del call["layer_idx"], call["num_layers"]
    slope = -torch.rand(2, device="cuda")
    assert_matches(
        call | {"g_gamma": slope}, getattr(fla, name)(**call, g=slope[None, None].expand(2, 20, 2))
    )
    assert calls() == {name: (1, 0)}


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_flas_entry_for_a_pool(fla, calls):
    call = pool_cases.make_call(by_channel=True)
    expected, tokens = pool_cases.reference(call), dict(call)
    pool, indices = tokens.pop("state").mT, tokens.pop("indices")
    entry = inspect.getmodule(fla.fused_recurrent_kda).fused_recurrent_kda_fwd
    o, state = entry(**tokens, initial_state=pool, ssm_state_indices=indices)
    assert state is pool
    pool_cases.assert_matches(call, o, expected)


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_a_gate_that_varies_is_left_to_fla(fla, calls, monkeypatch):
    module = inspect.getmodule(inspect.unwrap(fla.fused_recurrent_simple_gla))
    monkeypatch.setattr(module, "fused_recurrent", lambda **_: ("fla's", "result"))
    q, k, v = map(make_call("lightning", 5).get, "qkv")
    with pytest.warns(cula_kernels.fla.FallbackWarning, match="may differ between tokens"):
        assert fla.fused_recurrent_simple_gla(q, k, v, g=-torch.rand(1, 5, 2, device="cuda")) == (
            "fla's",
            "result",
        )


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_other_calls_go_to_fla_with_one_warning_a_reason(fla, calls, their_chunk_kda, monkeypatch):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (3, 4):
            assert fla.chunk_kda(**make_call("kda", length, sizes=(256, 128))) == "fla's result"
        assert fla.chunk_kda(**make_call("kda", 3, dtype=torch.float32)) == "fla's result"
    first, second = (str(each.message) for each in caught)
    assert "chunk_kda runs on fla's kernels" in first
    assert ("head size 256" in first, "q is torch.float32" in second) == (True, True)
    monkeypatch.setenv("FLA_CULA", "0")
    assert fla.chunk_kda(**make_call("kda", 3)) == "fla's result"
    assert calls(reset=True) == {"chunk_kda": (0, 3)}
    assert calls() == {}


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_a_card_that_we_cannot_serve_is_left_to_fla(fla, calls, their_chunk_kda, monkeypatch, unprepared):
    monkeypatch.setattr("cula_kernels.runtime.arguments.card_of", lambda _: Card("sm_75", 40))
    with pytest.warns(cula_kernels.fla.FallbackWarning, match="there is no kernel for"):
        assert fla.chunk_kda(**make_call("kda", 3)) == "fla's result"


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_an_untested_cutedsl_leaves_the_call_to_fla(fla, calls, their_chunk_kda):
    with posing_as("4.99.0"), pytest.warns(cula_kernels.fla.FallbackWarning, match="CULA_ALLOW_UNTESTED=1"):
        assert fla.chunk_kda(**make_call("kda", 3)) == "fla's result"
    assert calls() == {"chunk_kda": (0, 1)}


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_intermediate_states_have_flas_static_shape_under_use_graph(fla, calls):
    for lengths, runs in (([128, 0, 0, 0], 2), ([1, 1, 1, 125], 5)):
        call = make_call("kda", lengths=lengths) | {"return_intermediate_states": True}
        kept, static = (fla.chunk_kda(**call, use_graph=each, max_num_seqs=4)[2] for each in (False, True))
        assert (kept.shape[1], static.shape[1]) == (runs, 128 // 64 + 4 - 1)
        assert torch.equal(static[:, :runs], kept)
        assert not static[:, runs:].any()
    assert calls() == {"chunk_kda": (4, 0)}


def test_the_version_of_fla_is_checked(fla, monkeypatch):
    enable, patched = (
        cula_kernels.fla.enable.__wrapped__,
        inspect.getmodule(fla.fused_recurrent_gated_delta_rule),
    )
    before = dict(vars(patched))
    monkeypatch.setattr("fla.__version__", "0.5.11")
    with pytest.raises(UnsupportedError, match=r"fla-core is 0\.5\.11, .* Install fla-core 0\.6\.2"):
        enable()
    monkeypatch.setattr("fla.__version__", "0.10.0.dev3")
    monkeypatch.setattr("fla.backends.register", lambda *_, **__: lambda route: route)
    with pytest.warns(cula_kernels.fla.FallbackWarning, match="patches nothing"):
        enable()
    assert vars(patched) == before


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_the_modules_around_a_recurrence_run_and_train_on_our_kernels(fla, calls):
    from fla.modules import FusedRMSNormGated, ShortConvolution

    convolution, norm = ShortConvolution(256, 4, bias=True).cuda(), FusedRMSNormGated(128).cuda()
    x, g = torch.randn(2, 1, 30, 256, device="cuda").bfloat16()
    bounds, seed = torch.tensor([0, 11, 30], device="cuda"), torch.randn(1, 30, 2, 128, device="cuda")

    def theirs(x, g):
        y, state = convolution(x, output_final_state=True, cu_seqlens=bounds)
        return norm(y.view(seed.shape), g.view(seed.shape)), state

    def exact(x, g):
        weights = convolution.weight[:, 0], convolution.bias
        y, state = layer_cases.convolution(x, *weights, activation="silu", cu_seqlens=bounds)
        return layer_cases.norm(
            y.view(seed.shape), g.view(seed.shape), norm.weight, None, eps=norm.eps
        ), state

    call, seeds = {"x": x, "g": g}, (seed, torch.randn(2, 256, 4, device="cuda"))
    found = layer_cases.differentiated(theirs, call, seeds)
    assert max(errors(found, layer_cases.differentiated(exact, call, seeds, torch.float64)).values()) < ERROR
    assert calls() == {"causal_conv1d": (1, 0), "rms_norm_gated": (1, 0)}


def test_the_convolution_and_the_norm_have_the_arguments_of_fla(fla):
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    for theirs in (causal_conv1d, rms_norm_gated):
        assert positional(getattr(cula_kernels, theirs.__name__)) == positional(theirs)
