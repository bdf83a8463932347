"""Builders for the descriptors that `tcgen05_mma`, its variants, `tcgen05_cp` and `wgmma_mma_async` take.

They are plain arithmetic, so no backend is involved. From Python constants they give a Python `int`, inside a
kernel or outside, and every op accepts that. With a runtime field they give an `Int64` or an `Int32`.
"""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, Literal, ParamSpec, get_type_hints

from cutlass import Int32, Int64

from cula_core.dsl import scalars
from cula_core.errors import ArgumentError
from cula_core.ops._common import NarrowType
from cula_core.spec import Slot, address, require, scalar
from cula_core.spec.op import choices
from cula_core.spec.operands import kind_of, spell

__all__ = [
    "tcgen05_block_scale_descriptor",
    "tcgen05_instruction_descriptor",
    "tcgen05_matrix_descriptor",
    "wgmma_matrix_descriptor",
]

P = ParamSpec("P")

InputType = Literal["f16", "bf16", "tf32", "u8", "s8", NarrowType]

_SWIZZLES = {None: 0, "128B_base32B": 1, "128B": 2, "64B": 4, "32B": 6}
_BYTE_OFFSETS = range(0, 1 << 18, 16)
_NARROW_CODES = {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
_INPUT_CODES = {
    "f16": {"f16": 0, "bf16": 1},
    "tf32": {"tf32": 2},
    "f8f6f4": _NARROW_CODES,
    "i8": {"u8": 0, "s8": 1},
    "mxf8f6f4": _NARROW_CODES,
    "mxf4": {"e2m1": 1},
    "mxf4nvf4": {"e2m1": 1},
}
_ACCUMULATOR_CODES = {"f16": 0, "f32": 1, "s32": 2}
_SHIFT_CODES = {0: 0, 8: 1, 16: 2, 32: 3}
# The bits that mark a dense e2m1 MMA with K = 64. With bit 31, K is 96, where other scale ids are valid.
_DENSE_FP4_MASK, _DENSE_FP4 = 1 << 31 | 0x1FCF, 1 << 10 | 1 << 7


def _builder(function: Callable[P, Any]) -> Callable[P, Any]:
    """Check the keywords whose annotations list their values, and name the builder in its errors."""
    listed = {name: choices(hint) for name, hint in get_type_hints(function).items()}

    @wraps(function)
    def build(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            for name, value in kwargs.items():
                if allowed := listed.get(name):
                    _require_among(name, value, allowed)
            return function(*args, **kwargs)
        except ArgumentError as error:
            raise ArgumentError(f"ops.{function.__name__}: {error}.") from None

    return build


@_builder
def tcgen05_matrix_descriptor(
    ptr: Any,
    *,
    leading_byte_offset: int,
    stride_byte_offset: int,
    swizzle: Literal["32B", "64B", "128B", "128B_base32B"] | None = None,
    base_offset: int = 0,
) -> Any:
    """The 64-bit descriptor of a matrix in shared memory.

    `ptr` is a pointer or an address, constant or not. It and both offsets are in bytes, and multiples of 16.
    `base_offset` is 0 where the swizzle's pattern starts at a multiple of its own size (1024 bytes for 128B),
    and otherwise bits 7 to 9 of the address where it starts. Adding `n // 16` to a descriptor moves it on by
    `n` bytes.
    """
    return _matrix_descriptor(ptr, leading_byte_offset, stride_byte_offset, swizzle, base_offset, version=1)


@_builder
def wgmma_matrix_descriptor(
    ptr: Any,
    *,
    leading_byte_offset: int,
    stride_byte_offset: int,
    swizzle: Literal["32B", "64B", "128B"] | None = None,
    base_offset: int = 0,
) -> Any:
    """`tcgen05_matrix_descriptor` for Hopper's `wgmma_mma_async`."""
    return _matrix_descriptor(ptr, leading_byte_offset, stride_byte_offset, swizzle, base_offset, version=0)


def _matrix_descriptor(
    ptr: Any,
    leading_byte_offset: int,
    stride_byte_offset: int,
    swizzle: str | None,
    base_offset: int,
    version: int,
) -> Any:
    _require_among("leading_byte_offset", leading_byte_offset, _BYTE_OFFSETS)
    _require_among("stride_byte_offset", stride_byte_offset, _BYTE_OFFSETS)
    _require_among("base_offset", base_offset, range(8))
    require(swizzle or not base_offset, "`base_offset` needs a `swizzle`")
    fields = _pack(
        {
            16: leading_byte_offset // 16,
            32: stride_byte_offset // 16,
            46: version,
            49: base_offset,
            61: _SWIZZLES[swizzle],
        }
    )
    if isinstance(ptr, int):
        _require_among("ptr", ptr, _BYTE_OFFSETS)
        return fields | ptr // 16
    # In a cluster, the upper bits of an address hold the CTA's rank.
    start = (_runtime("ptr", ptr, address("shared")) >> 4) & 0x3FFF
    return Int64(start) | scalars.constant(fields, Int64)


@_builder
def tcgen05_instruction_descriptor(
    *,
    m: Literal[32, 64, 128, 256],
    n: int,
    atype: InputType,
    btype: InputType | None = None,
    ctype: Literal["f32", "f16", "s32"] | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    negate_a: bool = False,
    negate_b: bool = False,
    saturate: bool = False,
    cta_group: Literal[1, 2] = 1,
    ws: bool = False,
    max_shift: Literal[0, 8, 16, 32] = 0,
) -> Any:
    """The 32-bit `idesc` of a dense `tcgen05_mma`, or with `ws` of a `tcgen05_mma_ws`.

    `btype` defaults to `atype`, and the accumulator's `ctype` to f32, or s32 for integers. A and B are K-major
    unless transposed. `cta_group` and `ws` set no bit: they say which shapes are valid. With two CTAs, `m`
    counts the rows of both. `max_shift` bounds the column shift in a weight-stationary MMA's zero-column mask.
    """
    kind = next(kind for kind, codes in _INPUT_CODES.items() if atype in codes)
    btype, ctype = btype or atype, ctype or ("s32" if kind == "i8" else "f32")
    inputs = _input_fields(kind, atype, btype, transpose_a, transpose_b, negate_a, negate_b)
    halves = kind == "f8f6f4" or atype == btype == "f16"
    accumulators = ("s32",) if kind == "i8" else ("f32", "f16") if halves else ("f32",)
    _require_among("ctype", ctype, accumulators, f" for {atype} times {btype}")
    require(kind == "i8" or not saturate, "only integers `saturate`")
    require(ws or not max_shift, "`max_shift` needs ws=True")
    if ws:
        require(cta_group == 1, "a weight-stationary MMA runs on one CTA")
        _require_among("m", m, (32, 64, 128), " with ws=True")
        _require_among("n", n, (64, 128, 256), " with ws=True")
    else:
        _require_among("m", m, (64 * cta_group, 128 * cta_group), f" with cta_group={cta_group}, ws=False")
        _check_columns(n, btype, transpose_b, cta_group)
    return inputs | _pack(
        {3: saturate, 4: _ACCUMULATOR_CODES[ctype], 17: n // 8, 24: m // 16, 30: _SHIFT_CODES[max_shift]}
    )


@_builder
def tcgen05_block_scale_descriptor(
    *,
    kind: Literal["mxf8f6f4", "mxf4", "mxf4nvf4"],
    m: Literal[128, 256],
    n: int,
    atype: NarrowType = "e2m1",
    btype: NarrowType | None = None,
    stype: Literal["ue4m3", "ue8m0"] | None = None,
    block: Literal[16, 32] | None = None,
    scale_id_a: Any = 0,
    scale_id_b: Any = 0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    negate_a: bool = False,
    negate_b: bool = False,
    cta_group: Literal[1, 2] = 1,
) -> Any:
    """The 32-bit `idesc` of a dense `tcgen05_mma_block_scale`.

    The scale factors' `stype` defaults to ue4m3 for mxf4nvf4, which is NVFP4. The other kinds have ue8m0. `block` is
    the MMA's: 16 for ue4m3, and otherwise 32 unless mxf4nvf4 chooses 16. It sets no bit.

    `scale_id_a` and `scale_id_b` say at which byte of a tensor-memory word the factors start, and may be runtime
    values. Blocks of 16 fill the word, so there they must be 0. The rest is as in `tcgen05_instruction_descriptor`.
    """
    btype, stype = btype or atype, stype or ("ue4m3" if kind == "mxf4nvf4" else "ue8m0")
    require(
        kind == "mxf4nvf4" or stype == "ue8m0", f"{kind} has ue8m0 scale factors; ue4m3 goes with mxf4nvf4"
    )
    blocks = (16,) if stype == "ue4m3" else (32, 16) if kind == "mxf4nvf4" else (32,)
    _require_among("block", block or blocks[0], blocks, f" for {kind} with {stype}")
    fields: Any = _input_fields(kind, atype, btype, transpose_a, transpose_b, negate_a, negate_b)
    require(m == 128 or cta_group == 2, "m=256 needs cta_group=2")
    _check_columns(n, btype, transpose_b, cta_group)
    fields |= _pack({17: n // 8, 23: stype == "ue8m0", 27: m // 128})
    starts = (0, 1, 2, 3) if kind == "mxf8f6f4" else (0, 2) if (block or blocks[0]) == 32 else (0,)
    for name, start, bit in (("scale_id_a", scale_id_a, 29), ("scale_id_b", scale_id_b, 4)):
        if isinstance(start, int):
            _require_among(name, start, starts, f" for {kind} with blocks of {block or blocks[0]}")
        else:
            start = _runtime(name, start, scalar(Int32)) & 3
            require(len(starts) > 1, f"`{name}` must be the constant 0 for blocks of 16")
        fields |= start << bit
    return fields


def check_scale_ids(arguments: dict[str, Any]) -> dict[str, Any]:
    """Refuse a `tcgen05_mma_block_scale` with blocks of 16 whose constant `idesc` was built for blocks of 32."""
    idesc = arguments["idesc"]
    if arguments["block"] == 16 and type(idesc) is int and idesc & _DENSE_FP4_MASK == _DENSE_FP4:
        require(
            not idesc & (3 << 29 | 3 << 4),
            "with block=16 the scale factors fill their word, so `idesc` needs scale_id_a=0 and scale_id_b=0",
        )
    return {}


def _input_fields(
    kind: str, atype: str, btype: str, transpose_a: bool, transpose_b: bool, negate_a: bool, negate_b: bool
) -> int:
    """Bits 7 to 16, which describe A and B in every instruction descriptor."""
    codes = _INPUT_CODES[kind]
    for name, element, transposed in (("atype", atype, transpose_a), ("btype", btype, transpose_b)):
        _require_among(name, element, tuple(codes), f" for kind {kind}")
        require(not transposed or element not in ("e2m3", "e3m2", "e2m1"), f"{element} cannot be transposed")
    require(kind != "i8" or not (negate_a or negate_b), "integers cannot be negated")
    return _pack(
        {7: codes[atype], 10: codes[btype], 13: negate_a, 14: negate_b, 15: transpose_a, 16: transpose_b}
    )


def _check_columns(n: int, btype: str, transposed: bool, cta_group: int) -> None:
    integer = btype in _INPUT_CODES["i8"]
    transposed_bytes = transposed and (integer or btype in _NARROW_CODES)
    if integer and not transposed and cta_group == 1:
        _require_among("n", n, (8, 16, 24, *range(32, 257, 16)), f" for {btype}")
    else:
        step = (16 if integer or transposed_bytes else 8) * cta_group
        context = f" for {'transposed ' if transposed_bytes else ''}{btype} with cta_group={cta_group}"
        _require_among("n", n, range(step, 257, step), context)


def _require_among(name: str, value: Any, allowed: Collection[Any], context: str = "") -> None:
    require(
        value is None or isinstance(value, (int, float, str, type)),
        f"`{name}` must be a Python constant, not {type(value).__name__}",
    )
    if isinstance(allowed, range):
        fits = type(value) is int and value in allowed
        wanted = f"from {allowed[0]} to {allowed[-1]}"
        wanted += f" in steps of {allowed.step}" if allowed.step > 1 else ""
    else:
        fits = any(type(value) is type(choice) and value == choice for choice in allowed)
        wanted = " or ".join(map(spell, allowed))
    require(fits, f"`{name}` must be {wanted}{context}, not {spell(value)}")


def _runtime(name: str, value: Any, slot: Slot) -> Any:
    try:
        slot.check(kind_of(value))
    except ArgumentError as error:
        raise ArgumentError(f"`{name}` {error}") from None
    return slot.convert(value)


def _pack(fields: dict[int, int]) -> int:
    """One integer from the value of each field, by its lowest bit."""
    return sum(value << bit for bit, value in fields.items())
