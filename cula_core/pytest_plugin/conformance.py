"""The conformance kit as pytest items: one for each case, so that a refusal is a skip and never a pass."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import pytest

from cula_core.dispatch.scope import current_registry
from cula_core.dsl.target import canonical, known_archs
from cula_core.pytest_plugin.acceptance import why_idle
from cula_core.spec import Op, targets
from cula_core.testing import Result, conform
from cula_core.testing.kit import BASELINE


class Check(pytest.Item):
    """An item that calls a function."""

    def __init__(self, *, run: Callable[[], None], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._run = run

    def runtest(self) -> None:
        self._run()

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, pytest.fail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class Conformance(pytest.Collector):
    """The cases of the ops that one backend implements or declares."""

    def __init__(self, *, archs: Sequence[str], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.archs = archs

    def collect(self) -> Iterator[Check]:
        registry = current_registry()
        backend = registry.backends[self.name]
        routes = (registry.routes(op).get(self.name) for op in registry.ops.values())
        implemented = [route.op for route in routes if route and route.implementation.function]
        if implemented or not backend.declared:
            yield Check.from_parent(self, name="serves_something", run=self._serves_something)
        for op in implemented:
            yield from self._cases(op, self.name, "")
        # `asm` emits the spec's own PTX, so its cases test the declaration.
        for op in backend.declared:
            if cases := list(self._cases(op, BASELINE, "declared-")):
                yield from cases
            else:
                yield Check.from_parent(self, name=f"declared-{op.name}", run=partial(self._untested, op))

    def _cases(self, op: Op[...], backend: str, prefix: str) -> Iterator[Check]:
        requests = [op.request(sample) for sample in op.samples]
        emulates = current_registry().backends[backend].emulates
        for arch in self.archs:
            cases = [each for each in requests if emulates or arch in op.form(each).targets]
            for index, request in enumerate(cases):
                run = partial(_judge, backend, op.name, arch, index)
                yield Check.from_parent(self, name=f"{prefix}{request}-{arch}", run=run)

    def _serves_something(self) -> None:
        if reason := why_idle(self.name, self.archs):
            pytest.fail(
                f"{self.name} accepts no case on {', '.join(self.archs)}, so nothing was tested: {reason}"
            )

    def _untested(self, op: Op[...]) -> None:
        pytest.fail(
            f"No sample of {op.name} exists on {', '.join(self.archs)}. Add a target with --cula-arch."
        )


def collectors(session: pytest.Session, backends: Sequence[str], archs: Sequence[str]) -> list[Conformance]:
    """One collector for each backend. Raises for a name that is unknown, or whose plugin did not load."""
    names = [current_registry().backend(name).name for name in backends]
    tested = list(dict.fromkeys(map(canonical, archs))) or [a for a in targets.TESTED if a in known_archs()]
    return [
        Conformance.from_parent(session, name=name, nodeid=f"conformance::{name}", archs=tested)
        for name in names
    ]


def _judge(backend: str, op: str, arch: str, index: int) -> None:
    result = _results(backend, op, arch)[index]
    if result.status == "refused":
        pytest.skip(f"refused: {result.reason}")
    if result.status == "failed":
        pytest.fail(str(result))


@cache
def _results(backend: str, op: str, arch: str) -> list[Result]:
    """An op's samples compile as one module, which is several times quicker."""
    return list(conform([backend], [op], [arch]))
