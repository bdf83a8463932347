"""Compile the entries of `cula check` on one build, and judge each against its saved figures."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cula_core.binary import dropped
from cula_core.binary.child import Child
from cula_core.binary.remarks import Remark
from cula_core.errors import ArgumentError, CulaError
from cula_core.jobs.check.choice import Wanted, choose
from cula_core.jobs.check.entry import Change, Figures, Key, changes
from cula_core.jobs.compare import columns, tasks
from cula_core.jobs.compare.measurement import Job
from cula_core.jobs.subject import names

Status = Literal["same", "changed", "regressed", "new", "failed"]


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
    if not (chosen := choose(child, list(saved), home, wanted)):
        raise _nothing_to_check(saved, wanted.against or child.call(tasks.build))
    for key in chosen:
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


def _nothing_to_check(saved: Collection[Key], build: str) -> CulaError:
    if any(key.build == build for key in saved):
        return CulaError(f"No entry for CuTeDSL {build} fits these options, so nothing was checked.")
    advice = "Add one with `cula check --update TARGET`."
    if others := ", ".join(dict.fromkeys(key.build for key in saved)):
        advice = (
            f"It has entries for {others}: `--against BUILD` checks against one of them, and `--update` adds "
            "this build."
        )
    return CulaError(f"The file has no entry for CuTeDSL {build}, so nothing was checked. {advice}")
