"""Child processes. The compiler can abort or hang, and users' code can do anything, so both run in one.

A `Child` calls Python functions, and `run` runs a program. Neither outlives a command that is terminated.
"""

import ctypes
import faulthandler
import gc
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, ParamSpec, TypeVar

from cula_core.binary.failure import describe
from cula_core.dsl.build import warn_once
from cula_core.errors import CulaError, UntestedBuildWarning

P = ParamSpec("P")
T = TypeVar("T")

TIME_LIMIT = 1800
"""Seconds that a child may take over one answer, unless it is given another limit."""

_GRACE = 2
_PR_SET_PDEATHSIG = 1
# Given this process's search path, the child finds modules exactly where this process does.
_MAIN = (
    "import sys; sys.path[:] = sys.argv[2:] or sys.path; "
    "from cula_core.binary.child import serve; serve(int(sys.argv[1]))"
)

_terminated = threading.Event()


class CrashError(CulaError):
    """The child died, or passed its time limit. `cause` says how it died, and is None after the limit."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class Child:
    """A new interpreter that runs what it is asked to. The first call starts it, as does the first after its end.

    By default it is this interpreter, with this environment and search path. All that it prints goes to the
    descriptor `output`, and its temporary files go when it does.
    """

    def __init__(
        self,
        python: str | None = None,
        variables: Mapping[str, str] = os.environ,
        *,
        limit: float | None = None,
        output: int = 2,
    ) -> None:
        self._python, self._variables, self._limit, self._output = python, variables, limit, output
        self._running: tuple[int, Connection] | None = None
        self._leftovers = ExitStack()

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """`function(*args, **kwargs)`, run in the child. Whatever goes wrong there is a `CulaError` here."""
        result: T
        (result,) = self._answers(function, args, kwargs)
        return result

    def stream(self, function: Callable[P, Iterator[T]], *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        """The items of a generator function that runs in the child, as they come."""
        return self._answers(function, args, kwargs)

    def close(self) -> None:
        """End the child, and all that it started."""
        self._end()

    def _answers(self, *request: Any) -> Iterator[Any]:
        pid, channel = self._running = self._running or self._start()
        limit, kind = self._limit or TIME_LIMIT, "item"
        try:
            channel.send(request)
            while True:
                if not _wait(channel, pid, limit):
                    raise CrashError(f"The compile was stopped at the limit of {limit} s.")
                kind, value = channel.recv()
                if kind != "item":
                    break
                if isinstance(value, UntestedBuildWarning):
                    warn_once(str(value))
                else:
                    yield value
        except (EOFError, ConnectionError):
            status = self._end()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise CrashError(
                f"The compiling process died ({cause}). Any last words are on stderr.", cause
            ) from None
        finally:
            if kind == "item":  # it is still at work, and its next answer would be taken for another call's
                self._end()
        if kind == "error":
            raise value

    def _start(self) -> tuple[int, Connection]:
        _refuse_if_terminated()
        ours, theirs = Pipe()
        with theirs:
            return self._spawn(ours, theirs), ours

    def _spawn(self, ours: Connection, theirs: Connection) -> int:
        scratch = self._leftovers.enter_context(
            TemporaryDirectory(prefix="cula-", ignore_cleanup_errors=True)
        )
        path = [] if self._python else sys.path
        process = subprocess.Popen(
            [self._python or sys.executable, "-u", "-c", _MAIN, str(theirs.fileno()), *path],
            env={**self._variables, "TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[theirs.fileno()],
        )
        self._leftovers.callback(process.poll)
        return process.pid

    def _end(self) -> int:
        """The child's exit status, or its signal negated."""
        if self._running is None:
            return 0
        (pid, channel), self._running = self._running, None
        with self._leftovers, channel:
            _send([pid, *_descendants(pid)], signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Fork(Child):
    """A silent child that is a copy of this process. It starts at once and sees the backends registered here.

    It cannot use a GPU, since CUDA does not survive a fork.
    """

    def _spawn(self, ours: Connection, theirs: Connection) -> int:
        with warnings.catch_warnings():
            # Python 3.12 warns of any fork once NumPy has started its idle threads.
            warnings.filterwarnings("ignore", r".*fork\(\)", DeprecationWarning)
            if pid := os.fork():
                return pid
        try:
            ours.close()
            gc.freeze()  # collections would otherwise walk all of CuTeDSL, again and again
            faulthandler.disable()
            sink = os.open(os.devnull, os.O_WRONLY)
            os.dup2(sink, 1)
            os.dup2(sink, 2)
            serve(os.dup(theirs.fileno()))
        finally:
            os._exit(1)


def run(command: Sequence[str], **options: Any) -> "subprocess.CompletedProcess[str]":
    """Run a program to its end, with no shell and no input, and keep its output as text."""
    _refuse_if_terminated()
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command, encoding="utf-8", errors="replace", check=False, **options)


def end_with_this_process() -> None:
    """From now on SIGTERM and SIGHUP end every descendant, and then leave through the `finally` blocks."""
    this = os.getpid()

    def terminate(number: int, _frame: object) -> NoReturn:
        if os.getpid() != this:  # a fork inherits the handler
            os._exit(128 + number)
        _terminated.set()
        doomed, deadline = set(_descendants(this)), time.monotonic() + _GRACE
        _send(list(doomed), signal.SIGTERM)
        while (doomed := doomed & set(_parents())) and time.monotonic() < deadline:
            time.sleep(0.02)
        _send([*doomed, *_descendants(this)], signal.SIGKILL)
        sys.exit(128 + number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # as it is not under nohup
            signal.signal(number, terminate)


def serve(descriptor: int) -> None:
    """The child's side: answer calls until the other end closes."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # for a parent that is killed outright
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as channel, suppress(EOFError, ConnectionError):
        warnings.showwarning = partial(_relay, channel, warnings.showwarning)
        while True:
            for answer in _attempt(*channel.recv()):
                libc.fflush(None)  # native code buffers its own output
                channel.send(answer)


def _relay(channel: Connection, show: Callable[..., None], warning: Any, *details: Any) -> None:
    """Leave it to the parent to warn of an untested release, so that a command with many children does so once."""
    if isinstance(warning, UntestedBuildWarning):
        channel.send(("item", warning))
    else:
        show(warning, *details)


def _attempt(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    try:
        result = function(*args, **kwargs)
        for item in result if inspect.isgenerator(result) else [result]:
            yield "item", item
    except CulaError as error:
        yield "error", error
    except (Exception, SystemExit) as error:
        yield "error", CulaError(describe(error))
    else:
        yield "end", None


def _wait(channel: Connection, pid: int, limit: float) -> bool:
    """Whether an answer came in time. A process that the child forked can hold the channel open after its death."""
    deadline = time.monotonic() + limit
    while not channel.poll(min(limit, 1)):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not channel.poll():
            raise EOFError
        if time.monotonic() > deadline:
            return False
    return True


def _refuse_if_terminated() -> None:
    """Other threads go on for a moment after the main one has ended the children."""
    if _terminated.is_set():
        raise SystemExit(128 + signal.SIGTERM)


def _parents() -> dict[int, int]:
    """The parent of each live process."""
    parents = {}
    for process in Path("/proc").iterdir():
        with suppress(OSError, ValueError):
            pid = int(process.name)
            state, parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[pid] = int(parent)
    return parents


def _descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for pid, parent in _parents().items():
        children[parent].append(pid)
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _send(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
