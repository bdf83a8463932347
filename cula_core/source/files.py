"""Which files the paths on the command line stand for."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from cula_core.errors import ArgumentError
from cula_core.source import notebook

_MOST_WILDCARDS = 6

_Rules = list[tuple[Path, GitIgnoreSpec]]


def python_files(path: Path, *, notebooks: bool = False) -> Iterator[Path]:
    """`path` itself, or the Python files under it, as absolute paths. A folder that cannot be listed comes too."""
    if not os.path.lexists(path):
        raise ArgumentError(f"{path} does not exist. Give Python files, or folders that hold them.")
    if os.path.isdir(path):  # noqa: PTH112, because Path.is_dir raises where it may not look
        folder = path.resolve()
        yield from _walk(folder, _inherited(folder), (".py", ".pyi", *[notebook.SUFFIX] * notebooks))
    else:
        yield path.parent.resolve() / path.name


def _walk(folder: Path, rules: _Rules, suffixes: tuple[str, ...]) -> Iterator[Path]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    rules = _rules(folder) + rules
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            is_environment = os.path.lexists(f"{entry.path}/pyvenv.cfg")
            if not (entry.name.startswith(".") or is_environment or _ignored(f"{entry.path}/", rules)):
                yield from _walk(Path(entry), rules, suffixes)
        elif entry.name.endswith(suffixes) and not _ignored(entry.path, rules):
            yield Path(entry)


def _inherited(folder: Path) -> _Rules:
    """The ignore rules from above `folder` in its repository. A folder that they ignore was asked for anyway."""
    rules: _Rules = []
    for above in (folder, *folder.parents):
        rules += _rules(above) if above != folder else []
        if os.path.lexists(above / ".git"):
            return [] if _ignored(f"{folder}/", rules) else rules
    return []


def _rules(folder: Path) -> _Rules:
    file = folder / ".gitignore"
    try:
        if not file.is_file():
            return []
        lines = file.read_text("utf-8-sig", "surrogateescape").split("\n")
    except OSError as error:
        raise ArgumentError(f"Cannot read {file}: {error}. Repair it, or name the files to lint.") from None
    return [(folder, GitIgnoreSpec([pattern for line in lines for pattern in _patterns(line)]))]


def _patterns(line: str) -> list[Any]:
    """The pattern on a line, if any. As in git, a malformed one is no error and matches nothing."""
    # The matcher's time is exponential in the number of stars, and a row of them means the same as two.
    line = re.sub(r"(?<!\\)\*{3,}", "**", line)
    if len(re.findall(r"\*+", line)) > _MOST_WILDCARDS:
        return []
    line += "*/" * line.endswith("/**/")  # or pathspec takes the folder itself too
    with warnings.catch_warnings(), suppress(ValueError, re.error):
        warnings.simplefilter("ignore")
        return list(GitIgnoreSpec.from_lines([line]).patterns)
    return []


def _ignored(path: str, rules: _Rules) -> bool:
    """The deepest .gitignore with a matching pattern decides."""
    verdicts = (spec.check_file(path.removeprefix(str(root)).lstrip("/")).include for root, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)
