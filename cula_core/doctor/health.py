"""What `cula doctor` reports. CuTeDSL and the plugins load in a child process, which they may kill."""

import os
import pickle
import platform
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import importlib_metadata

from cula_core.binary import sass
from cula_core.dsl import installation
from cula_core.dsl.installation import Finding

SETTINGS = ("CULA_BACKEND", "CULA_LOG", "CULA_ALLOW_UNTESTED", "CUTE_DSL_ARCH")
TIME_LIMIT = 300

# The child searches for modules exactly where this process does.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from cula_core.doctor.survey import main; main(sys.argv[1])"


@dataclass(frozen=True)
class BackendState:
    """A backend that loaded. It accepts some form of `ops` ops on this build, or `reason` says why not."""

    name: str
    priority: int
    distribution: str
    usable: bool
    ops: int
    reason: str | None


@dataclass
class Health:
    """The state of this environment. What could not be found out is None."""

    cula_core: str = ""
    python: str = ""
    version: str | None = None
    flavour: str | None = None
    cuda: str | None = None
    wheels: dict[str, str] = field(default_factory=dict)
    arch: str | None = None
    arch_source: str | None = None
    gpu: bool | None = None
    nvdisasm: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    backends: list[BackendState] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)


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
            Finding("nvdisasm is missing, and `cula compare` needs it.", "Install it:", sass.INSTALL)
        )
    return health


def _survey_in_child() -> Health:
    """The child saves its findings before each step, with the problem to report should it die there."""
    with TemporaryDirectory(prefix="cula-") as directory:
        file = Path(directory, "health")
        file.write_bytes(pickle.dumps((Health(), Finding("Importing cula-core", "Reinstall cula-core."))))
        command = [sys.executable, "-c", _CHILD, str(file), *sys.path]
        try:
            child = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=TIME_LIMIT, check=False
            )
        except subprocess.TimeoutExpired:
            fate = f"did not finish in {TIME_LIMIT} s"
        else:
            status = child.returncode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            last_words = child.stderr.strip().rpartition("\n")[2][:300]
            fate = f"kills the process ({'; '.join(filter(None, [cause, last_words]))})"
        saved: tuple[Health, Finding | None] = pickle.loads(file.read_bytes())
    health, step = saved
    if step is not None:
        health.problems.append(Finding(f"{step.what} {fate}.", step.advice, step.command))
    return health
