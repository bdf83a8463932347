"""Run a target's code, and keep what it compiles. Nothing is launched."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from cula_core.binary import remarks
from cula_core.binary.artifact import Artifact, compile
from cula_core.binary.failure import describe
from cula_core.dispatch.scope import fresh_fingerprint, record
from cula_core.dsl import compiler
from cula_core.dsl.interception import Attempt, intercepted
from cula_core.errors import CompileError, CulaError
from cula_core.jobs.subject.load import CONTRACT, LoadError, Subject
from cula_core.jobs.subject.stage import Inert, StoredKernel, staged


@dataclass(frozen=True)
class Compile:
    """One compile of a target's. `remarks` is empty unless they were asked for."""

    artifact: Artifact
    seconds: float
    remarks: list[remarks.Remark]


@dataclass
class _Catcher:
    """Does each intercepted compile."""

    arch: str
    options: str
    with_remarks: bool
    compiles: list[Compile] = field(default_factory=list)
    attempts: int = 0

    def __call__(self, attempt: Attempt) -> Inert:
        self.attempts += 1
        said: list[remarks.Remark] = []
        if self.with_remarks:
            try:
                with redirect_stderr(io.StringIO()) as log:
                    artifact, seconds = self._timed(attempt, remarks.OPTIONS)
                return self._keep(Compile(artifact, seconds, remarks.parse(log.getvalue())))
            except CompileError as error:
                # The checker rejects kernels that compile without it. Any other error recurs in the next compile.
                said = remarks.parse(error.log)
        return self._keep(Compile(*self._timed(attempt, ""), said))

    def _timed(self, attempt: Attempt, more: str) -> tuple[Artifact, float]:
        start = time.perf_counter()
        with record() as decisions:
            function, ptx, cubin = attempt(f"{self.options} {more}")
        return Artifact(self.arch, ptx, cubin, tuple(decisions), function), time.perf_counter() - start

    def _keep(self, new: Compile) -> Inert:
        """A jit function is compiled at each call, so the same code can come again."""
        if new.artifact.cubin and all(new.artifact.cubin != old.artifact.cubin for old in self.compiles):
            self.compiles.append(new)
        return Inert(new.artifact.function)


def capture(subject: Subject, options: str = "", *, with_remarks: bool = False) -> list[Compile]:
    """The compile of what `subject` returns or, if it returns no function, those that its own code does, in order."""
    compiler.split(options)
    with staged(subject.arch), _catching(subject, options, with_remarks) as catcher:
        if (returned := _call(subject, catcher)) is not None:
            catcher.compiles.clear()
            compile(*returned, arch=subject.arch, options=options)
    return catcher.compiles


@contextmanager
def returned_by(subject: Subject) -> Iterator[tuple[Any, ...] | None]:
    """The `(jit_function, *compile_arguments)` of `subject`, to compile in this block, or None if it has none."""
    with staged(subject.arch):
        with _catching(subject, "", with_remarks=False) as catcher:
            returned = _call(subject, catcher)
        yield returned


@contextmanager
def _catching(subject: Subject, options: str, with_remarks: bool) -> Iterator[_Catcher]:
    catcher = _Catcher(subject.arch, options, with_remarks)
    with (
        fresh_fingerprint(),
        intercepted(subject.arch, catcher),
        patch.object(Artifact, "__call__", Inert.__call__),
    ):
        try:
            yield catcher
        except StoredKernel as error:
            raise CulaError(
                f"{subject.name} loads a kernel that was compiled earlier, from {error}, so its code cannot be "
                "seen. Turn that library's cache off, or move it away."
            ) from None


def _call(subject: Subject, catcher: _Catcher) -> tuple[Any, ...] | None:
    function, called = subject.load(), f"{subject.name.rpartition(':')[2]}()"
    try:
        result = function()
    except (Exception, SystemExit) as error:
        if catcher.attempts:
            raise
        raise LoadError(f"Calling {called} failed: {describe(error)}\n{CONTRACT}") from error
    if isinstance(result, (tuple, list)) and result and callable(result[0]):
        if not isinstance(result[0], Inert | Artifact):
            return tuple(result)
    if not catcher.compiles:
        raise LoadError(
            f"{called} returned {type(result).__name__}, with no function first, and compiled no kernel. {CONTRACT}"
        )
    return None
