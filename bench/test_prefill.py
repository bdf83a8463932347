"""Chunked prefill at K = V = 128 in bf16, beside its peers and a copy of the same bytes."""

# ruff: noqa: E402

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

import cula_kernels
from bench.device_clock import CLOCK, hold_to_target, peak_mib
from bench.peers import cudnn, cula, fla, flashkda
from bench.sequences import SIZE, UNEVEN, Case, arguments

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]

ONE, TWO = (8192,), (8192, 8192)
CHECKPOINT_SHARE = 0.05
KDA = [
    Case("KDA", ONE, 64, 440),
    Case("KDA", TWO, 64, 680),
    Case("KDA", ONE, 32, 300),
    Case("KDA", (8161,) + (1,) * 31, 12, 250),
    Case("KDA", (32,) * 256, 32, 600),
]
CASES = [
    *KDA,
    *(case._replace(strength="weak") for case in KDA),
    Case("KDA", ONE, 8, 128),
    Case("KDA", ONE, 8, 150, strength="weak"),
    Case("KDA", (512,), 64, 55),
    Case("KDA", UNEVEN, 64, 353),
    *(Case("KDA", ONE, heads, strength="weak") for heads in (96, 132, 136)),
    Case("KDA", ONE, 32, 400, "softplus"),
    Case("KDA", ONE, 32, 500, "softplus", "one-steep"),
    *(Case("KDA", ONE, 64, gate="softplus", strength=each) for each in ("strong", "steep")),
    *(Case("Lightning", *row) for row in [(ONE, 64, 227), (TWO, 64, 372), (ONE, 8, 69), (UNEVEN, 64, 220)]),
    Case("Lightning", (7680,) + (16,) * 32, 8, 110),
    *(Case(family, (81920,), 64) for family in ("KDA", "Lightning")),
]


def moved_bytes(case):
    """Each input read once, and the output and the final states written once."""
    per_token = 10 if case.family == "KDA" else 8
    return case.heads * SIZE * (sum(case.lengths) * per_token + 4 * SIZE * len(case.lengths))


def copy(case, _):
    source = torch.randn(moved_bytes(case) // 8, device="cuda")
    return partial(torch.empty_like(source).copy_, source)


@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("kernel", [cula, copy, flashkda, cudnn, fla])
def test_prefill(benchmark, kernel, case):
    benchmark.group = str(case)
    # Inputs that L2 could hold are taken in turn from several sets.
    calls = [kernel(case, arguments(case)) for _ in range(8 if moved_bytes(case) < 256 << 20 else 1)]
    benchmark.extra_info |= {"kernel": kernel.__name__, "peak_mib": peak_mib(calls[0])}
    if kernel not in (cula, copy):
        theirs, ours = calls[0]().float(), cula(case, arguments(case))().float()
        benchmark.extra_info["difference"] = difference = float((theirs - ours).norm() / ours.norm())
        assert difference < 0.02
    benchmark.pedantic(CLOCK.replayer(calls), rounds=3 if max(case.lengths) > 8192 else 7, warmup_rounds=1)
    if kernel is cula and case.target_us:
        hold_to_target(benchmark, case.target_us)


def on_a_pool(case, checkpoints):
    call = {name: x for name, x in arguments(case).items() if name not in ("output_final_state", "safe_gate")}
    lengths = call["cu_seqlens"].diff()
    slots = torch.where(lengths > 0, torch.randperm(len(lengths), device="cuda"), -1)
    call |= {"state": torch.randn(2 * len(slots), case.heads, SIZE, SIZE, device="cuda"), "indices": slots}
    if checkpoints:
        call["checkpoint_offsets"] = (lengths // 16 * 16)[:, None]
        call["checkpoint_indices"] = torch.where(lengths >= 16, slots + len(slots), -1)[:, None]
    return partial(cula_kernels.kda_prefill, **call, has_state=lengths > 0, out=torch.empty_like(call["v"]))


@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("strength", ["strong", "weak"])
def test_a_mixed_batch_on_a_pool(benchmark, strength):
    """A prompt, 63 decodes and 64 padded rows. With checkpoints, every sequence that has a whole chunk keeps one."""
    case = Case("KDA", (8129,) + (1,) * 63 + (0,) * 64, 12, 290, strength=strength)
    plain, keeping = ([on_a_pool(case, checkpoints) for _ in range(4)] for checkpoints in (False, True))
    benchmark.extra_info["with_checkpoints_us"] = with_checkpoints = CLOCK.median_us(keeping, rounds=9)
    benchmark.pedantic(CLOCK.replayer(plain), rounds=9, warmup_rounds=1)
    hold_to_target(benchmark, case.target_us)
    assert (
        not benchmark.enabled or with_checkpoints <= (1 + CHECKPOINT_SHARE) * benchmark.stats["median"] * 1e6
    )
