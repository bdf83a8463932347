"""Steps on a pool with a journal, beside the same without one and a bare read of the states."""

# ruff: noqa: E402

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

import cula_kernels
from bench.device_clock import CLOCK, hold_to_target
from bench.serving import GATE, HEADS, SIZE, gdn_tokens, layer, pools, shuffled, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(timer=CLOCK), pytest.mark.filterwarnings("default")]

CYCLE = 36
"""Decode folds a journal at every ninth step, and verify of four tokens at every fourth."""
TARGETS_US = {
    ("gdn", "decode", 256, "float32"): 435,
    ("gdn", "decode", 256, "bfloat16"): 230,
    ("gdn", "decode", 16, "float32"): 32,
    ("kda", "decode", 256, "float32"): 490,
    ("kda", "fused", 256, "bfloat16"): 330,
    ("kda", "drafts", 256, "bfloat16"): 345,
    ("kda", "drafts", 256, "float32"): 650,
    ("gdn", "drafts", 256, "bfloat16"): 290,
}


def step_of(family, kind, batch):
    length, indices = 4 if kind == "drafts" else 1, shuffled(batch)
    x = tokens(batch, length) | GATE if family == "kda" else gdn_tokens(batch, length)
    x |= {"indices": indices, "out": torch.empty_like(x["v"])} | (layer(batch) if kind == "fused" else {})
    if kind != "drafts":
        return partial(getattr(cula_kernels, f"{family}_decode"), **x)
    drafts, counts = (
        torch.empty(batch, length, HEADS, 3 * SIZE, device="cuda"),
        torch.full_like(indices, length),
    )

    def step(state, journal=None):
        getattr(cula_kernels, f"{family}_verify")(**x, state=state, drafts=drafts, journal=journal)
        cula_kernels.commit_drafts(drafts, state, indices, counts, journal=journal)

    return step


@pytest.mark.parametrize(("family", "kind", "batch", "dtype"), TARGETS_US)
def test_a_step(benchmark, family, kind, batch, dtype):
    step, states = step_of(family, kind, batch), pools(batch, getattr(torch, dtype))
    benchmark.extra_info["read_us"] = CLOCK.median_us([each.sum for each in states], rounds=7)
    benchmark.extra_info["plain_us"] = CLOCK.median_us(
        [partial(step, state=each) for each in states], rounds=7
    )
    new = partial(cula_kernels.new_journal, family, key_heads=HEADS if family == "kda" else 16)
    calls = [partial(step, state=each, journal=new(each)) for each in states]
    benchmark.pedantic(CLOCK.replayer(calls * CYCLE), rounds=7, warmup_rounds=1)
    hold_to_target(benchmark, TARGETS_US[family, kind, batch, dtype])
