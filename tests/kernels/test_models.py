"""Whole models of other libraries, small and randomly initialised, train and generate through `fla.enable()`."""

# ruff: noqa: E402

from contextlib import contextmanager
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from tests.kernels.models import MODELS, build
from tests.kernels.prefill_cases import relative_rms

# fla, Triton and transformers warn on import.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]

AROUND_FLAS_TWO = {"causal_conv1d": (6, 0), "rms_norm_gated": (2, 0)}
"""Each of the two layers of fla's model has three convolutions and a norm."""
LOGIT_ERROR, GRADIENT_ERROR = 0.02, 0.04
"""The models compute in bf16, so two right kernels differ by this much."""


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.hardware] * (name == "fla-kda")) for name in MODELS]
)
def name(request):
    """The other layers of fla's model are Triton kernels."""
    pytest.importorskip("transformers", minversion="5.27")
    pytest.importorskip("fla.models" if request.param == "fla-kda" else "fla.ops")
    cula_kernels.fla.enable()
    cula_kernels.fla.calls(reset=True)
    return request.param


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    """Triton takes each kernel's first configuration, which saves minutes."""
    autotuner = pytest.importorskip("triton.runtime.autotuner").Autotuner
    prune = autotuner.prune_configs
    monkeypatch.setattr(autotuner, "prune_configs", lambda self, kwargs: list(prune(self, kwargs))[:1])


@contextmanager
def without_us():
    """transformers' models run their own torch code, as they do for an export, and fla's its kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLA_CULA", "0")
        patch.setattr("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True)
        yield
    assert not cula_kernels.fla.calls()


@pytest.mark.parametrize(
    "autocast", [False, pytest.param(True, marks=pytest.mark.hardware)], ids=["bf16", "autocast"]
)
@pytest.mark.simulated("sm_90a")
def test_a_training_step(name, autocast):
    model = build(name).train().to(torch.float32 if autocast else torch.bfloat16)
    text = torch.randint(2, 1024, (2, 80), device="cuda")

    def step():
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, autocast):
            logits = model(text, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].float().mT, text[:, 1:]).backward()
        first_layer = model.get_decoder().layers[0].parameters()
        return logits.detach(), torch.cat([each.grad.flatten() for each in first_layer if each.requires_grad])

    with without_us():
        expected_logits, expected_gradients = step()
    logits, gradients = step()
    served = {"chunk_kda": (2, 0)} | AROUND_FLAS_TWO if name == "fla-kda" else {MODELS[name][1][0]: (1, 0)}
    assert cula_kernels.fla.calls() == served
    assert relative_rms(logits, expected_logits.double()) < LOGIT_ERROR
    assert relative_rms(gradients, expected_gradients.double()) < GRADIENT_ERROR


@pytest.mark.parametrize("prompt", [5, 70])
@pytest.mark.simulated("sm_90a", prompt=70)
def test_generation(name, prompt):
    """The logits of each new token are those that one pass over the whole text gives without us."""
    model, new = build(name).eval(), 6
    start = torch.randint(2, 1024, (2, prompt), device="cuda")
    made = model.generate(
        start, max_new_tokens=new, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    calls = cula_kernels.fla.calls(reset=True)
    assert sum(each.fla for each in calls.values()) == 0
    if name == "fla-kda":  # after the prompt, its convolution is a step of fla's own
        assert (calls.pop("causal_conv1d").ours, calls.pop("rms_norm_gated").ours) == (6, 2 * new)
    assert sum(each.ours for each in calls.values()) == new * (2 if name == "fla-kda" else 1)
    assert MODELS[name][1][1] in calls
    with without_us(), torch.no_grad():
        expected = model(made.sequences[:, :-1], use_cache=False).logits[:, -new:]
    assert relative_rms(torch.stack(made.logits, dim=1), expected.double()) < LOGIT_ERROR


@pytest.mark.simulated("sm_90a")
def test_no_model_that_calls_fla_is_left_out():
    folder = Path(pytest.importorskip("transformers", minversion="5.27").__file__).parent / "models"
    callers = {
        path.parent.name for path in folder.glob("*/modeling_*.py") if b', "fla")' in path.read_bytes()
    }
    assert callers == MODELS.keys() - {"fla-kda"}
