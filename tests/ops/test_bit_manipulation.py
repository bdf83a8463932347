import operator

import numpy as np
import pytest
from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute

import cula_core
from cula_core import ops
from cula_core.dsl import raw
from cula_core.errors import ArgumentError
from tests.ops.scalar_support import INTEGERS, cases, check_forms, combinations, rows_of, wrapped

COUNTS = [0, 1, 5, 15, 16, 31, 32, 33, 63, 64, 255, 256, -1]
FIELDS = [0, 1, 7, 24, 31, 32, 40, 63, 64, 255]
WORDS_AND_LONGS = (Int32, Uint32, Int64, Uint64)
MODES = combinations(mode=("clamp", "wrap"))


def digits(dtype, x):
    """The bits of `x` as text, the highest first."""
    return format(x % (1 << dtype.width), f"0{dtype.width}b")


def limited(count, mode):
    return count % 32 if mode == "wrap" else min(count % (1 << 32), 32)


def field(dtype, x, start, length):
    bits = (x >> start) % (1 << length)
    return wrapped(bits - (dtype.signed and length and bits >> length - 1 << length), dtype)


def highest_bit(dtype, x, shiftamt=False):
    above = digits(dtype, x).find("0" if x < 0 else "1")
    return above if shiftamt or above < 0 else dtype.width - 1 - above


COUNTERS = {
    "popc": lambda dtype, x: digits(dtype, x).count("1"),
    "clz": lambda dtype, x: (digits(dtype, x) + "1").index("1"),
    "bfind": highest_bit,
}


@pytest.mark.parametrize(("op", "function"), cases(and_=operator.and_, or_=operator.or_, xor=operator.xor))
def test_logic(device, op, function):
    operands = [(dtype, dtype) for dtype in (Boolean, *INTEGERS)]
    check_forms(device, op, operands, [{}], lambda dtype, a, b: function(a, b))


@pytest.mark.executes("not_")
def test_not(device):
    operands = [(dtype,) for dtype in (Boolean, *INTEGERS)]
    check_forms(
        device, "not_", operands, [{}], lambda t, x: 1 - x if t is Boolean else wrapped(~x, t), count=64
    )


@pytest.mark.parametrize(("op", "function"), cases(shl=operator.lshift, shr=operator.rshift))
def test_shifts(device, op, function):
    def reference(dtype, x, count):
        return wrapped(function(x, min(count % (1 << 32), 300)), dtype)

    check_forms(device, op, [(dtype, COUNTS) for dtype in INTEGERS], [{}], reference, count=192)


@pytest.mark.executes("shf")
def test_shf(device):
    def reference(dtype, lo, hi, count, direction, mode):
        both, count = digits(dtype, hi) + digits(dtype, lo), limited(count, mode)
        return wrapped(int(both[count if direction == "l" else 32 - count :][:32], 2), Int32)

    modifiers = combinations(direction="lr", mode=("clamp", "wrap"))
    check_forms(device, "shf", [(Int32, Int32, COUNTS)], modifiers, reference)


@pytest.mark.parametrize(
    ("op", "reference"), cases(**COUNTERS, bit_reverse=lambda t, x: wrapped(int(digits(t, x)[::-1], 2), t))
)
def test_counts_and_reversal(device, op, reference):
    check_forms(
        device, op, [(dtype,) for dtype in WORDS_AND_LONGS], [{}, {"shiftamt": True}], reference, count=64
    )


@pytest.mark.executes("fns")
def test_fns(device):
    def reference(dtype, mask, base, offset):
        places = range(base, 32) if offset > 0 else range(base, -1, -1) if offset else [base]
        return ([place for place in places if mask >> place & 1] + [-1] * 40)[max(abs(offset) - 1, 0)]

    operands = [(Int32, [0, 1, 13, 31], [0, 1, -1, 2, -3, 9, 32, -32, 33])]
    check_forms(device, "fns", operands, [{}], reference, count=448)


@pytest.mark.executes("bfe")
def test_bfe(device):
    check_forms(device, "bfe", [(dtype, FIELDS, FIELDS) for dtype in WORDS_AND_LONGS], [{}], field, count=448)


@pytest.mark.executes("bfi")
def test_bfi(device):
    def reference(dtype, bits, into, start, length):
        mask = (1 << length) - 1 << start
        return wrapped(into & ~mask | bits << start & mask, dtype)

    check_forms(device, "bfi", [(t, t, FIELDS, FIELDS) for t in (Int32, Uint64)], [{}], reference, count=448)


@pytest.mark.executes("bmsk")
def test_bmsk(device):
    def reference(dtype, start, length, mode):
        return wrapped((1 << limited(length, mode)) - 1 << limited(start, mode), dtype)

    check_forms(device, "bmsk", [(COUNTS, COUNTS)], MODES, reference, count=256)


@pytest.mark.executes("szext")
def test_szext(device):
    def reference(dtype, x, length, mode):
        return field(dtype, x, 0, limited(length, mode))

    check_forms(device, "szext", [(Int32, COUNTS), (Uint32, COUNTS)], MODES, reference, count=192)


@pytest.mark.executes("dp4a")
def test_dp4a(device):
    def reference(dtype, a, b, c, atype, btype):
        a, b = (np.int32([x]).view({"s8": np.int8, "u8": np.uint8}[t]) for x, t in ((a, atype), (b, btype)))
        return wrapped(int(a.astype(int) @ b) + c, dtype)

    check_forms(
        device, "dp4a", [(Int32,) * 3], combinations(atype=("s8", "u8"), btype=("s8", "u8")), reference
    )


@pytest.mark.parametrize("op", COUNTERS)
@pytest.mark.parametrize("dtype", WORDS_AND_LONGS)
def test_counts_run_outside_any_traced_function(op, dtype):
    for (x,) in rows_of((dtype,), 32):
        assert getattr(ops, op)(dtype(x)).value == COUNTERS[op](dtype, x)
        if dtype.width == 32:
            assert (type(count := getattr(ops, op)(x)), count) == (int, COUNTERS[op](dtype, x))
        assert ops.bfind(dtype(x), shiftamt=True).value == highest_bit(dtype, x, shiftamt=True)


@cute.kernel
def record(out: cute.Pointer, counts: tuple):
    ops.st_global(out, counts)


@cute.jit
def count_on_the_host(out: cute.Pointer, x: Int32):
    counts = ops.clz(x), ops.popc(Int64(x)), ops.bfind(x, shiftamt=True), ops.bfind(Uint32(x))
    record(out, counts).launch(grid=(1, 1, 1), block=(1, 1, 1))


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a")
def test_counts_run_in_host_code():
    import torch

    out = torch.zeros(4, dtype=torch.int32, device="cuda")
    pointer = cute.runtime.make_ptr(Int32, out.data_ptr(), raw.address_space("global"), assumed_align=16)
    compiled = cula_core.compile(count_on_the_host, pointer, Int32(0))
    assert "clz" not in compiled.ptx
    for x, expected in {
        0: [32, 0, -1, -1],
        40: [26, 2, 26, 5],
        -1: [0, 64, -1, 31],
        -8: [0, 61, 29, 31],
    }.items():
        compiled(pointer, Int32(x))
        assert out.tolist() == expected


@pytest.mark.parametrize(
    ("x", "message"),
    [(1 << 32, "ops.clz: the constant 4294967296 does not fit"), (1.5, "ops.clz: it takes Int32")],
)
def test_bad_operands_are_refused_on_the_host(x, message):
    with pytest.raises(ArgumentError, match=message):
        ops.clz(x)
