"""Users' paths and files, and where cula-core keeps what it can make again."""

import os
import shutil
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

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


def replace_text(path: Path, text: str) -> None:
    """Write a file that a reader sees whole or not at all. It keeps its mode, byte order mark and line ends."""
    old = path.read_bytes() if path.exists() else b""
    encoding = "utf-8-sig" if old.startswith(BOM_UTF8) else "utf-8"
    newline = "\r\n" if 2 * old.count(b"\r\n") > old.count(b"\n") else "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_bytes(path, text.replace("\n", newline).encode(encoding))


def replace_bytes(path: Path, data: bytes) -> None:
    """Write a file that a reader sees whole or not at all. It keeps its mode and, where we may set it, its owner."""
    with TemporaryDirectory(prefix=".cula-", dir=path.parent) as directory:
        draft = Path(directory, path.name)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            with suppress(OSError):
                os.chown(draft, path.stat().st_uid, path.stat().st_gid)
            shutil.copymode(path, draft)
        draft.replace(path)


def cache_directory(default: str = "") -> Path:
    """`CULA_CACHE_DIR`, or without it the folder `default` of the user's cache."""
    setting = os.environ.get("CULA_CACHE_DIR", "").strip()
    return expand(setting).absolute() if setting else user_cache_path("cula") / default
