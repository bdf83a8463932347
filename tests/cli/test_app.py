import json
import os
import subprocess
import sys

import importlib_metadata
import pytest

from tests.jobs.compare.support import in_process  # noqa: F401


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_load_no_cutlass(flag):
    command = [sys.executable, "-X", "importtime", "-m", "cula_core.cli", flag]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "typer" in result.stderr
    assert "cutlass" not in result.stderr.split()
    assert ("compare" if flag == "--help" else importlib_metadata.version("cula-core")) in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "tcgen5_ld"], "Did you mean 'tcgen05_ld'?"),
        (["explain", "[bold]x[/oops]"], "Unknown op '[bold]x[/oops]'"),
        (["explain", "ex2", "--arch", "sm_9000"], "Unknown architecture"),
        (["ops", "--backend", "asn"], "Unknown backend 'asn' in --backend"),
        (["compare", "ex2", "--backend", "asm", "--backend", "a b=="], "Cannot read 'a b==' in --backend"),
        (["compare", "missing.py:example"], "There is no file 'missing.py'"),
        (["compare", "kernel.py"], "does not name both a place and a function"),
        (["compare", "no_such_module:example"], "No module named 'no_such_module'"),
        (["compare", "json:example", "num=4"], "Only an op takes arguments"),
    ],
)
@pytest.mark.usefixtures("in_process")
def test_a_usage_error_is_one_message_on_stderr(cula, arguments, message):
    result = cula(*arguments, "--json", status=2)
    assert result.stdout == ""
    assert message in result.stderr


def test_a_bad_variable_is_named(cula, monkeypatch):
    monkeypatch.setenv("CULA_BACKEND", "asn")
    assert "in CULA_BACKEND" in cula("compare", "ex2", status=2).stderr


@pytest.mark.parametrize(
    "words",
    [
        ["ops"],
        ["explain", "ex2"],
        ["compare", "ex2", "--backend", "asm"],
        ["check", "--update", "ex2"],
        ["same", "ex2", "--save", "digest.json"],
        ["export", "ex2"],
    ],
    ids=lambda words: words[0],
)
@pytest.mark.usefixtures("in_process")
def test_a_guessed_target_is_said_to_be_one(cula, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUTE_DSL_ARCH", raising=False)
    monkeypatch.setattr("cula_core.dsl.target.has_gpu", lambda: False)
    result = cula(*words, "--json")
    assert result.stderr.count("is only a default") == 1
    assert json.loads(result.stdout)
    assert "default" not in cula(*words, "--arch", "sm_90a").stderr


def one_line(script, tmp_path):
    """What `script` says on stderr, where `cula` is the command and descriptor 9 a pipe that nobody reads."""
    reader, writer = os.pipe()
    os.close(reader)
    (tmp_path / "report.json").write_text('{"version": 1, "cells": [], "problems": {}}')
    (tmp_path / "clean.py").touch()
    script = f'cula() {{ "$0" -m cula_core.cli "$@"; }}; exec 9>&1; {script}'
    done = subprocess.run(
        ["bash", "-c", script, sys.executable], cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, text=True
    )
    os.close(writer)
    assert done.returncode in (1, 2), done.stderr
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize("words", ["matrix --from report.json", "lint clean.py --json"])
@pytest.mark.parametrize(
    ("redirection", "cause"), [(">&9", "Broken pipe"), (">/dev/full", "No space left on device")]
)
def test_output_that_cannot_be_written_gives_one_line(tmp_path, words, redirection, cause):
    assert cause in one_line(f"cula {words} {redirection}", tmp_path)


def test_help_on_a_full_disk_gives_one_line(tmp_path):
    assert "No space left" in one_line("cula --help >/dev/full", tmp_path)


def test_a_deleted_directory_gives_one_line(tmp_path):
    assert "has been deleted" in one_line("mkdir gone; cd gone; rmdir ../gone; cula check", tmp_path)


@pytest.mark.parametrize(
    "words",
    [
        "compare ~/k.py:f",
        "check --file ~/c.toml",
        "same --before ~/old",
        "export ex2 -o ~/out",
        "matrix --from ~/r.json",
        "lint ~/k.py",
        "migrate ~/k.py",
    ],
)
@pytest.mark.usefixtures("in_process")
def test_the_home_of_an_unknown_user_is_a_usage_error(cula, words):
    (line,) = cula(*words.replace("~", "~no-such-user").split(), status=2).stderr.splitlines()
    assert "~no-such-user" in line
