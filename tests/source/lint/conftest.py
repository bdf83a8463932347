import json

import pytest
from typer.testing import CliRunner

from cula_core.cli.app import app


class Project:
    """An empty current folder, in which to write files and run `cula lint`."""

    def __init__(self, root):
        self.root = root

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def lint(self, *arguments, status):
        result = CliRunner().invoke(app, ["lint", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def report(self, *arguments, status):
        return json.loads(self.lint("--json", *arguments, status=status).stdout)

    def places(self, *arguments):
        return [(each["file"], each["line"]) for each in self.report(*arguments, status=1)["findings"]]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)
