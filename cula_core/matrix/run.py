"""Run the conformance kit, or a command, on one build."""

import json
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from tempfile import TemporaryFile

from cula_core.errors import BuildError
from cula_core.matrix.builds import BuildName
from cula_core.matrix.environment import environment
from cula_core.matrix.report import Cell, Report


@dataclass(frozen=True)
class Selection:
    """Which cases to run."""

    ops: list[str]
    backends: list[str]
    archs: list[str]
    coverage: str


@dataclass(frozen=True)
class Outcome:
    """How a command ended on one build. `status` is None if it could not start."""

    build: str
    status: int | None
    output: str


def run_kit(
    build: BuildName, selection: Selection, extra: Sequence[str], on_op: Callable[[str], None]
) -> Report:
    """The kit's results on `build`. `on_op` hears of each op as its results start to arrive."""
    cells: dict[tuple[str, str, str], Cell] = {}
    problems: list[str] = []
    try:
        with environment(build, extra) as env, TemporaryFile("w+") as errors:
            command = [env.python, "-m", "cula_core.matrix.worker"]
            pipe = subprocess.PIPE
            with subprocess.Popen(
                command, env=env.variables, stdin=pipe, stdout=pipe, stderr=errors, text=True
            ) as worker:
                assert worker.stdin is not None and worker.stdout is not None  # noqa: PT018
                with worker.stdin:
                    json.dump(asdict(selection), worker.stdin)
                header = json.loads(worker.stdout.readline() or '{"problems": []}')
                problems += header["problems"]
                op = None
                for result in map(json.loads, worker.stdout):
                    if result["op"] != op:
                        on_op(op := result["op"])
                    key = arch, name, backend = result["arch"], result["op"], result["backend"]
                    cells.setdefault(
                        key, Cell(str(build), arch, header["families"][name], name, backend)
                    ).add(result)
            if worker.returncode:
                errors.seek(0)
                problems.append(
                    f"the kit ended with status {worker.returncode}: {errors.read().strip()[-600:]}"
                )
    except BuildError as error:
        problems.append(str(error))
    return Report(list(cells.values()), {str(build): problems})


def run_command(build: BuildName, command: Sequence[str], extra: Sequence[str]) -> Outcome:
    """Run `command`, with no shell, in the environment of `build`. `CULA_BUILD` names the build."""
    try:
        with environment(build, extra) as env:
            done = subprocess.run(
                command,
                env={**env.variables, "CULA_BUILD": str(build)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
    except BuildError as error:
        return Outcome(str(build), None, str(error))
    except OSError as error:
        return Outcome(
            str(build), None, f"Cannot run {command[0]!r}: {error.strerror}. `--with` installs packages."
        )
    return Outcome(str(build), done.returncode, done.stdout)
