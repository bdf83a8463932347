"""Run one target under one policy, and read the figures off what it compiled."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

from cula_core.binary import dropped, ptx, remarks, sass, synchronisation
from cula_core.binary.failure import describe
from cula_core.dispatch.decision import Decision
from cula_core.dispatch.policy import parse
from cula_core.dispatch.scope import current_registry, record, use
from cula_core.dsl.build import current_build
from cula_core.jobs.compare.compiled import Compiled
from cula_core.jobs.compare.measurement import Job, Measurement
from cula_core.jobs.compare.steps import steps
from cula_core.jobs.subject.capture import Call, Compile, capture
from cula_core.jobs.subject.load import LoadError, find


def measure(job: Job) -> Measurement:
    """A compile that fails gives a measurement with an `error`. A target that does not load raises."""
    subject = find(job.target, job.words, job.arch, job.tree)
    layer = parse(job.policy, current_registry(), "the policy")
    named = list(dict.fromkeys([*layer.preferred, *(backend for _, backend in layer.forced)]))
    heading = job.policy or "default", job.policy, str(current_build()), named
    with_remarks = job.remarks and not current_build().before(remarks.FIRST_RELEASE)
    try:
        with use(job.policy), record() as traced:
            events = capture(subject, job.options, with_remarks=with_remarks, contents=job.contents)
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        return Measurement(*heading, error=describe(error), calls=len(traced))
    calls = [each for each in events if isinstance(each, Call)]
    compiled = {
        each: Compiled(each, [call.arguments for call in calls if call.function is each])
        for each in events
        if isinstance(each, Compile)
    }
    distinct, first_kernel = _distinct(compiled.values())
    compiles = [each.compile for each in distinct]
    decisions = [decision for each in compiles for decision in each.artifact.decisions]
    served: dict[str, dict[str, int]] = {}
    for (op, backend), count in Counter((d.op, str(d.backend)) for d in decisions).items():
        served.setdefault(op, {})[backend] = count
    active = {decision.backend for decision in decisions}
    kernels = [kernel for each in distinct for kernel in each.kernels]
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
        steps=steps(events, compiled, first_kernel),
    )


def _distinct(compiled: Iterable[Compiled]) -> tuple[list[Compiled], dict[Compile, int]]:
    """The compiles whose kernels are new, and for every compile the place of its first kernel among theirs.

    A jit function is compiled at each call, so the same kernels can come again.
    """
    distinct: list[Compiled] = []
    starts: dict[object, int] = {}
    first_kernel = {}
    for each in compiled:
        identity = each.artifact.cubin, repr([kernel.figures for kernel in each.kernels])
        if identity not in starts and each.kernels:
            starts[identity] = sum(len(earlier.kernels) for earlier in distinct)
            distinct.append(each)
        first_kernel[each.compile] = starts.get(identity, 0)
    return distinct, first_kernel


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
