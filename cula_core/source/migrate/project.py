"""One run of the migration: paths in, files replaced, and out what was converted and what stays."""

import difflib
import errno
import os
import tokenize
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from pathlib import Path

from cula_core.dsl.directories import replace_bytes
from cula_core.errors import ArgumentError
from cula_core.source import notebook
from cula_core.source.drift import choice
from cula_core.source.editing.borrowing import Borrowed
from cula_core.source.files import python_files
from cula_core.source.finding import Finding
from cula_core.source.lint import report as linter
from cula_core.source.migrate import passes
from cula_core.source.migrate.convert import Left
from cula_core.source.scan import Unreadable, read, scan
from cula_core.source.settings import Settings, nearest


@dataclass
class Outcome:
    """What became of one file. `diff` is empty unless it was asked for."""

    changed: bool = False
    converted: list[Finding] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    diff: bytes = b""


@dataclass
class Report:
    """`allowed` counts the files that `[tool.cula.lint]` lets use private modules, which are not touched."""

    outcomes: dict[Path, Outcome] = field(default_factory=dict)
    failed: dict[Path, Unreadable] = field(default_factory=dict)
    allowed: int = 0
    builds: list[str] = field(default_factory=list)


def migrate(
    paths: list[Path], *, ops: bool = False, write: bool = True, builds: Sequence[str] = ()
) -> Report:
    """Convert the files under `paths`, or without `write` only work out the diffs. `builds` override the projects'."""
    found = (file for path in paths for file in python_files(path, notebooks=True))
    names = list(dict.fromkeys(found))
    # A file that links lead to is migrated once, under its own name if that is among them.
    once = set(
        {os.path.realpath(name): name for name in sorted(names, key=lambda n: not n.is_symlink())}.values()
    )
    files = [name for name in names if name in once]
    if not files:
        raise ArgumentError(
            f"No Python file is in {', '.join(map(str, paths))}. Name a file or a folder itself to migrate it "
            "if it is hidden, is a virtual environment or is listed in .gitignore."
        )
    known: dict[Path, Settings | None] = {}
    projects = {file: nearest(file.parent, known) for file in files}
    chosen = {file: own for file, own in projects.items() if not (own and own.allows(file))}
    groups = choice.by_builds(chosen, builds)
    report = Report(allowed=len(files) - len(chosen), builds=choice.names(groups))
    work = partial(
        _migrate_file, Borrowed(names), [Path(os.path.realpath(path)) for path in paths], ops, write
    )
    for words, group in groups.items():
        for file, outcome in zip(group, scan(group, partial(work, words)), strict=True):
            if isinstance(outcome, Unreadable):
                report.failed[file] = outcome
            else:
                report.outcomes[file] = outcome
    return report


def convertible(report: linter.Report) -> dict[Path, frozenset[tuple[int, int]]]:
    """The line and the column of each of lint's findings that a migration of the same files would convert."""
    wanted = {file for file, finding in report.findings if not finding.cell}
    borrowed = Borrowed(report.files)
    found: dict[Path, frozenset[tuple[int, int]]] = {}
    for words, group in report.builds.items():
        files = [file for file in group if file in wanted]
        outcomes = zip(files, scan(files, partial(_convertible, borrowed, words)), strict=True)
        found |= {file: places for file, places in outcomes if not isinstance(places, Unreadable)}
    return found


def _convertible(borrowed: Borrowed, builds: tuple[str, ...], file: Path) -> frozenset[tuple[int, int]]:
    return passes.places(read(file), builds, borrowed.from_file(file))


def _migrate_file(
    borrowed: Borrowed, roots: list[Path], ops: bool, write: bool, builds: tuple[str, ...], file: Path
) -> Outcome:
    data = file.read_bytes()
    if file.suffix == notebook.SUFFIX:
        reason = "it is in cell {} of a notebook, and those are not rewritten"
        return Outcome(
            left=[
                Left(use, use.line, reason.format(use.cell))
                for use in notebook.find(data, partial(linter.find_all, builds))
            ]
        )
    encoding = tokenize.detect_encoding(BytesIO(data).readline)[0]
    source = data.decode(encoding)
    conversion = passes.migrated(source, builds, ops, borrowed.from_file(file))
    outcome = Outcome(conversion.source != source, conversion.converted, conversion.left)
    if outcome.changed:
        if source.encode(encoding) != data:
            raise ValueError(f"its bytes would not survive being decoded from {encoding} and written back")
        if write:
            replace_bytes(_writable(file, roots), conversion.source.encode(encoding))
        else:
            outcome.diff = _diff(file.resolve(), data, conversion.source.encode(encoding))
    return outcome


def _writable(file: Path, roots: list[Path]) -> Path:
    """The file behind any links, if it is ours to replace. Renaming would get past write protection."""
    real = file.resolve()
    if not any(map(real.is_relative_to, roots)):
        raise OSError(
            errno.EXDEV, f"it is a link to {real}, outside the given paths; name it to rewrite that"
        )
    if not (os.access(real, os.W_OK) and real.stat().st_mode & 0o222):
        raise OSError(errno.EACCES, "it is read-only")
    return real


def _diff(file: Path, old: bytes, new: bytes) -> bytes:
    name = os.fsencode(str(file).removeprefix(f"{Path.cwd()}/"))
    sides = (BytesIO(old).readlines(), BytesIO(new).readlines())
    lines = difflib.diff_bytes(difflib.unified_diff, *sides, b"a/" + name, b"b/" + name)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )
