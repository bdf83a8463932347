"""Compare measurements. This works on plain data, wherever it was measured."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cula_core.binary import ptx
from cula_core.jobs.compare.diff import unified
from cula_core.jobs.compare.measurement import Measurement


@dataclass(frozen=True)
class Difference:
    """How one compile differs from the baseline. The dictionaries hold changes in count, the largest first."""

    baseline: str
    label: str
    sass_identical: bool
    changed_ops: list[str]
    synchronisation: dict[str, int]
    ptx_opcodes: dict[str, int]
    sass_opcodes: dict[str, int]
    ptx_diff: list[str]
    sass_diff: list[str]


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
    return Difference(
        old.label,
        new.label,
        old.sass_digest == new.sass_digest,
        [op for op in old.served | new.served if _backends_differ(old.served.get(op), new.served.get(op))],
        count_changes(old.synchronisation, new.synchronisation),
        count_changes(ptx.listed_opcodes(old.ptx), ptx.listed_opcodes(new.ptx)),
        count_changes(old.sass_opcodes, new.sass_opcodes),
        unified(old.ptx, new.ptx, old.label, new.label),
        unified(old.sass, new.sass, old.label, new.label),
    )


def _backends_differ(old: dict[str, int] | None, new: dict[str, int] | None) -> bool:
    """More calls to an op's only backend are no change of backend."""
    return old != new and not (old and new and len(old | new) == 1)


def count_changes(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, int]:
    changes = Counter(new)
    changes.subtract(old)
    ranked = sorted(changes.items(), key=lambda change: (-abs(change[1]), change[1], change[0]))
    return {name: change for name, change in ranked if change}
