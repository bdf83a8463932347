"""A forward and a backward pass at K = V = 128 in bf16, beside the peers."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

from bench.device_clock import CLOCK, hold_to_target, peak_mib
from bench.peers import cudnn, cula, fla
from bench.sequences import Case, arguments

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default"), pytest.mark.benchmark(timer=CLOCK)]

ONE, TWO = (8192,), (8192, 8192)
CASES = [
    *(
        Case("KDA", ONE, heads, target, "ready", strength)
        for heads, target in ((64, 2000), (32, 1250), (8, 480))
        for strength in ("strong", "weak")
    ),
    *(Case("KDA", *row) for row in [(ONE, 64, 2449), (TWO, 64, 4278), (ONE, 8, 667)]),
    Case("KDA", ONE, 64, 2866, "softplus"),
    Case("KDA", (4,) * 2048, 16),
    Case("KDA", ONE, 16),
    *(Case("Lightning", *row) for row in [(ONE, 64, 935), (TWO, 64, 1466), (ONE, 8, 237)]),
]


def training_step(kernel, case):
    if kernel is cudnn and case.gate != "ready":
        pytest.skip("cuDNN's backward pass takes only ready gates")
    call = arguments(case) | {"output_final_state": False}
    leaves = [x.requires_grad_() for x in call.values() if torch.is_tensor(x) and x.is_floating_point()]
    forward, do = kernel(case, call), torch.randn_like(call["v"])
    return lambda: torch.autograd.grad(forward(), leaves, do)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("kernel", [cula, cudnn, fla])
def test_training(benchmark, kernel, case):
    benchmark.group, step = f"training_{case}", training_step(kernel, case)
    benchmark.extra_info |= {"kernel": kernel.__name__, "peak_mib": peak_mib(step)}
    benchmark.pedantic(CLOCK.replayer([step]), rounds=5, warmup_rounds=1)
    if kernel is cula and case.target_us:
        hold_to_target(benchmark, case.target_us)
