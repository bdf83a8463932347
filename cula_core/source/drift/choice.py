"""From the builds that a user names to their facts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from packaging.version import Version

from cula_core.errors import ArgumentError
from cula_core.jobs.compare import worker
from cula_core.jobs.matrix.builds import BuildName
from cula_core.source.drift.api import Api
from cula_core.source.drift.builds import Builds
from cula_core.source.drift.facts import shipped
from cula_core.source.drift.survey import survey
from cula_core.source.settings import Settings

# From this release on the flavours share their Python files.
_ONE_SOURCE = Version("4.6")


@cache
def chosen(words: tuple[str, ...]) -> Builds:
    """The builds that `words` name. Processes that are forked after this call share its answer."""
    named = dict(map(_facts, worker.select(words)))
    if not named:
        raise ArgumentError(
            "No build is named. Write releases such as 4.4.2,4.9.1, or all, oldest, newest or installed."
        )
    known = shipped() | named
    return Builds(named, {name: known[name] for name in _in_order(known)})


def _facts(build: BuildName | None) -> tuple[str, Api]:
    if build is None:
        return _installed()
    releases = [str(build), *[str(build.version)] * (build.version >= _ONE_SOURCE)]
    if api := next(filter(None, map(shipped().get, releases)), None):
        return str(build), api
    known = ", ".join(dict.fromkeys(name.partition("[")[0] for name in shipped()))
    raise ArgumentError(
        f"cula-core has no facts about CuTeDSL {build}, only about {known}. Install that build and name `installed`."
    )


@cache
def _installed() -> tuple[str, Api]:
    with worker.on(None) as child:
        name, namespaces = child.call(survey)
    return name, Api(namespaces)


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=BuildName.parse)


def by_builds(
    projects: Mapping[Path, Settings | None], named: Sequence[str]
) -> dict[tuple[str, ...], list[Path]]:
    """The files for each choice of builds: those `named`, or else those of a file's project, or else none."""
    groups = defaultdict(list)
    for file, project in projects.items():
        groups[tuple(named) or (project.builds if project else ())].append(file)
    for words, (file, *_) in groups.items():
        try:
            if words:
                chosen(words)
        except ArgumentError as error:
            project = None if named else projects[file]
            where = f"`builds` in [tool.cula.lint] of {project.root / 'pyproject.toml'}: " if project else ""
            raise ArgumentError(f"{where}{error}") from None
    return groups


def names(choices: Iterable[tuple[str, ...]]) -> list[str]:
    """Every build that one of `choices` names, oldest first."""
    return _in_order({name for words in choices if words for name in chosen(words).named})
