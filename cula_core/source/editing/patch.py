"""The changes to one file, from which its new text is made."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator

from cula_core.source.analysis.module import Import, Module
from cula_core.source.analysis.strings import Strings
from cula_core.source.editing.code import Code, Piece, join
from cula_core.source.editing.imports import Imports
from cula_core.source.editing.text import Edit, Text, comments_in
from cula_core.source.private import private

_WORD = re.compile(r"\w+")


class Patch:
    """A file's `text` and its analysis, and the changes asked for so far, which must not overlap.

    `borrowed` are the names that other files may take from this one. Raises what Python's parser raises.
    """

    def __init__(self, source: str, borrowed: Collection[str] = ()) -> None:
        self.module, self.text = Module(source), Text(source)
        self.strings = Strings(self.module)
        self.imports = Imports(self.text, self.module, borrowed)
        self._edits: list[Edit] = []
        self._facts: set[Hashable] = set()
        self._idle: list[Import] = []
        self._deleted: list[ast.stmt] = []

    def replace(self, node: ast.expr, code: Code) -> None:
        """Put `code` for an entered expression. A comment that has lost its place goes above the statement."""
        text, old = self.text, self.text.untouched(node)
        if code.text == old.text:
            self._facts |= code.facts
            return
        statement = self.module.statement(node)
        is_free = isinstance(self.module.parents[node], ast.keyword) or (
            getattr(statement, "value", None) is node and "\n" not in code.text
        )
        self.splice(text.start(node), text.end(node), code if is_free or old.is_loose else code.tight)
        lost = Counter(comment for _, comment in text.comments(node))
        lost -= Counter(comment for _, comment in comments_in(code.text if lost else ""))
        if lost:
            line = min(statement.lineno, node.lineno)
            above = text.line_start(line) + len(text.indent(line))
            self.splice(above, above, "\n".join(lost.elements()) + "\n")

    def splice(self, start: int, end: int, piece: Piece) -> None:
        """Put `piece` for the bytes from `start` to `end`."""
        self._edits.append(Edit(start, end, piece))
        self._facts |= join("", [piece]).facts

    def delete(self, statement: ast.stmt) -> None:
        self._deleted.append(statement)

    def drop(self, imported: Import) -> None:
        """Take a name out of its import. `Imports.why_needed` says whether that is safe."""
        self._idle.append(imported)

    def applied(self) -> str:
        """The new text, with the imports that the new code needs, and without CuTeDSL's that it left unused."""
        orphans = self._orphans([*self._edits, *self._deletions(self._deleted)])
        edits, emptied = self.imports.edits(self._facts, list(dict.fromkeys([*self._idle, *orphans])))
        deletions = list(self._deletions([*self._deleted, *emptied]))
        return self.text.edited([*edits, *deletions, *self.text.closed_up(deletions), *self._edits])

    def _orphans(self, edits: list[Edit]) -> Iterator[Import]:
        """The public names from CuTeDSL that the file mentions only in what `edits` take away."""
        lost = Counter(word for edit in edits for word in _WORD.findall(self.text.between(*edit[:2])))
        new = {word for edit in edits for word in _WORD.findall(join("", [edit.code]).text)}
        for each in self.module.imports:
            is_member = isinstance(each.statement, ast.ImportFrom) and each.path.startswith("cutlass.")
            if is_member and lost[each.name] and each.name not in new and not private(each.path):
                is_unused = len(self.text.lines_with(rf"\b{each.name}\b")) == lost[each.name] + 1
                if is_unused and not each.alias.asname and not self.imports.why_needed(each):
                    yield each

    def _deletions(self, statements: list[ast.stmt]) -> Iterator[Edit]:
        doomed = set(statements)
        for statement in statements:
            _, block, parent = self.module.places[statement]
            if parent and statement is block[-1] and doomed.issuperset(block):
                yield Edit(self.text.start(statement), self.text.end(statement), "pass")
            else:
                yield self.text.deletion(statement)
