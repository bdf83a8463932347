"""The first call of a new process: of decode with a warm disk cache, and of `chunk_kda` with a cold one."""

import os
import subprocess
import sys
from statistics import median

import pytest

WARM_SECONDS, COLD_SECONDS = 0.2, 15
TIMED = """
import time, cula_core
{imports}
start = time.perf_counter()
with cula_core.record() as decisions:
    {call}
print(time.perf_counter() - start, len(decisions))
"""
LOOK_UP = {
    "imports": "from cula_kernels.kda import api, decode; from cula_kernels.runtime.launch import compiled",
    "call": "compiled(decode.DecodeKernel, decode.EXAMPLE, arch='sm_90a')",
}
"""All that needs no GPU: finding the backends, the fingerprint, and reading, checking and linking the entry."""
CALL = {
    "imports": "import torch; from bench.serving import *; from cula_kernels import kda_decode\n"
    "call = tokens(1) | GATE | {'state': pools(1)[0], 'indices': shuffled(1)}; torch.cuda.synchronize()",
    "call": "kda_decode(**call); torch.cuda.synchronize()",
}
COLD_COMPILE = {
    "imports": "import torch; from cula_kernels import chunk_kda, precompile\n"
    "q, k, v, g = torch.empty(4, 1, 8192, 64, 128, dtype=torch.bfloat16, device='meta')",
    "call": "with precompile('sm_90a'): chunk_kda(q, k, v, g, g[..., 0], use_gate_in_kernel=True, lower_bound=-5.0)",
}
"""All that needs no GPU: the compile, and writing the entry."""
COLD_CALL = {
    "imports": "import torch; from bench.sequences import *; from cula_kernels import chunk_kda\n"
    "call = arguments(Case('KDA', (8192,), 64)); torch.cuda.synchronize()",
    "call": "chunk_kda(**call); torch.cuda.synchronize()",
}


def first_calls(work, processes, cache):
    """The seconds that `work` takes in each of several new processes, and whether each had to compile."""
    torch = pytest.importorskip("torch", exc_type=ImportError)
    if "cuda" in work["call"] and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    # As after `pip install`, the modules have bytecode.
    variables = {
        "CULA_CACHE": "on",
        "CULA_CACHE_DIR": str(cache),
        "CULA_BACKEND": "",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    command = [sys.executable, "-c", TIMED.format(**work)]
    runs = [subprocess.check_output(command, env=os.environ | variables).split() for _ in range(processes)]
    return [float(each[-2]) for each in runs], [int(each[-1]) > 0 for each in runs]


@pytest.mark.parametrize(
    "work", [COLD_COMPILE, pytest.param(COLD_CALL, marks=pytest.mark.gpu)], ids=["compile", "call"]
)
def test_cold_chunk_kda(work, tmp_path):
    (seconds,), traced = first_calls(work, 1, tmp_path)
    print(f"cold chunk_kda {seconds:.1f} s")
    assert traced == [True]
    assert seconds <= COLD_SECONDS


@pytest.mark.parametrize(
    "work", [LOOK_UP, pytest.param(CALL, marks=pytest.mark.gpu)], ids=["look-up", "call"]
)
def test_warm_start(work, tmp_path):
    seconds, traced = first_calls(work, 8, tmp_path)
    print(f"cold {seconds[0]:.2f} s, warm {median(seconds[1:]):.3f} s")
    assert traced == [True] + [False] * 7
    assert median(seconds[1:]) < WARM_SECONDS
