"""Follows docs/tutorial.md as a reader would.

A block with a `title` is saved under that name, or applied to that file if it is a diff. In a `console` block each
command is run, and must print the lines that follow it, but for spacing. `...` stands for any text.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tomlkit

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
BLOCK = re.compile(r'^```(?P<kind>\w+)(?: title="(?P<title>.+)")?\n(?P<text>(?s:.*?))^```', re.MULTILINE)


def patched(source, diff):
    lines = diff.splitlines(keepends=True)
    before, after = ("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")
    assert source.count(before) == 1
    return source.replace(before, after)


def install(project, monkeypatch):
    """What `pip install -e` does, without changing the environment that the tests run in."""
    metadata = tomlkit.parse((project / "pyproject.toml").read_text())["project"]
    name, version = metadata["name"].replace("-", "_"), metadata["version"]
    assert (project / f"{name}.py").exists(), "hatchling finds the module by the project's name"
    info = project / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    points = [f"{key} = {value}" for key, value in metadata["entry-points"]["cula.backends"].items()]
    (info / "entry_points.txt").write_text("\n".join(["[cula.backends]", *points]))
    monkeypatch.setenv("PYTHONPATH", str(project), prepend=os.pathsep)


def check_cula(arguments, shown, folder):
    done = subprocess.run(
        [sys.executable, "-m", "cula_core.cli", *arguments],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode == int("race:" in shown), done.stdout
    pattern = ".*".join(re.escape("".join(part.split())) for part in shown.split("..."))
    assert re.search(pattern, "".join(done.stdout.split())), done.stdout


def test_each_step_gives_what_the_page_shows(tmp_path, monkeypatch):
    for module in ("torch", "tvm_ffi"):
        pytest.importorskip(module, reason="needs the `torch` extra", exc_type=ImportError)
    for kind, title, text in BLOCK.findall(PAGE.read_text()):
        if title:
            file = tmp_path / title
            file.parent.mkdir(exist_ok=True)
            file.write_text(patched(file.read_text(), text) if kind == "diff" else text)
            continue
        assert kind in ("console", "sh"), "a block of code needs the name of its file"
        for step in re.split(r"(?m)^\$ ", text)[1:]:
            command, _, shown = step.partition("\n")
            program, *arguments = shlex.split(command)
            if program == "pip":
                install(tmp_path / arguments[-1], monkeypatch)
            else:
                assert program == "cula"
                check_cula(arguments, shown, tmp_path)
