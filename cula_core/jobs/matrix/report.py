"""What `cula matrix` found: build x architecture x op x backend, as data that can be saved and merged."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cula_core.errors import ArgumentError
from cula_core.jobs.matrix.builds import BuildName

VERSION = 1
MAX_BYTES = 1 << 28


@dataclass
class Cell:
    """The cases of one op under one backend, on one build and architecture."""

    build: str
    arch: str
    family: str
    op: str
    backend: str
    passed: int = 0
    same_sass: int = 0
    refused: int = 0
    refusals: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def cases(self) -> int:
        return self.passed + self.refused + len(self.failures)

    def add(self, result: dict[str, Any]) -> None:
        """Count one of the kit's results."""
        if result["status"] == "passed":
            self.passed += 1
            self.same_sass += bool(result["same_sass"])
        elif result["status"] == "refused":
            self.refused += 1
            self.refusals = sorted({*self.refusals, result["reason"]})
        else:
            self.failures.append(f"{result['call']}: {result['reason']}")


@dataclass
class Report:
    """The cells, and for each build what went wrong outside any cell."""

    cells: list[Cell] = field(default_factory=list)
    problems: dict[str, list[str]] = field(default_factory=dict)

    @property
    def builds(self) -> list[str]:
        return sorted(self.problems, key=BuildName.parse)

    @property
    def findings(self) -> list[str]:
        """Everything that is wrong. A failure that repeats is given once, with where it happens."""
        places = defaultdict(list)
        for cell in self.cells:
            for failure in cell.failures:
                places[f"{cell.backend}: {failure}"].append(cell)
        return [f"{build}: {problem}" for build in self.builds for problem in self.problems[build]] + [
            f"{failure} [{_distinct(c.build for c in cells)}; {_distinct(c.arch for c in cells)}]"
            for failure, cells in places.items()
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}


def merge(reports: Sequence[Report]) -> Report:
    """One report of several. Where they overlap, the later one counts."""
    cells = {(c.build, c.arch, c.op, c.backend): c for report in reports for c in report.cells}
    return Report(
        list(cells.values()), {b: each for report in reports for b, each in report.problems.items()}
    )


def load(path: Path) -> Report:
    """Read what `cula matrix --json` printed."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES} bytes")
        return from_dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(
            f"Cannot read the report {path}: {cause}. `cula matrix --json` makes one."
        ) from None


def from_dict(data: dict[str, Any]) -> Report:
    if data["version"] != VERSION:
        raise ValueError(f"its format is version {data['version']!r}, and this cula-core reads {VERSION}")
    report = Report([Cell(**cell) for cell in data["cells"]], dict(data["problems"]))
    if {cell.build for cell in report.cells if cell.cases >= 0} - set(report.builds):
        raise ValueError("it has cells of a build that it does not list")
    return report


def _distinct(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
