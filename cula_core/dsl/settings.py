"""Environment variables that are on or off."""

import os

from cula_core.errors import ArgumentError

_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def switch(name: str, *, default: bool) -> bool:
    text = os.environ.get(name, "")
    if (value := {"": default, **_WORDS}.get(text.strip().lower())) is None:
        raise ArgumentError(f"{name} is {text!r}. Set it to 1 or 0.")
    return value
