"""Measure a target on the code of one source tree, and make sure that it was that tree's code."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from cula_core.dsl.directories import expand
from cula_core.errors import ArgumentError
from cula_core.jobs.compare import tasks
from cula_core.jobs.compare.measurement import Job, Measurement
from cula_core.jobs.subject.names import is_file

# The command's own code is the same on both sides.
_OURS = ("cula_core", "cula_backends")


@dataclass(frozen=True)
class Side:
    """A source tree, and the one that it is compared with. With no `tree`, imports go as they usually do."""

    tree: Path | None
    other: Path | None

    def measure(self, job: Job) -> Measurement:
        """Runs in the child."""
        home, other = self.tree or Path.cwd(), self.other or Path.cwd()
        place, _, function = job.target.rpartition(":")
        if is_file(place) and (twin := _twin(expand(place).resolve(), other, home)):
            job = replace(job, target=f"{twin}:{function}")
        measurement = tasks.measure(replace(job, tree=self.tree))
        files = [
            Path(file).resolve()
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] not in _OURS
            and isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
            and Path(file).is_absolute()
        ]
        advice = "Name the directory that holds the package, as PYTHONPATH would."
        if self.tree and not any(_belongs(file, home, other) for file in files):
            raise ArgumentError(f"{job.target} imports nothing from {home}. {advice}")
        for file in files:
            if (twin := _twin(file, other, home)) and twin.read_bytes() != file.read_bytes():
                raise ArgumentError(f"{job.target} imports {file} where it should import {twin}. {advice}")
        return measurement


def _belongs(file: Path, tree: Path, other: Path) -> bool:
    """One tree may lie inside the other, and an environment inside either."""
    inside_other = file.is_relative_to(other) and other.is_relative_to(tree)
    installed = file.is_relative_to(prefix := Path(sys.prefix).resolve()) and not tree.is_relative_to(prefix)
    return file.is_relative_to(tree) and not inside_other and not installed


def _twin(file: Path, tree: Path, other: Path) -> Path | None:
    """The file of `other` that has the place which `file` has in `tree`."""
    twin = other / file.relative_to(tree) if _belongs(file, tree, other) else None
    return twin if twin and twin.is_file() else None
