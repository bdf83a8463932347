"""The recurrences alone, on the shapes that are furthest from the memory floor, beside their best peers."""

# ruff: noqa: E402

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

from bench import peers
from bench import test_gdn as gdn
from bench.device_clock import CLOCK, hold_to_target
from bench.sequences import Case, arguments
from bench.test_training import training_step

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default"), pytest.mark.benchmark(timer=CLOCK)]


def kda_forward(kernel, tokens, heads, gate, strength):
    case = Case("KDA", (tokens,), heads, None, gate, strength)
    return kernel(case, arguments(case))


def kda_both(kernel, heads=64):
    return training_step(kernel, Case("KDA", (8192,), heads, None, "ready"))


def gdn_forward(kernel):
    return gdn.forward(kernel, (16, 32), "weak")


def wide_gdn_both(kernel):
    return gdn.training_step(kernel, (30, 30), "weak", sizes=(96, 192))


ROWS = {
    f"kda-ready-{strength}-h{heads}": (
        partial(kda_forward, tokens=8192, heads=heads, gate="ready", strength=strength),
        (peers.cula, peers.cudnn),
        72 if (heads, strength) == (8, "strong") else None,
    )
    for heads in (8, 32, 64)
    for strength in ("strong", "weak")
} | {
    "gdn-weak-h16-32": (gdn_forward, (gdn.cula, gdn.flashinfer), 165),
    "kda-1000-weak-h16": (
        partial(kda_forward, tokens=1000, heads=16, gate="bounded", strength="weak"),
        (peers.cula, peers.flashkda),
        42,
    ),
    "gdn-96-192-h30-both": (wide_gdn_both, (gdn.cula,), 1300),
    "kda-ready-h64-both": (kda_both, (peers.cula, peers.cudnn), 1750),
    "kda-ready-h64-saving": (kda_both, (peers.cula_saving,), 1750),
    "kda-ready-h8-saving": (partial(kda_both, heads=8), (peers.cula_saving,), None),
}
"""What makes a call of a kernel, our kernel and then any peer, and our target."""


@pytest.mark.parametrize(
    ("row", "kernel"), [(row, each) for row, (_, both, _) in ROWS.items() for each in both]
)
def test_a_recurrence(benchmark, row, kernel):
    make, (ours, *_), target_us = ROWS[row]
    benchmark.group = row
    benchmark.pedantic(CLOCK.replayer([make(kernel)]), rounds=7, warmup_rounds=1)
    if kernel is ours and target_us:
        hold_to_target(benchmark, target_us)
