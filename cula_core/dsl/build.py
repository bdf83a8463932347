"""Whether the loaded CuTeDSL may be used. Importing this loads none."""

import warnings
from functools import cache

from cula_core.dsl import releases
from cula_core.dsl.identity import Build as Build
from cula_core.dsl.identity import identify as identify
from cula_core.dsl.identity import import_cutlass as import_cutlass
from cula_core.dsl.identity import refusal, unsupported
from cula_core.dsl.settings import switch
from cula_core.errors import BuildError, UntestedBuildWarning

ALLOW = "CULA_ALLOW_UNTESTED"


def current_build() -> Build:
    """The loaded build. An untested one is checked at the first call, which warns or raises `BuildError`."""
    build = identify()
    if not build.tested:
        _admit(build)
    return build


def require_tested_build(what: str = "This library") -> None:
    """Raise `BuildError` unless the release is tested, or CULA_ALLOW_UNTESTED=1 and it passes the check.

    For code, named by `what`, that uses more of CuTeDSL than the check covers.
    """
    build = identify()
    if not (build.tested or switch(ALLOW, default=False)):
        raise refusal(
            f"{what} runs only on a tested CuTeDSL, and {build.version} is not one of {releases.RANGE}. "
            f"Set {ALLOW}=1 to try it anyway."
        )
    current_build()


def objection(build: Build) -> str | None:
    """Why the untested `build` may not be used, or None if it may."""
    if not switch(ALLOW, default=True):
        return f"CuTeDSL {build.version} is untested, and {ALLOW}=0 allows only {releases.RANGE}."
    if not (build.version.base_version in releases.ADMITTED or switch(ALLOW, default=False)):
        return f"{unsupported(build.version)} Set {ALLOW}=1 to try it anyway."
    try:
        from cula_core.dsl import trial

        trial.run()
    except Exception as error:
        fault = str(error) if isinstance(error, BuildError) else f"Emitting inline PTX raises {error!r:.300}."
        return f"CuTeDSL {build.version} is untested, and fails cula-core's check. {fault}"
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
        raise refusal(reason)
    warn_once(caution(build))
