"""Every error that cula-core raises."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = [
    "ArgumentError",
    "BuildError",
    "CompileError",
    "CulaError",
    "PluginError",
    "UnknownNameError",
    "UnsupportedError",
    "UntestedBuildWarning",
]


class CulaError(Exception):
    """Base of every error that cula-core raises."""


class ArgumentError(CulaError, ValueError):
    """An operand, modifier, template, policy or setting is malformed."""


class UnknownNameError(ArgumentError):
    """No op, backend or architecture has this name."""

    def __init__(self, kind: str, name: str, known: Iterable[str], where: str = "") -> None:
        self._parts = (kind, name, sorted(known), where)
        names = self._parts[2]
        nearest = get_close_matches(name.lower(), names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        listing = "`cula ops` lists them." if kind == "op" else f"Choose from: {', '.join(names)}."
        super().__init__(f"Unknown {kind} {name!r}{where}.{hint} {listing}")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self._parts


class UnsupportedError(CulaError):
    """The call is well formed, but nothing can serve it on this target under this policy."""


class BuildError(CulaError):
    """CuTeDSL is missing, broken or a release that cannot be used."""


class PluginError(CulaError):
    """A backend broke the plugin contract."""


class CompileError(CulaError):
    """CuTeDSL's compiler or the assembler rejected a kernel. `log` holds all that it said."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class NotModelledError(CulaError):
    """The program may be right, but it uses something that the simulated card lacks. `cula_core.simulator` has it."""


class UntestedBuildWarning(UserWarning):
    """CuTeDSL is an untested release, which passed the check at first use."""
