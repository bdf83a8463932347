"""Conversions. Narrow values travel packed in 32-bit words, the first element in the lowest bits."""

from dataclasses import replace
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

PairFormat = Literal["f16x2", "bf16x2", "e4m3x2", "e5m2x2", "e2m1x2", "ue8m0x2"]

# For each pair that is narrower than a word: its bits, the pair that PTX widens it to, and its targets.
_NARROW = {
    "e4m3x2": (16, "f16x2", targets.SM89_UP),
    "e5m2x2": (16, "f16x2", targets.SM89_UP),
    "e2m1x2": (8, "f16x2", targets.BLACKWELL_SPECIFIC),
    "ue8m0x2": (16, "bf16x2", targets.BLACKWELL_SPECIFIC),
}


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


@operation(
    Sample(Float32, Float32, fmt="bf16x2"),
    Sample(Float32, Float32, fmt="f16x2"),
    Sample(Float32, Float32, fmt="bf16x2", rnd="rz", relu=True),
    Sample(Float32, Float32, fmt="f16x2", satfinite=True),
    Sample(Float32, Float32, fmt="e4m3x2"),
    Sample(Float32, Float32, fmt="e5m2x2", relu=True),
    Sample(Float32, Float32, fmt="e2m1x2"),
    Sample(Float32, Float32, fmt="ue8m0x2", rnd="rp", satfinite=True),
    Sample(Float32, Float32, fmt="ue8m0x2", rnd="rz"),
)
def pack(
    lo: Operand,
    hi: Operand,
    *,
    fmt: PairFormat,
    rnd: Literal["rn", "rz", "rp"] = "rn",
    satfinite: bool | None = None,
    relu: bool = False,
) -> Form:
    """Round two `Float32` to `fmt`, and return them in one `Int32` with `lo` in the lowest bits.

    The bits above a narrow pair are zero, so shifts and `|` join several pairs into a word.

    f16x2 and bf16x2 round with `rn` or `rz`, ue8m0x2 with `rz` or `rp`, and the others with `rn`.
    `satfinite` turns what is too large into the largest finite value. It is always on for e4m3x2, e5m2x2 and
    e2m1x2, and otherwise off unless given. `relu` turns negative values into zero.
    """
    roundings = {"f16x2": ("rn", "rz"), "bf16x2": ("rn", "rz"), "ue8m0x2": ("rz", "rp")}.get(fmt, ("rn",))
    require(rnd in roundings, f"{fmt} needs rnd={' or '.join(map(spell, roundings))}")
    require(not (relu and fmt == "ue8m0x2"), "ue8m0x2 has no sign, and so no `relu`")
    saturates = fmt in ("e4m3x2", "e5m2x2", "e2m1x2")
    require(not (saturates and satfinite is False), f"{fmt} always saturates; leave `satfinite` out")
    instruction = mnemonic("cvt", rnd, (saturates or satfinite) and "satfinite", relu and "relu", fmt, "f32")
    form = Form(
        f"{instruction} {'pair' if fmt in _NARROW else '$result'}, $hi, $lo;",
        {"lo": scalar(Float32), "hi": scalar(Float32)},
        scalar(Int32),
        targets=targets.ALL,
        effect="pure",
        inferred={"satfinite": True} if saturates else {},
    )
    if fmt not in _NARROW:
        return form
    bits, _, having = _NARROW[fmt]
    return replace(
        form, targets=having, before=f".reg .b{bits} pair;", after=f"cvt.u32.u{bits} $result, pair;"
    )


@operation(
    Sample(Int32, fmt="bf16x2"),
    Sample(Int32, fmt="f16x2"),
    Sample(Int32, fmt="e4m3x2"),
    Sample(Int32, fmt="e5m2x2", to="f16x2", relu=True),
    Sample(Int32, fmt="e2m1x2"),
    Sample(Int32, fmt="e2m1x2", to="f16x2"),
    Sample(Int32, fmt="ue8m0x2"),
    Sample(Int32, fmt="ue8m0x2", to="bf16x2"),
)
def unpack(
    word: Operand, *, fmt: PairFormat, to: Literal["f32", "f16x2", "bf16x2"] = "f32", relu: bool = False
) -> Form:
    """Return the pair in `word` as two `Float32`, the one from the lowest bits first.

    A narrow pair is read from the lowest bits of `word`, and the rest are ignored. PTX widens ue8m0x2 to
    bf16x2 and the other narrow pairs to f16x2: name that format in `to` to get the `Int32` of that one
    instruction. `relu`, for e4m3x2, e5m2x2 and e2m1x2, turns negative values into zero.
    """
    require(not relu or fmt in ("e4m3x2", "e5m2x2", "e2m1x2"), f"widening {fmt} has no `relu`")
    if fmt not in _NARROW:
        require(to == "f32", f"{fmt} widens only to='f32'")
        before, ptx = _to_floats("$word", fmt)
        return Form(
            ptx,
            {"word": words()},
            group(Float32, 2),
            targets=targets.ALL,
            effect="pure",
            before=before,
            composite=True,
        )
    bits, halves, having = _NARROW[fmt]
    require(to in ("f32", halves), f"{fmt} widens only to='f32' or {halves!r}")
    instruction = mnemonic("cvt.rn", relu and "relu", halves, fmt)
    before = f".reg .b{bits} pair; cvt.u{bits}.u32 pair, $word;"
    return Form(
        f"{instruction} {'halves' if to == 'f32' else '$result'}, pair;",
        {"word": words()},
        group(Float32, 2) if to == "f32" else scalar(Int32),
        targets=having,
        effect="pure",
        before=f".reg .b32 halves; {before}" if to == "f32" else before,
        after=" ".join(_to_floats("halves", halves)) if to == "f32" else "",
    )


def _to_floats(word: str, fmt: str) -> tuple[str, str]:
    """The moves, and then the instructions, that widen an f16x2 or bf16x2 register into the result."""
    if fmt == "bf16x2":
        return "", f"shl.b32 $result[0], {word}, 16; and.b32 $result[1], {word}, 0xffff0000;"
    return (
        f".reg .b16 lo, hi; mov.b32 {{lo, hi}}, {word};",
        "cvt.f32.f16 $result[0], lo; cvt.f32.f16 $result[1], hi;",
    )


def _part(name: str, index: int, width: int, dtype: Any) -> str:
    """The registers of `name` that make up its `index`th run of `width` bits."""
    count = width // dtype.width
    members = ", ".join(f"${name}[{index * count + i}]" for i in range(count))
    return members if count == 1 else f"{{{members}}}"
