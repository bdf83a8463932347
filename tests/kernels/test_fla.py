"""Our functions beside fla's, and behind its dispatch."""

# ruff: noqa: E402

import inspect

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from cula_kernels.kda.api import plan_chunk_kda
from tests.kernels.gradient_cases import assert_gradients_match
from tests.kernels.prefill_cases import assert_matches, families, make_call

# fla and Triton warn on import.
pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture
def fla():
    return pytest.importorskip("fla.ops", reason="needs fla-core and triton")


@pytest.mark.parametrize(
    "name", ["chunk_kda", "chunk_lightning_attn", "fused_recurrent_kda", "fused_recurrent_lightning_attn"]
)
def test_the_arguments_are_those_of_fla(name, fla):
    def positional(each):
        parameters = inspect.signature(each).parameters.values()
        return [(x.name, x.default) for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(cula_kernels, name)) == positional(getattr(fla, name))


@pytest.mark.gpu
@pytest.mark.parametrize("family", families())
def test_fla_dispatches_to_our_kernels(family, launches, fla):
    call = make_call(family)
    cula_kernels.fla.enable()
    assert_matches(call, (fla.chunk_kda if family == "kda" else fla.chunk_lightning_attn)(**call))
    assert [type(rule).__name__ for _, rule in launches] == [f"{family.title()}ChunkRule"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", families())
def test_fla_trains_with_our_kernels(family, launches, fla):
    cula_kernels.fla.enable()
    function = fla.chunk_kda if family == "kda" else fla.chunk_lightning_attn
    assert_gradients_match(make_call(family, heads=8), function=lambda call: function(**call))
    kernels = [kernel.__name__ for kernel, *_ in launches]
    assert kernels == (
        ["PrefillKernel", "SweepKernel", "GradientKernel"] if family == "kda" else ["PrefillKernel"] * 4
    )


@pytest.mark.gpu
def test_the_verifier_leaves_other_calls_to_fla():
    verify, call = cula_kernels.fla._verifier(plan_chunk_kda), make_call("kda")
    assert verify(**call) == (True, None)
    accepted, reason = verify(**make_call("kda", sizes=(256, 128)))
    assert not accepted
    assert "head size 256" in reason
