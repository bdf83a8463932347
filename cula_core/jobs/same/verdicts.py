"""Compile each target of `cula same`, and set it against what it was."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cula_core.binary.child import Child
from cula_core.errors import ArgumentError, CulaError
from cula_core.jobs.check.choice import Wanted, choose
from cula_core.jobs.check.entry import Key
from cula_core.jobs.compare import columns, tasks
from cula_core.jobs.compare.comparison import count_changes
from cula_core.jobs.compare.diff import unified
from cula_core.jobs.compare.measurement import Job, Measurement
from cula_core.jobs.same.differences import differences, unknowns
from cula_core.jobs.same.digest import Digest
from cula_core.jobs.same.trees import Side
from cula_core.jobs.subject import names


@dataclass(frozen=True)
class Verdict:
    """One target on one architecture. A `new` one has nothing to be set against, and a `failed` one an `error`.

    An `unknown` one shows no difference, but `unknown` lists what could hide one. `opcodes` holds changes in
    count. Only two trees give a `sass_diff`.
    """

    key: Key
    status: Literal["same", "differs", "unknown", "new", "failed"]
    digest: Digest | None = None
    differences: list[str] = field(default_factory=list)
    opcodes: dict[str, int] = field(default_factory=dict)
    sass_diff: list[str] = field(default_factory=list)
    error: str | None = None
    unknown: list[str] = field(default_factory=list)


def entries(child: Child, saved: Collection[Key], home: Path, wanted: Wanted) -> list[Key]:
    """The entries for the wanted targets or, with none, the saved ones. `home` is where paths start from."""
    build = child.call(tasks.build)
    if saved and all(key.build != build for key in saved):
        raise ArgumentError(
            f"The digest is from CuTeDSL {next(iter(saved)).build}, and this is {build}. Machine code can be "
            "compared within one build only: save it again here, or use `cula check --against`."
        )
    if not (chosen := choose(child, list(saved), home, wanted)):
        raise ArgumentError(
            "There is nothing to compile. Name a TARGET, or a digest that has entries for this --arch."
        )
    return chosen


def judge(child: Child, key: Key, home: Path, before: Digest | Path | None, after: Path | None) -> Verdict:
    """Compile `key` on the tree `after`, and set it against a digest or another tree."""
    job = Job(
        *names.from_saved(key.target, home), key.arch, key.backend, key.options, remarks=False, contents=True
    )
    old = None
    try:
        if isinstance(before, Path):
            old = _measure(child, key, job, Side(before, after), "Before the edit: ")
            side, before = Side(after, before), Digest.of(old)
        else:
            side = Side(after, None)
        new = _measure(child, key, job, side)
    except ArgumentError:
        raise
    except CulaError as error:
        return Verdict(key, "failed", error=str(error))
    digest = Digest.of(new)
    if before is None:
        return Verdict(key, "new", digest, unknown=unknowns(digest))
    if not (found := list(differences(before, digest))):
        unknown = unknowns(before, digest)
        return Verdict(key, "unknown" if unknown else "same", digest, unknown=unknown)
    diff = unified(old.sass, new.sass, "before", "after") if old else []
    return Verdict(key, "differs", digest, found, count_changes(before.opcodes, digest.opcodes), diff)


def _measure(child: Child, key: Key, job: Job, side: Side, prefix: str = "") -> Measurement:
    try:
        result = columns.measure(
            child, key.build, job, side.measure if side.tree or side.other else tasks.measure
        )
    except ArgumentError as error:
        raise ArgumentError(f"{prefix}{error}") from None
    if result.error:
        raise CulaError(prefix + result.error)
    return result
