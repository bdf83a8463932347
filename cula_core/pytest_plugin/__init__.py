"""The pytest plugin: `--cula-conform`, `--cula-simulate`, and the `cula_backend` fixture.

pytest loads this module in every run, so it imports the rest, and with it CuTeDSL, only for a run that asks.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from cula_core.pytest_plugin import simulation

if TYPE_CHECKING:
    from cula_core.pytest_plugin.trial import Trial

_TRIAL: "pytest.StashKey[Trial]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("cula", "cula-core")
    simulation.add_options(group)
    group.addoption(
        "--cula-conform",
        action="append",
        metavar="BACKEND",
        help="also run the conformance kit on this backend and on the ops that it declares",
    )
    group.addoption(
        "--cula-arch", action="append", metavar="ARCH", help="the kit's targets (default: every tested one)"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    simulation.start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    simulation.start(config, config.option)
    config.addinivalue_line("markers", simulation.MARKER)
    config.addinivalue_line(
        "markers",
        "cula_backends(*names, ops=()): the backends that `cula_backend` runs a test under, and the ops to force",
    )


@pytest.hookimpl(tryfirst=True)  # before -k and -m deselect
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    backends, archs = (_listed(session.config, option) for option in ("cula_conform", "cula_arch"))
    if session.config.getoption("cula_conform") and not backends:
        raise pytest.UsageError("--cula-conform needs the name of a backend. `cula doctor` lists them.")
    if backends:
        from cula_core.errors import CulaError

        try:
            from cula_core.pytest_plugin.conformance import collectors

            for collector in collectors(session, backends, archs):
                items.extend(session.genitems(collector))
        except CulaError as error:
            raise pytest.UsageError(f"--cula-conform: {error}") from None
    elif archs:
        raise pytest.UsageError("--cula-arch chooses the targets of --cula-conform. Give that too.")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "cula_backend" in metafunc.fixturenames:
        from cula_core.pytest_plugin.trial import parameters

        marker = metafunc.definition.get_closest_marker("cula_backends")
        metafunc.parametrize("cula_backend", parameters(marker), indirect=True)


@pytest.fixture
def cula_backend(request: pytest.FixtureRequest) -> Iterator[str]:
    """Run the test once under each backend, whose name this is. The test fails if that one served nothing."""
    from cula_core.pytest_plugin.trial import Trial

    if not hasattr(request, "param"):
        pytest.fail("Take `cula_backend` as an argument of the test, or through usefixtures.", pytrace=False)
    trial = request.node.stash[_TRIAL] = Trial(
        request.param, request.node.get_closest_marker("cula_backends")
    )
    with trial.in_force():
        yield trial.backend


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Judge here, and not in the fixture's teardown, where the test would already have been reported passed."""
    yield
    if trial := item.stash.get(_TRIAL, None):
        trial.judge(getattr(item, "funcargs", {}).get("benchmark"))


def _listed(config: pytest.Config, option: str) -> list[str]:
    words = (word.strip().lower() for value in config.getoption(option) or () for word in value.split(","))
    return list(dict.fromkeys(filter(None, words)))
