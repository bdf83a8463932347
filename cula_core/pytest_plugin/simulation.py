"""`--cula-simulate`: a whole pytest run on the simulator.

The simulator starts before conftest.py files are read, since they and the test modules ask about the GPU on import.
"""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import pytest

MARKER = (
    "cula_simulate(arch=None, **settings): under --cula-simulate, this test's own arguments for `simulate`"
)
_SETTINGS: "pytest.StashKey[dict[str, Any]]" = pytest.StashKey()


def add_options(group: pytest.OptionGroup) -> None:
    group.addoption(
        "--cula-simulate", metavar="ARCH", help="run every CuTeDSL launch on a simulated card, such as sm_90a"
    )
    group.addoption(
        "--cula-simulate-ignore",
        action="append",
        metavar="KIND",
        help="a kind of hazard not to look for, or `all`",
    )
    group.addoption(
        "--cula-simulate-time-limit",
        type=float,
        metavar="SECONDS",
        help="stop a block after this much CPU time (default: 60)",
    )


def start(config: pytest.Config, options: Any) -> None:
    """Put the simulator in force until pytest ends, if `options` ask for it and it is not yet."""
    given = {"ignore": options.cula_simulate_ignore, "time_limit": options.cula_simulate_time_limit}
    settings = {name: value for name, value in given.items() if value is not None}
    if options.cula_simulate is None and settings:
        raise pytest.UsageError(
            "--cula-simulate-ignore and --cula-simulate-time-limit go with --cula-simulate=ARCH."
        )
    if options.cula_simulate is None or _SETTINGS in config.stash:
        return
    import cula_core

    stack = ExitStack()
    config.add_cleanup(stack.close)
    config.stash[_SETTINGS] = settings | {"arch": options.cula_simulate}
    try:
        stack.enter_context(cula_core.simulate(**config.stash[_SETTINGS]))
    except cula_core.CulaError as error:
        raise pytest.UsageError(f"--cula-simulate: {error}") from None


def for_test(item: pytest.Item) -> AbstractContextManager[object]:
    """The simulator with the settings of the test's marker, if it has one."""
    if _SETTINGS not in item.config.stash or not (marker := item.get_closest_marker("cula_simulate")):
        return nullcontext()
    import cula_core

    return cula_core.simulate(
        **item.config.stash[_SETTINGS] | dict(zip(["arch"], marker.args, strict=False)) | dict(marker.kwargs)
    )
