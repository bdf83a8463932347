"""vLLM's own layer classes, with our plugin loaded through its entry point, beside the stock ones."""

import pytest

from cula_core.errors import UnsupportedError
from tests.engines.worker import DISTANCE, PLACES, assert_alike, engine
from tests.support import python

REQUIREMENT = "vllm==0.36.0"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "ERROR"}
MODELS = {"qwen3.5": "gdn", "qwen3-next": "gdn", "olmo": "gdn", "ling-2": "lightning"}
MODELS |= dict.fromkeys(("kimi", "kimi-k3", "glm", "ling-3"), "kda")

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module", params=PLACES)
def vllm(request):
    with engine(REQUIREMENT, "tests.engines.vllm_life", request.param, CULA_VLLM=" On ", **QUIET) as call:
        yield call


@pytest.mark.parametrize("model", MODELS)
def test_a_life_with_drafts(vllm, model):
    """In bf16 the stock Gated DeltaNet is itself 0.007 or more from its fp16 form, so the latter is the reference."""
    import torch

    report, log = vllm("live", model, {"drafts": 3}, *[torch.float16] * (MODELS[model] == "gdn"))
    assert_alike(report)
    prefill, decode, verify = (f"{MODELS[model]}_{step}" for step in ("prefill", "decode", "verify_states"))
    decode = verify if model == "ling-2" else decode  # its builder gives each decode the slots of drafts
    expected = [{prefill}, {prefill, decode}, {decode}, {verify}, {verify, prefill}, {verify}]
    assert [calls for _, calls in report.values()] == expected
    (line,) = log
    assert line.startswith("INFO cula serves ")
    assert line.endswith("; prefill, decode, drafts.")


def test_the_switch_keys_vllms_compiled_graphs_and_reaches_its_workers(vllm):
    assert vllm("where_the_switch_counts") == (True, True)


def test_lightning_with_no_drafts(vllm):
    report, _ = vllm("live", "ling-2", {})
    assert_alike(report)
    assert report["decodes beside padding"][1] == {"lightning_decode"}


def test_replayssm_means_our_journal_and_bf16_takes_the_norm_too(vllm):
    """With no card, the stock layer is in fp16. So the two differ by the roundings of their projections as well."""
    import torch

    settings = {"use_replayssm": True, "prefix_match_unit": 16, "dtype": torch.bfloat16}
    settings["sizes"] = {"linear_num_value_heads": 8}
    report, log = vllm("live", "qwen3.5", settings)
    assert_alike(report, 2 * DISTANCE)
    assert {name for _, calls in report.values() for name in calls} == {"gdn_prefill", "gdn_decode"}
    assert log[0].endswith("; prefill, decode with a journal.")


def test_with_recoverssm_only_the_drafts_are_handed_back(vllm):
    report, log = vllm("live", "kimi-k3", {"drafts": 3, "use_replayssm": True, "use_kda_recoverssm": True})
    assert_alike(report)
    assert report["some rejected, and a slot reused"][1] == {"kda_prefill"}
    assert [line.split(":")[0] for line in log] == [
        "WARNING cula leaves draft tokens to vLLM's own kernels",
        "INFO cula serves KimiK3DeltaAttention",
    ]


@pytest.mark.parametrize("model", ["qwen3.5", "kimi", "ling-3", "ling-2"])
def test_start_up_compiles_all_that_a_life_needs(vllm, model):
    late, rehearsed = vllm("kernels_after_start_up", model, {"drafts": 3})
    assert late == []
    assert rehearsed >= 3


def test_start_up_takes_as_much_scratch_memory_as_any_step(vllm):
    at_start, later = vllm("scratch_bytes", "qwen3.5")
    assert at_start >= later > 0


def test_batch_invariance_holds_across_a_split_prompt(vllm):
    assert vllm("is_invariant")


def test_weights_that_are_loaded_after_start_up_count(vllm):
    assert vllm("weights_loaded_later_count") < DISTANCE


@pytest.mark.parametrize(
    ("arch", "settings", "reason"),
    [
        ("sm_90a", {"sizes": {"linear_key_head_dim": 256}}, "q has head size 256, which has no kernel"),
        ("sm_90a", {"use_replayssm": True, "replayssm_buffer_len": 4}, "raise --replayssm-buffer-len"),
        ("sm_90a", {"use_replayssm": True, "drafts": 3}, "vLLM itself advance each layer's rings"),
        ("sm_100a", {}, "the card is sm_100a"),
    ],
    ids=["a head size", "short rings", "rings with drafts", "a card"],
)
def test_what_is_not_served_stays_stock_with_one_warning(vllm, arch, settings, reason, request):
    if arch != "sm_90a" and request.node.get_closest_marker("hardware"):
        pytest.skip("only the simulator can be another card")
    (line,), calls, distance = vllm("handed_back", "qwen3.5", arch, settings)
    assert line.startswith("WARNING cula leaves QwenGatedDeltaNetAttention to vLLM's own kernels: ")
    assert reason in line
    assert (calls, distance) == (set(), 0)


@pytest.mark.parametrize(("name", "reason"), [("Unknown", "does not know"), ("Theirs", "another plugin")])
def test_a_class_that_is_not_ours_to_replace_is_left_with_a_warning(vllm, name, reason):
    (line,), is_left = vllm("log_for_a_class_of_its_own", name)
    assert is_left
    assert reason in line


def test_a_hook_that_would_not_apply_is_an_error(vllm):
    with pytest.raises(UnsupportedError, match="KimiGatedDeltaNetAttention has no _forward"):
        vllm("build_with_a_renamed_method")


LOAD = """
import sys, types
from importlib.metadata import entry_points
sys.modules["vllm"] = types.SimpleNamespace(__version__="0.37.0")
(point,) = entry_points(group="vllm.general_plugins", name="cula")
before = set(sys.modules)
point.load()()
print(*sorted(set(sys.modules) - before))
"""


def test_without_its_switch_the_plugin_imports_only_itself(monkeypatch):
    monkeypatch.delenv("CULA_VLLM", raising=False)
    done = python(LOAD)
    assert done.stdout.split() == [
        "cula_kernels",
        "cula_kernels.integrations",
        "cula_kernels.integrations.vllm",
    ]
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("false", ""),
        ("1", "vLLM is 0.37.0, but the plugin knows 0.36.0"),
        ("ja", "CULA_VLLM is 'ja'; set it to 1 or 0"),
    ],
)
def test_another_release_or_a_wrong_switch_is_named(value, said, monkeypatch):
    monkeypatch.setenv("CULA_VLLM", value)
    done = python(LOAD)
    assert said in done.stderr
    assert bool(done.stderr) == bool(said)
    assert (done.returncode != 0) == (value == "ja")
