"""Which names the files of a library may take from each other. An import of such a name must stay."""

import re
from collections import defaultdict
from pathlib import Path

from cula_core.source.lint.scan import Unreadable, scan

_FROM_IMPORT = re.compile(rb"from[ \t]+([\w.]+)[ \t]+import\b[ \t]*(\([^()]*\)|(?:\\\r?\n|[^\n])*)")
# What `import *` could have brought of the names that a migration drops: a module, or a class.
_MAY_BE_IMPORTED = re.compile(rb"\b(?:\w+(?=\.)|[A-Z]\w+)")
_THROUGH_MODULE = re.compile(rb"\.(_?(?:llvm|nvvm|arith|vector|ir|T))\.")


class Borrowed:
    """Modules are known by their last name, so a namesake can keep an import that could go."""

    def __init__(self, files: list[Path]) -> None:
        names = defaultdict(set)
        for pairs in scan(files, _borrowings):
            for module, name in () if isinstance(pairs, Unreadable) else pairs:
                names[module].add(name)
        # This is pickled for each batch of files, so the names travel as one string for each module.
        self._names = {module: " ".join(each) for module, each in names.items()}

    def from_file(self, file: Path) -> list[str]:
        return self._names.get(file.parent.name if file.stem == "__init__" else file.stem, "").split()


def _borrowings(file: Path) -> set[tuple[str, str]]:
    """The names that a file may take from another, each with the last name of that module."""
    data, pairs = file.read_bytes(), set()
    for module, names in _FROM_IMPORT.findall(data):
        if not module.startswith(b"cutlass"):
            words = _MAY_BE_IMPORTED.findall(data) if names.startswith(b"*") else re.findall(rb"\w+", names)
            stem = (
                module.rpartition(b".")[2].decode()
                or file.parents[min(len(module), len(file.parents)) - 1].name
            )
            pairs |= {(stem, word.decode()) for word in set(words)}
    for match in _THROUGH_MODULE.finditer(data):
        if owner := re.search(rb"\w+$", data[max(match.start() - 100, 0) : match.start()]):
            pairs.add((owner[0].decode(), match[1].decode()))
    return pairs
