"""Exchanges among the threads of a warp, special registers and sleeping."""

from typing import Literal, get_args

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from cula_core.ops._types import WORDS_AND_LONGS, common_type
from cula_core.spec import (
    Form,
    Operand,
    Sample,
    Slot,
    dtype_of,
    mnemonic,
    operation,
    require,
    scalar,
    targets,
)
from cula_core.spec.operands import spell

__all__ = [
    "activemask",
    "bar_warp_sync",
    "match_sync",
    "nanosleep",
    "redux",
    "shfl",
    "special_register",
    "vote",
]

SpecialRegister = Literal[
    "laneid",
    "warpid",
    "nwarpid",
    "smid",
    "nsmid",
    "lanemask_eq",
    "lanemask_lt",
    "lanemask_le",
    "lanemask_gt",
    "lanemask_ge",
    "clock",
    "clock64",
    "globaltimer",
    "globaltimer_lo",
    "dynamic_smem_size",
    "total_smem_size",
    "cluster_ctarank",
    "cluster_nctarank",
]

# The registers whose value can change while a thread runs.
_VOLATILE = ("warpid", "smid", "clock", "clock64", "globaltimer", "globaltimer_lo")


@operation(
    Sample(Float32, Int32, mode="bfly"),
    Sample(Int32, Int32),
    Sample(Int32, Int32, mode="up", width=8),
    Sample(Float32, Int32, mode="down", width=16, membermask=Int32),
)
def shfl(
    value: Operand,
    lane: Operand,
    *,
    mode: Literal["idx", "bfly", "up", "down"] = "idx",
    width: Literal[2, 4, 8, 16, 32] = 32,
    membermask: Operand | None = None,
) -> Form:
    """Return the 32-bit `value` of another lane, within segments of `width` lanes.

    `lane` is that lane's index, an xor mask or a distance, as `mode` says. `membermask` defaults to all lanes.
    """
    dtype = dtype_of(value)
    require(dtype.width == 32, f"`value` must be 32 bits wide, not {spell(dtype)}; ops.bitcast makes words")
    mask, mask_slot = _members(membermask)
    clamp = (32 - width) << 8 | (0 if mode == "up" else 31)
    return Form(
        f"shfl.sync.{mode}.b32 $result, $value, $lane, {clamp}, {mask};",
        {"value": scalar(dtype), "lane": scalar(Int32, range(32)), **mask_slot},
        scalar(dtype),
        targets=targets.ALL,
        effect="effectful",
    )


@operation(
    Sample(Int32),
    Sample(Int32, op="min"),
    Sample(Uint32, op="max", membermask=Int32),
    Sample(Uint32, op="xor"),
    Sample(Float32, op="max"),
    Sample(Float32, op="min", abs=True, nan=True, membermask=Int32),
)
def redux(
    value: Operand,
    *,
    op: Literal["add", "min", "max", "and", "or", "xor"] = "add",
    abs: bool = False,
    nan: bool = False,
    membermask: Operand | None = None,
) -> Form:
    """Reduce `value` over the lanes of `membermask`, by default all, and return the result to each.

    An `Int32` compares as signed and a `Uint32` as unsigned. A `Float32` has only `min` and `max`, on the
    sm_100 family: `abs` reduces magnitudes, and `nan` makes a NaN the result instead of passing over it.
    """
    dtype = dtype_of(value)
    require(
        dtype in (Int32, Uint32, Float32), f"`value` must be Int32, Uint32 or Float32, not {spell(dtype)}"
    )
    if dtype is Float32:
        require(op in ("min", "max"), f"a Float32 has only op='min' or 'max'; build {op!r} from ops.shfl")
        ptx_type = "f32"
    else:
        require(not (abs or nan), "`abs` and `nan` need a Float32")
        ptx_type = "b32" if op in ("and", "or", "xor") else "s32" if dtype is Int32 else "u32"
    mask, mask_slot = _members(membermask)
    return Form(
        f"{mnemonic('redux.sync', op, abs and 'abs', nan and 'NaN', ptx_type)} $result, $value, {mask};",
        {"value": scalar(dtype), **mask_slot},
        scalar(dtype),
        targets=targets.specific(100, 103) if dtype is Float32 else targets.ALL,
        effect="effectful",
    )


@operation(
    Sample(Boolean, mode="ballot"),
    Sample(Boolean, mode="all"),
    Sample(Boolean, mode="any", membermask=Int32),
    Sample(Boolean, mode="uni"),
)
def vote(
    predicate: Operand, *, mode: Literal["all", "any", "uni", "ballot"], membermask: Operand | None = None
) -> Form:
    """Combine the `Boolean` of each lane of `membermask`, by default all.

    `all`, `any` and `uni` (every lane agrees) return a `Boolean`. `ballot` returns an `Int32` that holds
    the predicate of lane `i` in bit `i`.
    """
    mask, mask_slot = _members(membermask)
    return Form(
        f"vote.sync.{mode}.{'b32' if mode == 'ballot' else 'pred'} $result, $predicate, {mask};",
        {"predicate": scalar(Boolean), **mask_slot},
        scalar(Int32 if mode == "ballot" else Boolean),
        targets=targets.ALL,
        effect="effectful",
    )


@operation(Sample(Int32), Sample(Int64, mode="all", membermask=Int32))
def match_sync(
    value: Operand, *, mode: Literal["any", "all"] = "any", membermask: Operand | None = None
) -> Form:
    """Return the `Int32` mask of the lanes that hold the same 32- or 64-bit integer as this one.

    With `all`, it is 0 unless every lane of `membermask`, by default the whole warp, does.
    """
    dtype = common_type((value,), WORDS_AND_LONGS)
    mask, mask_slot = _members(membermask)
    return Form(
        f"match.{mode}.sync.b{dtype.width} $result, $value, {mask};",
        {"value": scalar(dtype), **mask_slot},
        scalar(Int32),
        targets=targets.ALL,
        effect="effectful",
    )


@operation(Sample())
def activemask() -> Form:
    """Return the `Int32` mask of the lanes that happen to execute this call together."""
    return Form("activemask.b32 $result;", result=scalar(Int32), targets=targets.ALL, effect="effectful")


@operation(Sample(), Sample(Int32))
def bar_warp_sync(membermask: Operand | None = None) -> Form:
    """Wait for the lanes of `membermask`, by default all, and order their memory accesses."""
    mask, mask_slot = _members(membermask)
    return Form(f"bar.warp.sync {mask};", mask_slot, targets=targets.ALL, effect="effectful")


@operation(*map(Sample, get_args(SpecialRegister)))
def special_register(name: SpecialRegister) -> Form:
    """Read the special register `%name`: `clock64` and `globaltimer` as an `Int64`, the rest as an `Int32`.

    The clocks and timers, `smid` and `warpid` can change, so every call reads them anew. `warpid` is the
    warp's slot on its multiprocessor, not its index in the block. `cute.arch` has the thread and block indices.
    """
    dtype = Int64 if name in ("clock64", "globaltimer") else Int32
    return Form(
        f"mov.u{dtype.width} $result, %{name};",
        result=scalar(dtype),
        targets=targets.SM90_UP if name.startswith("cluster") else targets.ALL,
        effect="effectful" if name in _VOLATILE else "pure",
    )


@operation(Sample(Int32))
def nanosleep(nanoseconds: Operand) -> Form:
    """Suspend the thread for between none and twice `nanoseconds`, and at most a millisecond."""
    return Form(
        "nanosleep.u32 $nanoseconds;",
        {"nanoseconds": scalar(Int32, range(1 << 31))},
        targets=targets.ALL,
        effect="effectful",
    )


def _members(membermask: object) -> tuple[str, dict[str, Slot]]:
    """For an optional `membermask` operand: its place in the PTX and its slot."""
    return ("-1", {}) if membermask is None else ("$membermask", {"membermask": scalar(Int32)})
