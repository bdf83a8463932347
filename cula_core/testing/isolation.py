"""Run compiles in a child process: the compiler can abort or hang, and that must cost only one case."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")

DEADLINE_SECONDS = 120

_LRU_CACHE = type(lru_cache(print))
_inherited: list[object] = []


class CrashError(Exception):
    """The child process died, or passed the deadline."""


class Child:
    """A forked copy of this process, replaced when it dies. It sees the backends registered here."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """`function(*args)`, run in the child."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _start)
        try:
            with warnings.catch_warnings():
                # Python 3.12 warns of any fork once NumPy has started its idle threads.
                warnings.filterwarnings("ignore", r".*fork\(\)", DeprecationWarning)
                return self._pool.submit(_with_deadline, function, *args).result()
        except BrokenProcessPool:
            self.close()
            raise CrashError from None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def _with_deadline(function: Callable[..., T], *args: Any) -> T:
    """The alarm's default action ends the process even while native code holds the GIL."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(DEADLINE_SECONDS)
    try:
        return function(*args)
    finally:
        signal.alarm(0)


def _start() -> None:
    # CuTeDSL's caches hold the MLIR contexts of the parent's compiles. Evicting one here would join threads that
    # the fork left behind, and crash.
    _inherited.extend(gc.get_referents(*(each for each in gc.get_objects() if type(each) is _LRU_CACHE)))
    gc.freeze()  # collections would otherwise walk all of CuTeDSL, again and again
    faulthandler.disable()
    sink = os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 1)
    os.dup2(sink, 2)
