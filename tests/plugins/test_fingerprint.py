"""The fingerprint stands for the code of a plugin that the process has loaded."""

import time

import pytest

from cula_core import fingerprint
from cula_core.dispatch import fingerprint as module
from cula_core.dispatch import sources

PLUGIN = """
from cula_core.plugin import Backend
backend = Backend("scaled", priority=1, api=1)

@backend.implements("ex2")
def ex2(x):
    from tables import FACTOR
    return x * FACTOR
"""


@pytest.fixture
def start(site, monkeypatch):
    """Act as a new process, and give a function that takes its fingerprint."""

    def restart():
        site.restart()
        module._was_as_imported.cache_clear()
        monkeypatch.setattr(module, "_THIS_PROCESS", str(time.time()))
        monkeypatch.setattr(sources, "_FIRST_IMPORT", time.time())
        time.sleep(0.02)  # a file's time is coarse
        return lambda: fingerprint("sm_90a")

    (site.path / "tables.py").write_text("FACTOR = 2.0")
    site.install("scaling", PLUGIN, scaled="backend")
    yield restart
    module._was_as_imported.cache_clear()


def test_another_package_that_a_plugin_calls_counts(site, start):
    first = start()()
    assert start()() == first
    (site.path / "tables.py").write_text("FACTOR = 3.0")
    assert start()() != first


def test_a_plugin_that_is_edited_after_its_import_shares_no_fingerprint(site, start):
    old = start()()
    take = start()
    __import__("scaling")
    (site.path / "scaling/__init__.py").write_text(PLUGIN + "UNUSED = 1\n")
    mixed = take()
    assert not module.is_trustworthy()
    assert len({old, mixed, start()()}) == 3
    assert module.is_trustworthy()
