"""Every form of a scalar op in one kernel, on edge values, and exact arithmetic to compare it with."""

import itertools
import math
import random
import struct
from fractions import Fraction

import numpy as np
import pytest
from cutlass import (
    BFloat16,
    Boolean,
    Float16,
    Float32,
    Float64,
    Int8,
    Int16,
    Int32,
    Int64,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    cute,
)

import cula_core
from cula_core import ops
from cula_core.dsl import raw
from cula_core.errors import ArgumentError

SIGNED = {8: Int8, 16: Int16, 32: Int32, 64: Int64}
INTEGERS = (Int16, Uint16, Int32, Uint32, Int64, Uint64)
BYTES = (Int8, Uint8)
# The fraction bits and the largest exponent of each format.
FLOATS = {Float16: (10, 15), BFloat16: (7, 127), Float32: (23, 127), Float64: (52, 1023)}
THREADS = 64
UNSPECIFIED = None


def cases(**references):
    """One case for each op, which alone is forced to the backend."""
    return [pytest.param(op, each, id=op, marks=pytest.mark.executes(op)) for op, each in references.items()]


def combinations(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def limits(dtype):
    least = -(1 << dtype.width - 1) if dtype.signed else 0
    return least, least + (1 << dtype.width) - 1


def wrapped(number, dtype):
    least = limits(dtype)[0]
    return (number - least) % (1 << dtype.width) + least


def clamped(number, dtype):
    return min(max(number, limits(dtype)[0]), limits(dtype)[1])


def tiny(dtype):
    return 2.0 ** (1 - FLOATS[dtype][1])


def largest(dtype):
    return math.ldexp(2 - 2.0 ** -FLOATS[dtype][0], FLOATS[dtype][1])


def flushed(x, dtype):
    return math.copysign(0, x) if abs(x) < tiny(dtype) else x


def whole(exact, rnd):
    return {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[rnd[:2]](exact)


def rounded(exact, dtype, rnd="rn"):
    """A `Fraction` or a float, rounded once to `dtype`."""
    if isinstance(exact, float) and not (math.isfinite(exact) and exact):
        return exact
    exact, (digits, top) = Fraction(exact), FLOATS[dtype]
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, 1 - top) - digits)
    size, sign = abs(whole(exact / step, rnd) * step), -1 if exact < 0 else 1
    if size > largest(dtype):
        size = math.inf if rnd in ("rn", "rm" if sign < 0 else "rp") else largest(dtype)
    return math.copysign(size, sign)


def edges(dtype):
    if dtype is Boolean:
        return [0, 1]
    if dtype not in FLOATS:
        least, most = limits(dtype)
        middle = (least + most + 1) // 2
        return [wrapped(x, dtype) for x in (0, 1, 2, 7, -1, -7, least, least + 1, most, middle - 1, middle)]
    ulp = 2.0 ** -FLOATS[dtype][0]
    sizes = [0.0, 1.0, 1 + ulp, ulp / 2, 2.5, tiny(dtype), tiny(dtype) / 4, largest(dtype), math.inf]
    return [*sizes, *(-size for size in sizes), math.nan]


def rows_of(columns, count):
    """`count` rows of operands: combinations of each column's edges, then random ones.

    A column is a DSL class, or a list of the only values that its `Int32` may take.
    """
    generator = random.Random(0)

    def draw(column):
        if isinstance(column, list) or column is Boolean:
            return generator.choice(column if isinstance(column, list) else (0, 1))
        if column in FLOATS:
            return rounded(
                math.ldexp(generator.uniform(-1, 1), generator.choice((0, 1, 2, 8, 15, 32, 64))), column
            )
        return wrapped(
            generator.getrandbits(column.width) >> generator.choice((0, 0, column.width // 2)), column
        )

    special = list(itertools.product(*(each if isinstance(each, list) else edges(each) for each in columns)))
    special = generator.sample(special, min(len(special), count * 7 // 8))
    return special + [tuple(map(draw, columns)) for _ in range(count - len(special))]


def to_bits(number, dtype):
    if dtype is BFloat16:
        return to_bits(number, Float32) >> 16
    if dtype in FLOATS:
        return int.from_bytes(struct.pack(_layout(dtype), number), "little", signed=True)
    return wrapped(number, Int64)


def from_bits(bits, dtype):
    if dtype is BFloat16:
        return from_bits(bits << 16, Float32)
    if dtype in FLOATS:
        return struct.unpack(
            _layout(dtype), (bits % (1 << dtype.width)).to_bytes(dtype.width // 8, "little")
        )[0]
    return bits if dtype is Boolean else wrapped(bits, dtype)


def _layout(dtype):
    return {16: "<e", 32: "<f", 64: "<d"}[dtype.width]


def _types(columns):
    return [Int32 if isinstance(column, list) else column for column in columns]


def _is_served(device, op, columns, modifiers):
    try:
        with cula_core.use(f"{op}={device.backend}"):
            return cula_core.supports(op, *_types(columns), arch=device.arch, **modifiers)
    except ArgumentError:
        return False


def _same(actual, expected, signless_zero):
    if isinstance(expected, float) and not (signless_zero and expected == 0):
        return repr(actual) == repr(expected)
    return expected is UNSPECIFIED or actual == expected


def check_forms(device, op, operands, modifiers, reference, count=128):
    """Run each combination of `operands` and `modifiers` that the op has and the backend serves.

    `reference(dtype, *numbers, **modifiers)` gives the result, where `dtype` is the first
    operand's.
    """
    forms = [(c, m) for c in operands for m in modifiers if _is_served(device, op, c, m)]
    if not forms:
        assert device.backend != "asm"
        pytest.skip(f"refused: {device.backend} serves no form of {op}")
    tables, results = [rows_of(columns, count) for columns in operands], []
    bits = np.zeros((len(operands), 4, count), np.int64)
    for block, columns, rows in zip(bits, operands, tables, strict=True):
        block[: len(columns)] = np.array([list(map(to_bits, row, _types(columns))) for row in rows]).T

    def body(source, out):
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        source, out = (cute.make_tensor(each + index, cute.make_layout(1 << 20)) for each in (source, out))
        loaded = [
            [_narrowed(source[(4 * i + j) * count], dtype) for j, dtype in enumerate(_types(columns))]
            for i, columns in enumerate(operands)
        ]
        for i, (columns, keywords) in enumerate(forms):
            result = getattr(ops, op)(*loaded[operands.index(columns)], **keywords)
            results.append(type(result))
            out[i * count] = Int64(
                result if results[-1] is Boolean else raw.reinterpret(result, SIGNED[result.width])
            )

    out = device.tensor(np.full((len(forms), count), 0x5A5A5A5A5A5A5A5A, np.int64))
    device.launch(body, device.tensor(bits), out, threads=THREADS, blocks=count // THREADS)

    faults = []
    for (columns, keywords), dtype, line in zip(forms, results, out.tolist(), strict=True):
        wrong = []
        for row, word in zip(tables[operands.index(columns)], line, strict=True):
            actual, expected = from_bits(word, dtype), reference(_types(columns)[0], *row, **keywords)
            if not _same(actual, expected, keywords.get("sat") or keywords.get("relu")):
                wrong.append(f"{row} gives {actual}, not {expected}")
        faults += [
            f"{op}({_types(columns)[0].__name__}, {keywords}): {len(wrong)} wrong: {wrong[:4]}"
        ] * bool(wrong)
    assert not faults, "\n".join(faults)


def _narrowed(word, dtype):
    return word != 0 if dtype is Boolean else raw.reinterpret(SIGNED[dtype.width](word), dtype)
