"""Which CuTeDSL is loaded, and whether it may be used."""

import warnings
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

from packaging.version import InvalidVersion, Version

from cula_core.dsl import installer, releases
from cula_core.dsl.settings import switch
from cula_core.errors import BuildError, UntestedBuildWarning

ALLOW = "CULA_ALLOW_UNTESTED"
# Loaded by name, since it uses the gateway, which asks this module for the build.
_TRIAL = "cula_core.dsl.trial"
_on_trial: ContextVar[bool] = ContextVar("cula_on_trial", default=False)


@dataclass(frozen=True)
class Build:
    """A CuTeDSL release, and the CUDA toolkit that its native library was built with."""

    version: Version
    cuda: tuple[int, int]

    @property
    def flavour(self) -> str:
        """`cu12` or `cu13`."""
        return f"cu{self.cuda[0]}"

    @property
    def isa(self) -> tuple[int, int]:
        """The version of PTX that this build writes: 8.8 with CUDA 12.9, and 9.n with CUDA 13.n."""
        return (8, 8) if self.cuda[0] < 13 else (self.cuda[0] - 4, self.cuda[1])

    @cached_property
    def tested(self) -> bool:
        """Whether CI covers this release."""
        return releases.is_tested(str(self.version))

    def before(self, release: str) -> bool:
        """Whether this build precedes `release`. Dev and local versions count as their release."""
        return Version(self.version.base_version) < Version(release)

    def __str__(self) -> str:
        return str(self.version) if self.flavour == "cu12" else f"{self.version}[{self.flavour}]"


def import_cutlass() -> Any:
    """CuTeDSL, whatever its version."""
    try:
        import_module("cutlass.cute")
        return import_module("cutlass")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cutlass":
            raise BuildError(
                f"CuTeDSL is not installed. Install it with `{installer.install('nvidia-cutlass-dsl')}`."
            ) from None
        raise BuildError(
            f"CuTeDSL fails to import ({type(error).__name__}: {error}). `cula doctor` gives the repair."
        ) from error


@cache
def identify() -> Build:
    """Import CuTeDSL and ask it what it is: package metadata cannot tell the flavour."""
    cutlass = import_cutlass()
    version = str(getattr(cutlass, "__version__", "of unknown version"))
    try:
        return Build(Version(version), (cutlass.CUDA_VERSION.major, cutlass.CUDA_VERSION.minor))
    except (InvalidVersion, AttributeError):
        raise _refusal(_unsupported(version)) from None


def current_build() -> Build:
    """The loaded build. An untested one is checked at the first call, which warns or raises `BuildError`."""
    build = identify()
    if not (build.tested or _on_trial.get()):
        _admit(build)
    return build


def require_tested_build(what: str = "This library") -> None:
    """Raise `BuildError` unless the release is tested, or CULA_ALLOW_UNTESTED=1 and it passes the check.

    For code, named by `what`, that uses more of CuTeDSL than the check covers.
    """
    build = identify()
    if not (build.tested or switch(ALLOW, default=False)):
        raise _refusal(
            f"{what} runs only on a tested CuTeDSL, and {build.version} is not one of {releases.RANGE}. "
            f"Set {ALLOW}=1 to try it anyway."
        )
    current_build()


def objection(build: Build) -> str | None:
    """Why the untested `build` may not be used, or None if it may."""
    if not switch(ALLOW, default=True):
        return f"CuTeDSL {build.version} is untested, and {ALLOW}=0 allows only {releases.RANGE}."
    if not (build.version.base_version in releases.ADMITTED or switch(ALLOW, default=False)):
        return f"{_unsupported(build.version)} Set {ALLOW}=1 to try it anyway."
    token = _on_trial.set(True)
    try:
        import_module(_TRIAL).run()
    except Exception as error:
        fault = str(error) if isinstance(error, BuildError) else f"Emitting inline PTX raises {error!r:.300}."
        return f"CuTeDSL {build.version} is untested, and fails cula-core's check. {fault}"
    finally:
        _on_trial.reset(token)
    return None


def caution(build: Build) -> str:
    """What to know of an untested `build` that may be used."""
    return (
        f"CuTeDSL {build.version} is untested: cula-core is tested on {releases.RANGE}. It passed a check of "
        "inline PTX, so the `asm` backend serves the ops unless a policy names another."
    )


@cache
def warn_once(text: str) -> None:
    """Give a `caution` to the user. It stops nothing, even under `-W error`: CULA_ALLOW_UNTESTED=0 is for that."""
    try:
        warnings.warn_explicit(text, UntestedBuildWarning, "cula_core", 0)
    except UntestedBuildWarning as warning:
        warnings.showwarning(warning, UntestedBuildWarning, "cula_core", 0)


@cache
def _admit(build: Build) -> None:
    if reason := objection(build):
        raise _refusal(reason)
    warn_once(caution(build))


def _unsupported(version: object) -> str:
    return f"CuTeDSL {version} is untested and unsupported: cula-core is tested on {releases.RANGE}."


def _refusal(reason: str) -> BuildError:
    newest = installer.install(f"nvidia-cutlass-dsl=={releases.RELEASES[-1]}")
    return BuildError(f"{reason} For a tested release, run `{newest}`.")
