"""Convert one file's source, and say what stays and why."""

import ast
from collections import defaultdict
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from cula_core.source.analysis.module import Import, root_of
from cula_core.source.editing.patch import Patch
from cula_core.source.finding import Finding
from cula_core.source.lint.screen import may_reach
from cula_core.source.lint.search import find, find_in
from cula_core.source.migrate import rules
from cula_core.source.migrate.rewriter import Keeps, Rewriter
from cula_core.source.private import private

_Position = tuple[int, int]

_UNFOLLOWED = "it is reached through an alias, a string or a name that is bound in more than one way"


class Left(NamedTuple):
    """A use that stays: its line before and after the conversion, and why."""

    before: Finding
    line: int
    reason: str


@dataclass(frozen=True)
class Conversion:
    source: str
    converted: list[Finding]
    left: list[Left]


def convert(source: str, *, ops: bool = False, borrowed: Collection[str] = ()) -> Conversion:
    """`source` without the private uses that can go safely. Raises what Python's parser raises.

    With `ops`, an asm that is exactly one op becomes that op. `borrowed` are the names that other files take
    from this one.
    """
    if not may_reach(source):
        return Conversion(source, find(source), [])
    patch = Patch(source, borrowed)
    with closing(patch.module):
        findings = find_in(patch.module, source)
        verdicts = _plan(patch, ops) if findings else {}
        text = patch.applied()
    gone, staying = [], []
    for finding in findings:
        reason = verdicts.get((finding.line, finding.column), _UNFOLLOWED)
        gone += [finding] * (reason is None)
        staying += [(finding, reason)] if reason else []
    lines = defaultdict(list)
    for finding in reversed(find(text) if staying and text != source else findings):
        lines[finding.name].append(finding.line)
    left = [Left(use, lines[use.name].pop() if lines[use.name] else use.line, why) for use, why in staying]
    return Conversion(text, gone, left)


def converted(source: str, borrowed: Collection[str] = ()) -> frozenset[_Position]:
    """The line and the column of each use in `source` that `convert` removes."""
    patch = Patch(source, borrowed)
    with closing(patch.module):
        return frozenset(position for position, reason in _plan(patch, False).items() if reason is None)


def _plan(patch: Patch, ops: bool) -> dict[_Position, str | None]:
    """Put the changes into `patch`. For the place of each reference and import, give why it stays, if it does."""
    rewriter = Rewriter(patch, rules.translate, use_ops=ops)
    pieces, idle = rewriter.rewrite()
    for node, code in pieces.items():
        patch.replace(node, code)
    for statement in idle:
        patch.delete(statement)
    kept = {fact.reference for code in pieces.values() for fact in code.facts if isinstance(fact, Keeps)}
    verdicts = {
        _position(node): _why_kept(rewriter, node) if node in kept else None for node in rewriter.references
    }
    users = defaultdict(list)
    for node in sorted(rewriter.references, key=_position):
        root = root_of(node)
        users[patch.module.scope(root).owner(root.id), root.id].append(node)
    for each in patch.module.imports:
        if private(each.loaded) and each.name != "*":
            own = users[patch.module.scope(each.alias).owner(each.name), each.name]
            verdicts[_position(each.alias)] = reason = _why_imported(patch, each, own, kept)
            if reason is None:
                patch.drop(each)
    return verdicts


def _why_kept(rewriter: Rewriter, reference: ast.expr) -> str:
    if reference in rewriter.reasons:
        return rewriter.reasons[reference]
    node: ast.AST = reference
    while not isinstance(node := rewriter.module.parents[node], ast.stmt):
        if isinstance(node, ast.JoinedStr):
            return "it is inside an f-string"
    return "it is a part of another private use that stays"


def _why_imported(patch: Patch, imported: Import, users: list[ast.expr], kept: set[ast.expr]) -> str | None:
    if needing := [node for node in users if node in kept]:
        return f"`{ast.unparse(needing[0])}` still needs it"
    is_probe = not users and isinstance(patch.module.places[imported.statement].parent, ast.Try)
    return patch.imports.why_needed(imported) or ("it tests whether the module exists" if is_probe else None)


def _position(node: ast.expr | ast.alias) -> _Position:
    return node.lineno, node.col_offset + 1
