"""The builds that a run is about: what they make of a name or a call, and what all of them would take."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from cula_core.compat.moved import MOVED, RETIRED
from cula_core.source.drift import calls
from cula_core.source.drift.api import Api, Thing
from cula_core.source.drift.spellings import Spellings
from cula_core.source.private import private

COMPAT = "cula_core.compat"


class Trouble(NamedTuple):
    """The builds that lack or refuse something and those that deprecate it, each with what the newest one says."""

    lacking: tuple[str, ...] = ()
    deprecating: tuple[str, ...] = ()
    refusal: str = ""
    warning: str = ""

    def __bool__(self) -> bool:
        return bool(self.lacking or self.deprecating)


class Builds:
    """`names` are those that the code must run on. The others of `known` tell what a name used to mean."""

    def __init__(self, names: Iterable[str], known: Mapping[str, Api]) -> None:
        chosen = set(names)
        self.known = dict(known)
        self.named = {name: api for name, api in known.items() if name in chosen}
        self._spellings = Spellings(list(known.values()))
        self.subject, self.trouble = cache(self._subject), cache(self._trouble)
        self.replacement = cache(self._replacement)

    def having(self, path: str) -> tuple[str, ...]:
        """The known builds that have `path`, named or not."""
        return tuple(name for name, api in self.known.items() if _find(api, path))

    def varies(self, path: str) -> bool:
        """Whether some known build lacks `path`."""
        return len(self.having(path)) < len(self.known)

    def is_module(self, path: str) -> bool:
        things = (api.find(path) for api in self.known.values())
        is_alias = any(thing and thing.entry.kind in ("module", "submodule") for thing in things)
        return is_alias or any(api.module(path) for api in self.known.values())

    def needs_import(self, module: str) -> bool:
        """Whether importing the package around `module` may not be enough to reach it."""
        things = (api.find(module) for api in self.named.values())
        return any(thing and thing.entry.kind == "submodule" for thing in things)

    def text(self, path: str) -> str:
        """The string that CuTeDSL's functions take in place of `path`, if that is a member of one of MLIR's enums."""
        things = (api.find(path) for api in self.known.values())
        return next((thing.entry.detail for thing in things if thing and thing.entry.kind == "value"), "")

    def _subject(self, path: str) -> str | None:
        """The shortest beginning of `path` that is in trouble. It goes on past modules."""
        parts = path.split(".")
        for length in range(2, len(parts) + 1):
            prefix = ".".join(parts[:length])
            if (
                covers(prefix)
                and self.trouble(prefix)
                and (length == len(parts) or not self.is_module(prefix))
            ):
                return prefix
        return None

    def _trouble(self, path: str, module: bool = False) -> Trouble:
        """With `module`, the name is imported as one."""
        things = {name: api.module(path) if module else _find(api, path) for name, api in self.named.items()}
        warnings = {name: thing.warning for name, thing in things.items() if thing and thing.warning}
        lacking = tuple(name for name, thing in things.items() if not thing)
        return Trouble(lacking, tuple(warnings), warning=["", *warnings.values()][-1])

    def _replacement(self, path: str) -> str | None:
        """A name of CuTeDSL's that all the builds take for `path`, or else one of compat's."""
        family = self._spellings.of(path)
        if self._is_ambiguous(family):
            return None
        stated, name = self._spellings.stated(path), path.rpartition(".")[2]
        served = [
            each for each in family if not self.trouble(each) and (each in stated or self._is_meant(each))
        ]
        if served:
            return min(
                served, key=lambda each: (each not in stated, not each.endswith(f".{name}"), len(each))
            )
        for ours, spellings in MOVED.items():
            if all(_first(api, spellings) in (path, *family) for api in self.named.values()):
                return f"{COMPAT}.{ours}"
        return self.stand_in(path)

    def stand_in(self, path: str, call: calls.Call | None = None) -> str | None:
        """The function of compat that does what the function `path` did, if some build ever took `call`."""
        if call and not self._meant(path, call):
            return None
        family = (path, *self._spellings.of(path))
        return next((f"{COMPAT}.{ours}" for ours, old in RETIRED.items() if old in family), None)

    def _is_ambiguous(self, family: list[str]) -> bool:
        """Whether a build has two things where a later one has a single one."""
        meanings = ({self._spellings.meaning(api, each) for each in family} for api in self.named.values())
        return any(len(each - {None}) > 1 for each in meanings)

    def _is_meant(self, path: str) -> bool:
        """Whether `path` is there for users: it is where the thing is defined, or in a package around that."""
        module = path.rpartition(".")[0]
        homes = (thing.home for api in self.named.values() if (thing := api.find(path)))
        exported = all(module == "cutlass" or home.startswith((f"{module}.", f"{module}:")) for home in homes)
        return exported and "._" not in path

    def call_trouble(self, path: str, call: calls.Call) -> Trouble:
        """What the builds make of the arguments, once the function has a name that they take."""
        readings = {name: calls.read(thing, call) for name, thing in self._things(path).items()}
        taken = [each for each in readings.values() if not each.refusal]
        refusals = {
            name: why
            for name, each in readings.items()
            if (why := each.refusal or calls.shift(each, taken[-1]))
        }
        warnings = {name: each.warning for name, each in readings.items() if each.warning}
        return Trouble((*refusals,), (*warnings,), ["", *refusals.values()][-1], ["", *warnings.values()][-1])

    def plan(self, path: str, call: calls.Call) -> calls.Plan | None:
        """How to pass the arguments so that all the builds take them."""
        meant = self._meant(path, call)
        return calls.plan(call, meant, list(self._things(path).values())) if meant else None

    def _meant(self, path: str, call: calls.Call) -> calls.Reading | None:
        """How the newest build that takes a call reads it. A named one comes first."""
        things = (_find(api, path) for api in reversed([*self.known.values(), *self.named.values()]))
        readings = (calls.read(thing, call) for thing in things if thing)
        return next((each for each in readings if not each.refusal), None)

    def _things(self, path: str) -> dict[str, Thing]:
        """What `path`, or its replacement, reaches in each named build that has it."""
        if (old := self.subject(path)) and (new := self.replacement(old)):
            path = new + path.removeprefix(old)
        return {name: thing for name, api in self.named.items() if (thing := _find(api, path))}


def covers(path: str) -> bool:
    """Whether the facts speak of `path`: it is a public name of CuTeDSL's, or one that compat passes on."""
    ours = path.startswith(f"{COMPAT}.") and path.split(".")[2] in MOVED
    return ours or (path.startswith("cutlass.") and not private(path))


def _find(api: Api, path: str) -> Thing | None:
    if not path.startswith(f"{COMPAT}."):
        return api.find(path)
    name, *rest = path.split(".")[2:]
    spelling = _first(api, MOVED.get(name, ()))
    return api.find(".".join([spelling, *rest])) if spelling else None


def _first(api: Api, spellings: Iterable[str]) -> str | None:
    return next(filter(api.find, spellings), None)
