"""The command that adds a release, on a small copy of the project. Its steps that install builds are stood in for."""

import json
import runpy
import shutil
import subprocess

import pytest
import tomlkit

from cula_core.dsl import releases
from cula_core.jobs.matrix.report import Cell, Report
from tools import add_release, support_table
from tools.add_release import BINDINGS_BY_BUILD, BOUNDS, LIST, POLICY

FILES = (LIST, BOUNDS, POLICY, BINDINGS_BY_BUILD)
NEW = "4.99.0"
OLD_BINDINGS = {"nvvm.ex2": ["x"], "nvvm.prmt": ["a", "b"]}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for file in FILES:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(add_release.ROOT / file, tmp_path / file)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    monkeypatch.setattr(add_release, "ROOT", tmp_path)
    return tmp_path


def adding(monkeypatch, bindings=OLD_BINDINGS, failures=()):
    kit = Report([Cell(NEW, "sm_90a", "arithmetic", "ex2", "cute", failures=list(failures))], {NEW: []})
    monkeypatch.setattr(add_release, "_run", lambda *_, **__: json.dumps(kit.to_dict()))
    monkeypatch.setattr(add_release, "_bindings_of", lambda build: bindings if build == NEW else OLD_BINDINGS)
    add_release.main([" v4.99\r\n"])


def test_a_release_that_passes_enters_the_list_the_bounds_and_the_page(project, monkeypatch):
    adding(monkeypatch)
    listed = runpy.run_path(project / LIST)
    assert listed["RELEASES"] == (*releases.RELEASES, NEW)
    assert listed["CU13_RELEASES"] == (*releases.CU13_RELEASES, NEW)
    assert listed["GENERATIONS"] == (*releases.GENERATIONS[:-1], NEW)
    extras = tomlkit.parse((project / BOUNDS).read_text())["project"]["optional-dependencies"]
    assert extras["tested"] == [f"nvidia-cutlass-dsl>=4.4.2,<={NEW},!=4.5.0"]
    page = (project / POLICY).read_text()
    assert f"from 4.4.2 to {NEW}, except 4.5.0 |" in page
    assert f"{releases.CU13_RELEASES[-1]} and {NEW}. The cu13" in page


def test_other_bindings_start_a_generation(project, monkeypatch):
    adding(monkeypatch, bindings={"nvvm.ex2": ["x"]})
    assert runpy.run_path(project / LIST)["GENERATIONS"] == (*releases.GENERATIONS, NEW)
    assert json.loads((project / BINDINGS_BY_BUILD).read_text()) == {releases.GENERATIONS[-1]: ["nvvm.prmt"]}


def test_a_new_file_of_a_step_comes_back_unless_git_ignores_it(project, monkeypatch):
    (project / ".gitignore").write_text("*.pyc\n")
    litter = lambda copy, *_: [(copy / name).write_text("new") for name in ("facts.json", "a.pyc")]  # noqa: E731
    monkeypatch.setattr(add_release, "_renew", litter)
    assert list(map(str, add_release.add(NEW))) == ["facts.json"]
    assert (project / "facts.json").read_text() == "new"


def test_a_failure_is_named_and_changes_nothing(project, monkeypatch):
    before = [(project / file).read_bytes() for file in FILES]
    with pytest.raises(
        SystemExit, match=r"cute: ex2\(\): it emits lg2 \[4\.99\.0; sm_90a\]\nNothing was changed"
    ):
        adding(monkeypatch, failures=["ex2(): it emits lg2"])
    assert [(project / file).read_bytes() for file in FILES] == before


@pytest.mark.parametrize("release", ["4.99.0rc1", "4.5.0", "5.0.0", "latest"])
def test_only_a_final_release_within_the_plain_requirement_is_taken(release):
    with pytest.raises(SystemExit, match=r"(not a final release|Cannot read).*\nNothing was changed"):
        add_release.main([release])


def test_the_project_is_as_adding_the_newest_release_leaves_it(project):
    before = [(project / file).read_bytes() for file in FILES]
    add_release.write_lists(project, releases.RELEASES[-1], releases.GENERATIONS)
    assert [(project / file).read_bytes() for file in FILES] == before


def test_the_support_table_has_every_form_on_every_generation():
    found, advice = support_table.stored(), "run `python -m tools.support_table`"
    assert [op for build in releases.GENERATIONS for op in support_table.lacking(found, build)] == [], advice
    assert support_table.PAGE.read_text(encoding="utf-8") == support_table.page(found), advice


def test_new_results_replace_only_their_own():
    old, newest = support_table.stored(), releases.GENERATIONS[-1]
    fresh = Cell(newest, "sm_90a", "arithmetic", "ex2", "asm", passed=99)
    cells = support_table.renewed(old, Report([fresh], {newest: []})).cells
    assert [cell for cell in cells if cell != fresh] == [
        c for c in old.cells if (c.build, c.op) != (newest, "ex2")
    ]
    assert fresh in cells
