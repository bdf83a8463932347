"""Gather what `cula doctor` reports. CuTeDSL and the plugins load in a child process, which they may kill."""

import os
import platform
import sys
from contextlib import closing
from tempfile import TemporaryFile

import importlib_metadata

from cula_core.binary import sass
from cula_core.binary.child import Child, CrashError
from cula_core.dsl import installation
from cula_core.dsl.installation import Finding
from cula_core.errors import CulaError
from cula_core.jobs.doctor.health import Health
from cula_core.jobs.doctor.survey import survey

SETTINGS = ("CULA_BACKEND", "CULA_LOG", "CULA_ALLOW_UNTESTED", "CUTE_DSL_ARCH")
TIME_LIMIT = 300


def examine() -> Health:
    """Check everything, without importing CuTeDSL into this process."""
    health = _survey_in_child()
    health.cula_core, health.python = importlib_metadata.version("cula-core"), platform.python_version()
    health.settings = {name: os.environ[name] for name in SETTINGS if os.environ.get(name)}
    wheels = installation.wheels(sys.path)
    health.wheels = {wheel.name: wheel.version for wheel in wheels}
    problems, notes = installation.check(wheels)
    health.problems[:0] = problems
    health.notes += notes
    health.nvdisasm = sass.nvdisasm()
    if health.nvdisasm is None:
        health.problems.append(
            Finding("nvdisasm is missing, and `cula compare` needs it.", "Install it:", sass.repair())
        )
    return health


def _survey_in_child() -> Health:
    """The child sends its findings before each step, with the problem to report should it die there."""
    health = Health()
    step: Finding | None = Finding("Importing cula-core", "Reinstall cula-core.")
    with TemporaryFile("w+", errors="replace") as log:
        try:
            with closing(Child(limit=TIME_LIMIT, output=log.fileno())) as child:
                for answer in child.stream(survey):
                    health, step = answer
        except CrashError as error:
            log.seek(0)
            last_words = log.read().strip().rpartition("\n")[2][:300]
            fate = f"kills the process ({'; '.join(filter(None, [error.cause, last_words]))})"
            fate = fate if error.cause else f"did not finish in {TIME_LIMIT} s"
        except CulaError as error:
            fate = f"fails ({error})"
    if step is not None:
        health.problems.append(Finding(f"{step.what} {fate}.", step.advice, step.command))
    return health
