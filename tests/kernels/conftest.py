import pytest

import cula_core


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that are compiled during the test, starting with none in memory."""
    from cula_core.binary import cache
    from cula_kernels.runtime import launch
    from cula_kernels.runtime.recurrent import shortcuts

    kernels, compile = [], cache.compile

    def recording(kernel, *arguments, **settings):
        kernels.append(kernel)
        return compile(kernel, *arguments, **settings)

    monkeypatch.setattr(launch, "compiled", cula_core.cached(launch.compiled.__wrapped__))
    monkeypatch.setattr(cache, "compile", recording)
    shortcuts.clear()
    return kernels


@pytest.fixture
def launches(monkeypatch):
    """The class and the settings of each kernel that is looked up during the test. Decode's shortcuts do not count."""
    from cula_kernels.runtime.launch import Card

    keys, launcher = [], Card.launcher
    monkeypatch.setattr(Card, "launcher", lambda card, *key: keys.append(key) or launcher(card, *key))
    return keys
