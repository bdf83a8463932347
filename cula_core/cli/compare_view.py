"""A comparison as a table, a verdict and short diffs."""

from collections import Counter

from rich.text import Text

from cula_core.analysis.comparison import Comparison, Difference
from cula_core.analysis.measurement import Measurement
from cula_core.cli import output

# A longer diff is summarised by its largest changes in instruction counts.
_SHORT_DIFF, _LARGEST_CHANGES = 16, 6
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def render(comparison: Comparison, *, whole_diffs: bool, keep_idle: bool) -> None:
    """Print `comparison`. A policy whose backends served nothing has a column only with `keep_idle`."""
    compiled = [m for m in comparison.measurements if not m.error]
    shown = compiled if keep_idle else [m for m in compiled if not m.idle] or compiled
    if shown:
        output.line()
        output.table([*_op_rows(shown), *_figure_rows(shown)], ["", *(m.label for m in shown)])
        output.line()
        _verdict(shown)
    _remarks(comparison.measurements, shown)
    differences = [d for d in comparison.differences if any(d.label == m.label for m in shown)]
    if same := [d.label for d in differences if not d.ptx_diff]:
        output.line()
        output.paragraph(
            f"PTX is the same under {_listed([differences[0].baseline, *same])}, register numbers aside."
        )
    summarised = [_diff(difference, whole_diffs) for difference in differences if difference.ptx_diff]
    if any(summarised):
        output.line()
        output.paragraph("Add --diff to see each PTX diff whole.", "dim")


def _op_rows(shown: list[Measurement]) -> list[list[output.Cell]]:
    rows: list[list[output.Cell]] = []
    for op in dict.fromkeys(op for m in shown for op in m.served):
        calls = {sum(m.served.get(op, {}).values()) for m in shown}
        times = f" x{max(calls)}" if len(calls) == 1 and max(calls) > 1 else ""
        rows.append([Text.assemble(op, (times, "dim")), *(_served(m, op) for m in shown)])
    return [*rows, []] if rows else []


def _served(measurement: Measurement, op: str) -> Text:
    backends = measurement.served.get(op, {})
    names = [f"{name} x{calls}" if len(backends) > 1 else name for name, calls in backends.items()]
    asked = not measurement.named or set(backends) <= set(measurement.named)
    return Text("\n".join(names) or "-", "green" if asked else "yellow")


def _figure_rows(shown: list[Measurement]) -> list[list[output.Cell]]:
    figures = {
        "registers": [m.registers for m in shown],
        "stack bytes": [m.stack for m in shown],
        "PTX instructions": [m.ptx_instructions for m in shown],
        "SASS instructions": [m.sass_instructions for m in shown],
    }
    return [[name, *map(str, values)] for name, values in figures.items() if any(values)]


def _verdict(shown: list[Measurement]) -> None:
    groups: dict[str | None, list[str]] = {}
    for measurement in shown:
        groups.setdefault(measurement.sass_digest, []).append(measurement.label)
    if len(shown) == 1:
        output.paragraph(f"Only {shown[0].label} has a result, so there is nothing to compare it with.")
    elif len(groups) == 1:
        output.paragraph(f"SASS is identical under {_listed([m.label for m in shown])}.", "bold green")
    else:
        same = "".join(f" It is identical under {_listed(g)}." for g in groups.values() if len(g) > 1)
        firsts = [labels[0] for labels in groups.values()]
        output.paragraph(f"SASS differs between {_listed(firsts)}.{same}", "bold yellow")


def _remarks(measurements: list[Measurement], shown: list[Measurement]) -> None:
    if shown and not any(m.served for m in shown):
        output.paragraph("The target calls no op of cula_core.ops, so every backend served nothing.")
    else:
        if any(m.named and set(b) - set(m.named) for m in shown for b in m.served.values()):
            output.paragraph("Where a cell names another backend, `cula explain OP` says why.", "dim")
        for name, reason in {name: why for m in measurements for name, why in m.idle.items()}.items():
            where = [m.label for m in measurements if name in m.idle]
            under = "" if where == [name] else f" under {_listed(where)}"
            output.paragraph(f"{name} served nothing{under}: {reason}.", "yellow")
    if not shown and not any(m.calls for m in measurements):
        # CuTeDSL leaves a function that failed preprocessing half rewritten, so the later errors mislead.
        output.line()
        output.paragraph("Failed before any op was reached:", "bold red")
        output.paragraph(measurements[0].error or "", indent=2)
        return
    failures: dict[str, list[str]] = {}
    for measurement in measurements:
        if measurement.error:
            failures.setdefault(measurement.error, []).append(measurement.label)
    for error, labels in failures.items():
        output.line()
        output.paragraph(f"Failed under {_listed(labels)}:", "bold red")
        output.paragraph(error, indent=2)


def _diff(difference: Difference, whole: bool) -> bool:
    """Print one PTX diff, and say whether it was summarised."""
    output.line()
    title = f"PTX, {difference.baseline} -> {difference.label}"
    body = difference.ptx_diff[2:]
    signs = Counter(text[0] for text in body)
    output.paragraph(f"{title}: {output.count(signs['-'], 'line')} removed, {signs['+']} added", "bold")
    if whole or len(body) <= _SHORT_DIFF:
        for text in body:
            output.line(text, _DIFF_STYLES.get(text[0], ""))
        return False
    changes = list(difference.ptx_opcodes.items())
    for opcode, change in changes[:_LARGEST_CHANGES]:
        output.line(f"{change:+6}  {opcode}", "green" if change > 0 else "red")
    if rest := changes[_LARGEST_CHANGES:]:
        output.line(f"        and {output.count(len(rest), 'more opcode')}", "dim")
    if not changes:
        output.paragraph("The same opcodes, in another order or with other operands.", indent=2)
    return True


def _listed(labels: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
