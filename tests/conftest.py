from pathlib import Path

import pytest

from cula_core.dsl.target import has_gpu
from tests.summary import Summary
from tests.support import emulator_available


def pytest_addoption(parser):
    parser.addoption(
        "--compile-only", action="store_true", help="without a GPU, compile the ops' value tests"
    )
    parser.addoption("--programs", type=int, default=60, help="how many random programs each backend runs")
    parser.addoption("--summary", type=Path, metavar="FILE", help="write the card, build and results as JSON")


def pytest_configure(config):
    if (path := config.getoption("--summary")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(path, config.getoption("--cula-simulate")))


def pytest_runtest_setup(item):
    if item.config.getoption("--cula-simulate") and item.get_closest_marker("hardware"):
        pytest.skip("needs a real CUDA device")
    if item.get_closest_marker("gpu"):
        if not has_gpu() and not (
            item.config.getoption("--compile-only") and item.get_closest_marker("executes")
        ):
            pytest.skip("needs a CUDA device")
        pytest.importorskip("torch", reason="needs torch: install the `torch` extra", exc_type=ImportError)


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in ("CULA_BACKEND", "CULA_LOG", "CULA_ALLOW_UNTESTED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CULA_CACHE", "off")


@pytest.fixture
def emulator():
    with emulator_available():
        yield
