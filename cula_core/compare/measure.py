"""Compile one subject under one policy, and read the figures off the result."""

import hashlib
import io
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stderr

from cula_core.binary import cubin, launches, ptx, remarks, sass, synchronisation
from cula_core.binary.artifact import Artifact, compile
from cula_core.compare.measurement import KernelFigures, Measurement
from cula_core.dispatch.decision import Decision
from cula_core.dispatch.policy import parse
from cula_core.dispatch.scope import current_registry, record
from cula_core.dsl.build import current_build
from cula_core.errors import CompileError
from cula_core.failure import describe
from cula_core.subject.load import Subject


def measure(subject: Subject, policy: str, options: str = "") -> Measurement:
    """Compile `subject` under `policy`. A compile that fails gives a measurement with an `error`.

    It compiles twice. The first compile collects the remarks and pays for all that CuTeDSL does only once;
    the second is the user's own, and gives the figures and the time.
    """
    layer = parse(policy, current_registry(), "the policy")
    named = list(dict.fromkeys([*layer.preferred, *(backend for _, backend in layer.forced)]))
    label, build = policy or "default", str(current_build())
    try:
        with record() as traced:
            said = _rehearse(subject, policy, options)
        start = time.perf_counter()
        artifact = _compile(subject, policy, options)
        seconds = time.perf_counter() - start
    except (Exception, SystemExit) as error:
        return Measurement(label, policy, build, named, error=describe(error), calls=len(traced))
    served: dict[str, dict[str, int]] = {}
    for (op, backend), calls in Counter((d.op, str(d.backend)) for d in artifact.decisions).items():
        served.setdefault(op, {})[backend] = calls
    active = {decision.backend for decision in artifact.decisions}
    statements = ptx.listing(artifact.ptx)
    ptx_opcodes = ptx.listed_opcodes(statements)
    # Launch order is the only one that all builds share.
    dynamic = launches.dynamic_shared(str(artifact.function.ir_module), ptx.entries(artifact.ptx))
    kernels = [kernel for name in dynamic for kernel in artifact.kernels if kernel.name == name]
    listings = sass.by_kernel(sass.disassemble(artifact.cubin))
    listing = "\n".join(listings[kernel.name] for kernel in kernels)
    opcodes = sass.opcodes(listing)
    return Measurement(
        label,
        policy,
        build,
        named,
        calls=len(artifact.decisions),
        served=served,
        idle={name: _why_idle(name, artifact.decisions) for name in named if name not in active},
        registers=artifact.registers,
        stack=max(kernel.stack for kernel in kernels),
        kernels=[_figures(kernel, listings[kernel.name], dynamic[kernel.name]) for kernel in kernels],
        synchronisation=synchronisation.count(ptx_opcodes),
        remarks=said,
        compile_seconds=round(seconds, 3),
        ptx_instructions=ptx_opcodes.total(),
        sass_instructions=opcodes.total(),
        sass_opcodes=dict(opcodes.most_common()),
        sass_digest=hashlib.sha256(b"".join(kernel.code for kernel in kernels)).hexdigest(),
        ptx=statements,
        sass=sass.statements(listing),
    )


def _compile(subject: Subject, policy: str, options: str) -> Artifact:
    return compile(subject.function, *subject.arguments, arch=subject.arch, backend=policy, options=options)


def _rehearse(subject: Subject, policy: str, options: str) -> list[remarks.Remark] | None:
    if current_build().before(remarks.FIRST_RELEASE):
        _compile(subject, policy, options)
        return None
    with redirect_stderr(io.StringIO()) as log:
        try:
            _compile(subject, policy, f"{options} {remarks.OPTIONS}")
        except CompileError as error:
            # The checker rejects kernels that compile without it. Any other error recurs in the next compile.
            return remarks.parse(error.log)
    return remarks.parse(log.getvalue())


def _figures(kernel: cubin.Kernel, listing: str, dynamic: int | None) -> KernelFigures:
    stores, loads = sass.spills(listing)
    return KernelFigures(
        name=kernel.name,
        registers=kernel.registers,
        spill_stores=stores,
        spill_loads=loads,
        stack=kernel.stack,
        shared=None if dynamic is None else kernel.shared + dynamic,
        instructions=sass.opcodes(listing).total(),
    )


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
