"""`--cula-simulate`: a whole pytest run on the simulator.

The simulator starts before conftest.py files are read, since they and the test modules ask about the GPU on import.
"""

from typing import Any

import pytest

MARKER = (
    "cula_simulate(arch=None, **settings): under --cula-simulate, this test's own arguments for `simulate`"
)
_SETTINGS: dict[str, dict[str, Any]] = {
    "ignore": {"action": "append", "metavar": "KIND", "help": "a kind of hazard not to look for, or `all`"},
    "waive": {"action": "append", "metavar": "FILE:LINE", "help": "a line at which hazards are not reported"},
    "time_limit": {
        "type": float,
        "metavar": "SECONDS",
        "help": "stop a block after this much CPU time (default: 60)",
    },
    "processors": {"type": int, "metavar": "COUNT", "help": "the multiprocessors that the card reports"},
    "reverse": {"action": "store_true", "default": None, "help": "run blocks and threads from last to first"},
}
_PLUGIN = "cula-simulated-run"


def add_options(group: pytest.OptionGroup) -> None:
    group.addoption(
        "--cula-simulate", metavar="ARCH", help="run every CuTeDSL launch on a simulated card, such as sm_90a"
    )
    for name, details in _SETTINGS.items():
        group.addoption(_flag(name), **details)


def start(config: pytest.Config, options: Any) -> None:
    """Put the simulator in force until pytest ends, if `options` ask for it and it is not yet."""
    given = {name: getattr(options, f"cula_simulate_{name}") for name in _SETTINGS}
    settings = {name: value for name, value in given.items() if value is not None}
    if options.cula_simulate is None and settings:
        raise pytest.UsageError(f"{_flag(next(iter(settings)))} goes with --cula-simulate=ARCH.")
    if options.cula_simulate is None or config.pluginmanager.has_plugin(_PLUGIN):
        return
    from cula_core.dsl.build import current_build
    from cula_core.errors import CulaError

    try:
        current_build()
        from cula_core.pytest_plugin.simulated_run import SimulatedRun

        config.pluginmanager.register(
            SimulatedRun(config, settings | {"arch": options.cula_simulate}), _PLUGIN
        )
    except CulaError as error:
        raise pytest.UsageError(f"--cula-simulate: {error}") from None


def _flag(setting: str) -> str:
    return f"--cula-simulate-{setting.replace('_', '-')}"
