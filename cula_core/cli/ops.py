"""`cula ops`: every op, and the backends that accept it."""

import inspect
import re
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.text import Text

from cula_core.cli import options, output
from cula_core.dsl.build import current_build

if TYPE_CHECKING:
    from cula_core.spec import Op


def ops(arch: options.Arch = None, backend: options.Policy = None, as_json: options.Json = False) -> None:
    """List the ops and the backend that serves each."""
    with options.working(backend):
        from cula_core.dispatch.scope import current_registry

        arch = options.chosen_arch(arch)
        known = sorted(current_registry().ops.values(), key=lambda op: (op.family, op.name))
        entries = [_entry(op, arch) for op in known]
    if as_json:
        output.print_json(entries)
    else:
        _render(entries, arch)


def _entry(op: "Op[...]", arch: str) -> dict[str, Any]:
    """What becomes of the first sample of `op` that `arch` has."""
    from cula_core.dispatch import resolver, scope

    requests = [op.request(sample) for sample in op.samples]
    request = next((r for r in requests if arch in op.form(r).targets), requests[0])
    decision = resolver.resolve(request, arch, scope.current_regime()).decision
    return {
        "op": op.name,
        "family": op.family,
        "summary": re.split(r"(?<=\.)\s", " ".join((inspect.getdoc(op.spec) or "").split()))[0],
        "arch": arch,
        "call": decision.call,
        "backend": decision.backend,
        "accepted": [candidate.backend for candidate in decision.candidates if candidate.accepted],
        "reason": decision.reason,
    }


def _render(entries: list[dict[str, Any]], arch: str) -> None:
    rows: list[list[output.Cell]] = []
    for family, members in groupby(entries, key=lambda entry: entry["family"]):
        rows.append([Text(family.replace("_", " "), "bold")])
        for entry in members:
            others = ", ".join(name for name in entry["accepted"] if name != entry["backend"])
            served = Text.assemble(
                (entry["backend"], "green") if entry["backend"] else ("none", "dim"),
                (f" ({others})" if others else "", "dim"),
            )
            rows.append([f"  {entry['op']}", served, entry["summary"]])
    output.paragraph(f"{output.count(len(entries), 'op')} on {arch}, CuTeDSL {current_build()}", "bold")
    output.line()
    output.table(rows, ["op", "served by (also accept)", "summary"], whole_names=True)
    output.line()
    output.paragraph("Another form of an op may go to another backend: `cula explain OP` says why.", "dim")
