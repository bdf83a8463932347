"""The file of `cula check`. An update rewrites only the figures that changed, and keeps comments."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import tomlkit
from filelock import FileLock
from tomlkit.exceptions import TOMLKitError

from cula_core.dsl.directories import replace_text
from cula_core.errors import ArgumentError
from cula_core.jobs.check.entry import RESOURCES, Figures, Key
from cula_core.jobs.matrix.builds import BuildName

DEFAULT = Path("cula-check.toml")
VERSION = 1
MAX_BYTES = 8 << 20

_NEW = (
    f"# The figures that `cula check` guards. `cula check --update` accepts a change.\nversion = {VERSION}\n"
)
_FIGURES = [each.name for each in fields(Figures)]


def read(path: Path) -> dict[Key, Figures]:
    """The entries of the file at `path`, in order."""
    return _load(path)[1]


def update(path: Path, entries: Mapping[Key, Figures]) -> None:
    """Save `entries`, and keep all others. Concurrent updates take turns, and a reader sees a whole file."""
    real = path.resolve()
    lock = Path(gettempdir(), f"cula-{os.getuid()}-{hashlib.sha256(bytes(real)).hexdigest()[:16]}.lock")
    try:
        with FileLock(lock):
            document, saved = _load(path) if real.exists() else (tomlkit.parse(_NEW), {})
            if all(saved.get(key) == figures for key, figures in entries.items()):
                return
            tables = dict(zip(saved, document.get("entry", ()), strict=True))
            added = ""
            for key, figures in entries.items():
                if key in tables:
                    _fill(tables[key], figures)
                else:
                    table = tomlkit.table()
                    table.update({name: value for name, value in key._asdict().items() if value})
                    _fill(table, figures)
                    added += f"\n[[entry]]\n{table.as_string()}"
            replace_text(real, document.as_string().rstrip("\n") + "\n" + added)
    except OSError as error:
        raise ArgumentError(
            f"Cannot write {path}: {error.strerror}. Nothing was changed. `--file` names another place."
        ) from None


def _fill(table: Any, figures: Figures) -> None:
    for name, value in asdict(figures).items():
        if value is None:
            table.pop(name, None)
        elif table.get(name) != value:
            if isinstance(value, dict):
                table[name] = _inline(value)
            else:
                rows = tomlkit.array().multiline(len(value) > 1)
                rows.extend(map(_inline, value))
                table[name] = rows


def _inline(values: Mapping[str, Any]) -> Any:
    table = tomlkit.inline_table()
    table.update(values)
    return table


def _load(path: Path) -> tuple[tomlkit.TOMLDocument, dict[Key, Figures]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        _require(len(text) <= MAX_BYTES, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        document = tomlkit.parse(text)
        data = document.unwrap()
        version = data.get("version")
        if not (type(version) is int and version > VERSION):
            return document, _entries(data)
    except FileNotFoundError:
        raise ArgumentError(
            f"There is no {path}. Make it with `cula check --update TARGET`, or name another with `--file`."
        ) from None
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
    except (TOMLKitError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"{path} is damaged: {str(error).rstrip('.')}. It was left untouched. Repair it, restore it from "
            "version control, or delete it and run `cula check --update TARGET`."
        ) from None
    raise ArgumentError(
        f"{path} has format version {version}, and this cula-core reads version {VERSION}. "
        "It was left untouched. Upgrade cula-core."
    )


def _entries(data: dict[str, Any]) -> dict[Key, Figures]:
    _require(
        type(data.get("version")) is int and data["version"] == VERSION, f"it lacks `version = {VERSION}`"
    )
    _keys(data, {"version"}, {"entry"}, "it")
    tables = data.get("entry", [])
    _require(isinstance(tables, list) and data.get("entry") != [], "`entry` is not written as [[entry]]")
    entries: dict[Key, Figures] = {}
    for number, table in enumerate(tables, 1):
        key, figures = _entry(table, f"entry {number}")
        _require(key not in entries, f"entry {number} repeats {key.target} on {key.arch}, {key.build}")
        entries[key] = figures
    return entries


def _entry(table: Any, where: str) -> tuple[Key, Figures]:
    optional = {"backend", "options", "warnings"}
    _keys(table, {*Key._fields, *_FIGURES} - optional, optional, where)
    for name in Key._fields:
        _require(isinstance(table.get(name, ""), str), f"`{name}` of {where} is not a string")
    _require(isinstance(table["kernels"], list) and table["kernels"], f"{where} lists no kernels")
    for kernel in table["kernels"]:
        _keys(kernel, set(RESOURCES) - {"shared"}, {"shared", "computed_shared"}, f"a kernel of {where}")
        for name, value in kernel.items():
            _values({name: value}, int if name in RESOURCES else str, f"a kernel of {where}")
    for name in ("warnings", "backends", "synchronisation", "opcodes"):
        _values(table.get(name, {}), str if name == "backends" else int, f"`{name}` of {where}")
    key = Key(*(table.get(name, "").strip() for name in Key._fields))
    key = key._replace(arch=key.arch.lower(), build=str(BuildName.parse(key.build)))
    return key, Figures(*(table.get(name) for name in _FIGURES))


def _keys(table: Any, required: set[str], optional: set[str], where: str) -> None:
    _require(isinstance(table, dict), f"{where} is not a table")
    _require(required <= set(table), f"{where} lacks `{min(required - set(table), default='')}`")
    unknown = set(table) - required - optional
    _require(not unknown, f"{where} has the unknown key `{min(unknown, default='')}`")


def _values(table: Any, kind: type, where: str) -> None:
    _require(isinstance(table, dict), f"{where} is not a table")
    for name, value in table.items():
        sound = type(value) is kind and not (isinstance(value, int) and value < 0)
        _require(sound, f"`{name}` in {where} is {value!r}, not a {'name' if kind is str else 'count'}")


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
