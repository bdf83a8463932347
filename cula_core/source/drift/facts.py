"""The file that holds what each tested build has. `python -m tools.api_facts` writes it.

It is JSON Lines. After the header, `{"build": B, "like": A}` starts B as a copy of A, and `{"in": N}` turns to the
namespace N. Each list that follows has some names, and then the fields of their `Entry`, or nothing if they are gone.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from cula_core.source.drift.api import Api, Entry, Namespaces

FILE = Path(__file__).with_name("facts.jsonl")
HEADER = {"format": "cula-api-facts", "version": 1}


@cache
def shipped() -> dict[str, Api]:
    """The tested builds, oldest first."""
    return {build: Api(names) for build, names in loads(FILE.read_text(encoding="utf-8")).items()}


def loads(text: str) -> dict[str, Namespaces]:
    header, *rows = json.loads(f"[{','.join(text.splitlines())}]")
    assert header == HEADER
    builds: dict[str, Namespaces] = {}
    for row in rows:
        match row:
            case {"build": build, "like": like}:
                namespaces = builds[build] = dict(builds[like]) if like else {}
            case {"in": space}:
                entries = namespaces[space] = dict(namespaces.get(space, {}))
            case [names]:
                for name in names.split():
                    del entries[name]
                if not entries:
                    del namespaces[space]
            case [names, *fields]:
                entry = Entry(*fields)
                entry = entry._replace(retired=tuple((what, why) for what, why in entry.retired))
                entries.update(dict.fromkeys(names.split(), entry))
    return builds


def dumps(builds: Mapping[str, Namespaces]) -> str:
    """Each build is written as its changes from whichever earlier one is most like it."""
    rows: list[Any] = [HEADER]
    earlier: dict[str, Namespaces] = {"": {}}
    for build, namespaces in builds.items():
        changes = {like: list(_changes(old, namespaces)) for like, old in reversed(earlier.items())}
        like = min(changes, key=lambda each: len(changes[each]))
        rows += [{"build": build, "like": like}, *changes[like]]
        earlier[build] = namespaces
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


def _changes(old: Namespaces, new: Namespaces) -> Iterator[Any]:
    for space in sorted({*old, *new}):
        before, after = old.get(space, {}), new.get(space, {})
        if before == after:
            continue
        groups = defaultdict(list)
        for name, entry in sorted(after.items()):
            if before.get(name) != entry:
                groups[entry].append(name)
        yield {"in": space}
        for entry, names in groups.items():
            fields = list(entry)
            while not fields[-1]:
                fields.pop()
            yield [" ".join(names), *fields]
        if gone := sorted({*before} - {*after}):
            yield [" ".join(gone)]
