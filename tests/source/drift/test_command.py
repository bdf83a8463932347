"""`--build` and `builds`, through the two commands."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cula_core.cli.app import app
from cula_core.compat.moved import MOVED, RETIRED

SOURCE = """\
from cutlass import Int32, cute
from cutlass._mlir.dialects import arith, nvvm


def f(m: cute.core.ThrMma, c, a: Int32, b: Int32):
    cute.arch.mapa(a)
    nvvm.unheard_of()
    return Int32(arith.select(c.ir_value(), a.ir_value(), b.ir_value())), cute.AddressSpace.gmem
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(SOURCE)
    return tmp_path / "k.py"


def cula(*arguments, status=1):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == status, result.output
    return result


def report(*arguments, status=1):
    return json.loads(cula(*arguments, "--json", status=status).stdout)


def public(*arguments):
    return [each for each in report("lint", *arguments)["findings"] if "builds" in each]


def test_with_no_build_public_names_are_neither_reported_nor_rewritten(file):
    assert public() == []
    assert "builds" not in report("migrate", ".")
    assert "cute.core.ThrMma" in file.read_text()


def test_lint_says_what_each_build_makes_of_a_name():
    lines = cula("lint", "--build", "4.4.2,4.9.1").stdout.splitlines()
    assert (
        "k.py:5:10: missing: cutlass.cute.core.ThrMma -> cutlass.cute.ThrMma "
        "(not in 4.9.1; deprecated in 4.4.2) [migrate]"
    ) in lines
    assert (
        "k.py:6:5: missing: cutlass.cute.arch.mapa (not in 4.9.1; it is in 4.4.2, 4.4.2[cu13], 4.5.1, 4.5.2, 4.5.3)"
        in lines
    )
    assert lines[-1].startswith(
        "4 private uses and 3 public names in 1 file. Checked 1 file for 4.4.2 and 4.9.1."
    )


def test_json():
    finding = public("-b", "4.9.1", "-b", " 4.4.2 [CU13]")[-1]
    assert (finding["kind"], finding["replacements"]) == ("deprecated", ["cula_core.compat.AddressSpace"])
    assert (finding["builds"]["lacking"], finding["builds"]["deprecating"]) == ([], ["4.9.1"])


def test_migrate_gives_the_lines_of_what_it_leaves_and_a_second_run_changes_nothing(file):
    before = report("migrate", ".", "--build", "4.4.2,4.9.1", "--diff")
    assert [each["line"] for each in before["left"]] == [2, 6, 7]
    assert [each["line"] for each in before["converted"]] == [2, 5, 8, 8]
    left = report("migrate", ".", "--build", "4.4.2,4.9.1")["left"]
    lines = file.read_text().splitlines()
    assert all(each["name"].rpartition(".")[2] in lines[each["line"] - 1] for each in left)
    assert left[1]["reason"].startswith("nothing replaces it (not in 4.9.1; it is in 4.4.2, ")
    again = report("migrate", ".", "--build", "4.4.2,4.9.1")
    assert (again["changed"], again["left"]) == ([], left)


def test_the_setting_is_the_default_for_both_and_the_option_overrides_it(file):
    file.with_name("pyproject.toml").write_text('[tool.cula.lint]\nbuilds = ["4.8.1"]\n')
    assert [each["line"] for each in public()] == [5, 6]
    assert [each["line"] for each in public("--build", "4.9.1")] == [5, 6, 8]
    assert report("migrate", ".")["builds"] == ["4.8.1"]
    assert "cute.ThrMma" in file.read_text()


def test_installed_is_the_build_at_hand():
    from cula_core import current_build

    assert report("lint", "--build", "installed")["builds"] == [str(current_build())]


def test_a_baseline_covers_public_names(file):
    arguments = ("lint", "--baseline", "base.json", "--build", "4.9.1")
    cula(*arguments, "--update-baseline", status=0)
    file.write_text(f"\n{SOURCE}cute.make_fragment(4, Int32)\n")
    assert [each["name"] for each in report(*arguments)["findings"]] == ["cutlass.cute.make_fragment"]


def test_a_notebook_is_linted_and_not_rewritten(file):
    cells = [
        {"cell_type": "code", "source": text} for text in ("from cutlass import cute", "cute.make_fragment")
    ]
    file.with_name("n.ipynb").write_text(json.dumps({"cells": cells}))
    assert [(each["cell"], each["line"]) for each in public("n.ipynb", "-b", "4.9.1")] == [(2, 1)]
    assert "notebook" in report("migrate", "n.ipynb", "-b", "4.9.1")["left"][0]["reason"]


@pytest.mark.parametrize("command", ["lint", "migrate"])
@pytest.mark.parametrize(
    ("setting", "option", "cause"),
    [
        ("", "4.3.0", "no facts about CuTeDSL 4.3.0"),
        ("", "latest", "Cannot read the build 'latest'"),
        ("", ",", "No build is named"),
        ("builds = [4.9]", None, "must be a list of builds"),
        ('builds = "4.3.0"', None, "pyproject.toml: cula-core has no facts"),
    ],
)
def test_a_bad_build_is_an_error_and_nothing_is_written(file, command, setting, option, cause):
    file.with_name("pyproject.toml").write_text(f"[tool.cula.lint]\n{setting}\n")
    assert cause in " ".join(cula(command, ".", *["--build", option] * bool(option), status=2).output.split())
    assert file.read_text() == SOURCE


def test_the_page_shows_what_the_commands_do(file):
    page = (Path(__file__).parents[3] / "docs/public-names.md").read_text()
    before, printed, after = re.findall(r"(?s)```(?:python|text)\n(.*?)```", page)[:3]
    tile = file.parent / "src/tile.py"
    tile.parent.mkdir()
    tile.write_text(before)
    assert cula("lint", "src", "--build", "4.4.2,4.9.1").stdout == printed
    cula("migrate", "src", "--build", "4.4.2,4.9.1")
    assert tile.read_text() == after
    assert {*MOVED, *RETIRED} <= set(re.findall(r"`(\w+)`", page))


def test_a_run_with_no_build_keeps_the_baselines_public_names(file):
    cula("lint", "--baseline", "base.json", "--build", "4.9.1", "--update-baseline", status=0)
    accepted = file.with_name("base.json").read_text()
    assert report("lint", "--baseline", "base.json", status=0)["fixed"] == 0
    cula("lint", "--baseline", "base.json", "--update-baseline", status=0)
    assert file.with_name("base.json").read_text() == accepted
