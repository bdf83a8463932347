"""One run of a user's test under one backend, and the proof that the backend took part."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import pytest

from cula_core.dispatch.decision import Decision
from cula_core.dispatch.registry import Registry
from cula_core.dispatch.resolver import PREDICATE_RAISED
from cula_core.dispatch.scope import current_registry, fresh_fingerprint, record, use
from cula_core.errors import CulaError
from cula_core.pytest_plugin.acceptance import why_idle
from cula_core.spec import targets

_USAGE = (
    'Write @pytest.mark.cula_backends("asm", "cute", ops=["ex2"]); the names and `ops` are both optional.'
)


def parameters(marker: pytest.Mark | None) -> list[Any]:
    """The backends that the marker names, or else all that are installed."""
    if marker and (marker.kwargs.keys() - {"ops"} or not all(isinstance(name, str) for name in marker.args)):
        pytest.fail(_USAGE, pytrace=False)
    if marker and marker.args:
        return [name.strip().lower() for name in marker.args]
    return _installed(current_registry())


@cache
def _installed(registry: Registry) -> list[Any]:
    """A backend that is not meant for this build is skipped. One that is broken is not."""
    found: list[Any] = []
    for name in registry.backends:
        reason = why_idle(name, targets.ordered(targets.ALL))
        if reason is None or reason.startswith(PREDICATE_RAISED):
            found.append(name)
        else:
            found.append(
                pytest.param(name, marks=pytest.mark.skip(reason=f"{name} serves nothing here: {reason}"))
            )
    return [*found, *registry.unloaded]


class Trial:
    """Prefers `backend`, forces the marker's ops to it, and records what is traced."""

    def __init__(self, backend: str, marker: pytest.Mark | None) -> None:
        self.backend = backend
        ops = marker.kwargs.get("ops", ()) if marker else ()
        self.ops = [ops] if isinstance(ops, str) else list(ops)
        self.decisions: list[Decision] = []

    @contextmanager
    def in_force(self) -> Iterator[None]:
        registry, problem = current_registry(), None
        try:
            registry.backend(self.backend)
            self.ops = [registry.op(name).name for name in self.ops]
        except CulaError as error:
            problem = str(error)
        if problem:
            pytest.fail(problem, pytrace=False)
        with ExitStack() as stack:
            # A kernel that an earlier test or process left in a cache would run without being traced.
            stack.enter_context(fresh_fingerprint())
            stack.enter_context(use(",".join([self.backend, *(f"{op}={self.backend}" for op in self.ops)])))
            self.decisions = stack.enter_context(record())
            yield

    def judge(self, benchmark: Any) -> None:
        """Fail unless the backend ran. `benchmark` is the test's pytest-benchmark fixture, if it has one."""
        served = Counter(each.op for each in self.decisions if each.backend == self.backend)
        problem = self._problem(served)
        if hasattr(benchmark, "extra_info"):
            benchmark.extra_info.update(cula_backend=self.backend, cula_served=dict(served))
            if problem:
                benchmark.has_error = True  # keeps another backend's time from being saved under this name
        if problem:
            pytest.fail(f"The backend {self.backend!r} did not run: {problem}", pytrace=False)

    def _problem(self, served: Counter[str]) -> str | None:
        if not self.decisions:
            return (
                "no op was traced during the test. If the kernel came from a cache, put cula_core.fingerprint() "
                "in its key. If a fixture compiles it, make that fixture take `cula_backend`."
            )
        if missing := [op for op in self.ops if op not in served]:
            return f"it served no call of {', '.join(missing)}."
        if served:
            return None
        answers = dict.fromkeys(
            f"\n  {decision.call} on {decision.arch} went to {decision.backend}; {self.backend}: {each.reason}"
            for decision in self.decisions
            for each in decision.candidates
            if each.backend == self.backend
        )
        return f"it served none of the calls that were traced.{''.join(answers)}"
