import sys

import pytest

from cula_core.jobs.compare.measurement import Job
from cula_core.jobs.compare.run import run

pytest.importorskip("torch", exc_type=ImportError)

CATCHING = """
import contextlib, cula_core, torch
from cutlass import cute

@cute.kernel
def kernel(x: cute.Tensor):
    x[0] = x[4]

@cute.jit
def launch(x: cute.Tensor):
    kernel(x).launch(grid=(1, 1, 1), block=(1, 1, 1))

def target():
    x = torch.zeros(4, dtype=torch.int32, device="cuda")
    with contextlib.suppress(cula_core.CulaError):
        launch(cute.runtime.from_dlpack(x))
    return x
"""


def test_a_hazard_that_the_target_catches_fails_its_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "catching.py").write_text(CATCHING)
    outcome = run(Job(f"{tmp_path}/catching.py:target", arch="sm_86"))
    assert outcome.device == "simulator"
    assert "bounds" in outcome.error
