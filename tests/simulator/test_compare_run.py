"""`cula compare --run`, and the example of Task Scheduling under it."""

import json
import re
import sys
from pathlib import Path

import pytest
from cutlass import Float32, cute
from cutlass.cute.runtime import from_dlpack
from typer.testing import CliRunner

from cula_core import inline_ptx, ops
from cula_core.cli.app import app
from cula_core.dsl.build import current_build
from cula_core.plugin import Backend, registered
from tests.jobs.compare.support import in_process  # noqa: F401
from tests.simulator.support import torch

EXAMPLE = Path(__file__).parents[2] / "examples/task_scheduling.py"
needs_task_scheduling = pytest.mark.skipif(current_build().before("4.7"), reason="needs CuTeDSL 4.7")
pytestmark = pytest.mark.usefixtures("in_process")


@cute.kernel
def kernel(x: cute.Tensor):
    x[cute.arch.thread_idx()[0]] = ops.ex2(x[cute.arch.thread_idx()[0]])


@cute.jit
def launch(x: cute.Tensor):
    kernel(x).launch(grid=(1, 1, 1), block=(32, 1, 1))


def powers():
    return launch, from_dlpack(torch.randn(32, device="cuda"))


def compare(target, *options):
    done = CliRunner().invoke(app, ["compare", target, "--arch", "sm_90a", "--no-remarks", *options])
    return done.exit_code, done.stdout


@pytest.mark.parametrize(
    ("afterwards", "verdict", "status"),
    [
        ("", "identical", 0),
        ("mul.f32 $0, $0, 1.0000002;", "close", 0),
        ("neg.f32 $0, $0;", "different", 1),
        ("mov.b32 $0, 0x7fffffff;", "different", 1),
        ("trap;", "failed", 1),
    ],
)
def test_a_backends_values_are_judged(afterwards, verdict, status, monkeypatch):
    if not current_build().before("4.9"):  # it no longer brings NumPy, and no extra does
        monkeypatch.setitem(sys.modules, "numpy", None)
    backend = Backend("other", priority=0, api=1)

    @backend.implements()
    def ex2(x):
        return inline_ptx(f"ex2.approx.f32 $0, $1; {afterwards}", x, outputs=(Float32,))[0]

    with registered(backend):
        code, output = compare(
            f"{__file__}:powers", "--run", "--json", "--backend=asm", "--backend=ex2=other"
        )
    assert [each["error"] for each in json.loads(output)["measurements"]] == [None, None]
    assert ([each["verdict"] for each in json.loads(output)["values"]], code) == (
        ["identical", verdict],
        status,
    )


def test_a_target_with_no_tensors_is_told_what_run_needs():
    status, output = compare("ex2", "--run", "--backend=asm")
    assert (status, "launches on tensors" in output) == (1, True)


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("in_process", [False], indirect=True)
def test_the_targets_own_card_runs_it():
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    status, output = compare(f"{__file__}:powers", "--run", "--json", "--backend=asm", "--arch", arch)
    assert (status, json.loads(output)["values"][0]["device"]) == (0, torch.cuda.get_device_name())


@needs_task_scheduling
def test_the_scheduled_kernel_is_right():
    done = CliRunner().invoke(app, ["simulate", str(EXAMPLE)])
    assert (done.exit_code, done.stdout) == (0, "All 96 rows agree with float64.\n")


@needs_task_scheduling
def test_a_fault_in_the_schedule_stops_the_compile():
    status, output = compare(f"{EXAMPLE}:never_released", "--backend=asm")
    assert status == 1
    assert re.search(
        r"missing\s+ConsumerRelease|ring\s+ConsumerWait\s+0 is blocked", output
    )  # 4.9's words, or 4.7's
