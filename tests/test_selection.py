import subprocess
import sys
from pathlib import Path

import pytest

HEADER = """
import pytest
simulated, gpu = pytest.mark.simulated, pytest.mark.gpu
"""
CHOICES = """
pytestmark = [gpu, simulated("sm_90a")]
def test_by_the_module(): pass
@simulated("sm_100a")
def test_elsewhere(): pass
@pytest.mark.hardware
def test_on_a_card(): pass
@simulated("sm_90a", n=[1, 2])
@simulated("sm_80", "sm_90a", n=4)
@pytest.mark.parametrize("n", range(5))
def test_cases(n): pass
@simulated("sm_90a", may_skip="foreseen")
@pytest.mark.parametrize("reason", ["foreseen", "sudden"])
def test_skips(reason): pytest.skip(reason)
"""
MISTAKES = {
    "module": 'pytest.importorskip("no_such_library")',
    "arch": '@gpu\n@simulated("sm90")\ndef test(): pass',
    "case": '@gpu\n@simulated("sm_90a", n=2)\n@pytest.mark.parametrize("n", [1])\ndef test(n): pass',
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The lines of pytest's short summary, as far as the test's name."""
    folder = tmp_path_factory.mktemp("selection")
    for name, code in {"choices": CHOICES, **MISTAKES}.items():
        (folder / f"test_{name}.py").write_text(HEADER + code)
    options = ["-p", "tests.selection", "--marked-for=sm_90a", "--continue-on-collection-errors", "-rpfE"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", folder, *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    lines = [line.split() for line in done.stdout.partition("short test summary")[2].splitlines()[1:]]
    return {(words[0], words[1].rpartition("test_")[2]) for words in lines}


def test_markers_choose_by_architecture_and_by_case(outcomes):
    passed = {name for outcome, name in outcomes if outcome == "PASSED"}
    assert passed == {"by_the_module", "cases[1]", "cases[2]", "cases[4]"}


def test_only_a_skip_that_is_not_expected_fails(outcomes):
    assert {name for outcome, name in outcomes if outcome == "FAILED"} == {"skips[sudden]"}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_skipped_module_or_a_marker_that_selects_nothing_is_an_error(outcomes, mistake):
    assert ("ERROR", f"{mistake}.py") in outcomes
