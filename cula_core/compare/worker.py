"""Call functions in a child process that has a chosen CuTeDSL build, since its compiler can abort or hang.

The child is a new interpreter, because CUDA does not survive a fork.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, TypeVar

from cula_core.errors import CulaError
from cula_core.failure import describe
from cula_core.matrix import builds
from cula_core.matrix.builds import BuildName

P = ParamSpec("P")
T = TypeVar("T")

INSTALLED = "installed"
TIME_LIMIT = 1800

# Given this process's search path, the child finds modules exactly where this process does.
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:] or sys.path; "
    "from cula_core.compare.worker import serve; serve(int(sys.argv[1]))"
)


class CrashError(CulaError):
    """The child died, or passed the time limit."""


class Worker:
    """One child, replaced when it dies. All that it prints goes to stderr."""

    def __init__(self, python: str, variables: Mapping[str, str], path: Sequence[str] = ()) -> None:
        self._python, self._variables, self._path = python, variables, path
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """`function(*args, **kwargs)`, run in the child. Whatever goes wrong there is a `CulaError` here."""
        process, channel = self._child = self._child or self._start()
        try:
            channel.send((function, args, kwargs))
            if not channel.poll(TIME_LIMIT):
                self.close(patience=0)
                raise CrashError(f"The compile was stopped at the limit of {TIME_LIMIT} s.")
            result: T | CulaError = channel.recv()
        except (EOFError, ConnectionError):
            self.close()
            status = process.returncode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise CrashError(f"The compiling process died ({cause}). Any last words are on stderr.") from None
        if isinstance(result, CulaError):
            raise result
        return result

    def close(self, patience: float = 5) -> None:
        if self._child is not None:
            (process, channel), self._child = self._child, None
            channel.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            process.kill()
            process.wait()

    def _start(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        ours, theirs = Pipe()
        with theirs:
            command = [self._python, "-u", "-c", _CHILD, str(theirs.fileno()), *self._path]
            process = subprocess.Popen(
                command, env=self._variables, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()]
            )
        return process, ours


def select(words: Iterable[str]) -> list[BuildName | None]:
    """The builds that `words` name, in the order given. None is the installed one."""
    names = [name for word in words for name in word.lower().split(",") if name.strip()]
    groups = ([None] if name.strip() == INSTALLED else builds.select([name]) for name in names)
    return list(dict.fromkeys(build for group in groups for build in group))


@contextmanager
def on(build: BuildName | None, extra: Sequence[str] = ()) -> Iterator[Worker]:
    """A worker on the installed build, or on `build` with the `extra` requirements."""
    if build is None:
        yield from _closing(Worker(sys.executable, os.environ, sys.path))
    else:
        # This needs uv, which the environments that it makes do not have.
        from cula_core.matrix.environment import environment

        with environment(build, extra) as made:
            yield from _closing(Worker(made.python, made.variables))


def _closing(worker: Worker) -> Iterator[Worker]:
    try:
        yield worker
    finally:
        worker.close()


def serve(descriptor: int) -> None:
    """The child's side: answer calls until the other end closes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as channel, suppress(EOFError, ConnectionError):
        while True:
            channel.send(_attempt(*channel.recv()))


def _attempt(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except CulaError as error:
        return error
    except Exception as error:
        return CulaError(describe(error))
