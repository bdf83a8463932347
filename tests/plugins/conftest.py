import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import tomlkit
from typer.testing import CliRunner

from cula_core.cli.app import app
from cula_core.dispatch import fingerprint, registry, resolver, scope

EXAMPLE = Path(__file__).parents[2] / "examples/cula-example"


class Site:
    """A directory on the import path, into which plugins are installed as real distributions."""

    def __init__(self, path, monkeypatch):
        self.path, self.monkeypatch = path, monkeypatch

    def install(self, distribution, source, **points):
        """`points` maps each entry point's name to its attribute of the module."""
        module = distribution.replace("-", "_")
        (self.path / module).mkdir(exist_ok=True)
        (self.path / module / "__init__.py").write_text(source)
        info = self.path / f"{module}-1.0.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
        lines = [f"{name} = {module}:{attribute}" for name, attribute in points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[cula.backends]", *lines]))
        self.restart()
        return info

    def install_example(self, old="", new=""):
        """The guide's plugin, with one edit."""
        project = tomlkit.parse((EXAMPLE / "pyproject.toml").read_text())["project"]
        ((name, target),) = project["entry-points"]["cula.backends"].items()
        assert target.partition(":")[0] == project["name"].replace("-", "_")
        source = (EXAMPLE / "cula_example.py").read_text()
        assert old in source
        shutil.copy(EXAMPLE / "tests/test_kernel.py", self.path)
        return self.install(
            str(project["name"]), source.replace(old, new), **{name: target.partition(":")[2]}
        )

    def restart(self):
        """Forget what a new process would not know."""
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(self.path)):
                del sys.modules[name]
        self.monkeypatch.syspath_prepend(self.path)
        self.monkeypatch.setattr(registry, "_installed", None)
        self.monkeypatch.setattr(resolver, "_warned_of", set())
        scope._regime.cache_clear()
        fingerprint.source_digest.cache_clear()


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":" if "PYTHONPATH" in os.environ else None)
    site = Site(tmp_path, monkeypatch)
    yield site
    site.restart()


@pytest.fixture
def cula():
    """Run a command in this process, check its exit status and return its JSON."""

    def run(command, status=0):
        result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout)

    return run
