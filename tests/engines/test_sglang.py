"""SGLang's own attention backends, with our plugin loaded through its entry point, beside the stock ones."""

import pytest

from cula_core.errors import UnsupportedError
from tests.engines.worker import DISTANCE, PLACES, assert_alike, engine

OURS = ("--linear-attn-backend", "cula")
SHORT_RINGS = {"enable_linear_replayssm": True, "linear_replayssm_cache_len": 8}
LIVES = {
    "kda, a chain": ("kda", {}, "kda_verify_states"),
    "kda, a bounded gate and a tree": ("kda", {"lower_bound": -5.0, "topk": 2}, "kda_verify_states"),
    "gdn, a chain as tuples": ("gdn", {"enable_linear_lossless_verify": True}, "gdn_verify"),
    "gdn, a tree": ("gdn", {"topk": 2}, "gdn_verify_states"),
    "lightning": ("lightning", {}, "lightning_verify_states"),
}

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module", params=PLACES)
def sglang(request):
    with engine("sglang==1.0.1", "tests.engines.sglang_life", request.param) as call:
        yield call


@pytest.mark.parametrize("life", LIVES)
def test_a_life_with_drafts(sglang, life):
    kind, settings, verify = LIVES[life]
    report, log = sglang("live", kind, settings)
    assert_alike(report)
    prefill, decode = {f"{kind}_prefill"}, {f"{kind}_decode"}
    assert [calls for _, calls in report.values()] == [prefill, prefill, decode, {verify}, prefill, decode]
    (line,) = log
    assert line.startswith("INFO cula serves ")
    assert line.endswith("; prefill, decode, verify.")


@pytest.mark.parametrize(("kind", "settings"), [("gdn", {}), ("kda", {"linear_replayssm_cache_len": 26})])
def test_replayssm_means_our_journal(sglang, kind, settings):
    report, (line,), states_compared = sglang("with_replayssm", kind, settings)
    assert_alike(report)
    assert report["decode 3"][1] == {f"{kind}_decode"}
    assert "decode with a journal" in line
    assert states_compared == 4


@pytest.mark.parametrize(
    ("flags", "strategy"),
    [
        ((), "extra_buffer"),
        (("--speculative-algorithm", "NEXTN"), "extra_buffer"),
        (
            (
                "--enable-linear-replayssm",
                "--mamba-radix-cache-strategy=no_buffer",
                "--disable-overlap-schedule",
            ),
            "no_buffer",
        ),
    ],
    ids=["plain", "drafts", "ReplaySSM"],
)
def test_our_flag_changes_no_other_setting(sglang, flags, strategy):
    changed = {f"linear_attn_{phase}_backend": "cula" for phase in ("prefill", "decode", "verify")}
    assert sglang("settings_that_we_change", flags) == (changed, strategy)


def test_a_convolution_that_ours_is_not_stays_stock(sglang):
    report, (warning, _) = sglang("live", "gdn", {"layer": {"activation": None}})
    assert_alike(report)
    assert (report["two prompts"][1], report["decodes"][1]) == ({"gdn_prefill"}, {"gdn_decode"})
    assert warning.startswith(
        "WARNING cula leaves the convolution to SGLang's own kernels: its convolution ends"
    )


def test_decode_takes_qwens_projections_whole(sglang):
    assert sglang("with_whole_projections") == (0, 0)


@pytest.mark.parametrize("kind", ["kda", "gdn"])
def test_prefill_takes_the_convolution_and_a_refusal_gives_it_back(sglang, kind):
    assert sglang("keywords_of_prefill", kind, {})["conv_state"]
    assert sglang("after_a_refusal", kind) == (
        0,
        ["WARNING cula leaves some calls of extend to SGLang's own kernels: no."],
    )


@pytest.mark.parametrize("kind", ["kda", "gdn"])
def test_prefill_on_the_tables_of_a_graph(sglang, kind):
    distance, calls = sglang("in_a_prefill_graph", kind)
    assert distance < DISTANCE
    assert calls == {f"{kind}_prefill"}


def test_decode_takes_the_norm_that_a_model_offers(sglang):
    distance, is_taken = sglang("with_the_norms_gate")
    assert distance < DISTANCE
    assert is_taken


@pytest.mark.parametrize("kind", ["gdn", "lightning"])
def test_deterministic_inference_asks_for_batch_invariance(sglang, kind):
    for wanted in (False, True):
        keywords = sglang("keywords_of_prefill", kind, {"enable_deterministic_inference": wanted})
        assert keywords["batch_invariant"] is wanted


@pytest.mark.parametrize(
    ("flags", "served"),
    [
        ((), set()),
        (("--linear-attn-prefill-backend", "cula"), {"gdn_prefill"}),
        ((*OURS, "--linear-attn-prefill-backend", "triton"), {"gdn_decode"}),
    ],
    ids=["none", "prefill", "all but prefill"],
)
def test_each_flag_chooses_its_phase(sglang, flags, served):
    log, calls = sglang("start_up", "gdn", flags, "sm_90a", {})
    assert calls == served
    assert len(log) == len(served)


@pytest.mark.parametrize(
    ("arch", "settings", "reason", "served"),
    [
        ("sm_90a", {"size": 32}, "q has head size 32, which has no kernel", set()),
        ("sm_90a", SHORT_RINGS, "pass --linear-replayssm-cache-len 13", {"gdn_prefill"}),
        ("sm_90a", {"enable_linear_replayssm_spec": True}, "commits all layers' drafts", {"gdn_prefill"}),
        ("sm_100a", {}, "the card is sm_100a", set()),
    ],
    ids=["a head size", "short rings", "ReplaySSM with drafts", "a card"],
)
def test_what_is_not_served_stays_stock_with_one_warning(sglang, arch, settings, reason, served, request):
    if arch != "sm_90a" and request.node.get_closest_marker("hardware"):
        pytest.skip("only the simulator can be another card")
    log, calls = sglang("start_up", "gdn", OURS, arch, settings)
    (line,) = (each for each in log if each.startswith("WARNING"))
    assert reason in line
    assert calls == served


def test_another_release_stays_stock_with_one_warning(sglang):
    log, calls = sglang("start_up_of_release", "1.1.0")
    assert log == [
        "WARNING cula leaves every layer to SGLang's own kernels: SGLang is 1.1.0, but the plugin knows 1.0.1"
    ]
    assert not calls


def test_a_hook_that_fails_to_apply_is_an_error(sglang):
    with pytest.raises(UnsupportedError, match=r"cannot hook .*KDAAttnBackend\.renamed"):
        sglang("hook_what_is_not_there")
