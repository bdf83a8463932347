import json
import re
import shutil
from pathlib import Path

import pytest

from cula_core.dsl.build import current_build
from cula_core.jobs.check import baseline
from tests.jobs.compare.support import TARGETS, in_process, line_of, needs_remarks  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")

FILE = Path("cula-check.toml")


@pytest.fixture
def project(cula, tmp_path, monkeypatch):
    """The current directory, with a kernel and its saved figures."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(TARGETS, "mine.py")
    cula("check", "--update", tmp_path / "mine.py:varying", "--arch", "SM100a")
    return tmp_path


def rename_build():
    FILE.write_text(FILE.read_text().replace(f'"{current_build()}"', '"4.0.0"'))


@pytest.mark.parametrize(
    ("variant", "findings"),
    [
        ("spilling", ["regression: registers", "regression: spill_stores 0 ->"]),
        ("fenced", ["regression: fence.gpu 0 -> 1"]),
        ("split", ["regression: STG.E.128 1 -> 0", "regression: STG.E.64 0 -> 2"]),
        pytest.param(
            "unelected",
            ["regression: warnings nvvm-diag:C11 0 -> 1", f"mine.py:{line_of('tcgen05_commit')}: ops."],
            marks=needs_remarks,
        ),
    ],
)
def test_a_regression_fails_and_saves_nothing(cula, project, monkeypatch, variant, findings):
    before = FILE.read_bytes()
    monkeypatch.setenv("VARIANT", variant)
    prose = cula("check", status=1).prose
    for finding in findings:
        assert finding in prose
    assert FILE.read_bytes() == before


def test_a_bare_check_covers_every_entry_from_any_directory(cula, project, monkeypatch):
    cula("check", "--update", "ex2 ftz=true", "--arch", "sm_90a,sm_120a", "--backend", "ASM")
    monkeypatch.chdir(project.parent)
    report = json.loads(cula("check", "--file", project / FILE, "--json").stdout)
    assert [(e["target"], e["arch"], e["backend"], e["status"]) for e in report["entries"]] == [
        ("mine.py:varying", "sm_100a", "", "same"),
        ("ex2 ftz=true", "sm_90a", "asm", "same"),
        ("ex2 ftz=true", "sm_120a", "asm", "same"),
    ]
    assert report["entries"][1]["figures"]["backends"] == {"ex2": "asm"}
    assert "1 same." in cula("check", "--file", project / FILE, "--arch", "120a").prose


def test_an_upgrade_is_judged_against_the_old_build_whose_figures_stay(cula, project, monkeypatch):
    rename_build()
    before = FILE.read_text()
    assert "nothing was checked. It has entries for 4.0.0" in cula("check", status=1).prose
    assert "1 same." in cula("check", "--against", "4.0.0").prose
    monkeypatch.setenv("VARIANT", "fenced")
    assert "1 regressed." in cula("check", "--against", "4.0.0", status=1).prose
    assert "1 new. Saved" in cula("check", "--update").prose
    assert FILE.read_text().startswith(before)
    assert [key.build for key in baseline.read(FILE)] == ["4.0.0", str(current_build())]
    assert "1 same." in cula("check").prose


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("n * 4", "n * 400", "96 + mul(argument 1, 400) for Int32(0)"),
        ("Int32(0)", "Int32(9)", "96 + mul(argument 1, 4) for Int32(9)"),
        ("n * 4", "4000", "4096"),
    ],
)
def test_computed_shared_memory_is_guarded(cula, project, old, new, finding):
    cula("check", "--update", "mine.py:sized_at_run_time", "--arch", "sm_90a")
    assert "1 same." in cula("check", "--arch", "sm_90a").prose
    Path("mine.py").write_text(TARGETS.read_text().replace(old, new) + "# edited\n")
    prose = cula("check", "--arch", "sm_90a", status=1).prose
    assert f"regression: shared 96 + mul(argument 1, 4) for Int32(0) -> {finding}" in prose


def test_an_entry_that_was_saved_with_no_size_passes_only_after_an_update(cula, project):
    cula("check", "--update", "mine.py:sized_at_run_time", "--arch", "sm_90a")
    FILE.write_text(re.sub(r'computed_shared = ".*?", ', "", FILE.read_text()))
    assert "regression: shared none -> 96 + mul" in cula("check", "--arch", "sm_90a", status=1).prose
    cula("check", "--update", "--arch", "sm_90a")
    assert "2 same." in cula("check").prose


def test_nothing_passes_unchecked(cula, project):
    assert "1 new." in cula("check", "mine.py:varying", "--arch", "sm_90a", status=1).prose
    assert "nothing was checked" in cula("check", "--arch", "sm_90a", status=1).prose
    assert "There is no absent.toml" in cula("check", "--file", "absent.toml", status=2).stderr
    Path("mine.py").unlink()
    assert "1 failed." in cula("check", status=1).prose


def test_an_entry_that_fails_keeps_its_figures(cula, project, monkeypatch):
    before = baseline.read(FILE)
    monkeypatch.setenv("VARIANT", "broken")
    assert "1 failed, 1 new." in cula("check", "--update", "mine.py:varying", "ex2", status=1).prose
    assert list(baseline.read(FILE).items())[:-1] == list(before.items())


def test_a_policy_in_the_environment_is_not_saved(cula, project, monkeypatch):
    monkeypatch.setenv("CULA_BACKEND", "asm")
    assert "note: backend of st_global cute -> asm" in cula("check").prose
    assert "pass the policy as --backend" in cula("check", "--update", status=2).stderr


@pytest.mark.parametrize("text", ["version = 2\n", "version = 1\n[[entry"])
def test_a_newer_or_damaged_file_stops_an_update(cula, tmp_path, text):
    file = tmp_path / FILE
    file.write_text(text)
    result = cula("check", "--update", "ex2", "--file", file, "--json", status=2)
    assert "left untouched" in result.stderr
    assert (result.stdout, file.read_text()) == ("", text)


def test_an_update_keeps_crlf_and_a_byte_order_mark(cula, project, monkeypatch):
    FILE.write_text(FILE.read_text(), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("VARIANT", "fenced")
    assert "1 regressed, 1 new." in cula("check", "--update", "mine.py:varying", "ex2").prose
    content = FILE.read_bytes()
    assert content.startswith(b"\xef\xbb\xbf#")
    assert content.count(b"\r") == content.count(b"\n") == content.count(b"\r\n")


def test_an_instruction_that_the_assembler_drops_fails_until_it_is_allowed(cula, project, monkeypatch):
    words = ("check", "--update", "mine.py:trading_registers", "--arch", "sm_90a")
    cula(*words)
    monkeypatch.setenv("VARIANT", "unbounded")
    for again in (words, ("check", "--arch", "sm_90a")):
        assert "The PTX has 1 setmaxnreg, which the assembler dropped" in cula(*again, status=1).prose
    cula(*words, "--allow-dropped", "SetMaxNReg")
    assert "Did you mean 'setmaxnreg'" in cula(*words, "--allow-dropped", "setmaxreg", status=2).stderr
