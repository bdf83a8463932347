"""Pieces of new source.

A piece is a string whose lines are indented relative to its first. It can hold two kinds of invisible token,
both made with NUL, which Python source never has: a newline inside a string literal, which must not be
indented, and marks. A mark records what the piece relies on, such as an import. Rules may so build pieces
and throw them away freely: only the marks that reach the final text count.
"""

import re
from collections.abc import Hashable, Iterable, Sequence

STRING_NEWLINE = "\0n\0"
INDENT = "    "

_TOKEN = re.compile(r"\0(\d+|n)\0")


class Loose(str):
    """An expression that needs parentheses as an operand."""


def tight(code: str) -> str:
    """`code` as it can stand before a dot or beside an operator."""
    return f"({code})" if isinstance(code, Loose) else code


def visible(code: str) -> str:
    """`code` as it is written to the file."""
    return _TOKEN.sub(lambda token: "\n" * (token[1] == "n"), code)


def indented(code: str, indent: str) -> str:
    """`code` with `indent` before each line that has text, but the first."""
    return re.sub(r"\n(?!\n)", f"\n{indent}", code)


def sequence(items: Sequence[str]) -> str:
    """A tuple display."""
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def call(function: str, arguments: Sequence[str], room: float, comments: Sequence[list[str]] = ()) -> str:
    """A call on one line if it fits `room`, or else with a line for each argument.

    `comments` has those of the first arguments: an argument's last goes after it, and the others above.
    """
    line = f"{function}({', '.join(arguments)})"
    text = visible(line)
    if not any(comments) and (not arguments or ("\n" not in text and len(text) <= room)):
        return line
    lines = []
    for index, argument in enumerate(arguments):
        *above, after = (comments[index] if index < len(comments) else None) or [""]
        lines += [*above, f"{argument},{after and '  '}{after}"]
    body = indented("\n" + "\n".join(lines), INDENT)
    return f"{function}({body}\n)"


class Marks:
    """The marks of one file."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Hashable, ...], int] = {}

    def of(self, *fact: Hashable) -> str:
        return f"\0{self._numbers.setdefault(fact, len(self._numbers))}\0"

    def found(self, pieces: Iterable[str]) -> set[tuple[Hashable, ...]]:
        facts = list(self._numbers)
        return {facts[int(token)] for piece in pieces for token in _TOKEN.findall(piece) if token != "n"}
