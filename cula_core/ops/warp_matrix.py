"""Matrix instructions that the 32 threads of a warp issue together, on fragments in registers."""

from typing import Any, Literal, get_args

from cutlass import Float32, Int32

from cula_core.ops._common import NarrowType, register_dtype
from cula_core.spec import (
    Form,
    Operand,
    Registers,
    Sample,
    address,
    group,
    mnemonic,
    operation,
    require,
    scalar,
    targets,
    words,
)
from cula_core.spec.slots import packed_kinds

__all__ = ["ldmatrix", "mma_sync", "mma_sync_block_scale", "movmatrix", "stmatrix"]

InputType = Literal["tf32", "f16", "bf16", NarrowType, "s8", "u8"]

_BYTES = ("s8", "u8")
_BITS = {"tf32": 32, "f16": 16, "bf16": 16} | dict.fromkeys((*get_args(NarrowType), *_BYTES), 8)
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
    Sample(*_WIDE, (Int32,) * 4, shape="m16n8k32", atype="s8", ctype="s32"),
    Sample(*_NARROW, (Int32,) * 4, shape="m16n8k16", atype="u8", btype="s8", ctype="s32", satfinite=True),
    Sample(*_WIDE, _F32, shape="m16n8k32", atype="e2m1", btype="e4m3"),
)
def mma_sync(
    a: Registers,
    b: Registers,
    c: Registers,
    *,
    shape: Literal["m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"],
    atype: InputType,
    btype: InputType | None = None,
    ctype: Literal["f32", "f16", "s32"] = "f32",
    kind: Literal["i8", "f8f6f4"] | None = None,
    satfinite: bool = False,
) -> Form:
    """Return `A B + C`, with A row-major and B column-major. `btype` defaults to `atype`.

    A and B are packed 32-bit words. C and the result are four `Float32`, or two words for `ctype="f16"`.

    Integers need `ctype="s32"`: C and the result are four `Int32`, which wrap unless `satfinite` clamps them. A 6-bit
    element lies in the lowest bits of a byte, and e2m1 in bits 2 to 5. `kind` follows from the types; only e4m3
    and e5m2 have a choice, between none and f8f6f4.
    """
    btype, bits, integers = btype or atype, _BITS[atype], atype in _BYTES
    mixable = bits == _BITS[btype] == 8 and integers == (btype in _BYTES)
    require(btype == atype or mixable, f"{atype} does not multiply with {btype}")
    own_kind: Any = "i8" if integers else "f8f6f4" if bits == 8 else None
    require(kind in (None, own_kind), f"{atype} is not of kind {kind}")
    fp8 = {atype, btype} <= {"e4m3", "e5m2"}
    kind = kind if fp8 else own_kind
    shapes = [f"m16n8k{depth // bits}" for depth in (128, 256)]
    require(shape in shapes, f"{atype} has the shapes {' and '.join(shapes)}, not {shape}")
    require(kind != "f8f6f4" or shape == "m16n8k32", "kind f8f6f4 has only the shape m16n8k32")
    require(integers == (ctype == "s32"), 'integers, and only they, need ctype="s32"')
    require(integers or not satfinite, "`satfinite` is for integers")
    require(ctype == "f32" or atype not in ("tf32", "bf16"), f"{atype} accumulates only in f32")
    b_words = shapes.index(shape) + 1
    result = group(Float32, 4) if ctype == "f32" else group(Int32, 4 if integers else 2)
    options = kind == "f8f6f4" and "kind::f8f6f4", satfinite and "satfinite"
    name = mnemonic("mma.sync.aligned", shape, "row.col", *options, ctype, atype, btype, ctype)
    having = targets.SM89_UP if fp8 else targets.ALL
    if kind == "f8f6f4":
        having = targets.BLACKWELL_SPECIFIC if fp8 else targets.SM120_SPECIFIC
    return Form(
        f"{name} $result, $a, $b, $c;",
        {"a": words(2 * b_words), "b": words(b_words), "c": words(2) if ctype == "f16" else result},
        result,
        targets=having,
        effect="pure",
        inferred={"kind": kind},
    )


@operation(
    Sample(*_WIDE, _F32, Int32, Int32, kind="mxf4nvf4"),
    Sample(*_WIDE, _F32, Int32, Int32, kind="mxf4"),
    Sample(*_WIDE, _F32, Int32, Int32, kind="mxf4nvf4", stype="ue8m0"),
    Sample(*_WIDE, _F32, Int32, Int32, kind="mxf4", byte_id_a=2, thread_id_a=1, thread_id_b=3),
    Sample(
        *_WIDE, _F32, Int32, Int32, kind="mxf8f6f4", shape="m16n8k32", atype="e2m1", btype="e4m3", byte_id_b=3
    ),
)
def mma_sync_block_scale(
    a: Registers,
    b: Registers,
    c: Registers,
    scale_a: Operand,
    scale_b: Operand,
    *,
    kind: Literal["mxf4nvf4", "mxf4", "mxf8f6f4"],
    shape: Literal["m16n8k64", "m16n8k32"] = "m16n8k64",
    stype: Literal["ue4m3", "ue8m0"] | None = None,
    byte_id_a: Literal[0, 1, 2, 3] = 0,
    thread_id_a: Literal[0, 1] = 0,
    byte_id_b: Literal[0, 1, 2, 3] = 0,
    thread_id_b: Literal[0, 1, 2, 3] = 0,
    atype: NarrowType | None = None,
    btype: NarrowType | None = None,
) -> Form:
    """Return `A B + C` for matrices in which blocks of elements along K share a scale factor.

    mxf4nvf4 defaults to NVFP4: a ue4m3 factor for each 16 elements, so four to a row of A or column of B.
    mxf4 is MXFP4: a ue8m0 factor for each 32, so two. Both have e2m1 elements. mxf8f6f4 has one such factor,
    the shape m16n8k32 and elements of `atype` and `btype`, each in a byte as for `mma_sync`. A is four words, B two,
    and C four `Float32`.

    `scale_a` and `scale_b` are words of factors, the first block's in the lowest byte, or in byte `byte_id_*`
    for ue8m0. Of the four threads from `4 * i` on, threads `2 * thread_id_a` and the next give the factors of
    rows `i` and `i + 8`, and thread `thread_id_b` gives those of column `i`.
    """
    stype = stype or ("ue4m3" if kind == "mxf4nvf4" else "ue8m0")
    require(
        kind == "mxf4nvf4" or stype == "ue8m0", f"{kind} has ue8m0 scale factors; ue4m3 goes with mxf4nvf4"
    )
    in_bytes = kind == "mxf8f6f4"
    require(shape == (own := "m16n8k32" if in_bytes else "m16n8k64"), f"{kind} needs shape={own!r}")
    require(atype or not in_bytes, "mxf8f6f4 needs an `atype`")
    require(in_bytes or {atype, btype} <= {None, "e2m1"}, f"{kind} has only e2m1 elements")
    require(in_bytes or not (byte_id_a | byte_id_b) % 2, f"{kind}'s scale factors start at an even byte")
    require(
        stype == "ue8m0" or byte_id_a == byte_id_b == 0,
        "four ue4m3 scale factors fill their word, so `byte_id_a` and `byte_id_b` must be 0",
    )
    factors = 1 if in_bytes else 4 if stype == "ue4m3" else 2
    name = f"mma.sync.aligned.{shape}.row.col.kind::{kind}.block_scale.scale_vec::{factors}X"
    scales = f"$scale_a, {{{byte_id_a}, {thread_id_a}}}, $scale_b, {{{byte_id_b}, {thread_id_b}}}"
    return Form(
        f"{name}.f32.{atype or 'e2m1'}.{btype or atype or 'e2m1'}.f32.{stype} $result, $a, $b, $c, {scales};",
        {"a": words(4), "b": words(2), "c": group(Float32, 4), "scale_a": words(), "scale_b": words()},
        group(Float32, 4),
        targets=targets.SM120_SPECIFIC,
        effect="pure",
        inferred={"stype": stype},
    )


@operation(
    Sample(Int32, num=4),
    Sample(Int32, num=1, dtype=Float32),
    Sample(Int32, num=2, trans=True),
    Sample(Int32, num=1, shape="m16n16", trans=True),
    Sample(Int32, num=2, shape="m16n16", trans=True, src_format="b6x16_p32"),
    Sample(Int32, num=4, shape="m8n16", src_format="b4x16_p64"),
)
def ldmatrix(
    ptr: Operand,
    *,
    num: Literal[1, 2, 4],
    trans: bool = False,
    shape: Literal["m8n8", "m16n16", "m8n16"] = "m8n8",
    src_format: Literal["b6x16_p32", "b4x16_p64"] | None = None,
    dtype: type = Int32,
) -> Form:
    """Load `num` matrices from shared memory as MMA fragments: one register for each, or two for m16n16.

    Each thread gives the address of one 16-byte row: threads 0 to 7 those of the first m8n8 matrix, and so on.
    Thread `t` gets word `t % 4` of row `t // 4`, of the transposed matrix with `trans`. m8n8 has 16-bit
    elements. The other shapes have 8-bit elements, which `src_format` widens from 6 or 4 bits.
    """
    require(shape != "m8n8" or not src_format, "`src_format` goes with m8n16 or m16n16, not m8n8")
    require(shape != "m8n16" or (src_format and not trans), "m8n16 needs a `src_format` and cannot transpose")
    require(shape != "m16n16" or (trans and num < 4), "m16n16 needs trans=True, and num=1 or num=2")
    element = "b16" if shape == "m8n8" else f"b8x16.{src_format}" if src_format else "b8"
    name = mnemonic("ldmatrix.sync.aligned", shape, f"x{num}", trans and "trans", "shared", element)
    return Form(
        f"{name} $result, [$ptr];",
        {"ptr": address("shared")},
        group(register_dtype(dtype), 2 * num if shape == "m16n16" else num),
        targets=targets.ALL if shape == "m8n8" else targets.BLACKWELL_SPECIFIC,
        effect="memory",
    )


@operation(
    Sample(Int32, (Int32,) * 4),
    Sample(Int32, (Int32,), trans=True),
    Sample(Int32, (Int32,) * 2, shape="m16n8", trans=True),
)
def stmatrix(
    ptr: Operand, values: Registers, *, trans: bool = False, shape: Literal["m8n8", "m16n8"] = "m8n8"
) -> Form:
    """Store 1, 2 or 4 matrices to shared memory, one from each register: the inverse of `ldmatrix`.

    Each thread gives the address of one 16-byte row. m8n8 has 16-bit elements, and m16n8 has 8-bit ones.
    """
    count = len(packed_kinds(values))
    require(count in (1, 2, 4), f"it stores 1, 2 or 4 registers, not {count}")
    require(shape == "m8n8" or trans, "m16n8 needs trans=True")
    element = "b16" if shape == "m8n8" else "b8"
    name = mnemonic("stmatrix.sync.aligned", shape, f"x{count}", trans and "trans", "shared", element)
    return Form(
        f"{name} [$ptr], $values;",
        {"ptr": address("shared"), "values": words(count)},
        targets=targets.SM90_UP if shape == "m8n8" else targets.BLACKWELL_SPECIFIC,
        effect="memory",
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
