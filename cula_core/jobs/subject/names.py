"""How a TARGET is written, and how a saved file spells it. This needs no CuTeDSL."""

import os
import re
from pathlib import Path

from cula_core.dsl.directories import expand

_OP = re.compile(r"\w+(\s+\w.*)?")


def is_file(place: str) -> bool:
    """Whether the part of a TARGET before its colon is a path, and not a module."""
    return place.lower().endswith(".py") or "/" in place


def to_saved(text: str, name: str, home: Path) -> str:
    """The TARGET `text`, whose own name is `name`, as a file in `home` keeps it."""
    if _OP.fullmatch(text.strip()):
        return " ".join(text.split())
    place, _, function = name.rpartition(":")
    if not is_file(place):
        return name
    relative = os.path.relpath(expand(place).resolve(), home)
    return f"{relative if is_file(relative) else f'./{relative}'}:{function}"


def from_saved(target: str, home: Path | None) -> tuple[str, tuple[str, ...]]:
    """A target and an op's arguments. A path is relative to `home`, if there is one."""
    if _OP.fullmatch(target.strip()):
        op, *words = target.split()
        return op, tuple(words)
    return str(home / target) if home and is_file(target.rpartition(":")[0]) else target, ()
