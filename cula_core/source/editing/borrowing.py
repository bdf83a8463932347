"""Which names the files of a library may take from each other.

An import of such a name must stay, and no new import may take the name.
"""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cula_core.source.scan import Unreadable, scan

_FROM_IMPORT = re.compile(r"from[ \t]+([\w.]+)[ \t]+import\b[ \t]*(\((?:#.*|[^()#]+)*|(?:\\\r?\n|[^\n])*)")
_RENAMING = re.compile(r"(\w+)[ \t]+as[ \t]+(\w+)")
# `alias = a.module`, or the same through `import_module`.
_ALIAS = re.compile(
    r"""^[ \t]*(\w+) = (?:[\w.]*import_module\(["'])?(?:\w*\.)*(\w+)\b(?![.(\[])""", re.MULTILINE
)
# `owner.member`, or `owner, "member"` as `getattr` takes them.
_MEMBER = re.compile(r"""\b(\w+)(?:\.|, *["'])(?=(\w+))""")
_WORD = re.compile(r"\w+")


class _Takings(NamedTuple):
    """What one file may take: names, each with its module's last name, and all the names of the `starred`."""

    names: set[tuple[str, str]]
    starred: set[str]


class Borrowed:
    """Modules are known by their last name, so a namesake can keep an import that could go."""

    def __init__(self, files: list[Path]) -> None:
        names, starred, ours = defaultdict(set), defaultdict(set), frozenset(map(_module_name, files))
        for file, takings in zip(files, scan(files, partial(_takings, ours)), strict=True):
            if file.is_symlink():  # what is taken from a link is taken from its file
                starred[_module_name(file)].add(_module_name(file.resolve()))
            names[file.parent.name].add(file.stem)  # a package's own names must not hide its modules
            names[file.parent.parent.name].add(file.parent.name)
            if not isinstance(takings, Unreadable):
                starred[_module_name(file)] |= takings.starred
                for module, name in takings.names:
                    names[module].add(name)
        # What is taken from a module may have reached it through `import *`.
        pending = list(starred)
        while pending:
            taken = names[module := pending.pop()]
            for source in starred.get(module, ()):
                if not taken <= names[source]:
                    names[source] |= taken
                    pending.append(source)
        # This is pickled for each batch of files, so the names travel as one string for each module.
        self._names = {module: " ".join(each) for module, each in names.items() if module in ours}

    def from_file(self, file: Path) -> frozenset[str]:
        """The names that other files may take from `file`."""
        return frozenset(self._names.get(_module_name(file), "").split())


def _module_name(file: Path) -> str:
    return file.parent.name if file.stem == "__init__" else file.stem


def _takings(ours: frozenset[str], file: Path) -> _Takings:
    text, takings = file.read_bytes().decode("latin-1"), _Takings(set(), set())
    for path, names in _FROM_IMPORT.findall(text):
        module = path.rpartition(".")[2] or file.parents[min(len(path), len(file.parents)) - 1].name
        if module in ours and path.partition(".")[0] != "cutlass":
            takings.names.update(
                (module, word) for word in _WORD.findall(text if names[:1] == "*" else names)
            )
            takings.starred.update([module] * (names[:1] == "*"))
    aliases = defaultdict(set)
    for name, alias in [*_RENAMING.findall(text), *(pair[::-1] for pair in _ALIAS.findall(text))]:
        aliases[alias].add(name)
    for owner, member in set(_MEMBER.findall(text)):
        takings.names.update((module, member) for module in {owner, *aliases.get(owner, ())} & ours)
    return takings
