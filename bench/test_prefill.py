"""Chunked prefill at K = V = 128 in bf16, beside fla-core and a copy of the same bytes."""

# ruff: noqa: E402

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

import cula_kernels
from bench.device_clock import CLOCK, hold_to_target, peak_mib
from bench.sequences import SIZE, UNEVEN, Case, arguments, function_of

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default"), pytest.mark.benchmark(timer=CLOCK)]

KDA = [
    Case("KDA", *row)
    for row in [(1, 8192, 64, 1000), (2, 8192, 64, 1600), (1, 8192, 8, 350), (1, 512, 64, 95)]
]
CASES = [
    *KDA,
    *(Case("Lightning", *row) for row in [(1, 8192, 64, 300), (2, 8192, 64, 550), (1, 8192, 8, 90)]),
    *(case._replace(gate="weak") for case in KDA),
    *(Case(family, 1, 81920, 64) for family in ("KDA", "Lightning")),
    *(Case("KDA", 1, 8192, 64, gate=gate) for gate in ("softplus", "steep softplus")),
    *(Case(family, 1, sum(UNEVEN), 64, packed=True) for family in ("Lightning", "KDA")),
]


def library(module, case):
    return partial(function_of(module, case), **arguments(case))


def moved_bytes(case):
    """Each input read once, and the output and the final states written once."""
    states = len(UNEVEN) if case.packed else case.batch
    return (
        case.heads
        * SIZE
        * (case.batch * case.length * (10 if case.family == "KDA" else 8) + 4 * SIZE * states)
    )


def cula(case):
    return library(cula_kernels, case)


def fla(case):
    return library(pytest.importorskip("fla.ops"), case)


def copy(case):
    source = torch.randn(moved_bytes(case) // 8, device="cuda")
    return partial(torch.empty_like(source).copy_, source)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("kernel", [cula, copy, fla])
def test_prefill(benchmark, kernel, case):
    benchmark.group = str(case)
    # Inputs that L2 could hold are taken in turn from several sets.
    calls = [kernel(case) for _ in range(8 if moved_bytes(case) < 256 << 20 else 1)]
    benchmark.extra_info |= {"kernel": kernel.__name__, "peak_mib": peak_mib(calls[0])}
    benchmark.pedantic(CLOCK.replayer(calls), rounds=3 if case.length > 8192 else 9, warmup_rounds=1)
    if kernel is cula and case.target_us:
        hold_to_target(benchmark, case.target_us)
