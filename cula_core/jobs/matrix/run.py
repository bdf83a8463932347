"""Run the conformance kit, or a command, on one build."""

import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from tempfile import TemporaryFile
from typing import Any, Literal

from cula_core.binary import child
from cula_core.errors import BuildError, CulaError
from cula_core.jobs.matrix.builds import BuildName
from cula_core.jobs.matrix.environment import environment
from cula_core.jobs.matrix.report import Cell, Report


@dataclass(frozen=True)
class Selection:
    """Which cases to run."""

    ops: list[str]
    backends: list[str]
    archs: list[str]
    coverage: Literal["all", "forms", "ops"]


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
        with (
            environment(build, extra) as env,
            TemporaryFile("w+", errors="replace") as log,
            closing(child.Child(env.python, env.variables, output=log.fileno())) as worker,
        ):
            try:
                families, problems = worker.call(_survey, selection)
                op = None
                for result in worker.stream(_results, selection, list(families)):
                    if result["op"] != op:
                        on_op(op := result["op"])
                    key = arch, name, backend = result["arch"], result["op"], result["backend"]
                    cells.setdefault(key, Cell(str(build), arch, families[name], name, backend)).add(result)
            except child.CrashError as error:
                log.seek(0)
                problems.append(f"the kit ended early ({error.cause or error}): {log.read().strip()[-600:]}")
    except CulaError as error:
        problems.append(str(error))
    return Report(list(cells.values()), {str(build): problems})


def _survey(selection: Selection) -> tuple[dict[str, str], list[str]]:
    """The family of each chosen op that this build has, and the backends that did not load. Runs in the child."""
    from cula_core.dispatch.scope import current_registry

    registry = current_registry()
    families = {name: registry.ops[name].family for name in selection.ops if name in registry.ops}
    return families, list(map(str, registry.failures))


def _results(selection: Selection, ops: list[str]) -> Iterator[dict[str, Any]]:
    """Runs in the child."""
    from cula_core.dsl.target import known_archs
    from cula_core.testing import conform

    archs = [arch for arch in selection.archs if arch in known_archs()]
    if archs and ops:
        yield from map(asdict, conform(selection.backends, ops, archs, coverage=selection.coverage))


def run_command(build: BuildName, command: Sequence[str], extra: Sequence[str]) -> Outcome:
    """Run `command`, with no shell, in the environment of `build`. `CULA_BUILD` names the build."""
    try:
        with environment(build, extra) as env:
            variables = {**env.variables, "CULA_BUILD": str(build)}
            done = child.run(command, env=variables, stderr=subprocess.STDOUT)
    except BuildError as error:
        return Outcome(str(build), None, str(error))
    except OSError as error:
        return Outcome(
            str(build), None, f"Cannot run {command[0]!r}: {error.strerror}. `--with` installs packages."
        )
    return Outcome(str(build), done.returncode, done.stdout)
