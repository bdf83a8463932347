"""Measure one target under each policy on each build. A failure costs only the columns that it touches."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from cula_core.binary.child import Child, CrashError
from cula_core.errors import CulaError
from cula_core.jobs.compare import tasks, values, worker
from cula_core.jobs.compare.measurement import Job, Measurement
from cula_core.jobs.matrix.builds import BuildName


@dataclass
class Columns:
    """The measurements of one target. `target` and `arch` are as the first build to load it spells them."""

    target: str = ""
    arch: str | None = None
    guessed: bool = False
    measurements: list[Measurement] = field(default_factory=list)
    outcomes: list[tuple[str, values.Outcome]] = field(default_factory=list)
    """With `run`, those of the measurements that compiled, by label."""


def collect(
    job: Job,
    policies: Sequence[str] | None,
    builds: Sequence[BuildName | None],
    extra: Sequence[str] = (),
    *,
    run: bool = False,
) -> Columns:
    """`policies` is None for each backend in turn. This raises if the target loads on no build."""
    columns = Columns(arch=job.arch)
    errors: list[CulaError] = []
    for build in builds:
        name = str(build or worker.INSTALLED)
        outcomes: dict[str, values.Outcome] = {}
        try:
            with worker.on(build, extra) as child:
                name = child.call(tasks.build)
                spelt = child.call(tasks.policies, policies)
                columns.target, columns.arch, guessed = child.call(
                    tasks.identify, job.target, job.words, columns.arch
                )
                columns.guessed |= guessed
                results = [
                    measure(child, name, replace(job, arch=columns.arch, policy=each)) for each in spelt
                ]
                for m in (m for m in results if run and not m.error):
                    outcomes[m.policy] = _outcome(child, replace(job, arch=columns.arch, policy=m.policy))
        except CulaError as error:
            errors.append(error)
            results = [Measurement("", "", name, error=str(error))]
        if len(builds) > 1:
            title = f"{name} ({worker.INSTALLED})" if build is None and name != worker.INSTALLED else name
            results = [replace(m, label=f"{title} {m.label}" if len(results) > 1 else title) for m in results]
        columns.measurements += results
        columns.outcomes += [(m.label, outcomes[m.policy]) for m in results if m.policy in outcomes]
    if len(errors) == len(builds):
        raise errors[0]
    return columns


def measure(
    child: Child, build: str, job: Job, task: Callable[[Job], Measurement] = tasks.measure
) -> Measurement:
    """Do `job` in `child`, whose death is the measurement's `error`.

    The next job gets a new process, in which no library remembers a kernel and no compile is warm.
    """
    with closing(child):
        try:
            return child.call(task, job)
        except CrashError as error:
            return Measurement(job.policy or "default", job.policy, build, error=str(error), crashed=True)


def _outcome(child: Child, job: Job) -> values.Outcome:
    """Run `job` in `child`, whose death is the outcome's `error`."""
    with closing(child):
        try:
            return child.call(_run, job)
        except CrashError as error:
            return values.Outcome(error=str(error))


def _run(job: Job) -> values.Outcome:
    from cula_core.jobs.compare.run import run

    return run(job)
