"""Read many files, on every core if there is much to read."""

import gc
import os
import stat
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.util import decode_source
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from cula_core.errors import CulaError
from cula_core.lint.finding import Finding
from cula_core.lint.source import find

MOST_BYTES = 16 << 20
_FILES_PER_PROCESS = 100
_MOST_PROCESSES = 16


class Unreadable(NamedTuple):
    """Why a file could not be checked."""

    reason: str
    line: int = 1


def scan(files: list[Path]) -> list[list[Finding] | Unreadable]:
    """The outcome for each file, in order."""
    processes = min(len(os.sched_getaffinity(0)), len(files) // _FILES_PER_PROCESS, _MOST_PROCESSES)
    if processes < 2:
        return list(map(_scan, files))
    # A spawned interpreter would have the current directory, which is being linted, on its import path.
    try:
        with ProcessPoolExecutor(processes, get_context("fork")) as pool:
            return list(pool.map(_scan, files, chunksize=8))
    except BrokenProcessPool:
        raise CulaError("A process that read the files was killed. Lint fewer paths at a time.") from None


def _scan(file: Path) -> list[Finding] | Unreadable:
    collecting = gc.isenabled()
    gc.disable()  # or the collector walks each tree again and again while it is built
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            return Unreadable("it is neither a regular file nor a folder that can be listed")
        if status.st_size > MOST_BYTES:
            return Unreadable(f"it is larger than {MOST_BYTES >> 20} MiB")
        return find(decode_source(file.read_bytes()))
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
