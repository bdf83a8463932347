"""A file's text: the pieces that its nodes span, its comments, and edits that leave all else as it is.

Python's parser finds what to change, and LibCST reads only those statements: it is some twenty times slower,
and libraries ship many megabytes of generated kernels.
"""

import ast
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from cula_core.source.lint.source import parse
from cula_core.source.migrate.code import STRING_NEWLINE, indented, visible


class Edit(NamedTuple):
    """`code` replaces the bytes from `start` to `end`, and is indented as `line`, by default that of `start`."""

    start: int
    end: int
    code: str
    line: int = 0


class Source:
    """Offsets count bytes of UTF-8, as the parser's columns do."""

    def __init__(self, text: str) -> None:
        self.tree = parse(text)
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

    def piece(self, node: Any, parts: Iterable[tuple[Any, str]] = ()) -> str:
        """The text of `node`, with each of `parts` in the place of the node that it names."""
        position, text = self.start(node), ""
        for part, code in sorted(parts, key=lambda pair: self.start(pair[0])):
            text += self.between(position, self.start(part)) + indented(code, self.indent(part.lineno))
            position = self.end(part)
        text += self.between(position, self.end(node))
        if isinstance(node, (ast.Constant, ast.JoinedStr)) and re.search(r"'''|\"\"\"|\\\n", text):
            return text.replace("\n", STRING_NEWLINE)
        return re.sub(rf"\n[ \t]{{0,{len(self.indent(node.lineno))}}}", "\n", text)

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
        for start, end, code, line in sorted(edits):
            line = line or self.line_at(start)
            ending = re.search(rb"\r\n?|\n", self.lines[line - 1] + self.lines[0] + b"\n")
            text = visible(indented(code, self.indent(line))).encode()
            parts += [self.data[position:start], text.replace(b"\n", ending[0] if ending else b"\n")]
            position = end
        return b"".join([*parts, self.data[position:]]).decode()


def comments_in(expression: str) -> list[tuple[int, str]]:
    """The comments in the text of an expression, each with its line, counted from 0."""
    if "#" not in expression or "\n" not in expression:
        return []
    import libcst
    from libcst.metadata import MetadataWrapper, PositionProvider

    places = MetadataWrapper(libcst.parse_module(f"({expression})"), unsafe_skip_copy=True).resolve(
        PositionProvider
    )
    comments = (node for node in places if isinstance(node, libcst.Comment))
    return sorted((places[comment].start.line - 1, comment.value) for comment in comments)
