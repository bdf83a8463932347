"""What `cula doctor` reports."""

from dataclasses import dataclass, field

from cula_core.dsl.installation import Finding


@dataclass(frozen=True)
class BackendState:
    """A backend that loaded. It accepts some form of `ops` ops on this build, or `reason` says why not."""

    name: str
    priority: int
    distribution: str
    usable: bool
    ops: int
    reason: str | None


@dataclass
class Health:
    """The state of this environment. What could not be found out is None."""

    cula_core: str = ""
    python: str = ""
    version: str | None = None
    tested: bool | None = None
    flavour: str | None = None
    cuda: str | None = None
    wheels: dict[str, str] = field(default_factory=dict)
    arch: str | None = None
    arch_source: str | None = None
    gpu: bool | None = None
    nvdisasm: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    backends: list[BackendState] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
