"""The CuTeDSL builds that cula-core is tested on. This list drives the run-time check and CI."""

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

RELEASES = (
    "4.4.2",
    "4.5.1",
    "4.5.2",
    "4.5.3",
    "4.6.0",
    "4.6.1",
    "4.6.2",
    "4.6.3",
    "4.7.0",
    "4.7.1",
    "4.8.0",
    "4.8.1",
    "4.9.0",
    "4.9.1",
)
CU13_RELEASES = (
    "4.4.2",
    "4.5.3",
    "4.7.1",
    "4.9.0",
    "4.9.1",
)

# Spelled as pip spells an extra: the default flavour is cu12.
BUILDS = (*RELEASES, *(f"{release}[cu13]" for release in CU13_RELEASES))

# One build for each generation of the NVVM bindings. CI gives these the full conformance kit.
GENERATIONS = (
    "4.4.2",
    "4.5.3[cu13]",
    "4.7.1",
    "4.9.1",
)

RANGE = f"the final releases from {RELEASES[0]} to {RELEASES[-1]}, except 4.5.0"

# The plain requirement: the releases that get a trial if they are untested. A development build counts as its release.
ADMITTED = SpecifierSet(f">={RELEASES[0]},<5,!=4.5.0")


def is_tested(version: str) -> bool:
    """Whether `version` is a tested release. A local label (`4.7.1+corp`) does not change the release."""
    try:
        return Version(Version(version).public) in map(Version, RELEASES)
    except InvalidVersion:
        return False
