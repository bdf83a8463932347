"""Run one target under one policy, and read the figures off what it compiled."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cula_core.binary import cubin, dropped, launches, ptx, remarks, sass, synchronisation
from cula_core.binary.artifact import Artifact
from cula_core.binary.failure import describe
from cula_core.dispatch.decision import Decision
from cula_core.dispatch.policy import parse
from cula_core.dispatch.scope import current_registry, record, use
from cula_core.dsl.build import current_build
from cula_core.jobs.compare.measurement import Job, KernelFigures, Measurement
from cula_core.jobs.subject.capture import capture
from cula_core.jobs.subject.load import LoadError, find


class _Kernel(NamedTuple):
    figures: KernelFigures
    code: bytes
    sass: str
    ptx_opcodes: Counter[str]


def measure(job: Job) -> Measurement:
    """A compile that fails gives a measurement with an `error`. A target that does not load raises."""
    subject = find(job.target, job.words, job.arch, job.tree)
    layer = parse(job.policy, current_registry(), "the policy")
    named = list(dict.fromkeys([*layer.preferred, *(backend for _, backend in layer.forced)]))
    heading = job.policy or "default", job.policy, str(current_build()), named
    with_remarks = job.remarks and not current_build().before(remarks.FIRST_RELEASE)
    try:
        with use(job.policy), record() as traced:
            compiles = capture(subject, job.options, with_remarks=with_remarks)
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        return Measurement(*heading, error=describe(error), calls=len(traced))
    decisions = [decision for each in compiles for decision in each.artifact.decisions]
    served: dict[str, dict[str, int]] = {}
    for (op, backend), calls in Counter((d.op, str(d.backend)) for d in decisions).items():
        served.setdefault(op, {})[backend] = calls
    active = {decision.backend for decision in decisions}
    kernels = [kernel for each in compiles for kernel in _kernels(each.artifact)]
    statements = [line for each in compiles for line in ptx.listing(each.artifact.ptx)]
    ptx_opcodes = ptx.listed_opcodes(statements)
    listing = "\n".join(kernel.sass for kernel in kernels)
    opcodes = sass.opcodes(listing)
    lost = (Counter(dropped.find(kernel.ptx_opcodes, sass.opcodes(kernel.sass))) for kernel in kernels)
    return Measurement(
        *heading,
        calls=len(decisions),
        served=served,
        idle={name: _why_idle(name, decisions) for name in named if name not in active},
        registers=max(kernel.figures["registers"] for kernel in kernels),
        stack=max(kernel.figures["stack"] for kernel in kernels),
        kernels=[kernel.figures for kernel in kernels],
        synchronisation=synchronisation.count(ptx_opcodes),
        dropped=dict(sum(lost, Counter[str]())),
        remarks=[remark for each in compiles for remark in each.remarks] if with_remarks else None,
        compile_seconds=round(sum(each.seconds for each in compiles), 3),
        ptx_instructions=ptx_opcodes.total(),
        sass_instructions=opcodes.total(),
        sass_opcodes=dict(opcodes.most_common()),
        sass_digest=hashlib.sha256(b"".join(kernel.code for kernel in kernels)).hexdigest(),
        ptx=statements,
        sass=sass.statements(listing),
    )


def _kernels(artifact: Artifact) -> Iterator[_Kernel]:
    """In launch order, which is the only one that all builds share."""
    entries, data = ptx.read(artifact.ptx).entries, cubin.data(artifact.cubin)
    listings = sass.by_kernel(sass.disassemble(artifact.cubin))
    by_name = {kernel.name: kernel for kernel in artifact.kernels}
    for name, dynamic in launches.dynamic_shared(str(artifact.function.ir_module), list(entries)).items():
        kernel, listing = by_name[name], listings[name]
        stores, loads = sass.spills(listing)
        figures = KernelFigures(
            name=name,
            registers=kernel.registers,
            spill_stores=stores,
            spill_loads=loads,
            stack=kernel.stack,
            shared=None if dynamic is None else kernel.shared + dynamic,
            instructions=sass.opcodes(listing).total(),
            digest=hashlib.sha256(kernel.code + data).hexdigest(),
        )
        yield _Kernel(figures, kernel.code, listing, ptx.opcodes(entries[name].body))


def _why_idle(backend: str, decisions: Sequence[Decision]) -> str:
    """The reason that `backend` gave for the most ops."""
    ops: dict[str, dict[str, None]] = {}
    for decision in decisions:
        for candidate in decision.candidates:
            if candidate.backend == backend:
                ops.setdefault(candidate.reason, {})[decision.op] = None
    if not ops:
        return "the target calls no op"
    reason = max(ops, key=lambda reason: len(ops[reason]))
    return reason if len(ops) == 1 else f"{reason} (for {', '.join(ops[reason])}; the rest for other reasons)"
