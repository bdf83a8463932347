"""The builds that a run is about: what they make of a name or a call, and what all of them would take."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from cula_core.compat.moved import MOVED, RETIRED
from cula_core.source.drift import calls
from cula_core.source.drift.api import Api, Thing
from cula_core.source.drift.spellings import Spellings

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
        return tuple(name for name, api in self.known.items() if api.find(path))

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

    def _subject(self, path: str, start: int) -> str | None:
        """The shortest beginning of `path`, past `start` parts, that is in trouble. It goes on past modules."""
        parts = path.split(".")
        for length in range(start + 1, len(parts) + 1):
            prefix = ".".join(parts[:length])
            if self.trouble(prefix) and (length == len(parts) or not self.is_module(prefix)):
                return prefix
        return None

    def _trouble(self, path: str, module: bool = False) -> Trouble:
        """With `module`, the name is imported as one."""
        things = {name: api.module(path) if module else api.find(path) for name, api in self.named.items()}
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

    def stand_in(self, path: str) -> str | None:
        """The function of compat that does what the function `path` did."""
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
        readings = {name: calls.read(thing, call) for name, thing in self._things(path).items()}
        refusals = {name: each.refusal for name, each in readings.items() if each.refusal}
        warnings = {name: each.warning for name, each in readings.items() if each.warning}
        return Trouble((*refusals,), (*warnings,), ["", *refusals.values()][-1], ["", *warnings.values()][-1])

    def plan(self, path: str, target: str, call: calls.Call) -> calls.Plan | None:
        """How to write a call of `path` as one of `target`. It means what the newest build that takes it reads."""
        things = (api.find(path) for api in [*self.known.values(), *self.named.values()])
        readings = [reading for thing in things if thing and not (reading := calls.read(thing, call)).refusal]
        return calls.plan(call, readings[-1], list(self._things(target).values())) if readings else None

    def _things(self, path: str) -> dict[str, Thing]:
        """What `path` reaches in each named build that has it. It may be one of compat's."""
        spellings = MOVED.get(path.removeprefix(f"{COMPAT}."), (path,))
        found = {name: api.find(_first(api, spellings) or path) for name, api in self.named.items()}
        return {name: thing for name, thing in found.items() if thing}


def _first(api: Api, spellings: Iterable[str]) -> str | None:
    return next(filter(api.find, spellings), None)
