"""What `lint` and `migrate` call: the findings about public names in one file, and that file without them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

from cula_core.source.analysis.module import Module
from cula_core.source.drift.builds import Builds
from cula_core.source.drift.rewrite import Rewrite
from cula_core.source.drift.uses import Search, Use, may_have_any
from cula_core.source.editing.patch import Patch
from cula_core.source.editing.text import Text
from cula_core.source.finding import Advice, Caveat, Finding, Kind, Support


class Mended(NamedTuple):
    """The new source, and each finding of the old one with the reason why it stays, if it does."""

    source: str
    findings: dict[Finding, str | None]


def find(source: str, builds: Builds) -> list[Finding]:
    """Raises what Python's parser raises."""
    if not may_have_any(source):
        return []
    with closing(Module(source)) as module:
        return sorted(_finding(use, module, builds) for use in Search(module, Text(source), builds).uses())


def mend(source: str, builds: Builds, borrowed: Collection[str] = ()) -> Mended:
    """`borrowed` are the names that other files take from this one. Raises what Python's parser raises."""
    if not may_have_any(source):
        return Mended(source, {})
    patch = Patch(source, borrowed)
    with closing(patch.module) as module:
        search = Search(module, patch.text, builds)
        uses = search.uses()
        reasons = Rewrite(patch, search, uses, builds).reasons
        found = ((_finding(use, module, builds), reasons.get(use)) for use in uses)
        findings = {finding: why and f"{why} ({_builds_of(finding)})" for finding, why in found}
        return Mended(patch.applied() if len(reasons) < len(uses) else source, dict(sorted(findings.items())))


def _builds_of(finding: Finding) -> str:
    """What its notes say of the builds, without the builds' own words."""
    return "; ".join(note.partition(": ")[0] for _, note in finding.advice.notes)


def _finding(use: Use, module: Module, builds: Builds) -> Finding:
    trouble = use.trouble
    kind: Kind = "deprecated" if not trouble.lacking else "arguments" if use.call else "missing"
    new = None if use.call else builds.replacement(use.path)
    support = Support(trouble.lacking, trouble.deprecating, builds.having(use.path))
    advice = Advice((new,) if new else (), notes=tuple(_notes(use, support, builds, is_replaced=bool(new))))
    node = use.node
    # A call is placed at its bracket, apart from a finding about its function's name.
    line, column = (
        (node.end_lineno or 0, node.end_col_offset or 0) if use.call else (node.lineno, node.col_offset)
    )
    return Finding(line, column + 1, kind, use.path, module.scope(node).name, advice=advice, support=support)


def _notes(use: Use, support: Support, builds: Builds, is_replaced: bool) -> Iterator[tuple[Caveat, str]]:
    trouble = use.trouble
    lacking, deprecating = (_ranges(each, [*builds.named]) for each in (support.lacking, support.deprecating))
    if lacking:
        yield "lacking", f"refused by {lacking}: {trouble.refusal}" if use.call else f"not in {lacking}"
    if deprecating:
        yield (
            "deprecated",
            f"deprecated in {deprecating}" + ("" if is_replaced else f": {trouble.warning.rstrip('.')}"),
        )
    if not (is_replaced or use.call):
        having = _ranges(support.having, [*builds.known])
        yield "no-equivalent", f"it is in {having}" if having else "no known build has it"


def _ranges(builds: Sequence[str], among: Sequence[str]) -> str:
    """`builds`, with each run of more than three of `among` written by its ends."""
    words = []
    for is_in, group in groupby(among, builds.__contains__):
        run = list(group) if is_in else []
        words += run if len(run) <= 3 else [f"{run[0]} to {run[-1].partition('[')[0]}"]
    return ", ".join(words)
