import math
import operator
from fractions import Fraction

import cutlass
import numpy as np
import pytest
from cutlass import BFloat16, Boolean, Float32, Float64, Int32, Int64, Uint32, cute

from cula_core import ops
from cula_core.errors import ArgumentError
from tests.ops.scalar_support import (
    FLOATS,
    INTEGERS,
    UNSPECIFIED,
    cases,
    check_forms,
    clamped,
    combinations,
    flushed,
    limits,
    rounded,
    tiny,
    wrapped,
)
from tests.support import build

FLAG, ROUNDINGS = (False, True), ("rn", "rz", "rm", "rp")
NUMBERS = (*INTEGERS, *FLOATS)
OF_FLOATS = combinations(rnd=ROUNDINGS, fuse=FLAG, ftz=FLAG, sat=FLAG)


def alike(count, dtypes):
    return [(dtype,) * count for dtype in dtypes]


def computed(function, dtype, operands, rnd="rn", fuse=False, ftz=False, sat=False):
    """IEEE 754's result of `function`, with PTX's modifiers."""
    operands = [flushed(x, dtype) if ftz else x for x in operands]
    with np.errstate(all="ignore"):
        if all(map(math.isfinite, operands)) and not (function is operator.truediv and operands[1] == 0):
            exact = function(*map(Fraction, operands))
        else:  # only the signs and the zeros of the finite operands matter
            exact = float(
                function(*(np.sign(x) if x and math.isfinite(x) else np.float64(x) for x in operands))
            )
    if exact == 0:
        exact = float(function(*operands))
        is_sum = function not in (operator.mul, operator.truediv)
        if is_sum and rnd == "rm":  # the mirror image of rounding up
            exact = -function(-operands[0], *operands[1:-1], -operands[-1])
    result = rounded(exact, dtype, rnd)
    if ftz and abs(result) == tiny(dtype) > abs(exact):
        return UNSPECIFIED  # PTX does not say whether it flushes before or after rounding
    result = flushed(result, dtype) if ftz else result
    return (0.0 if math.isnan(result) else min(max(result, 0.0), 1.0)) if sat else result


def product(dtype, a, b, c=0, mode="lo"):
    if mode == "wide":
        return wrapped(a * b + c, getattr(cutlass, dtype.__name__[:-2] + str(2 * dtype.width)))
    return wrapped((a * b >> dtype.width if mode == "hi" else a * b) + c, dtype)


@pytest.mark.parametrize(("op", "function"), cases(add=operator.add, sub=operator.sub, mul=operator.mul))
def test_sums_and_products(device, op, function):
    def reference(dtype, a, b, mode="lo", **modifiers):
        if dtype in FLOATS:
            return computed(function, dtype, (a, b), **modifiers)
        if op == "mul":
            return product(dtype, a, b, mode=mode)
        return (clamped if modifiers["sat"] else wrapped)(function(a, b), dtype)

    modifiers = OF_FLOATS + (combinations(mode=("hi", "wide")) if op == "mul" else [])
    check_forms(device, op, alike(2, NUMBERS), modifiers, reference, count=448)


@pytest.mark.executes("mad")
def test_mad(device):
    operands = [*alike(3, INTEGERS), (Uint32, Uint32, cutlass.Uint64), (Int32, Int32, Int64)]
    check_forms(device, "mad", operands, combinations(mode=("lo", "hi", "wide")), product)


@pytest.mark.executes("fma")
def test_fma(device):
    def reference(dtype, *operands, **modifiers):
        return computed(lambda a, b, c: a * b + c, dtype, operands, **modifiers)

    modifiers = combinations(rnd=ROUNDINGS, ftz=FLAG, sat=FLAG)
    check_forms(device, "fma", alike(3, FLOATS), modifiers, reference, count=448)


@pytest.mark.parametrize(("op", "remainder"), cases(div=False, rem=True))
def test_division(device, op, remainder):
    def reference(dtype, a, b, **modifiers):
        if dtype in FLOATS:
            return computed(operator.truediv, dtype, (a, b), **modifiers)
        if b == 0 or (a, b) == (limits(dtype)[0], -1):
            return UNSPECIFIED
        quotient = math.trunc(Fraction(a, b))
        return a - quotient * b if remainder else quotient

    modifiers = [{}] if remainder else combinations(rnd=ROUNDINGS, ftz=FLAG)
    check_forms(device, op, alike(2, NUMBERS), modifiers, reference, count=448)


@pytest.mark.executes("sqrt")
def test_sqrt(device):
    def reference(dtype, x, rnd, ftz):
        x = flushed(x, dtype) if ftz else x
        if not 0 < x < math.inf:
            return math.nan if x < 0 else x
        scaled = int(Fraction(x) * 4**1200)
        root = math.isqrt(scaled)
        return rounded(Fraction(2 * root + (root * root < scaled), 2**1201), dtype, rnd)

    check_forms(device, "sqrt", alike(1, FLOATS), combinations(rnd=ROUNDINGS, ftz=FLAG), reference)


@pytest.mark.executes("rcp")
def test_rounded_rcp(device):
    def reference(dtype, x, **modifiers):
        return computed(operator.truediv, dtype, (1.0, x), **modifiers)

    check_forms(device, "rcp", [(Float32,)], combinations(rnd=ROUNDINGS, ftz=FLAG), reference)


@pytest.mark.parametrize(("op", "function"), cases(sin=np.sin, cos=np.cos, sqrt=np.sqrt, div=lambda x: 3 / x))
def test_approximations(device, op, function):
    roundings = {"sqrt": {"rnd": ("approx",)}, "div": {"rnd": ("approx", "full")}}.get(op, {})
    forms = combinations(ftz=FLAG, **roundings)

    def body(values, out):
        lane = cute.arch.thread_idx()[0]
        operands = (3.0,) * (op == "div") + ops.ld_global(values + lane, dtype=Float32)
        for i, modifiers in enumerate(forms):
            ops.st_global(out + 32 * i + lane, getattr(ops, op)(*operands, **modifiers))

    x = np.array([0, np.inf, np.nan, *np.linspace(-3.1, 3.1, 28), 1e-20], np.float32)
    out = device.tensor(np.zeros((len(forms), 32), np.float32))
    device.launch(body, device.tensor(x), out)
    with np.errstate(all="ignore"):
        expected = np.tile(function(x.astype(float)), (len(forms), 1))
    np.testing.assert_allclose(out.cpu(), expected, rtol=2**-21, atol=2**-20 * (op in ("sin", "cos")))


@pytest.mark.parametrize(("op", "choose"), cases(imin=min, imax=max))
def test_extrema(device, op, choose):
    check_forms(device, op, alike(2, INTEGERS), [{}], lambda dtype, a, b: choose(a, b), count=192)


@pytest.mark.parametrize(("op", "function"), cases(neg=operator.neg, fabs=abs, iabs=abs))
def test_signs(device, op, function):
    def reference(dtype, x, ftz=False):
        return function(flushed(x, dtype) if ftz else x) if dtype in FLOATS else wrapped(function(x), dtype)

    check_forms(device, op, alike(1, NUMBERS), [{}, {"ftz": True}], reference, count=64)


@pytest.mark.executes("copysign")
def test_copysign(device):
    check_forms(
        device, "copysign", alike(2, FLOATS), [{}], lambda dtype, a, b: math.copysign(a, b), count=448
    )


@pytest.mark.executes("setp")
def test_setp(device):
    def reference(dtype, a, b, cmp, ftz):
        if math.isnan(a) or math.isnan(b):
            return cmp == "nan" or cmp.endswith("u")
        a, b = (flushed(x, dtype) if ftz else x for x in (a, b))
        return cmp == "num" or (cmp != "nan" and getattr(operator, cmp[:2])(a, b))

    ordered = ("eq", "ne", "lt", "le", "gt", "ge")
    modifiers = combinations(cmp=(*ordered, *(f"{name}u" for name in ordered), "num", "nan"), ftz=FLAG)
    check_forms(device, "setp", alike(2, NUMBERS), modifiers, reference, count=448)


@pytest.mark.executes("selp")
def test_selp(device):
    operands = [(dtype, dtype, Boolean) for dtype in NUMBERS]
    check_forms(device, "selp", operands, [{}], lambda dtype, a, b, predicate: a if predicate else b)


@pytest.mark.executes("add", "mul")
def test_a_rounded_product_and_sum_are_not_fused(device):
    def body(values):
        x, y = ops.ld_global(values, num=2, dtype=Float32)
        ops.st_global(values, ops.add(ops.mul(x, x), y))

    values = device.tensor(np.array([1 + 2**-12, -1], np.float32))
    device.launch(body, values, threads=1)
    assert values[0].item() == 2**-11  # one rounding would keep the 2^-24


@pytest.mark.parametrize(
    ("call", "instruction"),
    [
        (lambda w: ops.imax(0x80000000, 1), "max.u32"),
        (lambda w: ops.imax(-1, 1), "max.s32"),
        (lambda w: ops.imin(5, Uint32(w)), "min.u32"),
        (lambda w: ops.imin(1 << 63, cutlass.Uint64(w)), "min.u64"),
        (lambda w: ops.shr(0x80000000, w), "shr.u32"),
        (lambda w: ops.mul(Uint32(w), 0xCCCCCCCD, mode="hi"), "mul.hi.u32"),
        (lambda w: ops.mul(w, 0xCCCCCCCD), "mul.lo.s32"),
        (lambda w: ops.cvt(0xFFFFFFFF, Float32, rnd="rn"), "cvt.rn.f32.u32"),
    ],
)
def test_a_constant_means_the_number_that_it_is(call, instruction):
    assert [each.instruction for each in build(lambda _, word: call(word)).decisions] == [instruction]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: ops.imax(w, 0x80000000), "`b` is 2147483648, which is no Int32"),
        (lambda w: ops.setp(Uint32(w), -1, cmp="lt"), "`b` is -1, which is no Uint32"),
        (lambda w: ops.div(-1, 0x80000000), "`a` is -1, which is no Uint32"),
        (lambda w: ops.imin(w, Uint32(w)), "one type, signedness included"),
        (lambda w: ops.mul(w, Uint32(w), mode="wide"), "one type, signedness included"),
        (lambda w: ops.add(w, 0.5), "`b` must be one Int32, not float"),
        (lambda w: ops.add(w, Float32(w)), "`b` must be one Int32, not Float32"),
        (lambda w: ops.add(1.0, 2.0, rnd="rz", fuse=True), "excludes `rnd`"),
        (lambda w: ops.add(BFloat16(1), 2.0, ftz=True), "BFloat16 has no `ftz`"),
        (lambda w: ops.div(Float64(1), 2.0, rnd="approx"), "only Float32 has"),
        (lambda w: ops.setp(w, w, cmp="nan"), "compares floats"),
    ],
)
def test_bad_calls_are_explained(call, message):
    with pytest.raises(ArgumentError, match=message):
        build(lambda _, word: call(word))
