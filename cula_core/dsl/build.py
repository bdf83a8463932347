"""Which CuTeDSL is loaded."""

import warnings
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from packaging.version import InvalidVersion, Version

from cula_core.dsl import installer, releases
from cula_core.dsl.settings import switch
from cula_core.errors import BuildError, UntestedBuildWarning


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

    def before(self, release: str) -> bool:
        """Whether this build precedes `release`. Dev and local versions count as their release."""
        return Version(self.version.base_version) < Version(release)

    def __str__(self) -> str:
        return str(self.version) if self.flavour == "cu12" else f"{self.version}[{self.flavour}]"


def identify() -> Build:
    """Import CuTeDSL and ask it what it is: package metadata cannot tell the flavour."""
    try:
        cutlass = import_module("cutlass")
        import_module("cutlass.cute")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cutlass":
            raise BuildError(
                f"CuTeDSL is not installed. Install it with `{installer.install('nvidia-cutlass-dsl')}`."
            ) from None
        raise BuildError(
            f"CuTeDSL fails to import ({type(error).__name__}: {error}). `cula doctor` gives the repair."
        ) from error
    version = str(getattr(cutlass, "__version__", "of unknown version"))
    try:
        return Build(Version(version), (cutlass.CUDA_VERSION.major, cutlass.CUDA_VERSION.minor))
    except (InvalidVersion, AttributeError):
        raise BuildError(_untested(version)) from None


@cache
def current_build() -> Build:
    """The loaded build, once it has passed the release check."""
    build = identify()
    if not releases.is_supported(str(build.version)):
        if not allow_untested():
            raise BuildError(f"{_untested(build.version)} Or set CULA_ALLOW_UNTESTED=1 to try this one.")
        warnings.warn(_untested(build.version), UntestedBuildWarning, stacklevel=2)
    return build


def _untested(version: object) -> str:
    return (
        f"CuTeDSL {version} is untested: cula-core supports {releases.RANGE}. "
        f"Install one, such as `{installer.install(f'nvidia-cutlass-dsl=={releases.RELEASES[-1]}')}`."
    )


def allow_untested() -> bool:
    return switch("CULA_ALLOW_UNTESTED", default=False)
