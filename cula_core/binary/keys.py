"""The keys of `cached`: which values may be in one, and when two are the same."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from inspect import isclass, isfunction
from math import copysign
from operator import attrgetter
from typing import Any

from cula_core.errors import ArgumentError


def definitions_in(value: Any) -> Iterator[Any]:
    """The classes and functions in a key. Raises `ArgumentError` for a value that may not be in one."""
    kind = type(value)
    if (
        value is None
        or kind in (bool, int, float, str, bytes)
        or (kind.__module__, kind.__name__) == ("torch", "dtype")
    ):
        return
    if (isclass(value) or isfunction(value)) and "<" not in value.__qualname__:
        yield value
    elif isinstance(value, Enum):
        yield from definitions_in(kind)
    elif isinstance(value, tuple) or (is_dataclass(kind) and value.__dataclass_params__.frozen):
        for part in (kind, *_parts(value)):
            yield from definitions_in(part)
    else:
        what = value.__qualname__ if isclass(value) or isfunction(value) else f"a {kind.__name__}"
        raise ArgumentError(
            f"cached cannot tell {what} from another in a later process. Use numbers, strings, None, dtypes, enums, "
            "classes and functions at the top of a module, and tuples or frozen dataclasses of those."
        )


def is_plain(key: tuple[Any, ...]) -> bool:
    """Whether a key that equals `key`, with the same type for each item, is the same. 0.0 equals -0.0."""
    return not any(_parts(each) or (type(each) is float and each == 0) for each in key)


def is_same(ours: Any, theirs: Any) -> bool:
    """Whether two values of a key have the same types and values throughout. Every launch may ask."""
    kind: Any = type(ours)
    if type(ours) is not type(theirs):
        return False
    if (split := _splitter(kind)) is None:
        return bool(ours == theirs) and (kind is not float or copysign(1, ours) == copysign(1, theirs))
    parts, others = split(ours), split(theirs)
    return len(parts) == len(others) and are_same(parts, others)


def are_same(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> bool:
    """`is_same` for each item of two tuples of one length."""
    for one, other in zip(ours, theirs):  # noqa: B905, SIM110
        if one is not other and not is_same(one, other):
            return False
    return True


def _parts(value: Any) -> tuple[Any, ...]:
    kind: Any = type(value)
    return () if (split := _splitter(kind)) is None else split(value)


@cache
def _splitter(kind: Any) -> Callable[[Any], tuple[Any, ...]] | None:
    """What gives the parts of a tuple or a dataclass."""
    if issubclass(kind, tuple):
        return tuple
    if not (is_dataclass(kind) and (names := [each.name for each in fields(kind)])):
        return None
    return attrgetter(*names) if len(names) > 1 else lambda value: (getattr(value, names[0]),)
