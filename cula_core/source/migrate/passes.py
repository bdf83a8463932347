"""A file's whole migration: first its private uses, and then the public names that some build does not take."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from cula_core.source.drift import rule
from cula_core.source.drift.choice import chosen
from cula_core.source.finding import Finding
from cula_core.source.lint.search import find
from cula_core.source.migrate.convert import Conversion, Left, convert, converted


def migrated(source: str, builds: tuple[str, ...], ops: bool, borrowed: Collection[str]) -> Conversion:
    private = convert(source, ops=ops, borrowed=borrowed)
    if not builds:
        return private
    public = rule.mend(private.source, chosen(builds), borrowed)
    # Each pass moves lines, and a report gives those of the file before both and after both.
    found = list(public.findings)
    before = found if private.source == source else _counterparts(found, rule.find(source, chosen(builds)))
    verdicts = list(zip(before, public.findings.values(), strict=True))
    left = [*private.left, *(Left(use, use.line, why) for use, why in verdicts if why)]
    if left and public.source != source:
        now = [*(find(public.source) if private.left else ()), *rule.find(public.source, chosen(builds))]
        after = _counterparts([each.before for each in left], now)
        left = [each._replace(line=use.line) for each, use in zip(left, after, strict=True)]
    gone = [*private.converted, *(use for use, why in verdicts if not why)]
    return Conversion(public.source, sorted(gone), sorted(left))


def places(source: str, builds: tuple[str, ...], borrowed: Collection[str]) -> frozenset[tuple[int, int]]:
    """The line and the column of each use in `source` that a migration converts."""
    public = rule.mend(source, chosen(builds), borrowed).findings if builds else {}
    return converted(source, borrowed) | {(use.line, use.column) for use, why in public.items() if not why}


def _counterparts(findings: list[Finding], others: Iterable[Finding]) -> Iterator[Finding]:
    """For each of `findings`, the same use among those of another version of the file, or else itself."""
    waiting = defaultdict(list)
    for each in sorted(others, reverse=True):
        waiting[each.name, each.scope].append(each)
    for each in findings:
        yield (waiting[each.name, each.scope] or [each]).pop()
