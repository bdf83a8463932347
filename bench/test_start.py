"""The first decode call of a new process, with a warm disk cache."""

import os
import subprocess
import sys
from statistics import median

import pytest

TARGET_SECONDS = 0.2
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


@pytest.mark.parametrize(
    "work", [LOOK_UP, pytest.param(CALL, marks=pytest.mark.gpu)], ids=["look-up", "call"]
)
def test_warm_start(work, tmp_path):
    torch = pytest.importorskip("torch", exc_type=ImportError)
    if work is CALL and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    # As after `pip install`, the modules have bytecode.
    variables = {"CULA_CACHE": "on", "CULA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", TIMED.format(**work)]
    runs = [subprocess.check_output(command, env=os.environ | variables).split() for _ in range(8)]
    seconds, traced = [float(each[-2]) for each in runs], [int(each[-1]) > 0 for each in runs]
    print(f"cold {seconds[0]:.2f} s, warm {median(seconds[1:]):.3f} s")
    assert traced == [True] + [False] * 7
    assert median(seconds[1:]) < TARGET_SECONDS
