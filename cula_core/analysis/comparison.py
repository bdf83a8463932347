"""Compare measurements. This works on plain data, wherever it was measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import unified_diff

from cula_core.analysis import ptx
from cula_core.analysis.measurement import Measurement


@dataclass(frozen=True)
class Difference:
    """How one compile differs from the baseline. `ptx_opcodes` holds changes in count, the largest first."""

    baseline: str
    label: str
    sass_identical: bool
    changed_ops: list[str]
    ptx_opcodes: dict[str, int]
    ptx_diff: list[str]


@dataclass(frozen=True)
class Comparison:
    """`sass_identical` covers the compiles that succeeded, and is None unless at least two did."""

    sass_identical: bool | None
    differences: list[Difference]
    measurements: list[Measurement]


def compare_measurements(measurements: Sequence[Measurement]) -> Comparison:
    """Compare each compile with the baseline: the first that succeeded and used the backends it named."""
    compiled = [measurement for measurement in measurements if not measurement.error]
    if len(compiled) < 2:
        return Comparison(None, [], list(measurements))
    baseline = next((measurement for measurement in compiled if not measurement.idle), compiled[0])
    differences = [_difference(baseline, other) for other in compiled if other is not baseline]
    return Comparison(all(d.sass_identical for d in differences), differences, list(measurements))


def _difference(old: Measurement, new: Measurement) -> Difference:
    changes = ptx.opcodes(new.ptx)
    changes.subtract(ptx.opcodes(old.ptx))
    ranked = sorted(changes.items(), key=lambda change: (-abs(change[1]), change[1], change[0]))
    return Difference(
        old.label,
        new.label,
        old.sass_digest == new.sass_digest,
        [op for op in old.served | new.served if old.served.get(op) != new.served.get(op)],
        {opcode: change for opcode, change in ranked if change},
        list(unified_diff(old.ptx, new.ptx, old.label, new.label, n=1, lineterm="")),
    )
