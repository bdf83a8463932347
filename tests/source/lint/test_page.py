import re
from pathlib import Path

from typer.testing import CliRunner

from cula_core.cli.app import app

GUIDE = (Path(__file__).parents[3] / "docs/lint.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1]


def test_lint_prints_what_the_guide_shows(project):
    project.write("src/gate.py", EXAMPLE)
    assert project.lint("src", status=1).stdout == re.search(r"```text\n(.*?)```", GUIDE, re.DOTALL)[1]


def test_the_marked_uses_are_those_that_migrate_removes(project):
    project.write("gate.py", f"{EXAMPLE}\n\ndef stays(x):\n    return arith.mulsi_extended(x, x)\n")
    project.write("user.py", "from gate import llvm\n")
    found = project.report(status=1)["findings"]
    unmarked = [each["name"] for each in found if not each.get("migrate")]
    assert 0 < len(unmarked) < len(found)
    assert not any("migrate" in each for each in project.report("--quick", status=1)["findings"])
    CliRunner().invoke(app, ["migrate", "."], catch_exceptions=False)
    assert [each["name"] for each in project.report(status=1)["findings"]] == unmarked
