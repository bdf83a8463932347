import shlex
import sys
from types import SimpleNamespace

import pytest

from cula_core.dsl import installer

PYTHON = "/my env/bin/python"
PIP = [PYTHON, "-m", "pip", "uninstall", "-y"]


@pytest.mark.parametrize(
    ("recorded", "modules", "on_path", "words"),
    [
        ("pip\n", {"pip", "uv"}, True, PIP),
        ("uv", {"pip"}, True, ["uv", "pip", "uninstall", "--python", PYTHON]),
        ("uv", {"pip"}, False, PIP),
        ("Poetry 2.1", {"uv"}, False, [PYTHON, "-m", "uv", "pip", "uninstall", "--python", PYTHON]),
        ("Poetry 2.1", set(), False, [PYTHON, "-m", "ensurepip", "&&", *PIP]),
    ],
)
def test_a_command_uses_this_environments_installer(monkeypatch, recorded, modules, on_path, words):
    monkeypatch.setattr(sys, "executable", PYTHON)
    monkeypatch.setattr(installer, "distribution", lambda _: SimpleNamespace(read_text=lambda _: recorded))
    monkeypatch.setattr(installer, "find_spec", lambda name: name in modules or None)
    monkeypatch.setattr(installer.shutil, "which", lambda _: on_path)
    assert shlex.split(installer.uninstall("a[b]")) == [*words, "a[b]"]


def test_looking_for_pip_asks_no_import_hook(monkeypatch):
    asked = []
    hook = SimpleNamespace(find_spec=lambda name, *_: asked.append(name))
    monkeypatch.setattr(sys, "meta_path", [hook, *sys.meta_path])
    monkeypatch.delitem(sys.modules, "pip", raising=False)
    assert installer.install("a").endswith(" a")
    assert "pip" not in asked
