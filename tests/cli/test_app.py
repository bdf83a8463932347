import subprocess
import sys

import importlib_metadata
import pytest

from tests.compare.support import in_process  # noqa: F401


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
