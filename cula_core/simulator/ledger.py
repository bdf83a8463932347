"""Notes of what launches met, which neither an `except`, another thread nor the end of a process can lose.

A ledger is a directory. A variable lists the open ones, so a child process writes to those of its parents too.
Each fault is a file there until someone dismisses it.
"""

import json
import os
import pickle
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from cula_core.errors import CulaError
from cula_core.simulator.errors import SimulationError

_VARIABLE = "CULA_SIMULATOR_LEDGERS"


@dataclass(frozen=True)
class Fault:
    """A launch that had a hazard, or could not be checked. `stack` has the files and lines that led to it."""

    error: CulaError
    process: int
    thread: int
    stack: tuple[tuple[str, int | None], ...]

    @property
    def is_from_this_thread(self) -> bool:
        return (self.process, self.thread) == (os.getpid(), threading.get_ident())

    def told_for(self, file: Path) -> str:
        """The error's text, and the line of `file` that led to it."""
        lines = [line for name, line in self.stack if name == str(file)]
        return str(self.error) + "".join(f"\n\nCalled from {file}:{line}" for line in lines[-1:])


@dataclass(frozen=True)
class Ledger:
    directory: Path

    def faults(self) -> list[Fault]:
        """Those that nobody has dismissed, oldest first."""
        found = []
        for path in sorted(self.directory.glob("*.fault")):
            with suppress(FileNotFoundError):
                found.append(pickle.loads(path.read_bytes()))
        return found

    def launches(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.directory / "launches").read_text().splitlines()]


@contextmanager
def opened() -> Iterator[Ledger]:
    """A ledger of this block's launches, and of those of the processes that it starts."""
    with scratch_directory() as directory:
        (directory / "launches").touch()
        with patch.dict(os.environ, {_VARIABLE: json.dumps([*map(str, _directories()), str(directory)])}):
            yield Ledger(directory)


@contextmanager
def scratch_directory() -> Iterator[Path]:
    """A temporary directory that a fork leaves alone as it exits."""
    owner, directory = os.getpid(), Path(tempfile.mkdtemp(prefix="cula-"))
    try:
        yield directory
    finally:
        if os.getpid() == owner:
            shutil.rmtree(directory, ignore_errors=True)


def note_launch(launch: Any) -> None:
    for directory in _directories():
        with (directory / "launches").open("a") as file:
            file.write(json.dumps(asdict(launch)) + "\n")


def note_fault(error: Exception) -> None:
    kept = error if isinstance(error, CulaError) else SimulationError(f"The simulator failed: {error!r}")
    name = vars(error)["_fault"] = vars(kept)["_fault"] = f"{time.time_ns()}-{os.getpid()}.fault"
    stack = tuple((frame.filename, frame.lineno) for frame in traceback.extract_stack())
    for directory in _directories():
        draft = directory / f"{name}.part"
        draft.write_bytes(pickle.dumps(Fault(kept, os.getpid(), threading.get_ident(), stack)))
        draft.replace(directory / name)


def dismiss(error: BaseException) -> None:
    """Say that `error`, which a launch raised, was expected. It then fails neither `cula simulate` nor a test."""
    if name := vars(error).get("_fault"):
        for directory in _directories():
            (directory / name).unlink(missing_ok=True)


def stands(error: BaseException) -> bool:
    """Whether `error` is a fault that nobody has dismissed."""
    name = vars(error).get("_fault")
    return name is not None and any((directory / name).exists() for directory in _directories())


def _directories() -> list[Path]:
    """A process may outlive the block that started it, and so its ledger."""
    return [Path(each) for each in json.loads(os.environ.get(_VARIABLE, "[]")) if Path(each).is_dir()]
