"""Which CuTeDSL is loaded. `build.py` says whether it may be used."""

from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

from packaging.version import InvalidVersion, Version

from cula_core.dsl import installer, releases
from cula_core.errors import BuildError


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
        raise refusal(unsupported(version)) from None


def unsupported(version: object) -> str:
    return f"CuTeDSL {version} is untested and unsupported: cula-core is tested on {releases.RANGE}."


def refusal(reason: str) -> BuildError:
    """The error for a release that cannot be used, with the way out."""
    newest = installer.install(f"nvidia-cutlass-dsl=={releases.RELEASES[-1]}")
    return BuildError(f"{reason} For a tested release, run `{newest}`.")
