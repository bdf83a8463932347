"""What `cula check` saves of one compile, and which changes to that are regressions."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cula_core.binary.remarks import is_hazard
from cula_core.jobs.compare.measurement import Measurement

RESOURCES = ("registers", "spill_stores", "spill_loads", "stack", "shared", "instructions")
FIGURES = (*RESOURCES, "computed_shared")

# The SASS whose exact form decides speed: global and shared accesses, atomics, asynchronous copies, matrix
# and tensor-memory instructions, special functions, conversions, shuffles, and packed or 64-bit floats.
_SELECTED = re.compile(
    r"(LD|ST)(G|S|GSTS|SM|TM?|AS)?\b|ATOM|RED|UTMA|UBLK|UTC|\w*MMA|MOVM|MUFU|[FI]2F|F2I|SHFL"
    r"|[HF](ADD|MUL|FMA)2|D(ADD|MUL|FMA)|CALL"
)
# ptxas loads a constant this way whenever that balances its pipelines.
_DISGUISED_MOVE = re.compile(r"HFMA2\S* R, -RZ, RZ,")


class Key(NamedTuple):
    """What was compiled, and how."""

    target: str
    arch: str
    build: str
    backend: str = ""
    options: str = ""


@dataclass(frozen=True)
class Figures:
    """`kernels` holds each kernel's `RESOURCES`, with `computed_shared` in the place of a `shared` that is not fixed.

    `warnings` is None on a build that gives none.
    """

    kernels: list[dict[str, Any]]
    warnings: dict[str, int] | None
    backends: dict[str, str]
    synchronisation: dict[str, int]
    opcodes: dict[str, int]

    @classmethod
    def of(cls, measurement: Measurement) -> "Figures":
        hazards = Counter(r["code"] or r["message"] for r in measurement.remarks or () if is_hazard(r))
        lines = (line for line in measurement.sass if not _DISGUISED_MOVE.search(line))
        opcodes = Counter(line.split()[1 if line.startswith("@") else 0] for line in lines)
        return cls(
            [
                {name: value for name, value in kernel.items() if name in FIGURES and value is not None}
                for kernel in measurement.kernels
            ],
            None if measurement.remarks is None else dict(sorted(hazards.items())),
            {op: ",".join(sorted(backends)) for op, backends in sorted(measurement.served.items())},
            measurement.synchronisation,
            {name: n for name, n in sorted(opcodes.items()) if _SELECTED.match(name)},
        )


Verdict = Literal["regression", "improvement", "note"]


@dataclass(frozen=True)
class Change:
    """One figure that is not as saved. None stands for a figure that is absent or unknown."""

    figure: str
    old: int | str | None
    new: int | str | None
    verdict: Verdict


def changes(old: Figures, new: Figures, tolerance: float) -> list[Change]:
    """All that differs, the regressions first. A kernel may gain `tolerance` per cent in instructions."""
    found = list(_resources(old.kernels, new.kernels, tolerance))
    # A barrier that goes may be a race, and one that comes is a stall: neither is safe to pass.
    found += [Change(*each, "regression") for each in _counts(old.synchronisation, new.synchronisation)]
    for name, before, after in _counts(old.opcodes, new.opcodes):
        found.append(Change(name, before, after, "improvement" if 0 < after < before else "regression"))
    for code, before, after in _counts(old.warnings or {}, new.warnings or {}):
        known = old.warnings is not None and new.warnings is not None
        found.append(Change(f"warnings {code}", before, after, _lower(before, after) if known else "note"))
    for op in old.backends | new.backends:
        if old.backends.get(op) != new.backends.get(op):
            found.append(Change(f"backend of {op}", old.backends.get(op), new.backends.get(op), "note"))
    return sorted(found, key=lambda change: change.verdict != "regression")


def moved(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each figure of a kernel that is not as it was, with both values. A size that is not known is never as it was."""
    for name in RESOURCES:
        before, after = (kernel.get(name) for kernel in (old, new))
        if name == "shared":
            before = old.get("computed_shared") if before is None else before
            after = new.get("computed_shared") if after is None else after
        if before != after or before is None:
            yield name, before, after


def _resources(old: list[dict[str, Any]], new: list[dict[str, Any]], tolerance: float) -> Iterator[Change]:
    if len(old) != len(new):
        yield Change("kernels", len(old), len(new), "regression")
        return
    for index, pair in enumerate(zip(old, new, strict=True)):
        for name, before, after in moved(*pair):
            verdict: Verdict
            if not (isinstance(before, int) and isinstance(after, int)):
                verdict = "regression"  # which of two formulas gives more depends on the call
            elif name == "instructions" and 0 < 100 * (after - before) <= before * tolerance:
                verdict = "note"
            else:
                verdict = _lower(before, after)
            yield Change(name if len(old) == 1 else f"{name} of kernel {index}", before, after, verdict)


def _counts(old: dict[str, int], new: dict[str, int]) -> list[tuple[str, int, int]]:
    rows = [(name, old.get(name, 0), new.get(name, 0)) for name in sorted(old | new)]
    return [row for row in rows if row[1] != row[2]]


def _lower(before: int, after: int) -> Verdict:
    return "improvement" if after < before else "regression"
