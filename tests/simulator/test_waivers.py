"""A known hazard stands by its line, and every other is still reported."""

import re
import runpy

import pytest

from cula_core import inline_ptx
from cula_core.errors import ArgumentError
from cula_core.simulator import HazardError
from tests.simulator.support import compiled, run

SOURCE = """from cula_core import ops
def body(thread, shared, data):
    ops.st_shared(shared, thread)
    ops.st_global(data, thread)
    return thread
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The folder of a project whose kernel has a race on each of lines 3 and 4, and what a run of it reports."""
    root = tmp_path_factory.mktemp("project")
    (file := root / "my kernels" / "racy.py").parent.mkdir()
    file.write_text(SOURCE)
    rerun = compiled(runpy.run_path(str(file))["body"])

    def reported(**settings):
        try:
            assert rerun(**settings) == list(range(64))
        except HazardError as error:
            return [int(each.lines[0].rpartition(":")[2]) for each in error.hazards]
        return []

    return root, reported


@pytest.mark.parametrize(
    ("waive", "left"),
    [
        ((), [3, 4]),
        ("racy.py:3", [4]),
        (["my kernels/racy.py:4", "./racy.py:3"], []),
        (" RACE  my kernels/racy.py : 4 ", [3]),
        ("race: racy.py:4", [3]),
        (["Early_Read racy.py:4", "acy.py:4", "other/racy.py:4", "racy.py:5"], [3, 4]),
    ],
)
def test_a_waiver_covers_its_line_and_kind(library, waive, left):
    assert library[1](waive=waive) == left


@pytest.fixture
def settings(library):
    yield library[0] / "pyproject.toml"
    (library[0] / "pyproject.toml").unlink()


def test_the_project_of_the_kernels_source_waives(library, settings):
    settings.write_bytes(
        b'\xef\xbb\xbf[Tool.Cula.Simulate]\r\nWaive = ["race my kernels/racy.py:3"] # known\r\n'
    )
    assert library[1]() == [4]
    assert library[1](waive=f"{library[0]}/my kernels/racy.py:4") == []


def test_the_current_project_ignores(library, settings, monkeypatch):
    settings.write_text('[tool.cula.simulate]\nignore = "race"')
    assert library[1]() == [3, 4]
    monkeypatch.chdir(library[0] / "my kernels")
    assert library[1]() == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('waive = ["racy.py"]', "Cannot waive 'racy.py' in [tool.cula.simulate] of"),
        ('waive = ["racee: racy.py:3"]', "Did you mean 'race'"),
        ("waive = [3]", "must be a list of strings"),
        ("waives = []", "Did you mean 'waive'"),
    ],
)
def test_bad_settings_are_named(settings, monkeypatch, line, message):
    settings.write_text(f"[tool.cula.simulate]\n{line}")
    monkeypatch.chdir(settings.parent)
    with pytest.raises(ArgumentError, match=re.escape(message)):
        run(None)


def test_what_ends_a_launch_cannot_be_ignored():
    with pytest.raises(HazardError, match="misuse: the kernel trapped"):
        run(lambda thread, *_: (inline_ptx("trap;"), thread)[1], ignore="all")
