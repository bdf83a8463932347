"""Read many files, on every core if there is much to read."""

import gc
import os
import stat
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from importlib.util import decode_source
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple, TypeVar

from cula_core.errors import CulaError
from cula_core.source import notebook
from cula_core.source.finding import Finding

MOST_BYTES = 16 << 20
_FILES_PER_PROCESS = 100
_MOST_PROCESSES = 16

T = TypeVar("T")


class Unreadable(NamedTuple):
    """Why a file could not be checked."""

    reason: str
    line: int = 1


def read(file: Path) -> str:
    """The source in a Python file, with lines that end in `\\n`."""
    return decode_source(file.read_bytes())


def searched(search: Callable[[str], list[Finding]], file: Path) -> list[Finding]:
    """What `search` finds in the source of a Python file or a notebook."""
    return notebook.find(file.read_bytes(), search) if file.suffix == notebook.SUFFIX else search(read(file))


def scan(files: list[Path], work: Callable[[Path], T]) -> list[T | Unreadable]:
    """What `work` returns for each file, in order, or why it could not read that file."""
    processes = min(len(os.sched_getaffinity(0)), len(files) // _FILES_PER_PROCESS, _MOST_PROCESSES)
    if processes < 2:
        return list(map(partial(_scan, work), files))
    # A spawned interpreter would have the current directory, which is being linted, on its import path.
    try:
        with ProcessPoolExecutor(processes, get_context("fork")) as pool:
            return list(pool.map(partial(_scan, work), files, chunksize=8))
    except BrokenProcessPool:
        raise CulaError("A process that read the files was killed. Lint fewer paths at a time.") from None


def _scan(work: Callable[[Path], T], file: Path) -> T | Unreadable:
    collecting = gc.isenabled()
    gc.disable()  # or the collector walks each tree again and again while it is built
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            return Unreadable("it is neither a regular file nor a folder that can be listed")
        limit = notebook.MOST_BYTES if file.suffix == notebook.SUFFIX else MOST_BYTES
        if status.st_size > limit:
            return Unreadable(f"it is larger than {limit >> 20} MiB")
        return work(file)
    except notebook.NotebookError as error:
        return Unreadable(str(error))
    except OSError as error:
        return Unreadable(str(error.strerror))
    except SyntaxError as error:
        return Unreadable(f"it does not parse: {error.msg}", error.lineno or 1)
    except (ValueError, LookupError) as error:
        return Unreadable(f"it is not Python source: {error}")
    except (RecursionError, MemoryError):
        return Unreadable("it is nested too deeply")
    finally:
        if collecting:
            gc.enable()
