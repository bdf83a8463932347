"""Name CuTeDSL builds as people type them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from cula_core.dsl import releases
from cula_core.errors import ArgumentError

_GROUPS = {
    "all": releases.BUILDS,
    "generations": releases.GENERATIONS,
    "oldest": releases.RELEASES[:1],
    "newest": releases.RELEASES[-1:],
}


@dataclass(frozen=True, order=True)
class BuildName:
    """A release and a CUDA flavour, written as `4.7.1` or `4.7.1[cu13]`."""

    version: Version
    flavour: str = "cu12"

    @classmethod
    def parse(cls, text: str) -> "BuildName":
        match = re.fullmatch(r"(.*?)(?:[-+\[]?(cu1[23])\]?)?", "".join(text.lower().split()))
        assert match is not None
        try:
            version = Version(match[1])
        except InvalidVersion:
            raise ArgumentError(
                f"Cannot read the build {text.strip()!r}. Write a release such as 4.7.1 or 4.7.1[cu13], "
                f"or one of {', '.join(_GROUPS)}."
            ) from None
        spelt = next((each for each in map(Version, releases.RELEASES) if each == version), version)
        return cls(spelt, match[2] or "cu12")

    @property
    def requirement(self) -> str:
        """What pip calls this build."""
        return f"nvidia-cutlass-dsl{'' if self.flavour == 'cu12' else f'[{self.flavour}]'}=={self.version}"

    def __str__(self) -> str:
        return str(self.version) if self.flavour == "cu12" else f"{self.version}[{self.flavour}]"


def select(words: Iterable[str]) -> list[BuildName]:
    """The builds that `words` name, from oldest to newest. A word may hold several, with commas."""
    names = [name.strip().lower() for word in words for name in word.split(",") if name.strip()]
    return sorted(
        {BuildName.parse(build) for name in names or ["all"] for build in _GROUPS.get(name, [name])}
    )
