"""Run conformance cases. A case is one sample of one op, on one target, under one backend."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

from cula_core.binary import probe
from cula_core.binary.artifact import compile
from cula_core.binary.child import Child, CrashError, Fork
from cula_core.binary.ptx import kernel_bodies
from cula_core.dispatch import resolver
from cula_core.dispatch.decision import Decision
from cula_core.dispatch.route import REHEARSAL_FAILED
from cula_core.dispatch.scope import current_regime, current_registry, use
from cula_core.dsl.target import canonical, known_archs
from cula_core.spec import Op, targets
from cula_core.testing import checks

# The backend that the others are measured against.
BASELINE = "asm"
# A compile that takes longer has hung.
DEADLINE_SECONDS = 120


@dataclass(frozen=True)
class Result:
    """The outcome of one case. `reason` says why it was refused or how it failed."""

    op: str
    call: str
    arch: str
    backend: str
    status: Literal["passed", "refused", "failed"]
    reason: str = ""
    registers: int | None = None
    instructions: int | None = None
    sass: str | None = None
    same_sass: bool | None = None

    def __str__(self) -> str:
        return f"{self.backend}: {self.call} on {self.arch} {self.status}{self.reason and ': '}{self.reason}"


def conform(
    backends: Iterable[str] | None = None,
    ops: Iterable[str] | None = None,
    archs: Iterable[str] | None = None,
    *,
    coverage: Literal["all", "forms", "ops"] = "all",
) -> Iterator[Result]:
    """Run the cases of `ops` under `backends`, by default every one of each, and yield their results.

    With coverage `all`, each sample runs on each of `archs` that has it. With `forms` it runs on one of them,
    and with `ops` only each op's first sample runs. If a backend emulates, every target counts as having all.
    """
    registry = current_registry()
    names = [registry.backend(name.strip().lower()).name for name in backends or registry.backends]
    chosen = [registry.op(name) for name in ops or registry.ops]
    tested = [canonical(arch) for arch in archs or (a for a in targets.TESTED if a in known_archs())]
    emulated = any(registry.backends[name].emulates for name in names)
    with closing(Fork(limit=DEADLINE_SECONDS)) as child:
        for op in chosen:
            for arch, samples in _schedule(op, tested, coverage, emulated).items():
                yield from _run(child, op, samples, arch, names)


def _schedule(op: Op[...], archs: list[str], coverage: str, emulated: bool) -> dict[str, list[int]]:
    """The samples to run on each target. Where one target will do, it is the one that has the most samples."""
    forms = [op.form(op.request(sample)) for sample in op.samples[: 1 if coverage == "ops" else None]]
    having = {arch: [i for i, form in enumerate(forms) if emulated or arch in form.targets] for arch in archs}
    if coverage != "all":
        done: set[int] = set()
        for arch in sorted(having, key=lambda arch: -len(having[arch])):
            having[arch] = [i for i in having[arch] if i not in done]
            done.update(having[arch])
    return {arch: samples for arch, samples in having.items() if samples}


def _run(child: Child, op: Op[...], samples: list[int], arch: str, backends: list[str]) -> Iterator[Result]:
    baseline = _results(child, op, samples, arch, BASELINE)
    for backend in backends:
        results = baseline if backend == BASELINE else _results(child, op, samples, arch, backend)
        for index, result, reference in zip(samples, results, baseline, strict=True):
            yield _compared(
                result, reference, _outranks_baseline(_decision(op, index, arch, backend), backend)
            )


def _decision(op: Op[...], sample: int, arch: str, backend: str) -> Decision:
    with use(f"{op.name}={backend}"):
        return resolver.resolve(op.request(op.samples[sample]), arch, current_regime()).decision


def _outranks_baseline(decision: Decision, backend: str) -> bool:
    priorities = {each.backend: each.priority for each in decision.candidates}
    return priorities[backend] > priorities[BASELINE] and not current_registry().backends[backend].emulates


def _results(child: Child, op: Op[...], samples: list[int], arch: str, backend: str) -> list[Result]:
    results = {}
    for index in samples:
        decision = _decision(op, index, arch, backend)
        if decision.backend is None:
            reason = next(each.reason for each in decision.candidates if each.backend == backend)
            faulty = reason.startswith((resolver.PREDICATE_RAISED, REHEARSAL_FAILED))
            status: Literal["failed", "refused"] = "failed" if faulty else "refused"
            results[index] = Result(op.name, decision.call, arch, backend, status, reason)
    accepted = [index for index in samples if index not in results]
    results.update(zip(accepted, _isolated(child, op, accepted, arch, backend), strict=True))
    return [results[index] for index in samples]


def _isolated(child: Child, op: Op[...], samples: list[int], arch: str, backend: str) -> list[Result]:
    """Compile `samples` as one module, which is several times quicker, or one by one if that fails."""
    if not samples:
        return []
    try:
        outcome = child.call(_compile_and_check, op.name, samples, arch, backend)
    except CrashError:
        outcome = "the compiler aborted or hung"
    if not isinstance(outcome, str):
        return outcome
    if len(samples) == 1:
        return [Result(op.name, str(op.request(op.samples[samples[0]])), arch, backend, "failed", outcome)]
    return [result for index in samples for result in _isolated(child, op, [index], arch, backend)]


def _compile_and_check(name: str, samples: Sequence[int], arch: str, backend: str) -> list[Result] | str:
    """The results, or why the module did not compile. Runs in the child."""
    registry = current_registry()
    op = registry.op(name)
    requests = [op.request(op.samples[index]) for index in samples]
    cases = [checks.probes(request) for request in requests]
    try:
        artifact = compile(
            *probe.launcher([each for case in cases for each in case]), arch=arch, backend=f"{name}={backend}"
        )
    except Exception as error:
        return f"it does not compile: {type(error).__name__}: {' '.join(str(error).split())[:600]}"
    if (served := {each.backend for each in artifact.decisions if each.op == name}) != {backend}:
        return f"it was served by {served}"
    kernels = iter(sorted(artifact.kernels, key=lambda kernel: int(kernel.name.rpartition("_")[2])))
    bodies = kernel_bodies(artifact.ptx)
    results = []
    for request, case in zip(requests, cases, strict=True):
        own = [next(kernels) for _ in case]
        # An emulation holds other instructions by design: only running it can show that it is right.
        emulates = registry.backends[backend].emulates
        faults = [] if emulates else list(checks.faults(request, [bodies[kernel.name] for kernel in own]))
        outcome = Result(
            name, str(request), arch, backend, "failed" if faults else "passed", "; ".join(faults)
        )
        digest = hashlib.sha256(own[0].code).hexdigest()[:16]
        results.append(
            replace(outcome, registers=own[0].registers, instructions=own[0].instructions, sass=digest)
        )
    return results


def _compared(result: Result, baseline: Result, is_default: bool) -> Result:
    """A backend that is chosen ahead of the baseline may not cost more than it."""
    if result.status != "passed" or baseline.status != "passed":
        return result
    result = replace(result, same_sass=result.sass == baseline.sass)
    for cost in ("instructions", "registers"):
        ours, theirs = getattr(result, cost), getattr(baseline, cost)
        if is_default and ours > theirs:
            return replace(result, status="failed", reason=f"it takes {ours} {cost}, and {BASELINE} {theirs}")
    return result
