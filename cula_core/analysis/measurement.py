"""Compile one subject under one policy, and keep the result as plain data."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cula_core.analysis import ptx, sass
from cula_core.analysis.failure import describe
from cula_core.dispatch.decision import Decision

if TYPE_CHECKING:
    from cula_core.analysis.subject import Subject


@dataclass(frozen=True)
class Measurement:
    """One compile. Every field is JSON, so `Measurement(**json.loads(...))` works, and needs no CuTeDSL.

    `named` holds the backends that the policy prefers or forces, and `idle` those that served nothing,
    with the reason. `served` counts the traced calls by op and backend. `registers` and `stack` are those of
    the kernel that uses most. After an `error` there is only `calls`, the number of ops traced until then.
    """

    label: str
    policy: str
    named: list[str] = field(default_factory=list)
    error: str | None = None
    calls: int = 0
    served: dict[str, dict[str, int]] = field(default_factory=dict)
    idle: dict[str, str] = field(default_factory=dict)
    registers: int | None = None
    stack: int | None = None
    ptx_instructions: int | None = None
    sass_instructions: int | None = None
    sass_opcodes: dict[str, int] = field(default_factory=dict)
    sass_digest: str | None = None
    ptx: list[str] = field(default_factory=list)


def measure(subject: "Subject", policy: str, options: str = "") -> Measurement:
    """Compile `subject` under `policy`. A compile that fails gives a measurement with an `error`."""
    from cula_core.analysis.artifact import compile
    from cula_core.dispatch.policy import parse
    from cula_core.dispatch.scope import current_registry, record

    layer = parse(policy, current_registry(), "the policy")
    named = list(dict.fromkeys([*layer.preferred, *(backend for _, backend in layer.forced)]))
    label = policy or "default"
    try:
        with record() as traced:
            artifact = compile(
                subject.function, *subject.arguments, arch=subject.arch, backend=policy, options=options
            )
    except (Exception, SystemExit) as error:
        return Measurement(label, policy, named, error=describe(error), calls=len(traced))
    served: dict[str, dict[str, int]] = {}
    for (op, backend), calls in Counter((d.op, str(d.backend)) for d in artifact.decisions).items():
        served.setdefault(op, {})[backend] = calls
    active = {decision.backend for decision in artifact.decisions}
    statements = ptx.statements(artifact.ptx)
    opcodes = sass.opcodes(sass.disassemble(artifact.cubin))
    return Measurement(
        label,
        policy,
        named,
        calls=len(traced),
        served=served,
        idle={name: _why_idle(name, artifact.decisions) for name in named if name not in active},
        registers=artifact.registers,
        stack=max(kernel.stack for kernel in artifact.kernels),
        ptx_instructions=ptx.opcodes(statements).total(),
        sass_instructions=opcodes.total(),
        sass_opcodes=dict(opcodes.most_common()),
        sass_digest=hashlib.sha256(b"".join(kernel.code for kernel in artifact.kernels)).hexdigest(),
        ptx=statements,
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
