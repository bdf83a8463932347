"""What the simulator raises."""

from collections.abc import Sequence
from dataclasses import dataclass

from cula_core.errors import CulaError

IGNORABLE_HAZARDS = (
    *("race", "proxy-fence", "reuse", "early-read", "uninitialised", "early-exit"),
    *("scope", "barrier", "misuse"),
)
"""The kinds of hazard after which a kernel may run on, and which can then be ignored or waived."""


@dataclass(frozen=True)
class Hazard:
    """One fault of a kernel. `lines` holds `file:line` for each instruction that `message` names."""

    kind: str
    kernel: str
    message: str
    lines: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class SimulationError(CulaError):
    """A kernel or its launch is at fault, or the simulator cannot run here."""


class LaunchError(SimulationError):
    """A real card would refuse this call too, so a program may catch it and try another."""


class HazardError(SimulationError):
    """A launch had `hazards`, which are in the order that they were met."""

    def __init__(self, hazards: Sequence[Hazard]) -> None:
        super().__init__(hazards)
        self.hazards = tuple(hazards)

    def __str__(self) -> str:
        count = len(self.hazards)
        heading = f"{count} hazard{'s' if count > 1 else ''} in {self.hazards[0].kernel[:100]}"
        return "\n\n".join([heading, *map(str, self.hazards)])
