"""Write text, tables and JSON. No string is ever read as markup, and a pipe gets no colour."""

import errno
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

Cell = str | Text


def print_json(data: Any) -> None:
    typer.echo(json.dumps(data, indent=2))


def line(text: Cell = "", style: str = "") -> None:
    """Print `text` unbroken, so that a command or a line of a diff can be copied."""
    _console().print(text, style=style, soft_wrap=True)


def paragraph(text: Cell, style: str = "", indent: int = 0) -> None:
    """Print `text`, wrapped to the width of the terminal."""
    _show(Padding(Text.assemble(text, style=style), (0, 0, 0, indent), expand=False))


def table(rows: Iterable[Sequence[Cell]], header: Sequence[str] = (), *, whole_names: bool = False) -> None:
    """Print aligned columns. A cell that is too long wraps, and is never cut; with `whole_names` the first does not."""
    grid = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        grid.add_row(*row)
    for column in grid.columns:
        column.overflow = "fold"
    if whole_names:
        grid.columns[0].no_wrap = True
    _show(grid)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _show(renderable: RenderableType) -> None:
    for segments in _console().render_lines(renderable, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        line(text)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit without a word."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def _console() -> Console:
    return _Console(markup=False, emoji=False, highlight=False)
