"""The results of `cula check`: a line for each entry, its changes, and what to do next."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rich.text import Text

from cula_core.cli import output, remark_view
from cula_core.jobs.check.entry import Key
from cula_core.jobs.check.guard import Outcome

_STATUS = {"same": "green", "changed": "cyan", "new": "yellow", "unknown": "yellow"}
_VERDICT = {"regression": "red", "improvement": "green", "note": "dim"}


def heading(key: Key, status: str) -> None:
    settings = "".join(f", {setting}" for setting in (key.backend, key.options) if setting)
    title = f"{key.target} on {key.arch}, CuTeDSL {key.build}{settings}"
    output.line(Text.assemble((f"{status:<10}", _STATUS.get(status, "bold red")), title))


def tally(statuses: Iterable[str]) -> str:
    return ", ".join(f"{number} {status}" for status, number in Counter(statuses).items()) + "."


def entry(outcome: Outcome) -> None:
    heading(outcome.key, outcome.status)
    if outcome.error:
        output.paragraph(outcome.error, indent=2)
    for change in outcome.changes:
        old, new = ("none" if value is None else value for value in (change.old, change.new))
        output.line(f"  {change.verdict}: {change.figure} {old} -> {new}", _VERDICT[change.verdict])
    if outcome.status != "same":
        for remark in outcome.remarks:
            remark_view.show(remark, indent=2)


def summary(outcomes: list[Outcome], problems: list[str], file: Path, updated: bool) -> None:
    for problem in problems:
        output.paragraph(problem, "bold red")
    if not outcomes:
        return
    counts = Counter(outcome.status for outcome in outcomes)
    output.line()
    output.paragraph(tally(counts.elements()), "bold")
    differs = counts["new"] or counts["changed"] or counts["regressed"]
    if updated:
        kept = " An entry that failed is as it was." if counts["failed"] else ""
        output.paragraph((f"Saved to {file}." if differs else f"No figure in {file} changed.") + kept)
    elif differs:
        output.paragraph(f"To accept these figures, run the same command with --update, and commit {file}.")
