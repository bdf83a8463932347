"""A file's text: the pieces that its nodes span, its comments, and edits that leave all else as it is."""

import ast
import re
import tokenize
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from io import StringIO
from itertools import accumulate
from typing import Any, NamedTuple

from cula_core.source.analysis.module import expressions
from cula_core.source.editing.code import Code, Piece, Verbatim, join, plain

ATOMS = (
    *(ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Starred),
    *(ast.List, ast.Tuple, ast.ListComp, ast.GeneratorExp),
)


class Edit(NamedTuple):
    """`code` replaces the bytes from `start` to `end`, and is indented as `line`, by default that of `start`."""

    start: int
    end: int
    code: Piece
    line: int = 0


class Text:
    """Offsets count bytes of UTF-8, as the parser's columns do."""

    def __init__(self, text: str) -> None:
        self.data = text.encode()
        self.lines = self.data.splitlines(keepends=True)
        self._starts = [0, *accumulate(map(len, self.lines))]

    def start(self, node: Any) -> int:
        return int(self._starts[node.lineno - 1] + node.col_offset)

    def end(self, node: Any) -> int:
        return int(self._starts[node.end_lineno - 1] + node.end_col_offset)

    def line_start(self, line: int) -> int:
        return self._starts[min(line, len(self._starts)) - 1]

    def line_at(self, offset: int) -> int:
        return min(bisect_right(self._starts, offset), len(self.lines))

    def between(self, start: int, end: int) -> str:
        return re.sub(r"\r\n?", "\n", self.data[start:end].decode())

    def indent(self, line: int) -> str:
        text = self.lines[line - 1]
        return text[: len(text) - len(text.lstrip(b" \t"))].decode()

    def lines_with(self, pattern: str) -> list[int]:
        return [self.line_at(match.start()) for match in re.finditer(pattern.encode(), self.data)]

    def piece(self, node: Any, parts: Iterable[tuple[Any, Code]] = ()) -> Code:
        """The text of `node`, with each of `parts` in the place of the node that it names."""
        position = self.start(node)
        pieces: list[Piece] = []
        for part, code in sorted(parts, key=lambda pair: self.start(pair[0])):
            pieces += [self.between(position, self.start(part)), code.indented(self.indent(part.lineno))]
            position = self.end(part)
        code = join("", [*pieces, self.between(position, self.end(node))])
        if "\n" not in code.text:
            return code
        if isinstance(node, (ast.Constant, ast.JoinedStr)) and re.search(r"'''|\"\"\"|\\\n", code.text):
            return plain(Verbatim(code.text))
        return code.substituted(rf"\n[ \t]{{0,{len(self.indent(node.lineno))}}}", "\n")

    def untouched(self, node: ast.expr) -> Code:
        """The text of `node`, in which the string literals of several lines are safe from indenting."""
        strings, pending = [], [] if isinstance(node, ast.JoinedStr) else [node]
        while pending:
            for child in expressions(pending.pop()):
                if child.lineno == child.end_lineno:
                    continue
                if isinstance(child, (ast.Constant, ast.JoinedStr)):
                    strings.append((child, self.piece(child)))
                else:
                    pending.append(child)
        return like(node, self.piece(node, strings))

    def comments(self, node: ast.expr) -> list[tuple[int, str]]:
        """The line and the text of each comment inside an expression."""
        found = comments_in(self.between(self.start(node), self.end(node)))
        return [(node.lineno + line, text) for line, text in found]

    def deletion(self, statement: ast.stmt) -> Edit:
        """Remove a statement with its lines, but not a comment after it, unless that is for a linter."""
        start, end = self.start(statement), self.end(statement)
        first, last = self.line_start(statement.lineno), self.line_start((statement.end_lineno or 0) + 1)
        rest = self.data[end:last].lstrip(b" \t")
        if self.data[first:start].strip() or rest.startswith(b";"):
            return Edit(start, end, "pass")
        if rest.strip() and not re.match(rb"#\s*(noqa|type:|pylint:|pyright:)", rest):
            return Edit(start, last - len(rest), "")
        return Edit(first, last, "")

    def closed_up(self, deletions: list[Edit]) -> Iterator[Edit]:
        """The blank lines that `deletions` would leave after another blank line, or at the start of a block."""
        ends, starts = {edit.end: edit.start for edit in deletions}, {edit.start for edit in deletions}
        for end in ends.keys() - starts:
            start, line = end, self.line_at(end)
            while start in ends:
                start = ends[start]
            before = self.data[self.line_start(self.line_at(max(start - 1, 0))) : start].strip()
            if (
                end == self.line_start(line)
                and self.indent(self.line_at(start))
                and not self.lines[line - 1].strip()
            ):
                if not before or before.endswith(b":"):
                    yield Edit(end, self.line_start(line + 1), "")

    def edited(self, edits: Iterable[Edit]) -> str:
        """The text after `edits`. New lines end as their edit's own line does."""
        position, parts = 0, []
        for start, end, code, line in sorted(edits, key=lambda edit: edit[:2]):
            line = line or self.line_at(start)
            ending = re.search(rb"\r\n?|\n", self.lines[line - 1] + self.lines[0] + b"\n")
            text = join("", [code]).indented(self.indent(line)).text.encode()
            parts += [self.data[position:start], text.replace(b"\n", ending[0] if ending else b"\n")]
            position = end
        return b"".join([*parts, self.data[position:]]).decode()


def comments_in(expression: str) -> list[tuple[int, str]]:
    """The comments in the text of an expression, each with its line, counted from 0."""
    if "#" not in expression or "\n" not in expression:
        return []
    tokens = tokenize.generate_tokens(StringIO(f"({expression}\n)").readline)
    return [(token.start[0] - 1, token.string) for token in tokens if token.type == tokenize.COMMENT]


def like(node: ast.expr, code: Code) -> Code:
    """`code`, which has the form of `node`, as loose as that form is."""
    is_atom = isinstance(node, ATOMS) or (isinstance(node, ast.Constant) and not _has_line_break(code))
    return code if is_atom else code.loose


def _has_line_break(code: Code) -> bool:
    return any("\n" in part for part in code.parts if not isinstance(part, Verbatim))
