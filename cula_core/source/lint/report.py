"""One run of the linter: paths in, and out what is neither allowed nor in a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cula_core.errors import ArgumentError
from cula_core.source.drift import choice, rule
from cula_core.source.files import python_files
from cula_core.source.finding import PUBLIC_KINDS, Finding
from cula_core.source.lint.baseline import Baseline
from cula_core.source.lint.search import find
from cula_core.source.scan import Unreadable, scan, searched
from cula_core.source.settings import Settings, nearest


@dataclass
class Report:
    """`accepted` counts the uses that a baseline covers, and `fixed` its entries that are no longer needed.

    `builds` has the files that were read for each choice of builds, and `convertible` has the line and the
    column of each use that `cula migrate` converts.
    """

    files: list[Path] = field(default_factory=list)
    builds: dict[tuple[str, ...], list[Path]] = field(default_factory=dict)
    findings: list[tuple[Path, Finding]] = field(default_factory=list)
    unreadable: list[tuple[Path, Unreadable]] = field(default_factory=list)
    checked: int = 0
    allowed: int = 0
    accepted: int = 0
    fixed: int = 0
    written: list[Path] = field(default_factory=list)
    convertible: dict[Path, frozenset[tuple[int, int]]] = field(default_factory=dict)

    @property
    def build_names(self) -> list[str]:
        return choice.names(self.builds)

    def converts(self, file: Path, finding: Finding) -> bool:
        return (finding.line, finding.column) in self.convertible.get(file, ())


def lint(
    paths: list[Path], baseline: Path | None = None, update: bool = False, builds: Sequence[str] = ()
) -> Report:
    """Check `paths`. `baseline` and `builds` override the projects' own, and `update` accepts what is found."""
    files = list(dict.fromkeys(file for path in paths for file in python_files(path, notebooks=True)))
    if not files:
        raise ArgumentError(
            f"Found no Python file or notebook in {', '.join(map(str, paths))}. Hidden folders, virtual "
            "environments and what .gitignore lists are skipped; name such a path itself to lint it."
        )
    known: dict[Path, Settings | None] = {}
    projects = {file: nearest(file.parent, known) for file in files}
    baselines = _baselines(projects, baseline, update)
    allowed = {file for file, project in projects.items() if project and project.allows(file)}
    groups = choice.by_builds({file: each for file, each in projects.items() if file not in allowed}, builds)
    outcomes: dict[Path, list[Finding] | Unreadable] = {}
    for words, group in groups.items():
        outcomes |= zip(group, scan(group, partial(searched, partial(find_all, words))), strict=True)

    report = Report(files, groups, allowed=len(allowed))
    without_builds = set(groups.get((), ()))
    for file in files:
        outcome = outcomes.get(file, [])
        if isinstance(outcome, Unreadable):
            report.unreadable.append((file, outcome))
            continue
        report.checked += file in outcomes
        new = outcome
        if accepted := baselines.get(file):
            unsought = PUBLIC_KINDS if file in without_builds else ()
            if update:
                accepted.accept(file, outcome, unsought)
            new = accepted.new(file, outcome)
            report.accepted += len(outcome) - len(new)
            report.fixed += accepted.size(file, unsought) - (len(outcome) - len(new))
        report.findings += ((file, finding) for finding in new)
    for each in dict.fromkeys(baselines.values()) if update else ():
        each.save()
        report.written.append(each.path)
    return report


def find_all(builds: tuple[str, ...], source: str) -> list[Finding]:
    """The private uses in `source`, and the public names that one of `builds` does not take."""
    return sorted([*find(source), *(rule.find(source, choice.chosen(builds)) if builds else ())])


def _baselines(
    projects: dict[Path, Settings | None], given: Path | None, update: bool
) -> dict[Path, Baseline]:
    """The baseline of each file that has one."""
    named = {file: path for file, each in projects.items() if (path := given or (each and each.baseline))}
    if update and not named:
        raise ArgumentError("--update-baseline needs --baseline FILE, or `baseline` in [tool.cula.lint].")
    places = {path: path.parent.resolve() / path.name for path in set(named.values())}
    loaded = {place: Baseline(place, create=update) for place in sorted(set(places.values()))}
    return {file: loaded[places[path]] for file, path in named.items()}
