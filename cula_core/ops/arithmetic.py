"""Packed arithmetic and the special-function unit."""

from typing import Any, Literal

from cutlass import Float32, Int32

from cula_core.spec import Form, Operand, Sample, group, mnemonic, operation, require, scalar, targets, words

__all__ = ["ex2", "lg2", "packed_add", "rcp", "rsqrt", "tanh"]

PackedFormat = Literal["f16x2", "bf16x2", "f32x2"]
Rounding = Literal["rn", "rz", "rm", "rp"]

_PAIR = (Float32, Float32)
_APPROXIMATE = (Sample(Float32), Sample(Float32, ftz=True))


@operation(
    Sample(_PAIR, _PAIR, fmt="f32x2"),
    Sample(_PAIR, _PAIR, fmt="f32x2", rnd="rz", ftz=True),
    Sample(Int32, Int32, fmt="f16x2"),
    Sample(Int32, Int32, fmt="f16x2", ftz=True),
    Sample(Int32, Int32, fmt="bf16x2"),
)
def packed_add(a: Operand, b: Operand, *, fmt: PackedFormat, rnd: Rounding = "rn", ftz: bool = False) -> Form:
    """Add two pairs. An f16x2 or bf16x2 pair is one word; an f32x2 pair is a tuple of two `Float32`."""
    return _packed("add", ("a", "b"), fmt, rnd, ftz)


@operation(*_APPROXIMATE)
def ex2(x: Operand, *, ftz: bool = False) -> Form:
    """Approximate `2 ** x`. With `ftz`, subnormals flush to zero and it is one machine instruction."""
    return _approximate("ex2", ftz)


@operation(*_APPROXIMATE)
def lg2(x: Operand, *, ftz: bool = False) -> Form:
    """Approximate the base-2 logarithm of `x`."""
    return _approximate("lg2", ftz)


@operation(*_APPROXIMATE)
def rcp(x: Operand, *, ftz: bool = False) -> Form:
    """Approximate `1 / x`."""
    return _approximate("rcp", ftz)


@operation(*_APPROXIMATE)
def rsqrt(x: Operand, *, ftz: bool = False) -> Form:
    """Approximate `1 / sqrt(x)`."""
    return _approximate("rsqrt", ftz)


@operation(Sample(Float32))
def tanh(x: Operand) -> Form:
    """Approximate the hyperbolic tangent of `x`."""
    return _approximate("tanh", ftz=False)


def _approximate(name: str, ftz: bool) -> Form:
    return Form(
        f"{mnemonic(name, 'approx', ftz and 'ftz', 'f32')} $result, $x;",
        {"x": scalar(Float32)},
        scalar(Float32),
        targets=targets.ALL,
        effect="pure",
    )


def _packed(name: str, operands: tuple[str, ...], fmt: str, rnd: Any, ftz: bool) -> Form:
    instruction = mnemonic(name, rnd, ftz and "ftz", fmt)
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
        targets=targets.SM90_UP if fmt == "bf16x2" else targets.ALL,
        effect="pure",
    )
