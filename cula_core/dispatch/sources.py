"""Digests of source files and packages, and whether they are still what this process imported."""

# A warm start comes through here for hundreds of files, and pathlib is several times slower.
# ruff: noqa: PTH110, PTH114, PTH116, PTH120, PTH123

import hashlib
import os
import stat
import sys
import time
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType
from typing import IO

_SINCE_BOOT = 7
"""Linux's `CLOCK_BOOTTIME`, which some of conda-forge's Pythons lack."""


def _start_of_process() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    age = time.clock_gettime(_SINCE_BOOT) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


# The start is rounded down to a hundredth of a second, and Python takes longer than another to import anything.
_FIRST_IMPORT = _start_of_process() + 0.02


def is_settled(*paths: str) -> bool:
    """Whether the files, which may lie in a zip, have been there unchanged since before this process's first import."""
    return all(map(_is_old, paths)) and _has_old_links({os.path.dirname(each) for each in paths})


def is_as_imported(package: str) -> bool:
    """Whether each module of `package` that is loaded has a settled file."""
    names = [
        name for name in list(sys.modules) if name.startswith(package) and name.partition(".")[0] == package
    ]
    files = (getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in names)
    return is_settled(*filter(None, files))


def compiles_to(path: str, code: CodeType) -> bool:
    """Whether `code` is among what the file's source gives today. Raises `OSError` if it cannot be read."""
    with _open(path) as file:
        return code in _codes(file.read())


def file_digest(path: str) -> str:
    """Raises `OSError` if the file cannot be read."""
    digest = hashlib.sha256()
    with _open(path) as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


@cache
def source_digest(package: str) -> str:
    """A digest of the files of a top-level package or module, data included: PTX may be kept in any.

    It is empty if there are none.
    """
    module = sys.modules.get(package)
    files = [each for root in getattr(module, "__path__", ()) for each in sorted(_files(root))]
    if not files and (file := getattr(module, "__file__", None)):
        files = [("", file)]
    lines = []
    for name, path in files:
        with suppress(OSError):  # what cannot be read here, a kernel cannot read either
            lines.append(f"{name!a} {file_digest(path)}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest() if lines else ""


def _files(root: str) -> Iterator[tuple[str, str]]:
    """The name and the path of each file of a package, but for hidden ones and bytecode."""
    if (archive := _archive(root)) is None:
        yield from _walk(root, "", ())
        return
    with zipfile.ZipFile(archive[0]) as file:
        names = [
            each.removeprefix(f"{archive[1]}/")
            for each in file.namelist()
            if each.startswith(f"{archive[1]}/")
        ]
    yield from ((name, f"{root}/{name}") for name in names if all(map(_counts, name.split("/"))))


def _walk(directory: str, prefix: str, above: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    """It follows links, but for one that leads back to a directory `above`."""
    with suppress(OSError):
        if (inode := os.stat(directory).st_ino) in above:
            return
        for entry in [each for each in os.scandir(directory) if _counts(each.name)]:
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, inode))
            elif entry.is_file():
                yield prefix + entry.name, entry.path


def _counts(name: str) -> bool:
    return bool(name) and not name.startswith((".", "__pycache__"))


def _is_old(path: str) -> bool:
    with suppress(OSError):
        if stat.S_ISLNK((status := os.lstat(path)).st_mode):
            return status.st_ctime < _FIRST_IMPORT and _is_old(os.path.realpath(path, strict=True))
        return status.st_ctime < _FIRST_IMPORT
    return (archive := _archive(path)) is not None and _is_old(archive[0])


def _has_old_links(directories: set[str]) -> bool:
    """Whether no link on the way to them has been swapped, as one named `current` is by a deployment."""
    if any(os.path.islink(each) and os.lstat(each).st_ctime >= _FIRST_IMPORT for each in directories):
        return False
    parents = {os.path.dirname(each) for each in directories} - directories
    return not parents or _has_old_links(parents)


def _archive(path: str) -> tuple[str, str] | None:
    """The zip that `path` leads into, and the rest of the path."""
    outer = next((each for each in Path(path).parents if os.path.exists(each)), None)
    if outer is None or not outer.is_file():
        return None
    return str(outer), Path(path).relative_to(outer).as_posix()


def _open(path: str) -> IO[bytes]:
    with suppress(NotADirectoryError):
        return open(path, "rb", buffering=0)
    try:
        archive, name = _archive(path) or ("", "")
        with zipfile.ZipFile(archive) as file:
            return file.open(name)
    except (KeyError, zipfile.BadZipFile) as error:
        raise FileNotFoundError(path) from error


@lru_cache(maxsize=32)
def _codes(source: bytes) -> list[CodeType]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(nested(compile(source, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and classes in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
