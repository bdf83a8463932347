"""What the exact path of prefill costs: the same weakly gated call with random keys, and with one key a head."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

from functools import partial

from bench import test_gdn
from bench.device_clock import CLOCK
from bench.sequences import Case, arguments
from cula_kernels import chunk_gated_delta_rule, chunk_kda

pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(timer=CLOCK)]


def kda():
    call = arguments(Case("KDA", (8192,), 64, strength="weak"))
    return partial(chunk_kda, **call), call["k"]


def gdn():
    tensors, bounds = test_gdn.inputs((16, 64), "weak")
    return partial(chunk_gated_delta_rule, *tensors, cu_seqlens=bounds, output_final_state=True), tensors[1]


@pytest.mark.parametrize("keys", ["random", "repeated"])
@pytest.mark.parametrize("family", [kda, gdn])
def test_exact_path(benchmark, family, keys):
    call, k = family()
    if keys == "repeated":
        k[:] = k[:, :1].clone()
    benchmark.pedantic(CLOCK.replayer([call]), rounds=5, warmup_rounds=1)
