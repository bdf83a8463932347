"""Runs a script on the simulator, in a process of its own, so that it is judged however it ends."""

import json
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from cula_core.binary.failure import describe
from cula_core.dsl.build import current_build
from cula_core.errors import CulaError
from cula_core.simulator import ledger

_MAIN = "from cula_core.simulator.script import main; main()"
_in_force = ExitStack()


@dataclass(frozen=True)
class Verdict:
    """`failure` says how the script failed, unless it succeeded or one of `faults` ended it."""

    launches: list[dict[str, Any]]
    faults: list[ledger.Fault]
    failure: str | None


def run(path: Path, arguments: Sequence[str], policy: str, settings: dict[str, Any]) -> Verdict:
    """`settings` are `simulate`'s. Raises `CulaError` if the simulator cannot start with them."""
    with ledger.opened() as notes:
        last_words = notes.directory / "last-words"
        request = json.dumps([str(last_words), policy, settings])
        failure = _run([sys.executable, "-c", _MAIN, request, str(path), *arguments], path)
        if last_words.exists():
            failure = pickle.loads(last_words.read_bytes())
        if isinstance(failure, CulaError):
            raise failure
        return Verdict(notes.launches(), notes.faults(), failure)


def _run(command: list[str], path: Path) -> str | None:
    """How it failed. Its output goes where ours does, also if that is no file."""
    is_replaced = sys.stdout not in (sys.__stdout__, sys.__stderr__)
    done = subprocess.run(command, stdout=subprocess.PIPE if is_replaced else sys.stdout, check=False)
    if done.stdout:
        sys.stdout.write(done.stdout.decode(errors="replace"))
    if done.returncode < 0:
        return f"{path} was ended by a signal: {signal.strsignal(-done.returncode)}."
    return f"{path} exited with {done.returncode}." if done.returncode else None


def main() -> None:
    """The child's side. Its last words are the error that kept it from starting, or its `Verdict.failure`."""
    last_words, policy, settings = json.loads(sys.argv[1])
    del sys.argv[:2]
    sys.path[:] = filter(None, sys.path)  # `-c` adds the current directory
    try:
        _start(policy, settings)
    except CulaError as error:
        _leave(last_words, error)
    process = os.getpid()
    try:
        _execute(Path(sys.argv[0]))
    except Exception as error:
        if os.getpid() != process:
            raise
        if not isinstance(error, CulaError):
            traceback.print_exception(error)
        _leave(last_words, None if ledger.stands(error) else describe(error))


def _start(policy: str, settings: dict[str, Any]) -> None:
    current_build()
    from cula_core.dispatch.policy import parse
    from cula_core.dispatch.scope import current_registry, use
    from cula_core.simulator import session

    parse(policy, current_registry(), "--backend")
    _in_force.enter_context(use(policy))
    session.run_on_until_exit(session.new_device(**settings))


def _leave(last_words: str, failure: CulaError | str | None) -> NoReturn:
    Path(last_words).write_bytes(pickle.dumps(failure))
    sys.exit(1)


def _execute(path: Path) -> None:
    """As `python` would: the script stays `__main__` for its threads, its children and its exit handlers."""
    sys.path.insert(0, str(path.resolve().parent))
    loader = SourceFileLoader("__main__", str(path.absolute()))
    script = sys.modules["__main__"] = ModuleType("__main__")
    vars(script).update(__file__=loader.path, __loader__=loader)
    exec(compile(loader.get_data(loader.path), loader.path, "exec"), vars(script))
