"""Choose the entries that `cula check` compiles on one build, and judge each against its saved figures."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cula_core.binary import dropped
from cula_core.binary.child import Child
from cula_core.binary.remarks import Remark
from cula_core.errors import ArgumentError, CulaError
from cula_core.jobs.check.entry import Change, Figures, Key, changes
from cula_core.jobs.compare import columns, tasks
from cula_core.jobs.compare.measurement import Job
from cula_core.jobs.subject import names

Status = Literal["same", "changed", "regressed", "new", "failed"]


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


@dataclass(frozen=True)
class Outcome:
    """One entry's result. A `new` one has no saved figures, and a `failed` one has an `error`."""

    key: Key
    status: Status
    figures: Figures | None = None
    changes: list[Change] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    error: str | None = None


def run(
    child: Child, saved: Mapping[Key, Figures], home: Path, wanted: Wanted, tolerance: float
) -> Iterator[Outcome]:
    """Compile the wanted entries of `child`'s build. `home` is the directory of the saved file."""
    for key in _choose(child, list(saved), home, wanted):
        job = Job(*names.from_saved(key.target, home), key.arch, key.backend, key.options)
        try:
            result = columns.measure(child, key.build, job)
        except CulaError as error:
            if wanted.targets and isinstance(error, ArgumentError):
                raise
            yield Outcome(key, "failed", error=str(error))
            continue
        lost = [
            f"{dropped.explain(name, count)} To accept that, pass `--allow-dropped {name}`."
            for name, count in result.dropped.items()
            if name not in wanted.allow_dropped
        ]
        if result.error or lost:
            yield Outcome(key, "failed", error=result.error or "\n".join(lost))
            continue
        old, new = saved.get(key._replace(build=wanted.against or key.build)), Figures.of(result)
        found = changes(old, new, tolerance) if old else []
        status: Status = "new" if old is None else "changed" if found else "same"
        if any(change.verdict == "regression" for change in found):
            status = "regressed"
        yield Outcome(key, status, new, found, result.remarks or [])


def _choose(child: Child, saved: list[Key], home: Path, wanted: Wanted) -> list[Key]:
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
    if not chosen:
        others = ", ".join(dict.fromkeys(key.build for key in saved))
        if any(key.build == source for key in saved):
            raise CulaError(f"No entry for CuTeDSL {source} fits these options, so nothing was checked.")
        advice = (
            f"It has entries for {others}: `--against BUILD` checks against one of them, and `--update` adds "
            "this build."
        )
        raise CulaError(
            f"The file has no entry for CuTeDSL {source}, so nothing was checked. "
            + (advice if others else "Add one with `cula check --update TARGET`.")
        )
    return list(dict.fromkeys(chosen))
