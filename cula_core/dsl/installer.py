"""Shell commands that change the packages of this very environment. A bare `pip` may belong to another."""

import shlex
import shutil
import sys
from importlib.machinery import PathFinder
from importlib.metadata import PackageNotFoundError, distribution

# Past the import hooks: when setuptools' is asked for pip, it warns and unloads distutils.
find_spec = PathFinder.find_spec


def install(*words: str) -> str:
    """`words` are requirements, and options that pip and uv share."""
    return _command("install", *words)


def uninstall(*names: str) -> str:
    return _command("uninstall", *([] if _uv() else ["-y"]), *names)


def _command(action: str, *words: str) -> str:
    if uv := _uv():
        return shlex.join([*uv, "pip", action, "--python", sys.executable, *words])
    pip = shlex.join([sys.executable, "-m", "pip", action, *words])
    return pip if find_spec("pip") else f"{shlex.join([sys.executable, '-m', 'ensurepip'])} && {pip}"


def _uv() -> list[str] | None:
    """The words that start uv, if there is one and this environment is not pip's."""
    try:
        installer = (distribution("cula-core").read_text("INSTALLER") or "").strip()
    except PackageNotFoundError:
        installer = ""
    if installer != "uv" and find_spec("pip"):
        return None
    if shutil.which("uv"):
        return ["uv"]
    return [sys.executable, "-m", "uv"] if find_spec("uv") else None
