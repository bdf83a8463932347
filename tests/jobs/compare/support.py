"""What the tests of `compare` and `check` share."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from cula_core.binary import remarks
from cula_core.dsl.build import current_build
from cula_core.jobs.compare import worker

TARGETS = Path(__file__).with_name("targets.py")

needs_remarks = pytest.mark.skipif(
    current_build().before(remarks.FIRST_RELEASE), reason="this compiler makes no remarks"
)


@pytest.fixture
def in_process(request, monkeypatch):
    """Compile in this process, which is quick and has the test's own backends. False keeps the child."""

    @contextmanager
    def here(build, extra=()):
        yield SimpleNamespace(call=lambda function, *args: function(*args), close=lambda: None)

    if getattr(request, "param", True):
        monkeypatch.setattr(worker, "on", here)


def line_of(text):
    (number,) = (n for n, line in enumerate(TARGETS.read_text().splitlines(), 1) if text in line)
    return number
