"""Which other names mean the same as a name, judged over every build that is known."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

from cula_core.source.drift import signature
from cula_core.source.drift.api import Api, Thing

_STATED = re.compile(r"\buse `?([\w.]+)`? instead", re.IGNORECASE)


class Spellings:
    """Two names mean the same in a build if they hold one object, or if one is deprecated for the other and can
    be swapped for it as it stands. A warning alone proves nothing: some name a function with other arguments.
    """

    def __init__(self, known: Sequence[Api]) -> None:
        self._known = known
        self.of = cache(self._of)
        self._successors = cache(self._successors_in)

    def meaning(self, api: Api, path: str) -> str | None:
        """What identifies the thing that `path` stands for in one build, if that has it."""
        thing = api.find(path)
        return thing and self._last(api, thing.home)

    def stated(self, path: str) -> list[str]:
        """The names that the warnings of `path` recommend, newest first."""
        things = ((api, api.find(path)) for api in reversed(self._known))
        return [new for api, thing in things if thing and (new := _stated(api, path, thing))]

    def _of(self, path: str) -> list[str]:
        """The names that mean what `path` means, in every build that has both."""
        family, waiting = {path: True}, [path]
        while waiting:
            for other in self._neighbours(waiting.pop()):
                if other not in family:
                    family[other] = self._agree(path, other)
                    waiting += [other] * family[other]
        return sorted(other for other, agrees in family.items() if agrees and other != path)

    def _agree(self, one: str, other: str) -> bool:
        meanings = ((self.meaning(api, one), self.meaning(api, other)) for api in self._known)
        return all(first == second for first, second in meanings if first and second)

    def _neighbours(self, path: str) -> Iterator[str]:
        for api in self._known:
            if home := self.meaning(api, path):
                for each in (home, *(old for old in self._successors(api) if self._last(api, old) == home)):
                    yield from api.names(each)

    def _last(self, api: Api, home: str) -> str:
        successors, seen = self._successors(api), {home}
        while (new := successors.get(home, home)) not in seen:
            seen.add(home := new)
        return home

    def _successors_in(self, api: Api) -> dict[str, str]:
        """From the home of each deprecated thing to that of its successor. What one build states holds in all."""
        pairs = ((api.find(old), api.find(new)) for old, new in self._swaps)
        return {old.home: new.home for old, new in pairs if old and new and _fits(api, old, new)}

    @cached_property
    def _swaps(self) -> list[tuple[str, str]]:
        found: dict[tuple[str, str], None] = {}
        for api in self._known:
            for path in api.deprecated():
                if (thing := api.find(path)) and (new := _stated(api, path, thing)):
                    found[path, new] = None
        return list(found)


def _stated(api: Api, path: str, thing: Thing) -> str | None:
    """The full name that a warning recommends. It may be given from `cutlass` or from any module around `path`."""
    if not (match := _STATED.search(thing.warning)):
        return None
    parts = path.split(".")
    for length in range(len(parts)):
        new = ".".join([*parts[:length], match[1]])
        found = api.find(new)
        if found and not found.warning:
            return new
    return None


def _fits(api: Api, old: Thing, new: Thing) -> bool:
    """Whether `new` takes every use of `old` as it stands."""
    if old.home == new.home or old.entry.kind != new.entry.kind or old.entry.kind == "value":
        return False
    same_name = old.home.rpartition(":")[2] == new.home.rpartition(":")[2]
    if old.entry.kind == "class":
        return same_name and api.attributes(old) <= api.attributes(new)
    before, after = (signature.read(each.entry.detail).parameters for each in (old, new))
    added = [after[name] for name in after if name not in before]
    kept = [name for name in after if name in before] == list(before)
    return kept and (not added or (same_name and all(each.default is None for each in added)))
