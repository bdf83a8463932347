import shlex
import sys
from types import SimpleNamespace

import pytest

from cula_core.dsl import installer

PYTHON = "/my env/bin/python"


@pytest.mark.parametrize(
    ("recorded", "has_pip", "has_uv", "words"),
    [
        ("pip\n", True, True, [PYTHON, "-m", "pip", "uninstall", "-y"]),
        ("uv", True, True, ["uv", "pip", "uninstall", "--python", PYTHON]),
        ("Poetry 2.1", False, False, [PYTHON, "-m", "uv", "pip", "uninstall", "--python", PYTHON]),
    ],
)
def test_a_command_uses_this_environments_installer(monkeypatch, recorded, has_pip, has_uv, words):
    monkeypatch.setattr(sys, "executable", PYTHON)
    monkeypatch.setattr(installer, "distribution", lambda _: SimpleNamespace(read_text=lambda _: recorded))
    monkeypatch.setattr(installer, "find_spec", lambda _: has_pip or None)
    monkeypatch.setattr(installer.shutil, "which", lambda _: has_uv)
    assert shlex.split(installer.uninstall("a[b]")) == [*words, "a[b]"]
