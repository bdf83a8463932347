"""Seeded operands. The first two of a kind meet in every pair of its edge values, and random values follow."""

from functools import cache
from random import Random

import numpy as np

CASES = 1536
FLOATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52), "e4m3": (4, 3), "e5m2": (5, 2)}
"""The bits of the exponent and of the mantissa."""
_COUNTS = (0, 1, 2, 7, 8, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1 << 31, (1 << 32) - 1)
_LIMITS = (-126, -25, -24, -17, -15, -14, -10, -7, 7, 8, 15, 16, 23, 24, 30, 31, 32, 62, 63, 64, 126)
"""Exponents at which some format or integer ends."""


def bits(kind):
    """The width of the register that holds a value. `i8` lies in 16 bits, as PTX has it."""
    if kind in ("i8", "i16", "f16", "bf16"):
        return 16
    return 64 if kind in ("i64", "f64", "whole_f64") else 32


@cache
def operands(kind, position):
    """The bits of `CASES` values."""
    random, edges = Random(f"{kind} {position}"), _edges(kind)
    if position < 2:
        values = [(first, second)[position] for first in edges for second in edges]
    else:
        values = [edges[random.getrandbits(16) % len(edges)] for _ in range(len(edges) ** 2)]
    values += [_random(kind, random) for _ in range(CASES - len(values))]
    return np.array(values, np.uint64)


def _edges(kind):
    if kind in FLOATS:
        exponent, mantissa = FLOATS[kind]
        unit = 1 << mantissa
        one, infinity = ((1 << exponent - 1) - 1) * unit, ((1 << exponent) - 1) * unit
        sizes = [0, 1, unit - 1, unit, one - unit, one - 1, one, one + 1, one + unit + unit // 4]
        sizes += [infinity - 2 * unit, infinity - unit, infinity - 1, infinity, infinity + 5]
        sizes += [infinity + unit // 2 + 3]
        return [each | sign << exponent + mantissa for each in sizes for sign in (0, 1)]
    if kind.endswith("x2"):
        halves = _edges(kind[:-2])
        return [low | high << 16 for low, high in zip(halves, halves[7:] + halves[:7], strict=True)]
    if kind[0] == "i":
        size = bits(kind)
        powers = [1 << each for each in (0, 1, 7, 8, 15, 16, 23, 31, 32, 63) if each < size]
        return sorted({value % (1 << size) for each in powers for value in (each - 1, each, -each)})
    return _COUNTS if kind == "count" else ()


def _random(kind, random):
    draw = random.getrandbits
    if kind in FLOATS:
        return _random_float(*FLOATS[kind], draw)
    if kind.endswith("x2"):
        return _random(kind[:-2], random) | _random(kind[:-2], random) << 16
    if kind.startswith("whole_"):
        return _whole_numbers(kind.removeprefix("whole_"), draw)
    if kind[0] == "i":
        size = bits(kind)
        value = _with_ties(draw(size), size, draw) >> draw(1) * (draw(8) % size)
        return value ^ draw(1) * ((1 << size) - 1)
    small = {"pred": draw(1), "count": draw(8) % 70, "few": draw(2), "lane": draw(5), "offset": draw(4) - 8}
    return small[kind] % (1 << 32)


def _random_float(exponent, mantissa, draw):
    bias = (1 << exponent - 1) - 1
    near_one, at_limit = bias + draw(3) - 4, bias + _LIMITS[draw(16) % len(_LIMITS)]
    field = (near_one, near_one, min(max(at_limit, 0), 2 * bias), draw(exponent))[draw(2)]
    return (draw(1) << exponent | field) << mantissa | _with_ties(draw(mantissa), mantissa, draw)


def _with_ties(value, size, draw):
    """Half of all values end in a run of zeros or ones, where rounding is hardest."""
    run = (1 << draw(8) % size) - 1
    return (value, value, value & ~run, value | run)[draw(2)]


def _whole_numbers(kind, draw):
    """A register full of numbers from 1 to 7 in size, whose sums of products are exact in any order."""
    exponent, mantissa = FLOATS[kind]
    size, word = 1 + exponent + mantissa, 0
    for _ in range(max(32 // size, 1)):
        scale = draw(8) % 3
        fraction = draw(2) >> 2 - scale << mantissa - scale
        word = word << size | (draw(1) << exponent | (1 << exponent - 1) - 1 + scale) << mantissa | fraction
    return word
