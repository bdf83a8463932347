"""Where cula-core keeps what it can make again."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_directory(default: str = "") -> Path:
    """`CULA_CACHE_DIR`, or without it the folder `default` of the user's cache."""
    setting = os.environ.get("CULA_CACHE_DIR", "").strip()
    return Path(setting).expanduser().absolute() if setting else user_cache_path("cula") / default
