"""Where in the user's source an instruction comes from."""

import linecache
from functools import cache
from pathlib import Path
from urllib.parse import quote, unquote

from cula_core.binary.ptx import Source, Statement


@cache
def for_ptx(file: str) -> str:
    """The compiler writes a file's name into the PTX as it is, where a quote or a backslash is an error."""
    return quote(file, safe="/<> ", errors="surrogateescape")


def line_of(source: Source) -> str:
    return f"{_file(source)}:{source.line}"


@cache
def path_of(source: Source) -> Path:
    return Path(_file(source)).absolute()


def place(statement: Statement) -> str:
    """The source line with its text, and the instruction with its line in the PTX."""
    instruction = f"{statement.opcode}, PTX line {statement.line}"
    source = next((each for each in statement.sources if each.line), None)
    if source is None:
        return f"an unknown source line ({instruction})"
    text = linecache.getline(_file(source), source.line).strip()
    return f"{line_of(source)} ({instruction})" + (f"\n      {text}" if text else "")


def _file(source: Source) -> str:
    return unquote(source.file, errors="surrogateescape")
