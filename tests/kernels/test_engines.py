"""The functions of docs/engines.md, on tensors laid out as the engines lay them out."""

# ruff: noqa: E402

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_kernels.runtime import launch
from tests.kernels import pool_cases
from tests.kernels.pool_cases import make_call, packed, reference, relative_rms
from tests.test_docs import PROGRAMS

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a")]
KDA = {"heads": 2, "value_heads": 2, "gate": "bounded", "gate_dtype": torch.bfloat16}
GDN = {"heads": 1, "value_heads": 2, "family": "gdn", "gate_dtype": torch.bfloat16}
LIGHTNING = {
    "heads": 2,
    "value_heads": 2,
    "family": "lightning",
    "pool_dtype": torch.bfloat16,
    "by_channel": True,
}


@pytest.fixture(scope="module")
def page():
    names = {}
    exec(compile(PROGRAMS["engines.md"], "docs/engines.md", "exec"), names)
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def request(length, options, padding=0):
    """Three sequences, of which the last is padding, on a pool whose slots are pages with room to spare."""
    call = make_call(3, length=length, slots=7, **options) | {
        "indices": integers(4, 2, padding),
        "null_slot": padding,
    }
    if not options.get("by_channel"):
        pool = call["state"]
        call["state"] = pool.new_zeros(7, pool[0].numel() + 64)[:, 64:].view(pool.shape).copy_(pool)
    return call


def gate(call):
    return {name: call[name] for name in call.keys() & {"A_log", "dt_bias", "lower_bound"}}


def mixed_qkv(call):
    return torch.cat([call[name].flatten(0, 1).flatten(1) for name in "qkv"], dim=1)


def across(call, *names):
    return [call[name].transpose(0, 1) for name in names]


def prompts(options, padding=0, length=40, kept=32):
    """A prompt that starts afresh and leaves a checkpoint in slot 5, a decode and a padded row; and their judge."""
    call, lengths = request(length, options, padding), [length, 1, 2]
    fresh = call | {"state": call["state"].clone()}
    fresh["state"][4] = 0
    if padding < 0:
        call["state"][4] = 0  # SGLang clears a new request's slot itself
    expected_o, expected_pool = reference(fresh | {"counts": integers(*lengths)})
    if kept:
        expected_pool[5] = reference(fresh | {"counts": integers(kept, 0, 0)})[1][4]

    def judge(o, scale=1.0):
        wanted = scale * packed({"v": expected_o}, lengths)["v"]
        assert relative_rms(o.view(wanted.shape), wanted) < 0.008
        written = [4, 2, 5] if kept else [4, 2]
        assert max(relative_rms(call["state"][slot], expected_pool[slot]) for slot in written) < 0.008
        assert all(
            torch.equal(call["state"][slot].double(), expected_pool[slot])
            for slot in {*range(7)} - {*written}
        )

    return packed(call, lengths), judge


def vllm_metadata(call):
    return SimpleNamespace(
        non_spec_state_indices_tensor=call["indices"],
        non_spec_query_start_loc=call["cu_seqlens"],
        has_initial_state=integers(0, 1, 0).bool(),
        checkpoint=SimpleNamespace(checkpoint_offsets=integers(32, 0, 0), state_indices=integers(5, 0, 0)),
    )


def run_vllm_kda_prefill(page):
    call, judge = prompts(KDA)
    out = torch.empty_like(call["v"])
    tokens = (*page.split(mixed_qkv(call), call["state"]), call["g"], call["beta"])
    assert page.vllm_kda_prefill(*tokens, call["state"], vllm_metadata(call), out, **gate(call)) is out
    judge(out)


def run_vllm_kda_decode(page):
    call = request(1, KDA)
    expected, out = reference(call), torch.empty(1, 3, 2, 128, dtype=torch.bfloat16, device="cuda")
    page.vllm_kda_decode(
        mixed_qkv(call), *across(call, "g", "beta"), call["state"], call["indices"], out, **gate(call)
    )
    pool_cases.assert_matches(call, out.transpose(0, 1), expected)


def run_vllm_kda_verify(page):
    call, lengths, accepted = request(4, KDA), [4, 2, 0], integers(3, 1, 1)
    expected_o, expected_pool = reference(call | {"counts": accepted})
    ragged, table = packed(call, lengths), call["indices"][:, None].repeat(1, 4)
    tokens = map(ragged.get, pool_cases.TOKENS)
    o, commit = page.vllm_kda_verify(*tokens, call["state"], table, ragged["cu_seqlens"], **gate(call))
    commit(accepted)
    pool_cases.assert_matches(call, o, (packed({"v": expected_o}, lengths)["v"], expected_pool))


def test_vllms_kda_calls_need_only_the_kernels_that_were_precompiled(page, launches, compiles, monkeypatch):
    monkeypatch.setattr(launch.compiled, "precompile", lambda *_, **__: None)
    page.fill_cache("sm_90a", heads=2)
    precompiled = set(launches)
    launches.clear()
    for run in (run_vllm_kda_prefill, run_vllm_kda_decode, run_vllm_kda_verify):
        run(page)
    assert set(launches) == precompiled
    assert len(precompiled) >= 4


def test_vllms_fused_kda_decode(page):
    call = request(1, KDA)
    conv1d, cache = (
        torch.nn.Conv1d(768, 768, 4, groups=768, bias=False).cuda(),
        torch.randn(7, 5, 768).bfloat16().cuda(),
    )
    o_norm, spare = SimpleNamespace(weight=torch.randn(128, device="cuda"), eps=1e-5), cache[:, 3:].clone()
    g2 = torch.randn_like(call["v"])
    layer = {
        "conv_state": cache[:, :3].mT,
        "conv_weight": conv1d.weight.detach()[:, 0],
        "norm_weight": o_norm.weight,
    }
    expected, kept = pool_cases.layer_reference(call | layer | {"output_gate": g2})
    first = (mixed_qkv(call), *across(call, "g", "beta"), call["state"], call["indices"], None)
    o = page.vllm_fused_kda_decode(*first, conv1d, cache, g2[:, 0], o_norm, **gate(call))
    pool_cases.assert_matches(call, o.transpose(0, 1), expected)
    assert torch.equal(cache, torch.cat([kept.mT, spare], dim=1))


def test_vllms_gdn_prefill(page):
    call, judge = prompts(GDN)
    metadata = vars(vllm_metadata(call)).values()
    judge(
        page.vllm_gdn_prefill(
            mixed_qkv(call), call["g"][0], call["beta"][0], call["state"], *metadata, **gate(call)
        )
    )


def test_vllms_gdn_decode(page):
    call = request(1, GDN)
    expected, out = reference(call), torch.empty_like(call["v"])
    b, a = torch.cat([call["beta"][:, 0], call["g"][:, 0]], dim=1).chunk(2, dim=1)
    page.vllm_gdn_decode(mixed_qkv(call), a, b, call["state"], call["indices"], out, **gate(call))
    pool_cases.assert_matches(call, out, expected)


@pytest.mark.parametrize(("kept", "slot"), [(0, 5), (21, 5), (21, 0)])
def test_vllms_lightning_prefill(page, kept, slot):
    call, judge = prompts(LIGHTNING, padding=-1, kept=kept if slot else 0)
    call["state"][4] = torch.nan
    first = (*(call[name][0].float() for name in "qkv"), call["g_gamma"].view(2, 1, 1), call["state"].mT)
    checkpoint = SimpleNamespace(checkpoint_offsets=integers(kept, 0, 0), state_indices=integers(slot, 6, 0))
    rows = call["indices"], call["cu_seqlens"], integers(0, 1, 0).bool()
    judge(page.vllm_lightning_prefill(*first, *rows, checkpoint), 128**0.5)


def test_vllms_lightning_decode(page):
    call = request(1, LIGHTNING, padding=-1) | {"scale": 1.0}
    expected, tokens = reference(call), (call[name].transpose(1, 2).contiguous() for name in "qkv")
    assert call["state"].mT.is_contiguous()
    o = page.vllm_lightning_decode(*tokens, call["g_gamma"].view(2, 1, 1), call["state"].mT, call["indices"])
    pool_cases.assert_matches(call, o.view(call["v"].shape), expected)


def test_sglangs_extend_with_128_empty_sequences(page):
    call, judge = prompts(KDA, padding=-1, length=70, kept=64)
    indices, chunks = (integers(*first, *[-1] * 128) for first in ((4, 2, -1), (1, -1, -1)))
    bounds = torch.cat([call["cu_seqlens"], integers(*[0] * 128)])
    tokens = map(call.get, pool_cases.TOKENS)
    tracked = torch.full((131, *call["state"].shape[1:]), torch.nan, device="cuda")
    o = page.sglang_extend(*tokens, call["state"], indices, bounds, chunks, tracked, **gate(call))
    call["state"][5] = tracked[0]  # as SGLang does next
    judge(o)


def test_sglangs_packed_decode(page):
    call = request(1, KDA, padding=-1)
    call["indices"][0] = 0
    expected, a, b = reference(call), call["g"].flatten(1), call["beta"].transpose(0, 1)
    o = page.sglang_packed_decode(mixed_qkv(call), a, b, call["state"], call["indices"], **gate(call))
    pool_cases.assert_matches(call, o.transpose(0, 1), expected)


def test_sglangs_target_verify_of_trees_of_16(page):
    call, last = pool_cases.random_trees(request(16, KDA, padding=-1)), integers(15, 6, 0)
    call["parents"].clamp_(min=0)
    expected, flat = pool_cases.tree_reference(call | {"counts": last + 1}), packed(call, [16] * 3)
    first = (*map(flat.get, pool_cases.TOKENS), call["state"], call["indices"], flat["cu_seqlens"])
    o, commit = page.sglang_target_verify(*first, call["parents"], **gate(call))
    commit(last)
    pool_cases.assert_matches(call, o.view(call["v"].shape), expected)
