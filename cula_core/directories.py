"""Paths as users write them, and where cula-core keeps what it can make again."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from cula_core.errors import ArgumentError


def expand(path: str | os.PathLike[str]) -> Path:
    """`path`, with a leading `~` or `~user` replaced by that home directory."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ArgumentError(
            f"Cannot find {path}: {Path(path).parts[0]} is nobody's home directory. Write the path in full."
        ) from None


def cache_directory(default: str = "") -> Path:
    """`CULA_CACHE_DIR`, or without it the folder `default` of the user's cache."""
    setting = os.environ.get("CULA_CACHE_DIR", "").strip()
    return expand(setting).absolute() if setting else user_cache_path("cula") / default
