"""Hold the specs' target sets against the assembler."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from cula_core.binary import probe
from cula_core.binary.artifact import compile
from cula_core.binary.child import Fork
from cula_core.dispatch.backend import API, Backend
from cula_core.dispatch.scope import current_registry, registered
from cula_core.dsl.build import current_build
from cula_core.errors import CompileError
from cula_core.testing.kit import BASELINE, DEADLINE_SECONDS


def target_faults(ops: Iterable[str], archs: Iterable[str], *, every_sample: bool = True) -> Iterator[str]:
    """Where a form's targets and the assembler disagree. Without `every_sample`, one form stands for each set."""
    registry, archs = current_registry(), list(archs)
    unchecked = Backend("unchecked", priority=0, api=API, emulates=True)
    unchecked.general = registry.backends[BASELINE].general
    with registered(unchecked), closing(Fork(limit=DEADLINE_SECONDS)) as child:
        for op in map(registry.op, ops):
            forms = {index: op.form(op.request(sample)) for index, sample in enumerate(op.samples)}
            forms = {index: form for index, form in forms.items() if form.isa <= current_build().isa}
            if not every_sample:
                forms = {index: forms[index] for index in {f.targets: i for i, f in forms.items()}.values()}
            for arch in archs:
                listed = [index for index, form in forms.items() if arch in form.targets]
                together: bool = bool(listed) and child.call(_assembles, op.name, listed, arch)
                for index, form in forms.items():
                    if together and index in listed:
                        continue
                    if (assembles := child.call(_assembles, op.name, [index], arch)) != (index in listed):
                        verdict = (
                            "is not listed, but assembles"
                            if assembles
                            else "is listed, but does not assemble"
                        )
                        yield f"{op.name}: {arch} {verdict} {form.instruction}"


def _assembles(name: str, samples: list[int], arch: str) -> bool:
    op = current_registry().op(name)
    probes = [probe.Probe(op.request(op.samples[index]), probe.once) for index in samples]
    try:
        compile(*probe.launcher(probes), arch=arch, backend=f"{name}=unchecked")
    except CompileError:
        return False
    return True
