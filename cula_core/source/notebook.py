"""Search a Jupyter notebook, whose code cells share their names."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from cula_core.source.analysis.module import parse
from cula_core.source.finding import Finding

SUFFIX = ".ipynb"
# Outputs make a notebook much larger than its code.
MOST_BYTES = 256 << 20

# `%time` runs the rest of its line as Python.
_TIMED = re.compile(r"^([ \t]*)(%time(?:it)?)(?= +[^-\s])", re.MULTILINE)
# A line that IPython takes for itself: a magic or shell command, perhaps assigned, or a request for help.
_COMMAND = re.compile(
    r"^([ \t]*)(?:(?:\w[\w, ]*= *)?(?:%+[a-zA-Z]|!(?!=))|\?|[\w.*]+\?+ *$|(?:pip|conda|cd|ls) +[^\s=(])(?:.*\\\n)*.*",
    re.MULTILINE,
)


class NotebookError(Exception):
    """Why a notebook cannot be checked."""


def find(content: bytes, search: Callable[[str], list[Finding]]) -> list[Finding]:
    """What `search` finds in the code cells of the notebook `content`."""
    cells = _code_cells(content)
    if not any("cutlass" in text for text in cells.values()):
        return []
    numbers, texts = list(cells), [_python(text, number) for number, text in cells.items()]
    starts = list(accumulate((text.count("\n") + 1 for text in texts), initial=0))
    found = []
    for finding in search("\n".join(texts)):
        index = bisect_right(starts, finding.line - 1) - 1
        found.append(replace(finding, cell=numbers[index], line=finding.line - starts[index]))
    return found


def _code_cells(content: bytes) -> dict[int, str]:
    """The text of each code cell, by its number among all cells."""
    try:
        cells = enumerate(json.loads(content)["cells"], 1)
        texts = {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"}
    except ValueError as error:
        raise NotebookError(f"it is not a notebook, because it is not JSON: {error}") from None
    except (KeyError, TypeError):
        raise NotebookError("it is not a notebook of format 4; open and save it in Jupyter") from None
    return {number: re.sub(r"\r\n?", "\n", text) for number, text in texts.items()}


def _python(cell: str, number: int) -> str:
    """`cell` without IPython's own syntax. Every line and column keeps its place."""
    plain = _TIMED.sub(lambda match: match[1] + "if 1:".ljust(len(match[2])), cell)
    plain = _COMMAND.sub(lambda match: f"{match[1]}pass" + "\n" * match[0].count("\n"), plain)
    problem = None
    for text in (cell, plain):
        try:
            parse(text)
        except SyntaxError as error:
            problem = error
        else:
            return text
    if cell.lstrip().startswith("%%"):  # a cell in another language
        return ""
    raise NotebookError(
        f"line {problem and problem.lineno} of cell {number} does not parse: {problem and problem.msg}"
    )
