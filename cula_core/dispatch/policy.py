"""The grammar that `CULA_BACKEND`, `use()` and `--backend` share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from cula_core.dispatch.registry import Registry
from cula_core.errors import ArgumentError, UnknownNameError

MAX_LENGTH = 1 << 16

_ITEM = re.compile(r"(?P<never>-)?(?P<backend>\w+)|(?P<pattern>[\w.*]+)=(?P<forced>\w+)", re.ASCII)
_GRAMMAR = "Write `asm` to prefer a backend, `ex2=asm` or `tcgen05_*=asm` to force one, `-cute` to bar one."


@dataclass(frozen=True)
class Layer:
    """One parsed setting. `forced` holds (pattern, backend) pairs, the most specific first."""

    preferred: tuple[str, ...] = ()
    forced: tuple[tuple[str, str], ...] = ()
    barred: frozenset[str] = frozenset()

    def __str__(self) -> str:
        forced = (f"{pattern}={backend}" for pattern, backend in self.forced)
        return ",".join([*forced, *self.preferred, *(f"-{name}" for name in sorted(self.barred))])


@dataclass(frozen=True)
class Plan:
    """What a policy says about one op: try `preferred`; then `forced` alone, or else all but `barred`."""

    preferred: tuple[str, ...]
    forced: str | None
    barred: frozenset[str]


def parse(text: str, registry: Registry, source: str) -> Layer:
    """Read one setting, checking every name. `source` says where it came from."""
    if not isinstance(text, str):
        raise ArgumentError(f"A policy is a str, not {type(text).__name__}. {_GRAMMAR}")
    if len(text) > MAX_LENGTH:
        raise ArgumentError(f"The policy in {source} is longer than the limit of {MAX_LENGTH} characters.")
    where = f" in {source}"
    preferred, barred = [], set()
    forced: dict[str, str] = {}
    for written in text.lstrip("\ufeff").split(","):
        if not (item := "".join(written.lower().split())):
            continue
        if not (match := _ITEM.fullmatch(item)):
            raise ArgumentError(f"Cannot read {written.strip()!r}{where}. {_GRAMMAR}")
        name = match["backend"] or match["forced"]
        # A plugin that did not load refuses every call, so naming it costs only the ops forced to it.
        if name not in registry.unloaded:
            registry.backend(name, where)
        if match["pattern"]:
            pattern = re.sub(r"\*+", "*", match["pattern"].removeprefix("ops.").replace(".", "_"))
            if name not in registry.unloaded and not any(fnmatchcase(op, pattern) for op in registry.ops):
                raise UnknownNameError("op", pattern, registry.ops, where)
            if forced.setdefault(pattern, name) != name:
                raise ArgumentError(
                    f"{pattern} is forced to both {forced[pattern]} and {name}{where}. Keep one."
                )
        elif match["never"]:
            barred.add(name)
        else:
            preferred.append(name)
    if both := barred.intersection(preferred):
        raise ArgumentError(f"{min(both)} is both preferred and barred{where}. Keep one.")
    # An exact name beats a pattern, a longer pattern a shorter one, and a later item an earlier one.
    ranked = sorted(forced.items(), key=lambda item: ("*" not in item[0], len(item[0].replace("*", ""))))[
        ::-1
    ]
    return Layer(tuple(dict.fromkeys(preferred)), tuple(ranked), frozenset(barred))


def plan(layers: Sequence[Layer], op: str) -> Plan:
    """Apply `layers`, the innermost first, to one op."""
    preferred: list[str] = []
    barred: set[str] = set()
    for layer in layers:
        for pattern, backend in layer.forced:
            if fnmatchcase(op, pattern) and backend not in barred:
                return Plan(tuple(preferred), backend, frozenset(barred))
        preferred += [name for name in layer.preferred if name not in barred and name not in preferred]
        barred |= layer.barred.difference(preferred)
    return Plan(tuple(preferred), None, frozenset(barred))
