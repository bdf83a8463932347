"""Shell commands that change the packages of this very environment. A bare `pip` may belong to another."""

import shlex
import shutil
import sys
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec


def install(*words: str) -> str:
    """`words` are requirements, and options that pip and uv share."""
    return _command("install", *words)


def uninstall(*names: str) -> str:
    return _command("uninstall", *([] if _uses_uv() else ["-y"]), *names)


def _command(action: str, *words: str) -> str:
    if not _uses_uv():
        return shlex.join([sys.executable, "-m", "pip", action, *words])
    uv = ["uv"] if shutil.which("uv") else [sys.executable, "-m", "uv"]  # cula-core depends on it
    return shlex.join([*uv, "pip", action, "--python", sys.executable, *words])


def _uses_uv() -> bool:
    try:
        installer = (distribution("cula-core").read_text("INSTALLER") or "").strip()
    except PackageNotFoundError:
        installer = ""
    return installer == "uv" or find_spec("pip") is None
