"""The table `[tool.cula.lint]` of pyproject.toml."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from pathspec import GitIgnoreSpec

from cula_core.errors import ArgumentError, UnknownNameError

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
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
        # Another project's file, such as a template, need not be valid.
        table: Any = tomlkit.parse(text).unwrap() if "cula" in text.lower() else None
    except (OSError, tomlkit.exceptions.TOMLKitError) as error:
        raise ArgumentError(f"Cannot read {file}: {error}. Repair it, then run this again.") from None
    for key in ("tool", "cula", "lint"):
        table = _lowered(table).get(key) if isinstance(table, dict) else None
    if table is None:
        return None
    where = f"[tool.cula.lint] of {file}"
    if not isinstance(table, dict):
        raise ArgumentError(f"{where} must be a table, with the keys {', '.join(_KEYS)}.")
    table = _lowered(table)
    for key in table:
        if key not in _KEYS:
            raise UnknownNameError("setting", key, _KEYS, f" in {where}")
    baseline = table.get("baseline")
    if baseline is not None and not (isinstance(baseline, str) and baseline.strip()):
        raise ArgumentError(f'`baseline` in {where} must be a file name, such as "cula-lint.json".')
    allow = _patterns(table.get("allow", []), where)
    builds = _strings(
        table.get("builds", []), f'`builds` in {where} must be a list of builds, such as ["4.4.2", "4.9.1"].'
    )
    return Settings(file.parent, allow, file.parent / baseline.strip() if baseline else None, builds)


def _strings(value: Any, complaint: str) -> tuple[str, ...]:
    """A list of strings, or one by itself."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(each, str) for each in items):
        raise ArgumentError(complaint)
    return tuple(each.strip() for each in items)


def _patterns(value: Any, where: str) -> GitIgnoreSpec:
    patterns = _strings(value, f'`allow` in {where} must be a list of patterns, such as ["src/compat.py"].')
    try:
        return GitIgnoreSpec.from_lines(each[1:] if each.startswith("./") else each for each in patterns)
    except (ValueError, re.error) as error:
        raise ArgumentError(f"`allow` in {where}: {error}. Write patterns as in .gitignore.") from None


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}
