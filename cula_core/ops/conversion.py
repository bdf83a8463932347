"""Conversions. Narrow values travel packed in 32-bit words, the first element in the lowest bits."""

from typing import Any, Literal

from cutlass import BFloat16, Float16, Float32, Int32, Int64

from cula_core.spec import (
    Form,
    Operand,
    Sample,
    dtype_of,
    group,
    mnemonic,
    operation,
    require,
    scalar,
    targets,
    words,
)
from cula_core.spec.operands import spell

__all__ = ["bitcast", "cvt_tf32", "pack", "unpack"]

PairFormat = Literal["f16x2", "bf16x2"]


@operation(
    Sample(Float32, Int32),
    Sample(Int32, Float32),
    Sample((Int32,) * 4, Float32),
    Sample((BFloat16,) * 4, Int32),
    Sample((Int32,), Float16),
    Sample((Int32,) * 2, Int64),
)
def bitcast(x: Operand, dtype: type) -> Form:
    """Reinterpret bits as `dtype`: a scalar as a scalar, or a register group as a tuple.

    A group may change its element width, between 16, 32 and 64 bits.
    """
    kinds, target = x if isinstance(x, tuple) else (x,), dtype_of(dtype)
    require(len(set(kinds)) == 1, f"`x` must be one or more values of one type, not {spell(x)}")
    source = dtype_of(kinds[0])
    require({source.width, target.width} <= {16, 32, 64}, "it moves only 16-, 32- and 64-bit values")
    count, rest = divmod(len(kinds) * source.width, target.width)
    require(not rest, f"{spell(x)} does not fill a whole number of {spell(dtype)}")
    require(isinstance(x, tuple) or count == 1, f"{spell(x)} holds {count} {spell(dtype)}; pass it as `(x,)`")
    widest = max(source.width, target.width)
    moves = [
        f"mov.b{widest} {_part('result', i, widest, target)}, {_part('x', i, widest, source)};"
        for i in range(min(count, len(kinds)))
    ]
    return Form(
        " ".join(moves),
        {"x": group(source, len(kinds)) if isinstance(x, tuple) else scalar(source)},
        group(target, count) if isinstance(x, tuple) else scalar(target),
        targets=targets.ALL,
        effect="pure",
        composite=True,
    )


@operation(
    Sample(Float32),
    Sample(Float32, satfinite=True),
    Sample(Float32, rnd="rn"),
    Sample(Float32, rnd="rz", relu=True),
    Sample(Float32, rnd="rn", satfinite=True),
)
def cvt_tf32(
    x: Operand, *, rnd: Literal["rna", "rn", "rz"] = "rna", satfinite: bool = False, relu: bool = False
) -> Form:
    """Round a `Float32` to tf32, and return its bits as an `Int32`."""
    require(not (relu and rnd == "rna"), '`relu` needs rnd="rn" or "rz"')
    return Form(
        f"{mnemonic('cvt', rnd, satfinite and 'satfinite', relu and 'relu', 'tf32.f32')} $result, $x;",
        {"x": scalar(Float32)},
        scalar(Int32),
        targets=targets.ALL if rnd == "rna" else targets.SM100_UP if satfinite else targets.SM90_UP,
        effect="pure",
    )


@operation(Sample(Float32, Float32, fmt="bf16x2"), Sample(Float32, Float32, fmt="f16x2"))
def pack(lo: Operand, hi: Operand, *, fmt: PairFormat) -> Form:
    """Round two `Float32` to `fmt`, and return them in one `Int32` with `lo` in the lowest bits."""
    return Form(
        f"cvt.rn.{fmt}.f32 $result, $hi, $lo;",
        {"lo": scalar(Float32), "hi": scalar(Float32)},
        scalar(Int32),
        targets=targets.ALL,
        effect="pure",
    )


@operation(Sample(Int32, fmt="bf16x2"), Sample(Int32, fmt="f16x2"))
def unpack(word: Operand, *, fmt: PairFormat) -> Form:
    """Return the pair in `word` as two `Float32`, the one from the lowest bits first."""
    if fmt == "bf16x2":
        before, ptx = "", "shl.b32 $result[0], $word, 16; and.b32 $result[1], $word, 0xffff0000;"
    else:
        before = ".reg .b16 lo, hi; mov.b32 {lo, hi}, $word;"
        ptx = "cvt.f32.f16 $result[0], lo; cvt.f32.f16 $result[1], hi;"
    return Form(
        ptx,
        {"word": words()},
        group(Float32, 2),
        targets=targets.ALL,
        effect="pure",
        before=before,
        composite=True,
    )


def _part(name: str, index: int, width: int, dtype: Any) -> str:
    """The registers of `name` that make up its `index`th run of `width` bits."""
    count = width // dtype.width
    members = ", ".join(f"${name}[{index * count + i}]" for i in range(count))
    return members if count == 1 else f"{{{members}}}"
