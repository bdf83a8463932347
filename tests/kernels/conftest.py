from functools import cache

import pytest


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that are compiled during the test, starting with none in memory."""
    from cula_kernels import compiled
    from cula_kernels.recurrent.launch import shortcuts

    kernels, compile_launch = [], compiled.compile_launch
    monkeypatch.setattr(compiled, "_launcher", cache(compiled._launcher.__wrapped__))
    monkeypatch.setattr(
        compiled,
        "compile_launch",
        lambda kernel, arch: kernels.append(kernel) or compile_launch(kernel, arch),
    )
    shortcuts.clear()
    return kernels


@pytest.fixture
def launches(monkeypatch):
    """The class and the form of each kernel that is looked up during the test. Decode's shortcuts do not count."""
    from cula_kernels import compiled

    forms, launcher = [], compiled.launcher
    monkeypatch.setattr(compiled, "launcher", lambda arch, *form: forms.append(form) or launcher(arch, *form))
    return forms
