"""Run a target's code, and keep what it compiles and what it calls, in order. Nothing is launched."""

import io
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal
from unittest.mock import patch

from cula_core.binary import remarks
from cula_core.binary.artifact import Artifact, compile
from cula_core.binary.failure import describe
from cula_core.dispatch.scope import fresh_fingerprint, record
from cula_core.dsl import compiler
from cula_core.dsl.interception import Attempt, intercepted
from cula_core.dsl.signature import Signature
from cula_core.errors import CompileError, CulaError
from cula_core.jobs.subject import arguments
from cula_core.jobs.subject.arguments import Argument
from cula_core.jobs.subject.load import CONTRACT, LoadError, Subject
from cula_core.jobs.subject.memory import Memory
from cula_core.jobs.subject.stage import staged
from cula_core.jobs.subject.stand_ins import Inert, StoredKernel, grounding_triton, loading_stand_ins
from cula_core.posing.patches import Patches


@dataclass(frozen=True, eq=False)
class Compile:
    """One compile of a target's. `remarks` is empty unless they were asked for.

    The artifact of a function that launches no kernel has an empty cubin.
    """

    artifact: Artifact
    seconds: float
    remarks: list[remarks.Remark]
    signature: Signature
    defaults: list[Argument]


@dataclass(frozen=True)
class Call:
    """A call of a compiled function."""

    function: Compile
    arguments: list[Argument]


@dataclass(frozen=True)
class Other:
    """A launch of a Triton kernel, a compile whose code cannot be seen, or the tensors that the target returns."""

    kind: Literal["triton", "unseen", "result"]
    name: str = ""
    digest: str = ""
    arguments: list[Argument] = field(default_factory=list)


Event = Compile | Call | Other


@dataclass
class _Recorder:
    """Does each intercepted compile, and notes each call."""

    arch: str
    options: str = ""
    with_remarks: bool = False
    memory: Memory = field(default_factory=lambda: Memory(contents=False))
    events: list[Event] = field(default_factory=list)
    attempts: int = 0

    def compile(self, attempt: Attempt, signature: Signature) -> Inert:
        self.attempts += 1
        done = self._checked(attempt)
        defaults = arguments.describe(
            [signature.defaults.get(name) for name in signature.examples], self.memory
        )
        self.events.append(new := Compile(*done, signature, [each for each in defaults if each.is_passed]))
        return Inert(new.artifact.function, partial(self.call, new))

    def call(self, function: Compile, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        passed = function.signature.passed(args, kwargs)
        self.events.append(Call(function, arguments.describe(passed, self.memory)))

    def note(self, kind: Any, name: str = "", digest: str = "", values: Sequence[Any] = ()) -> None:
        self.events.append(Other(kind, name, digest, arguments.describe(values, self.memory)))

    def _checked(self, attempt: Attempt) -> tuple[Artifact, float, list[remarks.Remark]]:
        said: list[remarks.Remark] = []
        if self.with_remarks:
            try:
                with redirect_stderr(io.StringIO()) as log:
                    artifact, seconds = self._timed(attempt, remarks.OPTIONS)
                return artifact, seconds, remarks.parse(log.getvalue())
            except CompileError as error:
                # The checker rejects kernels that compile without it. Any other error recurs in the next compile.
                said = remarks.parse(error.log)
        return *self._timed(attempt, ""), said

    def _timed(self, attempt: Attempt, more: str) -> tuple[Artifact, float]:
        start = time.perf_counter()
        with record() as decisions:
            function, ptx, cubin = attempt(f"{self.options} {more}")
        return Artifact(self.arch, ptx, cubin, tuple(decisions), function), time.perf_counter() - start


def capture(
    subject: Subject, options: str = "", *, with_remarks: bool = False, contents: bool = False
) -> list[Event]:
    """All that `subject` does. A function that it returns is compiled last, and called with its arguments.

    With `contents`, a call's tensors are described by what they hold too.
    """
    compiler.split(options)
    recorder = _Recorder(subject.arch, options, with_remarks, Memory(contents))
    with staged(subject.arch), _recording(subject, recorder):
        if (returned := _call(subject, recorder)) is not None:
            compile(*returned, arch=subject.arch, options=options)
            last = next(each for each in reversed(recorder.events) if isinstance(each, Compile))
            recorder.call(last, (), last.signature.examples)
    return recorder.events


@contextmanager
def returned_by(subject: Subject) -> Iterator[tuple[Any, ...] | None]:
    """The `(jit_function, *compile_arguments)` of `subject`, to compile in this block, or None if it has none."""
    with staged(subject.arch):
        with _recording(subject, recorder := _Recorder(subject.arch)):
            returned = _call(subject, recorder)
        yield returned


@contextmanager
def _recording(subject: Subject, recorder: _Recorder) -> Iterator[None]:
    with (
        fresh_fingerprint(),
        intercepted(subject.arch, recorder.compile, partial(recorder.note, "unseen")),
        patch.object(
            Artifact, "__call__", lambda artifact, *args, **kwargs: artifact.function(*args, **kwargs)
        ),
        loading_stand_ins(),
        recorder.memory.watching_cutedsl(),
        Patches() as patches,
    ):
        patches.once_imported("torch", lambda: patches.enter_context(recorder.memory.watching_torch()))
        for name in ("random", "numpy.random"):
            patches.once_imported(name, partial(_seed, name, patches))
        grounding = partial(grounding_triton, partial(recorder.note, "triton"))
        patches.once_imported("triton", lambda: patches.enter_context(grounding()))
        try:
            yield
        except StoredKernel as error:
            raise CulaError(
                f"{subject.name} loads a kernel that was compiled earlier, from {error}, so its code cannot be "
                "seen. Turn that library's cache off, or move it away."
            ) from None


def _seed(name: str, patches: Patches) -> None:
    """Have the module `random` or `numpy.random` give the same numbers in every run."""
    module = sys.modules[name]
    get, put = ("getstate", "setstate") if name == "random" else ("get_state", "set_state")
    patches.callback(getattr(module, put), getattr(module, get)())
    module.seed(0)


def _call(subject: Subject, recorder: _Recorder) -> tuple[Any, ...] | None:
    function, called = subject.load(), f"{subject.name.rpartition(':')[2]}()"
    try:
        result = function()
    except (Exception, SystemExit) as error:
        if recorder.attempts:
            raise
        raise LoadError(f"Calling {called} failed: {describe(error)}\n{CONTRACT}") from error
    if isinstance(result, (tuple, list)) and result and callable(result[0]):
        if not isinstance(result[0], Inert | Artifact):
            return tuple(result)
    if not any(isinstance(each, Compile) and each.artifact.cubin for each in recorder.events):
        raise LoadError(
            f"{called} returned {type(result).__name__}, with no function first, and compiled no kernel. {CONTRACT}"
        )
    if tensors := list(arguments.tensors_in(result)):
        recorder.note("result", values=tensors)
    return None
