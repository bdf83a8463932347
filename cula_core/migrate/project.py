"""One run of the migration: paths in, files replaced, and out what was converted and what stays."""

import difflib
import os
import re
import shutil
import tempfile
import tokenize
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from pathlib import Path

from cula_core.errors import ArgumentError
from cula_core.lint.files import python_files
from cula_core.lint.finding import Finding
from cula_core.lint.scan import Unreadable, scan
from cula_core.lint.settings import Settings, nearest
from cula_core.migrate.convert import Left, convert

_FROM_IMPORT = re.compile(rb"from[ \t]+([\w.]+)[ \t]+import\b[ \t]*(\([^()]*\)|(?:\\\r?\n|[^\n])*)")
_THROUGH_MODULE = re.compile(rb"\.(_?(?:llvm|nvvm|arith|vector|ir|T))\.")


@dataclass
class Outcome:
    """What became of one file. `diff` is empty unless it was asked for."""

    changed: bool = False
    converted: list[Finding] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    diff: bytes = b""


@dataclass
class Report:
    """`allowed` counts the files that `[tool.cula.lint]` lets use private modules, which are not touched."""

    outcomes: dict[Path, Outcome] = field(default_factory=dict)
    failed: dict[Path, Unreadable] = field(default_factory=dict)
    allowed: int = 0


def migrate(paths: list[Path], *, ops: bool = False, write: bool = True) -> Report:
    """Convert the files under `paths`, or without `write` only work out the diffs."""
    files = list({os.path.realpath(file): file for path in paths for file in python_files(path)}.values())
    if not files:
        raise ArgumentError(
            f"No Python file is in {', '.join(map(str, paths))}. Name a file or a folder itself to migrate it "
            "if it is hidden, is a virtual environment or is listed in .gitignore."
        )
    known: dict[Path, Settings | None] = {}
    chosen = [file for file in files if not ((own := nearest(file.parent, known)) and own.allows(file))]
    borrowed = defaultdict(set)
    for pairs in scan(files, _borrowings):
        for module, name in () if isinstance(pairs, Unreadable) else pairs:
            borrowed[module].add(name)
    report = Report(allowed=len(files) - len(chosen))
    # The work is pickled for each batch of files, so the names travel as one string for each module.
    work = partial(_migrate_file, {module: " ".join(names) for module, names in borrowed.items()}, ops, write)
    for file, outcome in zip(chosen, scan(chosen, work), strict=True):
        if isinstance(outcome, Unreadable):
            report.failed[file] = outcome
        else:
            report.outcomes[file] = outcome
    return report


def _borrowings(file: Path) -> set[tuple[str, str]]:
    """The names that a file may take from another, each with the last name of that module."""
    data, pairs = file.read_bytes(), set()
    for module, names in _FROM_IMPORT.findall(data):
        if not module.startswith(b"cutlass"):
            words = re.findall(rb"(\w+)\.", data) if names.startswith(b"*") else re.findall(rb"\w+", names)
            stem = (
                module.rpartition(b".")[2].decode()
                or file.parents[min(len(module), len(file.parents)) - 1].name
            )
            pairs |= {(stem, word.decode()) for word in set(words)}
    for match in _THROUGH_MODULE.finditer(data):
        if owner := re.search(rb"\w+$", data[max(match.start() - 100, 0) : match.start()]):
            pairs.add((owner[0].decode(), match[1].decode()))
    return pairs


def _migrate_file(borrowed: dict[str, str], ops: bool, write: bool, file: Path) -> Outcome:
    data = file.read_bytes()
    encoding = tokenize.detect_encoding(BytesIO(data).readline)[0]
    source = data.decode(encoding)
    module = file.parent.name if file.stem == "__init__" else file.stem
    conversion = convert(source, ops=ops, borrowed=borrowed.get(module, "").split())
    outcome = Outcome(conversion.source != source, conversion.converted, conversion.left)
    if outcome.changed:
        if source.encode(encoding) != data:
            raise ValueError(f"its bytes would not survive being decoded from {encoding} and written back")
        if write:
            _replace(file.resolve(), conversion.source.encode(encoding))
        else:
            outcome.diff = _diff(file, data, conversion.source.encode(encoding))
    return outcome


def _replace(file: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, whatever happens."""
    file.open("ab").close()  # renaming would get past a file that is write-protected
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".cula-") as folder:
        draft = Path(folder, file.name)
        draft.write_bytes(data)
        shutil.copymode(file, draft)
        draft.replace(file)


def _diff(file: Path, old: bytes, new: bytes) -> bytes:
    name = os.fsencode(str(file).removeprefix(f"{Path.cwd()}/"))
    sides = (BytesIO(old).readlines(), BytesIO(new).readlines())
    lines = difflib.diff_bytes(difflib.unified_diff, *sides, b"a/" + name, b"b/" + name)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )
