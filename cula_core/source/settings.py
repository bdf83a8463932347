"""The table `[tool.cula.lint]` of pyproject.toml."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from cula_core.errors import ArgumentError
from cula_core.pyproject import read_table, strings

_KEYS = ("allow", "baseline", "builds")


@dataclass(frozen=True)
class Settings:
    """One project's settings. Its paths and patterns start from `root`."""

    root: Path
    allow: GitIgnoreSpec
    baseline: Path | None
    builds: tuple[str, ...]

    def allows(self, file: Path) -> bool:
        return self.allow.match_file(file.relative_to(self.root))


def nearest(folder: Path, known: dict[Path, Settings | None]) -> Settings | None:
    """The settings of the nearest pyproject.toml, from `folder` up, that has any. `known` remembers them."""
    if folder not in known:
        own = _read(folder / "pyproject.toml")
        known[folder] = own if own or folder == folder.parent else nearest(folder.parent, known)
    return known[folder]


def _read(file: Path) -> Settings | None:
    if (table := read_table(file, "lint", _KEYS)) is None:
        return None
    where = f"[tool.cula.lint] of {file}"
    baseline = table.get("baseline")
    if baseline is not None and not (isinstance(baseline, str) and baseline.strip()):
        raise ArgumentError(f'`baseline` in {where} must be a file name, such as "cula-lint.json".')
    allow = _patterns(table.get("allow", []), where)
    builds = strings(
        table.get("builds", []), f'`builds` in {where} must be a list of builds, such as ["4.4.2", "4.9.1"].'
    )
    return Settings(file.parent, allow, file.parent / baseline.strip() if baseline else None, builds)


def _patterns(value: Any, where: str) -> GitIgnoreSpec:
    patterns = strings(value, f'`allow` in {where} must be a list of patterns, such as ["src/compat.py"].')
    try:
        return GitIgnoreSpec.from_lines(each[1:] if each.startswith("./") else each for each in patterns)
    except (ValueError, re.error) as error:
        raise ArgumentError(f"`allow` in {where}: {error}. Write patterns as in .gitignore.") from None
