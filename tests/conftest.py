import pytest

from cula_core.dsl.target import has_gpu


def pytest_addoption(parser):
    parser.addoption(
        "--compile-only", action="store_true", help="without a GPU, compile the ops' value tests"
    )


def pytest_runtest_setup(item):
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
