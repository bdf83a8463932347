import json
import subprocess
import sys
from pathlib import Path

from cula_core.dsl.build import current_build

TESTS = """
import pytest
def test_passes(): assert 1 + 1 == 2
def test_fails(): assert 1 + 1 == 3
@pytest.mark.gpu
def test_needs_a_card(): assert False
"""


def test_the_summary_tells_passed_failed_and_skipped_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "test_some.py").write_text(TESTS)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tests.conftest",
        tmp_path,
        f"--summary={tmp_path}/out.json",
    ]
    subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=False)
    summary = json.loads((tmp_path / "out.json").read_text())
    assert (summary["card"], summary["build"]) == (None, str(current_build()))
    assert summary["counts"] == {"passed": 1, "failed": 1, "skipped": 1}
    assert "needs a CUDA device" in summary["results"].popitem()[1]["reason"]
