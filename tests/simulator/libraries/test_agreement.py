"""The simulator and a Hopper card give other people's kernels the same results.

As a script, this saves one case's simulated result in a file.
"""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import cula_core
from tests.simulator.libraries.support import need, random, torch
from tests.simulator.libraries.test_flash_attention import attention
from tests.simulator.libraries.test_quack import product

ROOT, MODULE = Path(__file__).parents[3], "tests.simulator.libraries.test_agreement"
CASES = {
    "attention": lambda: attention(*(random(1, 256, 2, 128) for _ in "qkv")),
    "gemm": lambda: product("sm90 multicast", random(600, 712), random(520, 712)),
    "task_scheduling": lambda: runpy.run_path(str(ROOT / "examples/task_scheduling.py"))["example"]()[1],
}


@pytest.mark.hardware
@pytest.mark.parametrize("name", CASES)
def test_the_card_agrees(name, tmp_path):
    """The last bits of sums and of `ex2` differ, and now and then that moves a result to its neighbour."""
    need(9)
    with subprocess.Popen([sys.executable, "-m", MODULE, name, tmp_path / "result"], cwd=ROOT):
        real = CASES[name]().cpu()
    simulated = torch.load(tmp_path / "result")
    same, gap = (real == simulated).double().mean(), (real.double() - simulated.double()).abs().max()
    ulps = gap / (torch.finfo(real.dtype).eps * real.abs().max())
    print(f"{name}: {same:.2%} of the values are equal, and the others within {ulps:.2f} ulp of the largest")
    assert ulps <= 2
    assert same > 0.8


if __name__ == "__main__":
    torch.manual_seed(0)
    with cula_core.simulate("sm_90a"):
        torch.save(CASES[sys.argv[1]](), sys.argv[2])
