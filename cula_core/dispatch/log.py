"""The `cula` logger: each distinct choice once at INFO, with the other candidates at DEBUG."""

import logging
import os
import sys
from contextlib import suppress

from cula_core.dispatch.decision import Decision
from cula_core.errors import ArgumentError

logger = logging.getLogger("cula")

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_handler = logging.StreamHandler(sys.stderr)
_handler.setFormatter(logging.Formatter("cula: %(message)s"))
_setting = ""
_reported: set[tuple[int, Decision]] = set()


def report(decision: Decision) -> None:
    """Log a decision that a trace acted on."""
    if (setting := os.environ.get("CULA_LOG", "")) != _setting:
        configure(setting)
    if logger.isEnabledFor(logging.INFO) and (key := (logger.getEffectiveLevel(), decision)) not in _reported:
        _reported.add(key)
        logger.info("%s", decision.headline)
        for candidate in decision.candidates:
            if candidate.backend != decision.backend:
                logger.debug("  %s: %s", candidate.backend, candidate.reason)


def inform(message: str) -> None:
    _say(logging.INFO, message)


def warn(message: str) -> None:
    """Tell of a fault that is no reason to stop. `warnings.warn` would stop a program under `-W error`."""
    _say(logging.WARNING, message)


def _say(level: int, message: str) -> None:
    if (setting := os.environ.get("CULA_LOG", "")) != _setting:
        with suppress(ArgumentError):  # the first op that is traced raises it
            configure(setting)
    logger.log(level, "%s", message)


def configure(setting: str) -> None:
    global _setting
    name = setting.strip().lower()
    if name and name not in _LEVELS:
        raise ArgumentError(f"CULA_LOG is {setting!r}. Set it to info or debug, or unset it.")
    _setting = setting
    logger.setLevel(_LEVELS.get(name, logging.NOTSET))
    logger.removeHandler(_handler)
    if name and not logger.hasHandlers():
        logger.addHandler(_handler)
