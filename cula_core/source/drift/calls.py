"""How a build reads a call's arguments, and how to write them so that several builds read them alike."""

import re
from collections.abc import Sequence
from inspect import Parameter
from typing import NamedTuple

from cula_core.source.drift import signature
from cula_core.source.drift.api import Thing

# CuTeDSL's preprocessor reads these loops itself, and passes over keywords that the functions do not have.
_LOOPS = "cutlass.base_dsl.ast_helpers:range"
# A parameter that became several, which all get its value.
_SPLIT = {"ab_dtype": ("a_dtype", "b_dtype")}


class Argument(NamedTuple):
    """`keyword` is empty for a positional one. A `plain` one has no effect, so it may be repeated or left out."""

    keyword: str
    text: str
    plain: bool


class Call(NamedTuple):
    """It is `open` if it also has `*arguments` or `**keywords`."""

    arguments: tuple[Argument, ...]
    open: bool = False


class Reading(NamedTuple):
    """Why a build refuses a call, or else the parameter that each argument fills and the warning that it gives."""

    refusal: str = ""
    overload: str = ""
    parameters: tuple[str, ...] = ()
    warning: str = ""


# For each argument, the keywords to pass it under: none to leave it out, and "" for a position.
Plan = list[list[str]]


def read(thing: Thing, call: Call) -> Reading:
    if thing.entry.kind not in ("class", "function"):
        return Reading()
    readings = [_read(thing, overload, call) for overload in signature.overloads(thing.entry.detail)]
    taken = [each for each in readings if not each.refusal]
    if not taken:
        return Reading() if thing.home.startswith(_LOOPS) else readings[0]
    # Overloads of one length differ only in their types, which the source shows only by its words.
    return max(taken, key=lambda each: (_likeness(each, call), not each.warning))


def _read(thing: Thing, overload: str, call: Call) -> Reading:
    try:
        parameters = signature.bind(overload, [each.keyword for each in call.arguments], partial=call.open)
    except TypeError as error:
        return Reading(refusal=str(error))
    passed = [name for name, each in zip(parameters, call.arguments, strict=True) if each.text != "None"]
    warnings = (why for what, why in thing.entry.retired if what == overload or what in passed)
    return Reading("", overload, parameters, next(warnings, ""))


def shift(reading: Reading, meant: Reading) -> str:
    """How `reading` gives an argument to another parameter than was meant, if it does. A new name is no shift."""
    for position, (name, other) in enumerate(zip(reading.parameters, meant.parameters, strict=False), 1):
        if name != other and (name in _positional(meant.overload) or other in _positional(reading.overload)):
            return (
                f"it takes argument {position} for `{name}`, and not for `{other}`"
                if "*" not in (name, other)
                else ""
            )
    return ""


def _likeness(reading: Reading, call: Call) -> int:
    pairs = zip(reading.parameters, call.arguments, strict=True)
    return sum(bool(_words(name) & _words(argument.text)) for name, argument in pairs)


def _words(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Za-z][a-z]{2,}", text)}


def plan(call: Call, meant: Reading, targets: Sequence[Thing]) -> Plan | None:
    """The least change after which each of `targets` reads `call` as `meant`, with no warning. The order stays."""
    if call.open or len(meant.parameters) != len(call.arguments):
        return None
    retired = {what: why for target in targets for what, why in target.entry.retired}
    wanted: list[tuple[int, str]] = []
    for index, (name, argument) in enumerate(zip(meant.parameters, call.arguments, strict=True)):
        names = _successors(name, retired, split=meant.overload in retired)
        if len(names) != 1 and not argument.plain:
            return None
        wanted += [(index, each) for each in names]
    # What each target calls those parameters.
    names_in = [[_renamed(name, meant.overload, target) for _, name in wanted] for target in targets]
    today = sum(not call.arguments[index].keyword for index, _ in wanted)
    for positional in sorted(range(len(wanted) + 1), key=lambda count: abs(count - today)):
        keywords = [""] * positional + names_in[0][positional:]
        if all(_lands(keywords, names, target) for names, target in zip(names_in, targets, strict=True)):
            result: Plan = [[] for _ in call.arguments]
            for (index, _), keyword in zip(wanted, keywords, strict=True):
                result[index].append(keyword)
            return result
    return None


def _successors(name: str, retired: dict[str, str], split: bool) -> Sequence[str]:
    warning = retired.get(name, "")
    if "remove it" in warning:
        return ()
    if stated := re.search(r"use (\w+) instead", warning):
        return (stated[1],)
    return _SPLIT.get(name, (name,)) if split else (name,)


def _renamed(name: str, overload: str, target: Thing) -> str:
    """A parameter was renamed if a new name stands in its place, in a list that is otherwise as long or longer."""
    old, new = (_positional(each) for each in (overload, signature.overloads(target.entry.detail)[0]))
    if name in old and len(old) <= len(new) and name not in re.findall(r"\w+", target.entry.detail):
        other = new[old.index(name)]
        return name if other in old else other
    return name


def _positional(overload: str) -> list[str]:
    parameters = signature.read(overload).parameters.values()
    return [each.name for each in parameters if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]


def _lands(keywords: list[str], names: list[str], target: Thing) -> bool:
    reading = read(target, Call(tuple(map(Argument, keywords, names, [True] * len(names)))))
    return not (reading.refusal or reading.warning) and list(reading.parameters) == names
