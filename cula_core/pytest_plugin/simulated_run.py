"""The hooks of a run on the simulator: each test's own settings, and a failure for each hazard that it hid."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import pytest

from cula_core.errors import CulaError, NotModelledError
from cula_core.posing.patches import Patches
from cula_core.simulator import ledger
from cula_core.simulator.session import new_device, running_on

_ADVICE = (
    "A launch met this on the simulator, and the error was caught or was in another thread or process. "
    "If it is expected, use `pytest.raises(HazardError)`, or pass the error to `cula_core.simulator.dismiss`."
)


class SimulatedRun:
    def __init__(self, config: pytest.Config, settings: dict[str, Any]) -> None:
        patches, self._settings = Patches(), settings
        config.add_cleanup(patches.close)
        self._ledger = patches.enter_context(ledger.opened())
        patches.enter_context(running_on(new_device(**settings)))
        patches.wrap(pytest, "raises", _dismissing)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if (marker := item.get_closest_marker("cula_simulate")) is None:
            return (yield)
        own = dict(zip(["arch"], marker.args, strict=False)) | dict(marker.kwargs)
        with running_on(new_device(**self._settings | own)):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # so that it has the last word, after xfail
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: "pytest.CallInfo[None]"
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo:
            ledger.dismiss(call.excinfo.value)  # the report shows it
        faults = self._ledger.faults()
        for fault in faults:
            ledger.dismiss(fault.error)
        if report.skipped:
            faults = [each for each in faults if not isinstance(each.error, NotModelledError)]
        if text := "\n\n".join(dict.fromkeys(each.told_for(item.path) for each in faults)):
            if report.failed:
                report.sections.append(("Also met on the simulator", text))
            else:
                report.outcome, report.longrepr = "failed", f"{text}\n\n{_ADVICE}"
                vars(report).pop("wasxfail", None)
        return report

    @pytest.hookimpl(trylast=True)  # after the last fixtures have ended
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._ledger.faults() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for fault in self._ledger.faults():
            terminalreporter.section("Met on the simulator, outside any test", red=True)
            terminalreporter.line(str(fault.error))


def _dismissing(raises: Callable[..., Any]) -> Callable[..., Any]:
    """`pytest.raises` of one of our errors says that it is expected. That of any `Exception` does not."""

    @wraps(raises)
    def dismissing(*args: Any, **kwargs: Any) -> Any:
        result = raises(*args, **kwargs)
        expected = args[0] if args else kwargs.get("expected_exception")
        kinds = expected if isinstance(expected, tuple) else (expected,)
        if not (
            ours := tuple(each for each in kinds if isinstance(each, type) and issubclass(each, CulaError))
        ):
            return result
        if isinstance(result, pytest.ExceptionInfo):  # it was given a function to call
            _dismiss(result.value, ours)
            return result
        return _then_dismissing(result, ours)

    return dismissing


@contextmanager
def _then_dismissing(raising: Any, expected: tuple[type, ...]) -> Iterator[Any]:
    __tracebackhide__ = True
    with raising as caught:
        yield caught
    _dismiss(caught.value, expected)


def _dismiss(error: BaseException, expected: tuple[type, ...]) -> None:
    if isinstance(error, expected):
        ledger.dismiss(error)
