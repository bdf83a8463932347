"""Environment variables that are on or off, or a size."""

import os
import re

from cula_core.errors import ArgumentError

_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def switch(name: str, *, default: bool) -> bool:
    text = os.environ.get(name, "")
    if (value := {"": default, **_WORDS}.get(text.strip().lower())) is None:
        raise ArgumentError(f"{name} is {text!r}. Set it to 1 or 0.")
    return value


def size(name: str, *, default: int) -> int:
    """In bytes. `2G`, `2 GB` and `2GiB` are all 2 GiB."""
    if not (text := os.environ.get(name, "").strip()):
        return default
    if not (written := re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.lower())):
        raise ArgumentError(f"{name} is {text!r}. Set it to a size, such as 500M or 20G.")
    return int(float(written[1]) * 1024 ** " kmgt".index(written[2] or " "))
