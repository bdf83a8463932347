import sys

import pytest
from typer.testing import CliRunner

from cula_core.cli.app import app


@pytest.fixture
def cula(monkeypatch):
    """Run the command in this process, and check its exit status and that no exception escaped."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        assert "\x1b" not in result.stdout
        result.prose = " ".join(result.stdout.split())
        return result

    return run
