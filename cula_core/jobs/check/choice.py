"""Which entries `cula check` and `cula same` compile on one build: saved ones, and new ones for a TARGET."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cula_core.binary.child import Child
from cula_core.jobs.check.entry import Key
from cula_core.jobs.compare import tasks
from cula_core.jobs.subject import names


@dataclass(frozen=True)
class Wanted:
    """What the command line asks for. What is empty or None does not narrow the choice."""

    targets: Sequence[str] = ()
    archs: Sequence[str] = ()
    backend: str | None = None
    options: str | None = None
    against: str | None = None
    adding: bool = False
    allow_dropped: Sequence[str] = ()
    on_guess: Callable[[str], None] = lambda arch: None
    """Hears of an architecture that only a default chose."""


def choose(child: Child, saved: list[Key], home: Path, wanted: Wanted) -> list[Key]:
    """`home` is the directory that saved paths start from."""
    build = child.call(tasks.build)
    archs = [child.call(tasks.arch, text) for text in wanted.archs]
    (policy,) = child.call(tasks.policies, [wanted.backend or ""])
    source = wanted.against or build
    fitting = [
        key
        for key in saved
        if (wanted.backend is None or key.backend == policy) and wanted.options in (None, key.options)
    ]

    def like(keys: list[Key]) -> list[Key]:
        """This build's own entries. A build with none takes after the others."""
        own = [key for key in keys if key.build == source]
        return [key._replace(build=build) for key in own or (keys if wanted.adding else [])]

    chosen = [] if wanted.targets else like([key for key in fitting if not archs or key.arch in archs])
    asked: list[str | None] = [*archs] or [None]
    for text in wanted.targets:
        for arch in asked:
            name, default, guessed = child.call(tasks.identify, *names.from_saved(text, None), arch)
            target = names.to_saved(text, name, home)
            known = like([key for key in fitting if key.target == target and arch in (None, key.arch)])
            if guessed and not known:
                wanted.on_guess(default)
            chosen += known or [Key(target, default, build, policy, wanted.options or "")]
    return list(dict.fromkeys(chosen))
