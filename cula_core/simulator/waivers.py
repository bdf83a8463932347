"""Which hazards are not reported: whole kinds, and those at a line of source."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

from cula_core.errors import ArgumentError, UnknownNameError
from cula_core.pyproject import read_table, strings
from cula_core.simulator.errors import IGNORABLE_HAZARDS

_KIND = "|".join(each.replace("-", "[-_]").replace("ised", "i[sz]ed") for each in IGNORABLE_HAZARDS)
_WAIVER = re.compile(
    rf"\s*(?:(?P<kind>(?:{_KIND}|all)(?=\s)|[\w-]+(?=:\s+\D)):?\s+)?(?P<file>\S.*?)\s*:\s*(?P<line>\d{{1,9}})\s*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Waiver:
    """Hazards of these `kinds` stand, if they name this line of a file whose path ends in `parts`."""

    kinds: frozenset[str]
    parts: tuple[str, ...]
    line: int

    def covers(self, file: Path, line: int) -> bool:
        return line == self.line and file.parts[-len(self.parts) :] == self.parts


class Project(NamedTuple):
    """The table `[tool.cula.simulate]`."""

    ignored: frozenset[str] = frozenset()
    waivers: frozenset[Waiver] = frozenset()


def kinds_named(names: str | Iterable[str], where: str = " to ignore") -> frozenset[str]:
    words = (names if isinstance(names, str) else ",".join(names)).lower().replace(",", " ").split()
    kinds = frozenset(word.replace("_", "-").replace("ized", "ised") for word in words)
    for kind in kinds - {*IGNORABLE_HAZARDS, "all"}:
        raise UnknownNameError("kind of hazard", kind, [*IGNORABLE_HAZARDS, "all"], where)
    return frozenset(IGNORABLE_HAZARDS) if "all" in kinds else kinds


def waivers_named(texts: str | Iterable[str], where: str = "") -> frozenset[Waiver]:
    return frozenset(_waiver(each, where) for each in ([texts] if isinstance(texts, str) else texts))


def _waiver(text: str, where: str) -> Waiver:
    found = _WAIVER.fullmatch(text) if isinstance(text, str) else None
    if not (found and (parts := PurePath(found["file"]).parts)):
        raise ArgumentError(
            f"Cannot waive {text!r}{where}. Name a line as a report does, after a kind of hazard if you like: "
            '"kernels/gemm.py:120" or "race kernels/gemm.py:120".'
        )
    return Waiver(kinds_named(found["kind"] or "all", f" to waive{where}"), parts, int(found["line"]))


def project_of(folder: Path, known: dict[Path, Project]) -> Project:
    """From the nearest pyproject.toml, from `folder` up, that has the table. `known` remembers them."""
    if folder not in known:
        own = _read(folder / "pyproject.toml")
        known[folder] = own or (Project() if folder == folder.parent else project_of(folder.parent, known))
    return known[folder]


def _read(file: Path) -> Project | None:
    if (table := read_table(file, "simulate", ("ignore", "waive"))) is None:
        return None
    where = f" in [tool.cula.simulate] of {file}"
    ignore, waive = (
        strings(table.get(key, []), f"`{key}`{where} must be a list of strings.")
        for key in ("ignore", "waive")
    )
    return Project(kinds_named(ignore, f" to ignore{where}"), waivers_named(waive, where))
