"""What a plugin needs before it knows that it is wanted: its switches and its engine's log. It imports no kernel."""

import inspect
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from packaging.version import InvalidVersion, Version

from cula_core.errors import ArgumentError, UnsupportedError


def is_switched_on(variable: str) -> bool:
    given = os.environ.get(variable, "")
    if (word := given.strip().lower()) not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ArgumentError(f"{variable} is {given!r}; set it to 1 or 0")
    return word in ("1", "true", "yes", "on")


@dataclass(frozen=True)
class Engine:
    name: str
    release: str
    """The one whose insides the plugin knows."""

    def knows(self, version: str) -> bool:
        """If not, it says so."""
        try:
            is_known = Version(version).public.partition(".post")[0] == self.release
        except InvalidVersion:
            is_known = False
        if not is_known:
            self.hand_back("every layer", f"{self.name} is {version}, but the plugin knows {self.release}")
        return is_known

    def announce(self, served: str) -> None:
        _log_once(self.name, logging.INFO, f"cula serves {served}.")

    def hand_back(self, what: str, reason: object) -> None:
        _log_once(self.name, logging.WARNING, f"cula leaves {what} to {self.name}'s own kernels: {reason}")

    def require(self, owner: type, method: str, parameters: Sequence[str]) -> None:
        """A hook on a method that is not there, or that takes other arguments, would never apply."""
        found = getattr(owner, method, None)
        if found is None or [*inspect.signature(found).parameters][: len(parameters)] != [*parameters]:
            raise UnsupportedError(
                f"cula cannot hook {self.name}: {owner.__name__} has no {method}({', '.join(parameters)}). "
                f"Install {self.name} {self.release} unchanged, or switch the plugin off."
            )


@cache
def _log_once(engine: str, level: int, line: str) -> None:
    """An engine shows only the loggers below its own."""
    logging.getLogger(f"{engine.lower()}.cula").log(level, line)
