"""Conversions. Narrow values travel packed in 32-bit words, the first element in the lowest bits."""

from dataclasses import replace
from typing import Any, Literal, get_args

from cutlass import BFloat16, Float16, Float32, Float64, Int8, Int16, Int32, Int64, Uint8, Uint32

from cula_core.ops._common import Rounding
from cula_core.ops._hooks import hooked_operation
from cula_core.ops._types import FLOATS, HALVES, INTEGERS, common_type, exact_constants, ptx_type, pure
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

__all__ = ["bitcast", "cvt", "cvt_tf32", "pack", "packed_cvt", "unpack"]

PairFormat = Literal["f16x2", "bf16x2", "e4m3x2", "e5m2x2", "e2m1x2", "ue8m0x2"]
AnyPairFormat = Literal[PairFormat, "e2m3x2", "e3m2x2"]

_SCALARS = (Int8, Uint8, *INTEGERS, *FLOATS)
_TO_INTEGRAL = ("rni", "rzi", "rmi", "rpi")

# For each pair that is narrower than a word: its bits, the pair that PTX widens it to, and its targets.
_NARROW = {
    "e4m3x2": (16, "f16x2", targets.SM89_UP),
    "e5m2x2": (16, "f16x2", targets.SM89_UP),
    "e2m1x2": (8, "f16x2", targets.BLACKWELL_SPECIFIC),
    "e2m3x2": (16, "f16x2", targets.BLACKWELL_SPECIFIC),
    "e3m2x2": (16, "f16x2", targets.BLACKWELL_SPECIFIC),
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


@hooked_operation(
    Sample(Float32, BFloat16, rnd="rn"),
    Sample(Float32, Float16, rnd="rz", relu=True, satfinite=True),
    Sample(Float16, Float32),
    Sample(BFloat16, Float32),
    Sample(Float16, BFloat16, rnd="rn"),
    Sample(Float64, Float32, rnd="rm", ftz=True),
    Sample(Float32, Float32, rnd="rni", sat=True),
    Sample(Float32, Int32, rnd="rzi"),
    Sample(Uint32, Float32, rnd="rn"),
    Sample(Int32, Int16, sat=True),
    Sample(Int32, Int64),
    settle=exact_constants("x"),
)
def cvt(
    x: Operand,
    dtype: type,
    *,
    rnd: Literal[Rounding, "rni", "rzi", "rmi", "rpi"] | None = None,
    ftz: bool = False,
    sat: bool = False,
    relu: bool = False,
    satfinite: bool = False,
) -> Form:
    """Convert one integer or float to `dtype`.

    What can be inexact needs `rnd`: `rn`, `rz`, `rm` or `rp` towards a float, and `rni`, `rzi`, `rmi` or `rpi`
    from a float to an integer, or to a whole number of the same type.

    `sat` clamps a float result to [0, 1] and an integer one to its type's range, as always happens from a float.
    `ftz` flushes `Float32` subnormals. `relu` and `satfinite` are those of `pack`, from `Float32` to 16 bits.
    """
    source, target = common_type((x,), _SCALARS), common_type((dtype,), _SCALARS)
    way, pair = f"{spell(source)} to {spell(target)}", {source, target}
    roundings = _scalar_roundings(source, target)
    require(rnd in roundings, f"{way} needs rnd={' or '.join(map(spell, roundings))}")
    require(not ftz or Float32 in pair, f"{way} has no `ftz`")
    require(not sat or _can_saturate(source, target), f"{way} has no `sat`")
    require(
        not (relu or satfinite) or (source is Float32 and target in HALVES and rnd in ("rn", "rz")),
        '`relu` and `satfinite` go from Float32 to Float16 or BFloat16, with rnd="rn" or "rz"',
    )
    require(not ((relu or satfinite) and (ftz or sat)), "`relu` and `satfinite` exclude `ftz` and `sat`")
    require(not (BFloat16 in pair and pair & {Int8, Uint8}), f"{way} takes two steps, through a wider type")
    flags = ftz and "ftz", sat and "sat", relu and "relu", satfinite and "satfinite"
    on_ampere = BFloat16 not in pair or source is Float32 or (target is Float32 and not ftz)
    name = mnemonic("cvt", rnd, *flags, ptx_type(target), ptx_type(source))
    return pure(name, target, having=targets.ALL if on_ampere else targets.SM90_UP, x=source)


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
    Sample(Float32, Float32, fmt="bf16x2", rbits=Int32),
)
def pack(
    lo: Operand,
    hi: Operand,
    *,
    fmt: PairFormat,
    rnd: Literal["rn", "rz", "rp"] = "rn",
    satfinite: bool | None = None,
    relu: bool = False,
    rbits: Operand | None = None,
) -> Form:
    """Round two `Float32` to `fmt`, and return them in one `Int32` with `lo` in the lowest bits.

    The bits above a narrow pair are zero, so shifts and `|` join several pairs into a word.

    f16x2 and bf16x2 round with `rn` or `rz`, ue8m0x2 with `rz` or `rp`, and the others with `rn`.
    `satfinite` turns what is too large into the largest finite value. It is always on for e4m3x2, e5m2x2 and
    e2m1x2, and otherwise off unless given. `relu` turns negative values into zero.

    With `rbits`, a word of random bits, f16x2 and bf16x2 round stochastically instead: PTX's `rs`.
    """
    if rbits is not None:
        require(fmt not in _NARROW and rnd == "rn", "`rbits` goes with f16x2 or bf16x2, and excludes `rnd`")
        name = mnemonic("cvt.rs", relu and "relu", satfinite and "satfinite", fmt, "f32")
        return pure(
            name, Int32, having=frozenset({"sm_100a", "sm_103a"}), hi=Float32, lo=Float32, rbits=words()
        )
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
    require(
        to in ("f32", halves), f"{fmt} widens only to='f32' or {halves!r}; ops.packed_cvt has the other pairs"
    )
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


@operation(
    Sample(Int32, fmt="f16x2", to="e4m3x2"),
    Sample(Int32, fmt="bf16x2", to="e5m2x2", relu=True),
    Sample(Int32, fmt="bf16x2", to="e2m1x2"),
    Sample(Int32, fmt="bf16x2", to="ue8m0x2", rnd="rp", satfinite=True),
    Sample((Float32,) * 2, fmt="f32x2", to="e3m2x2"),
    Sample(Int32, fmt="e5m2x2", to="f16x2"),
    Sample(Int32, fmt="e2m3x2", to="f16x2"),
    Sample(Int32, fmt="e4m3x2", to="bf16x2"),
    Sample(Int32, fmt="e2m1x2", to="bf16x2", satfinite=True, scales=Int32),
)
def packed_cvt(
    x: Operand,
    *,
    fmt: Literal[AnyPairFormat, "f32x2"],
    to: AnyPairFormat,
    rnd: Literal["rn", "rz", "rp"] = "rn",
    satfinite: bool | None = None,
    relu: bool = False,
    scales: Operand | None = None,
) -> Form:
    """Convert the pair in the word `x` between 16 bits and a narrower format, and return it as an `Int32`.

    Narrow pairs lie in the lowest bits, as in `pack` and `unpack`, whose modifiers these are. Each 6-bit value takes
    a byte; those formats also come from f32x2, a tuple of two `Float32`. ue8m0x2 goes only with bf16x2.

    Widening another pair to bf16x2 multiplies it by the ue8m0x2 pair in `scales`, if that is given.
    """
    narrowing = to in _NARROW
    narrow, wide = (to, fmt) if narrowing else (fmt, to)
    require(narrow in _NARROW and wide not in _NARROW, "one of `fmt` and `to` must be narrower than 16 bits")
    require(wide != "f32x2" or narrow in ("e2m3x2", "e3m2x2"), f"ops.pack makes {to} from two Float32")
    require(narrow != "ue8m0x2" or (wide == "bf16x2" and not relu), "ue8m0x2 needs bf16x2, and has no `relu`")
    bits, usual, having = _NARROW[narrow]
    roundings = ("rz", "rp") if to == "ue8m0x2" else ("rn",)
    require(rnd in roundings, f"{to} needs rnd={' or '.join(map(spell, roundings))}")
    saturates, scalable = narrowing and to != "ue8m0x2", to == "bf16x2" and fmt != "ue8m0x2"
    require(not (saturates and satfinite is False), f"{to} always saturates; leave `satfinite` out")
    require(narrowing or scalable or not satfinite, f"{fmt} to {to} has no `satfinite`")
    require(scalable or scales is None, f"{fmt} to {to} takes no `scales`")
    flags = (saturates or satfinite) and "satfinite", relu and "relu", scales and "scaled::n2::ue8m0"
    name = mnemonic("cvt", rnd, *flags, to, fmt.replace("f32x2", "f32"))
    before, after, slots = f".reg .b{bits} pair;", "", {"x": group(Float32, 2) if fmt == "f32x2" else words()}
    if narrowing:
        ptx = f"{name} pair, {'$x[1], $x[0]' if fmt == 'f32x2' else '$x'};"
        after = f"cvt.u32.u{bits} $result, pair;"
    else:
        ptx, before = (
            f"{name} $result, pair{', factors' if scales else ''};",
            f"{before} cvt.u{bits}.u32 pair, $x;",
        )
    if scales:
        before, slots["scales"] = f"{before} .reg .b16 factors; cvt.u16.u32 factors, $scales;", words()
    form = Form(
        ptx,
        slots,
        scalar(Int32),
        targets=having,
        effect="pure",
        before=before,
        after=after,
        inferred={"satfinite": True} if saturates else {},
    )
    if scalable:
        return replace(form, targets=targets.BLACKWELL_SPECIFIC, isa=(9, 2))
    if saturates and wide != "f32x2" and (wide != usual or to not in ("e4m3x2", "e5m2x2")):
        return replace(form, targets=targets.BLACKWELL_SPECIFIC, isa=(9, 1))
    return form


def _scalar_roundings(source: Any, target: Any) -> tuple[str | None, ...]:
    """What `cvt` takes as `rnd` between two types."""
    if target not in FLOATS:
        return _TO_INTEGRAL if source in FLOATS else (None,)
    if source is target:
        return (None, *_TO_INTEGRAL)
    return (None,) if source in FLOATS and source.width < target.width else get_args(Rounding)


def _can_saturate(source: Any, target: Any) -> bool:
    if source in FLOATS or target in FLOATS:
        return BFloat16 not in (source, target)
    holds_all = (
        target.width - target.signed >= source.width - source.signed and target.signed >= source.signed
    )
    return not holds_all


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
