"""Matrix instructions that the 32 threads of a warp issue together, on fragments in registers."""

from typing import Literal

from cutlass import Float32, Int32

from cula_core.spec import Form, Operand, Registers, Sample, group, operation, require, scalar, targets, words

__all__ = ["mma_sync", "movmatrix"]

InputType = Literal["tf32", "f16", "bf16", "e4m3", "e5m2"]

_BITS = {"tf32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8}
_WIDE = ((Int32,) * 4, (Int32,) * 2)
_NARROW = ((Int32,) * 2, (Int32,))
_F32, _F16 = (Float32,) * 4, (Int32,) * 2


@operation(
    Sample(*_WIDE, _F32, shape="m16n8k16", atype="bf16"),
    Sample(*_NARROW, _F32, shape="m16n8k8", atype="bf16"),
    Sample(*_WIDE, _F32, shape="m16n8k16", atype="f16"),
    Sample(*_NARROW, _F32, shape="m16n8k8", atype="f16"),
    Sample(*_WIDE, _F16, shape="m16n8k16", atype="f16", ctype="f16"),
    Sample(*_WIDE, _F32, shape="m16n8k8", atype="tf32"),
    Sample(*_NARROW, _F32, shape="m16n8k4", atype="tf32"),
    Sample(*_WIDE, _F32, shape="m16n8k32", atype="e4m3"),
    Sample(*_WIDE, _F32, shape="m16n8k32", atype="e5m2", btype="e4m3"),
    Sample(*_NARROW, _F16, shape="m16n8k16", atype="e5m2", ctype="f16"),
)
def mma_sync(
    a: Registers,
    b: Registers,
    c: Registers,
    *,
    shape: Literal["m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"],
    atype: InputType,
    btype: InputType | None = None,
    ctype: Literal["f32", "f16"] = "f32",
) -> Form:
    """Return `A B + C`, with A row-major and B column-major. `btype` defaults to `atype`.

    A and B are packed 32-bit words. C and the result are four `Float32`, or two words for `ctype="f16"`.
    """
    btype, bits = btype or atype, _BITS[atype]
    require(btype == atype or bits == _BITS[btype] == 8, f"{atype} does not multiply with {btype}")
    shapes = [f"m16n8k{depth // bits}" for depth in (128, 256)]
    require(shape in shapes, f"{atype} has the shapes {' and '.join(shapes)}, not {shape}")
    require(ctype == "f32" or atype not in ("tf32", "bf16"), f"{atype} accumulates only in f32")
    b_words = shapes.index(shape) + 1
    return Form(
        f"mma.sync.aligned.{shape}.row.col.{ctype}.{atype}.{btype}.{ctype} $result, $a, $b, $c;",
        {
            "a": words(2 * b_words),
            "b": words(b_words),
            "c": group(Float32, 4) if ctype == "f32" else words(2),
        },
        group(Float32, 4) if ctype == "f32" else group(Int32, 2),
        targets=targets.SM89_UP if bits == 8 else targets.ALL,
        effect="pure",
    )


@operation(Sample(Int32))
def movmatrix(a: Operand) -> Form:
    """Transpose an 8x8 matrix of 16-bit elements, of which each thread holds one word."""
    return Form(
        "movmatrix.sync.aligned.m8n8.trans.b16 $result, $a;",
        {"a": words()},
        scalar(Int32),
        targets=targets.ALL,
        effect="pure",
    )
