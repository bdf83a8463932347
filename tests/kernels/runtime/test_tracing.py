"""Every kernel traces whole, and exports. Nothing is launched, so CI runs these on the lowest torch too."""

# ruff: noqa: E402

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import checkpoint

import cula_kernels
from cula_kernels.runtime import arguments
from cula_kernels.runtime.launch import Card
from tests.kernels import layer_cases, pool_cases, prefill_cases
from tests.kernels.gradient_cases import gradients, seeds_for
from tests.kernels.pool_cases import Layer

# torch's compiler warns of its own deprecations.
pytestmark = pytest.mark.filterwarnings("default")


def on_a_pool(family, **options):
    return pool_cases.make_call(3, 2, 2, family=family, device="cpu", **options)


def sequences(family):
    return prefill_cases.make_call(family, lengths=[3, 4], device="cpu")


def product():
    names, matrix = ("a", "a_scales", "b", "b_scales"), cula_kernels.nvfp4_quantize(torch.ones(128, 128))[:2]
    return dict(zip(names, [each.clone() for each in matrix * 2], strict=True)) | {"alpha": 2.0}


def commit():
    call = on_a_pool("kda")
    return {"drafts": torch.zeros(3, 4, 2, 384), "counts": torch.ones(3).int()} | {
        name: call[name] for name in ("state", "indices")
    }


def flush():
    state = (call := on_a_pool("gdn"))["state"]
    return {"state": state, "journal": cula_kernels.new_journal("gdn", state), "indices": call["indices"]}


CALLS = {"commit_drafts": commit, "flush_journal": flush, "nvfp4_gemm": product}
CALLS["causal_conv1d"] = lambda: {"x": torch.ones(2, 5, 8), "weight": torch.ones(8, 4), "activation": "silu"}
CALLS["rms_norm_gated"] = lambda: {"x": torch.ones(5, 8), "g": torch.ones(5, 8), "weight": None, "bias": None}
for family, long in (("kda", "kda"), ("gdn", "gated_delta_rule"), ("lightning", "lightning_attn")):
    CALLS |= {
        f"chunk_{long}": lambda family=family: sequences(family),
        f"fused_recurrent_{long}": lambda family=family: sequences(family),
        f"{family}_prefill": lambda family=family: pool_cases.packed(on_a_pool(family, length=4), [4, 1, 2]),
        f"{family}_decode": lambda family=family: pool_cases.with_layer(on_a_pool(family)),
        f"{family}_verify": lambda family=family: on_a_pool(family, length=4),
        f"{family}_verify_states": lambda family=family: pool_cases.with_token_states(
            on_a_pool(family, length=4)
        ),
    }


def layouts(results):
    leaves = torch.utils._pytree.tree_leaves(results)
    return [None if x is None else (tuple(x.shape), x.dtype) for x in leaves]


@pytest.fixture
def kernels(monkeypatch, unprepared):
    """CPU tensors pass every check, and a launch only notes its kernel's name here."""
    launched = []
    monkeypatch.setattr(arguments, "card_of", lambda _: Card("sm_90a", 4))
    monkeypatch.setattr(Card, "launcher", lambda _, kernel, *__: lambda *_: launched.append(kernel.__name__))
    torch.compiler.reset()
    return launched


@pytest.mark.parametrize("name", [name for name in CALLS if name != "nvfp4_gemm"])
def test_a_whole_graph_launches_what_an_eager_call_does(name, kernels):
    call, function = CALLS[name](), getattr(cula_kernels, name)
    expected = layouts(function(**call))
    assert (
        layouts(torch.compile(lambda call: function(**call), fullgraph=True, backend="aot_eager")(call))
        == expected
    )
    assert kernels[:1] * 2 == kernels != []
    with FakeTensorMode() as mode:
        fakes = {key: mode.from_tensor(x) if torch.is_tensor(x) else x for key, x in call.items()}
        assert layouts(function(**fakes)) == expected
    assert len(kernels) == 2


@pytest.mark.parametrize("family", pool_cases.FAMILIES)
def test_a_whole_layer_is_one_graph_in_both_passes(family, kernels):
    seeds = seeds_for(call := layer_cases.with_layer(sequences(family)))

    def run(**call):
        return prefill_cases.run(call)

    expected, launched = layouts(layer_cases.differentiated(run, call, seeds)), kernels.copy()
    assert (launched[0], *launched[2:5], *launched[-2:]) == (
        "ConvolutionKernel", "NormKernel", "NormGradientKernel", "TermsKernel",
        "ConvolutionGradientKernel", "TermsKernel",
    )  # fmt: skip
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert layouts(layer_cases.differentiated(compiled, call, seeds)) == expected
    assert kernels == launched * 2


@pytest.mark.parametrize("family", pool_cases.FAMILIES)
def test_so_does_its_backward_pass(family, kernels):
    seeds = seeds_for(call := sequences(family))
    expected, launched = layouts(gradients(call, seeds)), kernels.copy()
    compiled = torch.compile(prefill_cases.run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert layouts(gradients(call, seeds, compiled)) == expected
    assert kernels == launched * 2


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_an_exported_program_holds_the_operator(name, strict):
    program = torch.export.export(Layer(name), (CALLS[name](),), strict=strict)
    assert f"cula.{name}.default" in program.graph_module.code


def test_the_length_of_an_exported_program_may_be_dynamic(kernels):
    call, length = sequences("kda"), torch.export.Dim("length", max=4096)
    shapes = {key: {1: length} if key in prefill_cases.TOKENS else None for key in call}
    program = torch.export.export(
        Layer("chunk_kda"), (call,), dynamic_shapes=(shapes,), strict=False
    ).module()
    assert program(prefill_cases.make_call("kda", lengths=[30, 4], device="cpu"))[0].shape[1] == 34
    assert kernels == ["PrefillKernel"]


@pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])
@pytest.mark.parametrize("way", ["exported", "compiled", "compiled jvp"])
def test_a_graph_drops_no_tangent(name, way, kernels):
    call = CALLS[name]()
    layer = (
        torch.export.export(Layer(name), (call,), strict=False).module() if way == "exported" else Layer(name)
    )

    def output(v):
        return layer(call | {"v": v})[0]

    def tangent():
        if way == "compiled jvp":
            return torch.compile(lambda v: torch.func.jvp(output, (v,), (v,)), backend="aot_eager")(call["v"])
        with forward_ad.dual_level():
            function = torch.compile(output, backend="aot_eager") if way == "compiled" else output
            return function(forward_ad.make_dual(call["v"], call["v"].clone()))

    with pytest.raises(NotImplementedError, match="v has a tangent"):
        tangent()


@pytest.mark.parametrize(("is_saved", "forward_passes"), [(True, 1), (False, 2)])
def test_selective_checkpointing_sees_the_operator(is_saved, forward_passes, kernels):
    call = sequences("kda")
    function = cula_kernels.chunk_kda
    saved = [torch.ops.cula.chunk_kda.default] * is_saved
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, saved)

    def layer(v):
        return function(**call | {"v": v})[0].square()

    checkpoint.checkpoint(
        layer, call["v"].requires_grad_(), use_reentrant=False, context_fn=contexts
    ).sum().backward()
    assert kernels.count("GradientKernel") == 1
    assert kernels.count("PrefillKernel") == forward_passes
