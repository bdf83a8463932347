"""Measure one target under each policy on each build. A failure costs only the columns that it touches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cula_core.child import Child, CrashError
from cula_core.compare import tasks, worker
from cula_core.compare.measurement import Measurement
from cula_core.errors import CulaError
from cula_core.matrix.builds import BuildName


@dataclass
class Columns:
    """The measurements of one target. `target` and `arch` are as the first build to load it spells them."""

    target: str = ""
    arch: str | None = None
    measurements: list[Measurement] = field(default_factory=list)


def collect(
    target: str,
    words: tuple[str, ...],
    arch: str | None,
    policies: Sequence[str] | None,
    builds: Sequence[BuildName | None],
    options: str = "",
    extra: Sequence[str] = (),
) -> Columns:
    """`policies` is None for each backend in turn. This raises if the target loads on no build."""
    columns = Columns(arch=arch)
    errors: list[CulaError] = []
    for build in builds:
        name = str(build or worker.INSTALLED)
        try:
            with worker.on(build, extra) as child:
                name = child.call(tasks.build)
                spelt = child.call(tasks.policies, policies)
                asked = target, words, columns.arch
                columns.target, columns.arch = child.call(tasks.identify, *asked)
                results = [measure(child, name, *asked, policy, options) for policy in spelt]
        except CulaError as error:
            errors.append(error)
            results = [Measurement("", "", name, error=str(error))]
        if len(builds) > 1:
            title = f"{name} ({worker.INSTALLED})" if build is None and name != worker.INSTALLED else name
            results = [replace(m, label=f"{title} {m.label}" if len(results) > 1 else title) for m in results]
        columns.measurements += results
    if len(errors) == len(builds):
        raise errors[0]
    return columns


def measure(
    child: Child,
    build: str,
    target: str,
    words: tuple[str, ...],
    arch: str | None,
    policy: str,
    options: str,
) -> Measurement:
    """One compile in `child`, whose death is the measurement's `error`."""
    try:
        return child.call(tasks.measure, target, words, arch, policy, options)
    except CrashError as error:
        return Measurement(policy or "default", policy, build, error=str(error), crashed=True)
