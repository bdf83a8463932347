"""A comparison as a table, verdicts and short diffs."""

from collections import Counter

from rich.text import Text

from cula_core.binary import dropped, remarks, synchronisation
from cula_core.cli import output, remark_view
from cula_core.jobs.compare.comparison import Comparison, Difference
from cula_core.jobs.compare.measurement import Measurement

# A longer diff is summarised by its largest changes in instruction counts.
_SHORT_DIFF, _LARGEST_CHANGES = 16, 6
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_RESOURCES = {
    "registers": "registers",
    "spill_stores": "spill store bytes",
    "spill_loads": "spill load bytes",
    "stack": "stack bytes",
    "shared": "shared bytes",
}

Rows = list[list[output.Cell]]


def render(
    comparison: Comparison, *, whole_diffs: bool, all_opcodes: bool, keep_idle: bool, with_remarks: bool
) -> None:
    """Print `comparison`. A policy whose backends served nothing has a column only with `keep_idle`."""
    compiled = [m for m in comparison.measurements if not m.error]
    shown = compiled if keep_idle else [m for m in compiled if not m.idle] or compiled
    differences = [d for d in comparison.differences if any(d.label == m.label for m in shown)]
    if shown:
        output.line()
        rows = [*_op_rows(shown), *_figure_rows(shown), *(_opcode_rows(shown) if all_opcodes else [])]
        output.table(rows, ["", *(m.label for m in shown)])
        output.line()
        _verdict(shown)
        _backend_changes(differences, shown)
        _synchronisation_changes(differences)
        _idle(comparison.measurements, shown)
        _dropped(shown)
        if with_remarks:
            _remarks(shown)
    _failures(comparison.measurements)
    if same := [d.label for d in differences if not d.ptx_diff]:
        output.line()
        labels = listed([differences[0].baseline, *same])
        output.paragraph(f"PTX is the same under {labels}, register numbers aside.")
    summarised = []
    for d in differences:
        pair = f"{d.baseline} -> {d.label}"
        if d.ptx_diff:
            summarised.append(show_diff(f"PTX, {pair}", d.ptx_diff, d.ptx_opcodes, whole_diffs))
        if d.sass_diff:
            summarised.append(show_diff(f"SASS, {pair}", d.sass_diff, d.sass_opcodes, whole_diffs))
        elif not d.sass_identical:
            output.line()
            output.paragraph(f"SASS, {pair}: only register numbers, padding or scheduling bits differ.")
    if any(summarised):
        output.line()
        output.paragraph("Add --diff to see each diff whole.", "dim")


def listed(labels: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))


def _op_rows(shown: list[Measurement]) -> Rows:
    rows: Rows = []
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


def _figure_rows(shown: list[Measurement]) -> Rows:
    rows = [_row(title, [_per_kernel(m, name) for m in shown]) for name, title in _RESOURCES.items()]
    for kind in synchronisation.KINDS:
        counts = [
            sum(n for opcode, n in m.synchronisation.items() if synchronisation.kind(opcode) == kind)
            for m in shown
        ]
        if any(counts):
            rows.append(_row(kind, list(map(str, counts))))
    return [
        *rows,
        _row("PTX instructions", [str(m.ptx_instructions) for m in shown]),
        _row("SASS instructions", [str(m.sass_instructions) for m in shown]),
        ["compile seconds", *(f"{m.compile_seconds:.2f}" for m in shown)],
    ]


def _per_kernel(measurement: Measurement, name: str) -> str:
    values = (kernel.get(name) for kernel in measurement.kernels)
    return " / ".join("?" if value is None else str(value) for value in values)


def _opcode_rows(shown: list[Measurement]) -> Rows:
    opcodes = sorted({opcode for m in shown for opcode in m.sass_opcodes})
    return [[], *(_row(opcode, [str(m.sass_opcodes.get(opcode, 0)) for m in shown]) for opcode in opcodes)]


def _row(title: str, cells: list[str]) -> list[output.Cell]:
    return [title, *(Text(cell, "" if cell == cells[0] else "bold yellow") for cell in cells)]


def _verdict(shown: list[Measurement]) -> None:
    groups: dict[str | None, list[str]] = {}
    for measurement in shown:
        groups.setdefault(measurement.sass_digest, []).append(measurement.label)
    if len(shown) == 1:
        output.paragraph(f"Only {shown[0].label} has a result, so there is nothing to compare it with.")
    elif len(groups) == 1:
        output.paragraph(f"SASS is identical under {listed([m.label for m in shown])}.", "bold green")
    else:
        same = "".join(f" It is identical under {listed(g)}." for g in groups.values() if len(g) > 1)
        firsts = [labels[0] for labels in groups.values()]
        output.paragraph(f"SASS differs between {listed(firsts)}.{same}", "bold yellow")


def _backend_changes(differences: list[Difference], shown: list[Measurement]) -> None:
    served = {m.label: m.served for m in shown}
    for d in differences:
        moves: dict[str, list[str]] = {}
        for op in d.changed_ops:
            old, new = ("+".join(served[label].get(op, ["not called"])) for label in (d.baseline, d.label))
            moves.setdefault(f"{old} -> {new}", []).append(op)
        if moves:
            text = "; ".join(f"{', '.join(ops)} ({move})" for move, ops in moves.items())
            output.paragraph(f"Changed backend from {d.baseline} to {d.label}: {text}.")
    if same := [d.label for d in differences if not d.changed_ops]:
        output.paragraph(f"No op changed backend between {listed([differences[0].baseline, *same])}.")


def _synchronisation_changes(differences: list[Difference]) -> None:
    for d in differences:
        if d.synchronisation:
            output.paragraph(f"Synchronisation changed from {d.baseline} to {d.label}:", "bold yellow")
            show_counts(list(d.synchronisation.items()))
    if differences and not any(d.synchronisation for d in differences):
        output.paragraph("No barrier, fence, election or wait was added or removed.")


def _idle(measurements: list[Measurement], shown: list[Measurement]) -> None:
    if not any(m.served for m in shown):
        output.paragraph("The target calls no op of cula_core.ops, so every backend served nothing.")
        return
    if any(m.named and set(b) - set(m.named) for m in shown for b in m.served.values()):
        output.paragraph("Where a cell names another backend, `cula explain OP` says why.", "dim")
    for name, reason in {name: why for m in measurements for name, why in m.idle.items()}.items():
        where = [m.label for m in measurements if name in m.idle]
        under = "" if where == [name] else f" under {listed(where)}"
        output.paragraph(f"{name} served nothing{under}: {reason}.", "yellow")


def _dropped(shown: list[Measurement]) -> None:
    for name, count in dict.fromkeys(item for m in shown for item in m.dropped.items()):
        labels = listed([m.label for m in shown if m.dropped.get(name) == count])
        output.paragraph(f"Under {labels}: {dropped.explain(name, count)}", "bold red")


def _remarks(shown: list[Measurement]) -> None:
    if silent := list(dict.fromkeys(m.build for m in shown if m.remarks is None)):
        output.paragraph(f"No remarks from {listed(silent)}: they start with {remarks.FIRST_RELEASE}.", "dim")
    elif not any(m.remarks for m in shown):
        output.paragraph("The compiler has no remark or warning.")
    seen: list[remarks.Remark] = []
    for remark in (remark for m in shown for remark in m.remarks or ()):
        if remark not in seen:
            seen.append(remark)
            output.line()
            remark_view.show(
                remark, f"Under {listed([m.label for m in shown if remark in (m.remarks or ())])}, "
            )


def _failures(measurements: list[Measurement]) -> None:
    failures: dict[str, list[str]] = {}
    for measurement in measurements:
        if error := measurement.error:
            peers = [m for m in measurements if m.build == measurement.build]
            if all(m.error and not m.calls and not m.crashed for m in peers):
                # CuTeDSL leaves a function that failed preprocessing half rewritten, so later errors mislead.
                error = peers[0].error or error
            failures.setdefault(error, []).append(measurement.label)
    for error, labels in failures.items():
        output.line()
        output.paragraph(f"Failed under {listed(labels)}:", "bold red")
        output.paragraph(error, indent=2)


def show_diff(title: str, diff: list[str], opcodes: dict[str, int], whole: bool) -> bool:
    """Print one diff, and say whether it was summarised."""
    output.line()
    body = diff[2:]
    signs = Counter(text[0] for text in body)
    output.paragraph(f"{title}: {output.count(signs['-'], 'line')} removed, {signs['+']} added", "bold")
    if whole or len(body) <= _SHORT_DIFF:
        output.line(Text("\n").join(Text(text, _DIFF_STYLES.get(text[0], "")) for text in body))
        return False
    changes = list(opcodes.items())
    show_counts(changes[:_LARGEST_CHANGES])
    if rest := changes[_LARGEST_CHANGES:]:
        output.line(f"        and {output.count(len(rest), 'more opcode')}", "dim")
    if not changes:
        output.paragraph("The same opcodes, in another order or with other operands.", indent=2)
    return True


def show_counts(changes: list[tuple[str, int]]) -> None:
    for opcode, change in changes:
        output.line(f"{change:+6}  {opcode}", "green" if change > 0 else "red")
