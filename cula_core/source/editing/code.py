"""Pieces of new source, each with what it relies on.

A rule may build pieces and throw them away freely: only the facts of those that reach the final text count.
"""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

INDENT = "    "


class Verbatim(str):
    """A string literal of several lines, which indenting would change."""


@dataclass(frozen=True)
class Code:
    """Source whose lines are indented relative to its first.

    `facts` are what it relies on, such as an import. A loose expression needs parentheses as an operand.
    """

    parts: tuple[str, ...] = ()
    facts: frozenset[Hashable] = frozenset()
    is_loose: bool = False

    @cached_property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def tight(self) -> "Code":
        """This as it can stand before a dot or beside an operator."""
        return fill("({})", self) if self.is_loose else self

    @property
    def loose(self) -> "Code":
        return replace(self, is_loose=True)

    def relying_on(self, *facts: Hashable) -> "Code":
        return replace(self, facts=self.facts.union(facts))

    def indented(self, indent: str) -> "Code":
        """This with `indent` before each line that has text, but the first."""
        return self.substituted(r"\n(?!\n)", f"\n{indent}") if indent and "\n" in self.text else self

    def substituted(self, pattern: str, replacement: str) -> "Code":
        """This after a substitution everywhere but in its string literals of several lines."""
        parts = (p if isinstance(p, Verbatim) else re.sub(pattern, replacement, p) for p in self.parts)
        return replace(self, parts=tuple(parts))


Piece = Code | str


def join(separator: str, pieces: Iterable[Piece]) -> Code:
    parts: list[str] = []
    facts: set[Hashable] = set()
    run: list[str] = []
    for index, piece in enumerate(pieces):
        run += [separator] * bool(index)
        facts.update(piece.facts if isinstance(piece, Code) else ())
        for part in piece.parts if isinstance(piece, Code) else [piece]:
            if isinstance(part, Verbatim):
                parts += ["".join(run), part]
                run = []
            else:
                run.append(part)
    return Code(tuple(filter(None, [*parts, "".join(run)])), frozenset(facts))


def plain(text: str) -> Code:
    return join("", [text])


def fill(template: str, *pieces: Piece) -> Code:
    """`template` with the next of `pieces` at each `{}`."""
    first, *texts = template.split("{}")
    return join("", [first, *(each for pair in zip(pieces, texts, strict=True) for each in pair)])


def sequence(items: Sequence[Piece]) -> Code:
    """A tuple display."""
    return fill("({},)" if len(items) == 1 else "({})", join(", ", items))


def call(
    function: Piece, arguments: Sequence[Piece], room: float, comments: Sequence[list[str]] = ()
) -> Code:
    """A call on one line if it fits `room`, or else with a line for each argument.

    `comments` has those of the first arguments: an argument's last goes after it, and the others above.
    """
    line = fill("{}({})", function, join(", ", arguments))
    if not any(comments) and (not arguments or ("\n" not in line.text and len(line.text) <= room)):
        return line
    lines: list[Piece] = [""]
    for index, argument in enumerate(arguments):
        *above, after = (comments[index] if index < len(comments) else None) or [""]
        lines += [*above, fill("{},{}", argument, after and f"  {after}")]
    return fill("{}({}\n)", function, join("\n", lines).indented(INDENT))
