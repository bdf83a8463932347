"""A C program runs an exported kernel."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from cutlass import cute

import cula_core
from cula_kernels.lightning.decode import example

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

SOURCE = Path(__file__).with_name("lightning_decode.c")


def link_and_run(directory, **variables):
    (runtime,) = map(Path, cute.runtime.find_runtime_libraries(enable_tvm_ffi=False))
    command = [
        "gcc",
        "-Wall",
        "-Werror",
        "-I.",
        SOURCE,
        "decode.o",
        runtime,
        f"-Wl,-rpath,{runtime.parent}",
        "-lm",
    ]
    subprocess.run(command, cwd=directory, check=True)
    return subprocess.run(
        ["./a.out"], cwd=directory, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )


def test_with_no_device_it_links_and_reports_the_error(tmp_path):
    cula_core.export(*example(), directory=tmp_path, name="decode", arch="sm_90a", backend="asm")
    done = link_and_run(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert done.stderr.endswith(("CUDA error 35\n", "CUDA error 100\n"))  # no driver, or no device


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_its_results_are_right(tmp_path, request):
    written = cula_core.export(*example(), directory=tmp_path, name="decode")
    if request.config.getoption("--cula-simulate"):
        from cula_core.simulator.host import run_program

        assert run_program([SOURCE, *written[:2]]) == 0
    else:
        done = link_and_run(tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
