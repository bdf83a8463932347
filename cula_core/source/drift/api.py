"""What one CuTeDSL build has: its modules and classes, and the names in each."""

from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

Kind = Literal["module", "submodule", "class", "function", "value", "alias"]

# Entries that describe their own namespace.
BASES = "__bases__"  # every class has it; its detail lists the classes that it inherits from
ITSELF = "__name__"  # every module has it; it carries the warning that importing the module gives
ANYTHING = "*"  # the namespace cannot be listed, so it may have any name

# What classes inherit from Python's own. It depends on the version of Python, so the facts leave it out.
_INHERITED = {
    "name",
    "value",
    "register",
    *(name for cls in (type, int, tuple, dict, Exception) for name in dir(cls)),
}


class Entry(NamedTuple):
    """What a name is.

    | kind | detail |
    |---|---|
    | `module` | Its own name |
    | `submodule` | The same, for one that is an attribute only once it has been imported |
    | `class`, `function` | Its signatures, as `signature.py` writes them |
    | `alias` | The namespace that defines the object, then its name there if that differs |
    | `value` | For a member of one of MLIR's enums, its text |

    `warning` is its deprecation. `retired` pairs each deprecated keyword, or whole signature, with its warning.
    """

    kind: Kind
    detail: str = ""
    warning: str = ""
    retired: tuple[tuple[str, str], ...] = ()


# The names in each module and class. A class is written `module:Class`.
Namespaces = dict[str, dict[str, Entry]]


class Thing(NamedTuple):
    """An object, which `home` identifies within a build, and the warning that one way of reaching it gives."""

    home: str
    entry: Entry
    warning: str = ""


class Api:
    """Looks up dotted names in one build."""

    def __init__(self, namespaces: Namespaces) -> None:
        self.namespaces = namespaces

    def find(self, path: str) -> Thing | None:
        """What `path` reaches. Past a plain value nothing is known, so all that follows one is taken to exist."""
        parent, _, name = path.rpartition(".")
        if not parent:
            return self.module(name)
        owner = self.find(parent)
        # A function may hide a module of its own name, which `from parent import name` still reads.
        if owner is None or owner.home not in self.namespaces:
            owner = self.module(parent) or owner
        return owner and self._member(owner, name)

    def module(self, name: str) -> Thing | None:
        """What `import name` loads."""
        if name not in self.namespaces:
            return None
        return Thing(name, Entry("module", name), self.namespaces[name][ITSELF].warning)

    def names(self, home: str) -> list[str]:
        """The names under which modules hold the thing at `home`."""
        return self._names.get(home, [])

    def attributes(self, cls: Thing) -> set[str]:
        return {name for space in self._lineage(cls.home) for name in self.namespaces[space]}

    def deprecated(self) -> Iterator[str]:
        """The names in modules that give a warning."""
        for space, entries in self.namespaces.items():
            if ":" not in space:
                yield from (f"{space}.{name}" for name, entry in entries.items() if entry.warning)

    def paths(self) -> Iterator[str]:
        """Each name of each module."""
        for space, entries in self.namespaces.items():
            if ":" not in space:
                yield from (f"{space}.{name}" for name in entries if name not in (ITSELF, ANYTHING))

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for path in self.paths():
            space, _, name = path.rpartition(".")
            names.setdefault(self._thing(space, name).home, []).append(path)
        return names

    def _member(self, owner: Thing, name: str) -> Thing | None:
        unknown = Thing(f"{owner.home}:{name}", Entry("value"))
        is_class = owner.entry.kind == "class"
        if owner.home not in self.namespaces or name.startswith("_" if is_class else "__"):
            return unknown
        spaces = list(self._lineage(owner.home))
        for space in spaces:
            if name in self.namespaces[space]:
                return self._thing(space, name)
        unlisted = any(ANYTHING in self.namespaces[space] for space in spaces)
        return unknown if unlisted or (is_class and name in _INHERITED) else None

    def _lineage(self, space: str) -> Iterator[str]:
        yield space
        for base in self.namespaces[space].get(BASES, Entry("value")).detail.split():
            yield from self._lineage(base)

    def _thing(self, space: str, name: str) -> Thing:
        entry = self.namespaces[space][name]
        if entry.kind in ("module", "submodule"):
            return Thing(entry.detail, entry, entry.warning or self.namespaces[entry.detail][ITSELF].warning)
        if entry.kind != "alias":
            return Thing(f"{space}:{name}", entry, entry.warning)
        home, _, other = entry.detail.partition(" ")
        return self._thing(home, other or name)._replace(warning=entry.warning)
