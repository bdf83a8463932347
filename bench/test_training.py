"""A forward and a backward pass at K = V = 128 in bf16, beside fla-core."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

import cula_kernels
from bench.device_clock import CLOCK, hold_to_target, peak_mib
from bench.sequences import Case, arguments, function_of

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default"), pytest.mark.benchmark(timer=CLOCK)]

LIGHTNING_GAIN = 1.5
CASES = [
    *(Case("KDA", 1, 8192, 64, 4500, gate) for gate in ("strong", "weak")),
    Case("Lightning", 1, 8192, 64),
    *(Case(family, *sizes) for family in ("KDA", "Lightning") for sizes in [(2, 8192, 64), (1, 8192, 8)]),
    Case("KDA", 1, 8192, 64, gate="softplus"),
]


def training_step(module, case):
    call = arguments(case)
    leaves = [x.requires_grad_() for x in call.values() if torch.is_tensor(x) and x.is_floating_point()]
    do = torch.randn_like(call["v"])
    return lambda: torch.autograd.grad(function_of(module, case)(**call)[0], leaves, do)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_training(benchmark, case):
    ours, theirs = (training_step(module, case) for module in (cula_kernels, pytest.importorskip("fla.ops")))
    figures = {"peak_mib": peak_mib(ours), "fla_peak_mib": peak_mib(theirs)}
    benchmark.extra_info |= figures | {"fla_us": (fla := CLOCK.median_us([theirs], rounds=9))}
    benchmark.pedantic(CLOCK.replayer([ours]), rounds=9, warmup_rounds=1)
    assert figures["peak_mib"] <= figures["fla_peak_mib"]
    hold_to_target(benchmark, case.target_us or fla / (LIGHTNING_GAIN if case.family == "Lightning" else 1))
