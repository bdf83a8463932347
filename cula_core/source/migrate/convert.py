"""Convert one file's source, and say what stays and why."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cula_core.source.lint.finding import Finding
from cula_core.source.lint.private import private
from cula_core.source.lint.source import find
from cula_core.source.migrate.code import Loose, tight, visible
from cula_core.source.migrate.flow import is_annotation
from cula_core.source.migrate.imports import root_of
from cula_core.source.migrate.rewriter import Rewriter
from cula_core.source.migrate.source import Edit, Source, comments_in

_Position = tuple[int, int]

_WORD = re.compile(r"\w+")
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
    findings = _findings(source)
    if not findings:
        return Conversion(source, [], [])
    plan = _Plan(Rewriter(Source(source), ops), borrowed)
    text = plan.source.edited(plan.edits)
    lines = defaultdict(list)
    for finding in reversed(findings if text == source else _findings(text)):
        lines[finding.name].append(finding.line)
    gone, left = [], []
    for finding in findings:
        position = (finding.line, finding.column)
        if position in plan.gone:
            gone.append(finding)
        else:
            line = lines[finding.name].pop() if lines[finding.name] else finding.line
            left.append(Left(finding, line, plan.reasons.get(position, _UNFOLLOWED)))
    return Conversion(text, gone, left)


def converted(source: str, borrowed: Collection[str] = ()) -> frozenset[_Position]:
    """The line and the column of each use in `source` that `convert` removes."""
    return frozenset(_Plan(Rewriter(Source(source), False), borrowed).gone)


def _findings(source: str) -> list[Finding]:
    return find(re.sub(r"\r\n?", "\n", source) if "\r" in source else source)


class _Plan:
    def __init__(self, rewriter: Rewriter, borrowed: Collection[str]) -> None:
        self.rewriter, self.source, self.flow = rewriter, rewriter.source, rewriter.flow
        pieces, assignments = rewriter.rewrite()
        facts = rewriter.marks.found(pieces.values())
        kept = {node for node in rewriter.references if ("kept", node) in facts}
        self.gone = {_position(node) for node in rewriter.references if node not in kept}
        self.reasons = {
            _position(node): rewriter.reasons.get(node) or self._why_passed_over(node) for node in kept
        }
        idle = set(self._idle_imports(kept, borrowed))
        self.gone |= set(map(_position, idle))
        replacements = [edit for node, code in pieces.items() for edit in self._replacement(node, code)]
        idle |= set(self._orphaned_imports([*replacements, *self._deletions(assignments)], borrowed))
        self.edits, emptied = rewriter.imports.edits(facts, idle)
        deletions = list(self._deletions([*assignments, *emptied]))
        self.edits += [*deletions, *self.source.closed_up(deletions), *replacements]

    def _why_passed_over(self, node: ast.AST) -> str:
        while not isinstance(node := self.flow.parents[node], ast.stmt):
            if isinstance(node, ast.JoinedStr):
                return "it is inside an f-string"
        return "it is a part of another private use that stays"

    def _orphaned_imports(self, edits: list[Edit], borrowed: Collection[str]) -> Iterator[ast.alias]:
        """The public names from CuTeDSL that the file mentions only in what `edits` take away."""
        lost = Counter(word for edit in edits for word in _WORD.findall(self.source.between(*edit[:2])))
        new = {word for edit in edits for word in _WORD.findall(visible(edit.code))}
        for statement, alias, name, path in self.flow.imports:
            is_public = (
                isinstance(statement, ast.ImportFrom) and path.startswith("cutlass.") and not private(path)
            )
            if is_public and lost[name] and name not in new and name not in borrowed and not alias.asname:
                if self.source.data.count(name.encode()) == lost[name] + 1 and not self._is_marked(
                    statement, alias
                ):
                    yield alias

    def _is_marked(self, statement: ast.stmt, alias: ast.alias) -> bool:
        """Whether an import says that it is there for other files."""
        line = self.source.lines[alias.lineno - 1] + self.source.lines[statement.lineno - 1]
        return alias.asname == alias.name or bool(re.search(rb"noqa:.*F401", line))

    def _idle_imports(self, kept: set[ast.expr], borrowed: Collection[str]) -> Iterator[ast.alias]:
        def variable(name: ast.Name) -> Any:
            return self.flow.scope(name).owner(name.id), name.id

        used = {variable(root_of(node)) for node in self.rewriter.references}
        needed = {variable(root_of(node)): node for node in sorted(kept, key=_position, reverse=True)}
        for statement, alias, name in self.rewriter.imports.private_ones():
            scope, _, parent = self.flow.places[statement]
            is_offered = name in borrowed or self._is_marked(statement, alias)
            if (scope, name) in needed:
                reason = f"`{ast.unparse(needed[scope, name])}` still needs it"
            elif len({each.origin for each in scope.bindings[name]}) > 1:
                reason = f"`{name}` is bound in more than one way"
            elif scope.is_a(ast.ClassDef) or (scope is self.flow.module and is_offered):
                reason = f"other code may take `{name}` from here"
            elif self._is_quoted(name):
                reason = f"a string names `{name}`, as in `__all__` or a quoted annotation"
            elif isinstance(parent, ast.Try) and (scope, name) not in used:
                reason = "it tests whether the module exists"
            else:
                yield alias
                continue
            self.reasons[_position(alias)] = reason

    def _is_quoted(self, name: str) -> bool:
        lines = self.source.lines_with(rf"""["'](?:[\w.]+\[)*{name}[."']""")
        for _ in self.flow.names_on(lines):
            pass
        for node, (statement, _) in self.flow.homes.items() if lines else ():
            if isinstance(node, ast.Constant) and re.search(rf"\b{name}\b", str(node.value)):
                if is_annotation(self.flow, node) or "__all__" in self.source.piece(statement)[:16]:
                    return True
        return False

    def _replacement(self, node: ast.expr, code: str) -> Iterator[Edit]:
        """The edit for an expression. A comment that has lost its place in it goes above the statement."""
        start, end = self.source.start(node), self.source.end(node)
        if visible(code) == visible(self.rewriter.untouched(node)):
            return
        statement = self.flow.homes[node][0]
        is_free = isinstance(self.flow.parents[node], ast.keyword) or (
            getattr(statement, "value", None) is node and "\n" not in code
        )
        if isinstance(code, Loose) and not is_free and not isinstance(self.rewriter.untouched(node), Loose):
            code = tight(code)
        yield Edit(start, end, code)
        lost = Counter(text for _, text in self.source.comments(node))
        lost -= Counter(text for _, text in comments_in(visible(code) if lost else ""))
        if lost:
            line = min(statement.lineno, node.lineno)
            above = self.source.line_start(line) + len(self.source.indent(line))
            yield Edit(above, above, "\n".join(lost.elements()) + "\n")

    def _deletions(self, statements: list[ast.stmt]) -> Iterator[Edit]:
        doomed = set(statements)
        for statement in statements:
            _, block, parent = self.flow.places[statement]
            if parent and statement is block[-1] and doomed.issuperset(block):
                yield Edit(self.source.start(statement), self.source.end(statement), "pass")
            else:
                yield self.source.deletion(statement)


def _position(node: ast.expr | ast.alias) -> _Position:
    return node.lineno, node.col_offset + 1
