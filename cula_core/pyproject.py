"""The tables `[tool.cula.*]` of a project's pyproject.toml."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from cula_core.errors import ArgumentError, UnknownNameError


def read_table(file: Path, name: str, keys: Sequence[str]) -> dict[str, Any] | None:
    """`[tool.cula.<name>]`, with its keys in lower case; None if `file` or the table is not there."""
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
        # Another project's file, such as a template, need not be valid.
        table: Any = tomlkit.parse(text).unwrap() if "cula" in text.lower() else None
    except (OSError, tomlkit.exceptions.TOMLKitError) as error:
        raise ArgumentError(f"Cannot read {file}: {error}. Repair it, then run this again.") from None
    for key in ("tool", "cula", name):
        table = _lowered(table).get(key) if isinstance(table, dict) else None
    if table is None:
        return None
    where = f"[tool.cula.{name}] of {file}"
    if not isinstance(table, dict):
        raise ArgumentError(f"{where} must be a table, with the keys {', '.join(keys)}.")
    for key in _lowered(table):
        if key not in keys:
            raise UnknownNameError("setting", key, keys, f" in {where}")
    return _lowered(table)


def strings(value: Any, complaint: str) -> tuple[str, ...]:
    """A list of strings, or one by itself."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(each, str) for each in items):
        raise ArgumentError(complaint)
    return tuple(each.strip() for each in items)


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}
