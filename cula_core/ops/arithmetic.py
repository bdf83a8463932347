"""Packed arithmetic, minima and maxima, the special-function unit and byte and bit permutations."""

from typing import Literal

from cutlass import Float32, Int32

from cula_core.ops._common import HalfFormat, Rounding
from cula_core.ops._types import pure
from cula_core.spec import Form, Operand, Sample, group, mnemonic, operation, require, scalar, targets, words

__all__ = [
    "ex2",
    "fmax",
    "fmin",
    "lg2",
    "lop3",
    "packed_add",
    "packed_ex2",
    "packed_fma",
    "packed_max",
    "packed_min",
    "packed_mul",
    "packed_sub",
    "packed_tanh",
    "prmt",
    "rcp",
    "rsqrt",
    "tanh",
]

PackedFormat = Literal["f16x2", "bf16x2", "f32x2"]

_SM86_UP = targets.ALL - {"sm_80"}

_PAIR = (Float32, Float32)
_APPROXIMATE = (Sample(Float32), Sample(Float32, ftz=True))
_PACKED = (
    Sample(_PAIR, _PAIR, fmt="f32x2"),
    Sample(_PAIR, _PAIR, fmt="f32x2", rnd="rz", ftz=True),
    Sample(Int32, Int32, fmt="f16x2"),
    Sample(Int32, Int32, fmt="f16x2", ftz=True),
    Sample(Int32, Int32, fmt="bf16x2"),
    Sample(Int32, Int32, fmt="bf16x2", fuse=True),
)
_PACKED_EXTREMA = (
    Sample(Int32, Int32, fmt="f16x2"),
    Sample(Int32, Int32, fmt="bf16x2", nan=True),
    Sample(Int32, Int32, fmt="f16x2", ftz=True, xorsign_abs=True),
)
_EXTREMA = (
    Sample(Float32, Float32),
    Sample(Float32, Float32, ftz=True, nan=True),
    Sample(Float32, Float32, xorsign_abs=True),
    Sample(Float32, Float32, Float32),
    Sample(Float32, Float32, Float32, ftz=True, nan=True, abs=True),
)


@operation(*_PACKED)
def packed_add(
    a: Operand, b: Operand, *, fmt: PackedFormat, rnd: Rounding = "rn", ftz: bool = False, fuse: bool = False
) -> Form:
    """Add two pairs. An f16x2 or bf16x2 pair is one word; an f32x2 pair is a tuple of two `Float32`.

    `fuse` is that of `add`.
    """
    return _packed("add", ("a", "b"), fmt, rnd, ftz, fuse=fuse)


@operation(*_PACKED)
def packed_sub(
    a: Operand, b: Operand, *, fmt: PackedFormat, rnd: Rounding = "rn", ftz: bool = False, fuse: bool = False
) -> Form:
    """Subtract the pair `b` from the pair `a`. Pairs are written as for `packed_add`."""
    return _packed("sub", ("a", "b"), fmt, rnd, ftz, fuse=fuse)


@operation(*_PACKED)
def packed_mul(
    a: Operand, b: Operand, *, fmt: PackedFormat, rnd: Rounding = "rn", ftz: bool = False, fuse: bool = False
) -> Form:
    """Multiply two pairs. Pairs are written as for `packed_add`."""
    return _packed("mul", ("a", "b"), fmt, rnd, ftz, fuse=fuse)


@operation(
    Sample(_PAIR, _PAIR, _PAIR, fmt="f32x2"),
    Sample(_PAIR, _PAIR, _PAIR, fmt="f32x2", rnd="rm", ftz=True),
    Sample(Int32, Int32, Int32, fmt="f16x2"),
    Sample(Int32, Int32, Int32, fmt="f16x2", ftz=True, relu=True),
    Sample(Int32, Int32, Int32, fmt="bf16x2"),
    Sample(Int32, Int32, Int32, fmt="bf16x2", relu=True),
)
def packed_fma(
    a: Operand,
    b: Operand,
    c: Operand,
    *,
    fmt: PackedFormat,
    rnd: Rounding = "rn",
    ftz: bool = False,
    relu: bool = False,
) -> Form:
    """Compute `a * b + c` on pairs, rounding once. Pairs are written as for `packed_add`.

    `relu`, for f16x2 and bf16x2, turns negative results into zero.
    """
    require(not (relu and fmt == "f32x2"), "f32x2 has no `relu`")
    return _packed("fma", ("a", "b", "c"), fmt, rnd, ftz, relu)


@operation(*_PACKED_EXTREMA)
def packed_min(
    a: Operand,
    b: Operand,
    *,
    fmt: HalfFormat,
    ftz: bool = False,
    nan: bool = False,
    xorsign_abs: bool = False,
) -> Form:
    """Take the smaller value in each half of two words. The modifiers are those of `fmin`."""
    return _packed_extremum("min", fmt, ftz, nan, xorsign_abs)


@operation(*_PACKED_EXTREMA)
def packed_max(
    a: Operand,
    b: Operand,
    *,
    fmt: HalfFormat,
    ftz: bool = False,
    nan: bool = False,
    xorsign_abs: bool = False,
) -> Form:
    """Take the larger value in each half of two words. The modifiers are those of `fmax`."""
    return _packed_extremum("max", fmt, ftz, nan, xorsign_abs)


@operation(*_EXTREMA)
def fmin(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    ftz: bool = False,
    nan: bool = False,
    abs: bool = False,
    xorsign_abs: bool = False,
) -> Form:
    """Return the smallest of two `Float32`, or from sm_100 on of three.

    -0 is less than +0. A NaN is passed over, unless `nan` makes it the result. `abs`, for three operands,
    compares and returns magnitudes. `xorsign_abs` does so for two, and gives the result the sign of `a * b`.
    """
    return _extremum("min", c is not None, ftz, nan, abs, xorsign_abs)


@operation(*_EXTREMA)
def fmax(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    ftz: bool = False,
    nan: bool = False,
    abs: bool = False,
    xorsign_abs: bool = False,
) -> Form:
    """Return the largest of two `Float32`, or from sm_100 on of three.

    -0 is less than +0. A NaN is passed over, unless `nan` makes it the result. `abs`, for three operands,
    compares and returns magnitudes. `xorsign_abs` does so for two, and gives the result the sign of `a * b`.
    """
    return _extremum("max", c is not None, ftz, nan, abs, xorsign_abs)


@operation(*_APPROXIMATE)
def ex2(x: Operand, *, ftz: bool = False) -> Form:
    """Approximate `2 ** x`. With `ftz`, subnormals flush to zero and it is one machine instruction."""
    return _approximate("ex2", ftz)


@operation(*_APPROXIMATE)
def lg2(x: Operand, *, ftz: bool = False) -> Form:
    """Approximate the base-2 logarithm of `x`."""
    return _approximate("lg2", ftz)


@operation(*_APPROXIMATE, Sample(Float32, rnd="rn"))
def rcp(x: Operand, *, ftz: bool = False, rnd: Literal["approx", Rounding] = "approx") -> Form:
    """Approximate `1 / x`, or with a rounding as `rnd` compute it exactly."""
    return pure(mnemonic("rcp", rnd, ftz and "ftz", "f32"), Float32, x=Float32)


@operation(*_APPROXIMATE)
def rsqrt(x: Operand, *, ftz: bool = False) -> Form:
    """Approximate `1 / sqrt(x)`."""
    return _approximate("rsqrt", ftz)


@operation(Sample(Float32))
def tanh(x: Operand) -> Form:
    """Approximate the hyperbolic tangent of `x`."""
    return _approximate("tanh", ftz=False)


@operation(Sample(Int32, fmt="f16x2"), Sample(Int32, fmt="bf16x2"))
def packed_ex2(x: Operand, *, fmt: HalfFormat) -> Form:
    """Approximate `2 ** x` for both halves of a word. bf16x2 flushes subnormals to zero, and f16x2 keeps them."""
    return _approximate("ex2", fmt == "bf16x2", fmt)


@operation(Sample(Int32, fmt="f16x2"), Sample(Int32, fmt="bf16x2"))
def packed_tanh(x: Operand, *, fmt: HalfFormat) -> Form:
    """Approximate the hyperbolic tangent of both halves of a word."""
    return _approximate("tanh", False, fmt)


@operation(
    Sample(Int32, Int32, Int32),
    Sample(Int32, Int32, Int32, mode="f4e"),
    Sample(Int32, Int32, Int32, mode="rc8"),
)
def prmt(
    a: Operand,
    b: Operand,
    selector: Operand,
    *,
    mode: Literal["f4e", "b4e", "rc8", "ecl", "ecr", "rc16"] | None = None,
) -> Form:
    """Pick four of the eight bytes of two words, and return them as an `Int32`.

    Bytes 0 to 3 are those of `a`, and 4 to 7 those of `b`. Each hexadecimal digit of `selector` names the
    byte for its place; adding 8 fills the place with that byte's sign. With a `mode`, the lowest two bits of
    `selector` choose one of that mode's four patterns instead.
    """
    return Form(
        f"{mnemonic('prmt.b32', mode)} $result, $a, $b, $selector;",
        {"a": words(), "b": words(), "selector": scalar(Int32, range(4 if mode else 1 << 16))},
        scalar(Int32),
        targets=targets.ALL,
        effect="pure",
    )


@operation(Sample(Int32, Int32, Int32, lut=0xEA), Sample(Float32, Int32, Int32, lut=0x1B))
def lop3(a: Operand, b: Operand, c: Operand, *, lut: int) -> Form:
    """Apply any bitwise function to three words, and return an `Int32`.

    `lut` is the function's value at `a, b, c = 0xF0, 0xCC, 0xAA`: for `a & b | c` it is `0xF0 & 0xCC | 0xAA`.
    """
    require(0 <= lut <= 0xFF, f"`lut` must be from 0 to 255, not {lut}; after a `~`, mask it with 0xFF")
    return Form(
        f"lop3.b32 $result, $a, $b, $c, {lut};",
        dict.fromkeys("abc", words()),
        scalar(Int32),
        targets=targets.ALL,
        effect="pure",
    )


def _approximate(name: str, ftz: bool, fmt: str | None = None) -> Form:
    instruction = mnemonic(name, "approx", ftz and "ftz", fmt or "f32")
    if fmt is None:
        return pure(instruction, Float32, x=Float32)
    return pure(instruction, Int32, having=targets.SM90_UP if fmt == "bf16x2" else targets.ALL, x=words())


def _packed(
    name: str,
    operands: tuple[str, ...],
    fmt: str,
    rnd: str,
    ftz: bool,
    relu: bool = False,
    fuse: bool = False,
) -> Form:
    require(rnd == "rn" or not fuse, "`fuse` leaves the rounding out, so it excludes `rnd`")
    instruction = mnemonic(name, not fuse and rnd, ftz and "ftz", relu and "relu", fmt)
    if fmt == "f32x2":
        moves = " ".join(f"mov.b64 {operand}, ${operand};" for operand in operands)
        return Form(
            f"{instruction} d, {', '.join(operands)};",
            dict.fromkeys(operands, group(Float32, 2)),
            group(Float32, 2),
            targets=targets.SM100_UP,
            effect="pure",
            before=f".reg .b64 d, {', '.join(operands)}; {moves}",
            after="mov.b64 $result, d;",
        )
    require(rnd == "rn", f"{fmt} only rounds to nearest")
    require(not (ftz and fmt == "bf16x2"), "bf16x2 has no `ftz`")
    return Form(
        f"{instruction} $result, {', '.join(f'${operand}' for operand in operands)};",
        dict.fromkeys(operands, words()),
        scalar(Int32),
        targets=targets.SM90_UP if fmt == "bf16x2" and name != "fma" else targets.ALL,
        effect="pure",
    )


def _packed_extremum(name: str, fmt: str, ftz: bool, nan: bool, xorsign_abs: bool) -> Form:
    require(not (ftz and fmt == "bf16x2"), "bf16x2 has no `ftz`")
    return Form(
        f"{mnemonic(name, ftz and 'ftz', nan and 'NaN', xorsign_abs and 'xorsign.abs', fmt)} $result, $a, $b;",
        dict.fromkeys("ab", words()),
        scalar(Int32),
        targets=_SM86_UP if xorsign_abs else targets.ALL,
        effect="pure",
    )


def _extremum(name: str, ternary: bool, ftz: bool, nan: bool, abs: bool, xorsign_abs: bool) -> Form:
    require(ternary or not abs, "`abs` needs three operands; two have `xorsign_abs`")
    require(not (ternary and xorsign_abs), "`xorsign_abs` needs two operands; three have `abs`")
    instruction = mnemonic(
        name, ftz and "ftz", nan and "NaN", xorsign_abs and "xorsign.abs", abs and "abs", "f32"
    )
    operands = "abc" if ternary else "ab"
    return Form(
        f"{instruction} $result, {', '.join(f'${operand}' for operand in operands)};",
        dict.fromkeys(operands, scalar(Float32)),
        scalar(Float32),
        targets=targets.SM100_UP if ternary else _SM86_UP if xorsign_abs else targets.ALL,
        effect="pure",
    )
