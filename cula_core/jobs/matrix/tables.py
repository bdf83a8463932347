"""A report as tables of text, short enough to read: equal architectures and runs of equal builds are merged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from cula_core.jobs.matrix.report import Cell, Report


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        body = "\n".join(
            "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
        )
        return f"## {self.title}\n\n{body}\n"


LEGEND = (
    "A case is one sample of one op, on one architecture, under one backend. Identical SASS counts the passed "
    "cases of the other backends whose machine code equals that of `asm`. A cell gives the forms that pass, out of "
    "those that the architecture has; the rest are refused, as is all of it on a build that the cell leaves out. "
    "A build that cannot compile for an architecture has no cases for it."
)


def tables(report: Report) -> list[Table]:
    """The counts for each build, then one table for each family of ops."""
    backends = list(dict.fromkeys(cell.backend for cell in report.cells))
    by_op: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in report.cells:
        by_op[cell.family, cell.op].append(cell)
    families = [
        Table(
            family.replace("_", " ").capitalize(),
            ["op", "architectures", *backends],
            [row for key in keys for row in _rows(by_op[key], report.builds, backends)],
        )
        for family, keys in groupby(sorted(by_op), key=lambda key: key[0])
    ]
    return [_counts(report), *families]


def _refusals(report: Report) -> Table:
    """Each reason that a backend gave, with the ops that it gave it for."""
    reasons: dict[tuple[str, str], set[str]] = defaultdict(set)
    served = {(cell.build, cell.backend) for cell in report.cells if cell.passed}
    for cell in report.cells:
        if (cell.build, cell.backend) in served:
            for reason in cell.refusals:
                reasons[cell.backend, reason.replace(f"implement {cell.op}", "implement it")].add(cell.op)
    rows = [[backend, ", ".join(sorted(ops)), reason] for (backend, reason), ops in reasons.items()]
    return Table("Refusals", ["backend", "ops", "reason"], sorted(rows))


def _counts(report: Report) -> Table:
    def row(name: str, cells: list[Cell]) -> list[str]:
        counts = (
            sum(cell.cases for cell in cells),
            sum(cell.passed for cell in cells),
            sum(cell.passed for cell in cells if cell.backend != "asm"),
            sum(cell.same_sass for cell in cells if cell.backend != "asm"),
            sum(cell.refused for cell in cells),
            sum(len(cell.failures) for cell in cells),
        )
        cases, passed, others, same, refused, failed = (f"{count:,}" for count in counts)
        return [
            name,
            str(len({cell.arch for cell in cells})),
            cases,
            passed,
            f"{same} of {others}",
            refused,
            failed,
        ]

    rows = [row(build, [cell for cell in report.cells if cell.build == build]) for build in report.builds]
    header = ["build", "architectures", "cases", "passed", "identical SASS", "refused", "failed"]
    return Table("Counts", header, rows + [row("total", report.cells)] * (len(rows) > 1))


def _rows(cells: list[Cell], builds: list[str], backends: list[str]) -> list[list[str]]:
    found = {(cell.arch, cell.backend, cell.build): cell for cell in cells}
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for arch in sorted({cell.arch for cell in cells}, key=lambda arch: (len(arch.rstrip("af")), arch)):
        texts = (
            _across([found[key] for build in builds if (key := (arch, backend, build)) in found])
            for backend in backends
        )
        alike[tuple(texts)].append(arch)
    return [[cells[0].op, " ".join(archs), *texts] for texts, archs in alike.items()]


def _across(cells: Sequence[Cell]) -> str:
    """One backend's results over the builds that ran it, leaving out those on which it refuses everything."""
    builds = [cell.build for cell in cells]
    runs = [(text, [cell.build for cell in run]) for text, run in groupby(cells, _text)]
    if len(runs) <= 1:
        return _text(cells[0]) if cells else "not run"
    return "; ".join(f"{text} {_span(run, builds)}" for text, run in runs if text != "refused")


def _text(cell: Cell) -> str:
    if cell.failures:
        return f"{len(cell.failures)} FAILED"
    return f"{cell.passed}/{cell.cases}" if cell.passed else "refused"


def _span(run: list[str], builds: list[str]) -> str:
    if len(run) == 1:
        return f"on {run[0]}"
    if run[-1] == builds[-1]:
        return f"from {run[0]}"
    return f"to {run[-1]}" if run[0] == builds[0] else f"on {run[0]} to {run[-1]}"


def markdown(report: Report, origin: str = "The output of `cula matrix --markdown`.") -> str:
    """The whole report as Markdown, starting with the words `origin`."""
    findings = "".join(f"- {finding}\n" for finding in report.findings)
    parts = [
        f"# Support table\n\n{origin} {LEGEND}\n",
        *(table.markdown() for table in (*tables(report), _refusals(report))),
    ]
    return "\n".join(parts + [f"## Findings\n\n{findings}"] * bool(findings))
