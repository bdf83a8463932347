"""`cula matrix`, with this interpreter standing in for each build's environment. CI runs the real ones."""

import json
import os
import sys
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

from cula_core.cli.app import app
from cula_core.errors import BuildError
from cula_core.jobs.matrix import environment, report, run
from cula_core.jobs.matrix.builds import BuildName
from cula_core.jobs.matrix.report import Cell, Report


def matrix(*arguments):
    return CliRunner().invoke(app, ["matrix", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def local(monkeypatch):
    @contextmanager
    def here(build, extra):
        if str(build) == "4.5.1":
            raise BuildError("Cannot install CuTeDSL 4.5.1.")
        yield environment.Environment(build, sys.executable, dict(os.environ))

    monkeypatch.setattr(run, "environment", here)


def saved(path, *cells):
    path.write_text(json.dumps(Report(list(cells), {cell.build: [] for cell in cells}).to_dict()))
    return path


def cell(build, backend="cute", arch="sm_90a", **counts):
    return Cell(build, arch, "memory", "atom", backend, **counts)


def test_the_kit_fills_a_cell_for_each_arch_op_and_backend(local):
    result = matrix(
        "-b", "4.7.1", "--op", "tcgen05_fence", "--arch", "SM_90A,sm_100a", "--backend", "cute,asm", "--json"
    )
    cells = json.loads(result.stdout)["cells"]
    assert result.exit_code == 0
    assert [(c["build"], c["arch"], c["backend"], c["passed"], c["refused"]) for c in cells] == [
        ("4.7.1", "sm_100a", "cute", 0, 2),
        ("4.7.1", "sm_100a", "asm", 2, 0),
    ]
    assert "no public call" in cells[0]["refusals"][0]
    assert "4.7.1: finished" in result.stderr


def test_a_build_that_does_not_install_is_a_finding(local):
    result = matrix("-b", "4.5.1", "--op", "ex2")
    assert result.exit_code == 1
    assert "4.5.1: Cannot install" in result.stdout


def test_a_command_runs_on_each_build_with_no_shell(local):
    code = "import os, sys; print(sys.argv[1]); sys.exit(os.environ['CULA_BUILD'] == '4.7.1')"
    result = matrix("-b", "oldest,4.7.1,4.5.1", "--json", "--", sys.executable, "-c", code, "$HOME; *")
    assert result.exit_code == 1
    assert [tuple(each.values()) for each in json.loads(result.stdout)] == [
        ("4.4.2", 0, "$HOME; *\n"),
        ("4.5.1", None, "Cannot install CuTeDSL 4.5.1."),
        ("4.7.1", 1, "$HOME; *\n"),
    ]


def test_a_missing_program_is_named(local):
    assert "Cannot run 'no-such-program'" in matrix("-b", "oldest", "--", "no-such-program").stdout


def test_tables_merge_equal_builds_and_architectures(tmp_path):
    counts = {
        "4.4.2": {"refused": 3},
        "4.5.3": {"passed": 1, "refused": 2},
        "4.7.1": {"passed": 3},
        "4.9.0": {"passed": 3},
    }
    cells = [
        cell(build, arch=arch, **each) for build, each in counts.items() for arch in ("sm_100a", "sm_90a")
    ]
    result = matrix("--from", saved(tmp_path / "report.json", *cells), "--markdown")
    assert "| atom | sm_90a sm_100a | 1/3 on 4.5.3; 3/3 from 4.7.1 |" in result.stdout
    assert "| total | 2 | 24 | 14 | 0 of 14 | 10 | 0 |" in result.stdout


def test_a_later_report_overrides_an_earlier_one(tmp_path):
    broken = saved(tmp_path / "broken.json", cell("4.7.1", failures=["atom(): wrong"]))
    assert (matrix("--from", broken).exit_code, "1 FAILED" in matrix("--from", broken).stdout) == (1, True)
    assert (
        matrix("--from", broken, "--from", saved(tmp_path / "mended.json", cell("4.7.1", passed=1))).exit_code
        == 0
    )


def test_a_report_saved_by_powershell_reads_the_same(tmp_path):
    path = saved(tmp_path / "report.json", cell("4.7.1", passed=1))
    clean = report.load(path)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(json.dumps(clean.to_dict(), indent=1).replace("\n", "\r\n"), encoding=encoding)
        assert report.load(path) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "Expecting"), ("{}", "it has no 'version'"), ('{"version": 2}', "version 2"), ("[]", "")],
)
def test_a_damaged_report_is_a_usage_error(tmp_path, text, cause):
    (tmp_path / "report.json").write_text(text)
    result = matrix("--from", tmp_path / "report.json")
    assert result.exit_code == 2
    assert "Cannot read the report" in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [("--op", "tcgen05_load"), ("--backend", "asn"), ("--json", "--markdown"), ("--op", "ex2", "true")],
)
def test_usage_errors_come_before_any_environment(monkeypatch, arguments):
    monkeypatch.setattr(run, "environment", None)
    assert matrix(*arguments).exit_code == 2


@pytest.mark.parametrize(
    "words", [["matrix"], ["matrix", "true"], ["compare", "ex2", "-b", "oldest"], ["check", "-b", "oldest"]]
)
def test_a_command_that_installs_builds_names_the_missing_extra_in_one_line(monkeypatch, words):
    monkeypatch.setitem(sys.modules, "uv", None)
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    (line,) = result.output.splitlines()
    assert result.exit_code == 1
    assert "cula-core[builds]" in line


def test_an_unwritable_cache_names_the_setting(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CULA_CACHE_DIR", str(tmp_path / "file"))
    with (
        pytest.raises(BuildError, match="Set CULA_CACHE_DIR"),
        environment.environment(BuildName.parse("4.7.1")),
    ):
        pass
