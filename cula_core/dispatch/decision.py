"""The outcome of resolving one call. It feeds the log, the errors, `explain` and `record`."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Candidate:
    """One backend's answer. `accepted` says that it could serve the call, and `reason` why it did or not."""

    backend: str
    priority: int
    accepted: bool
    reason: str


@dataclass(frozen=True)
class Decision:
    """Which backend serves `call` on `arch`, and why. `backend` is None when none does."""

    op: str
    backend: str | None
    arch: str
    forced: bool
    candidates: tuple[Candidate, ...]
    call: str
    instruction: str
    reason: str

    def to_dict(self) -> dict[str, Any]:
        """The decision as plain data, ready for JSON."""
        return asdict(self) | {"candidates": [asdict(candidate) for candidate in self.candidates]}

    @property
    def headline(self) -> str:
        """The choice and its reason, in one line."""
        return f"{self.call} on {self.arch}: {self.backend or 'no backend'} ({self.reason})"

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"  {c.backend}: {c.reason}" for c in self.candidates)])
