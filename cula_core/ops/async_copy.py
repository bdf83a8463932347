"""Asynchronous copies, and the tensor maps that describe them."""

from functools import partial
from typing import Literal

from cutlass import BFloat16, Float16, Float32, Float64, Int16, Int32, Int64, Uint32, Uint64

from cula_core.dsl import origin
from cula_core.ops._async_copy_rules import (
    Destination,
    Reduction,
    bulk_size,
    coordinates,
    load_options,
    reduction_type,
    require_global,
    state_space,
)
from cula_core.ops._common import cache_hint, pointee, space_of
from cula_core.ops._hooks import cluster_space, hooked_operation
from cula_core.ops._types import WORDS_AND_LONGS, common_type, ordered_constant
from cula_core.spec import (
    Form,
    Operand,
    Registers,
    Sample,
    address,
    mnemonic,
    operation,
    require,
    scalar,
    targets,
    words,
)
from cula_core.spec.slots import packed_kinds

__all__ = [
    "cp_async",
    "cp_async_bulk",
    "cp_async_bulk_commit_group",
    "cp_async_bulk_prefetch",
    "cp_async_bulk_wait_group",
    "cp_async_commit_group",
    "cp_async_mbarrier_arrive",
    "cp_async_wait_all",
    "cp_async_wait_group",
    "cp_reduce_async_bulk",
    "mapa",
    "red_async",
    "st_async",
    "tensormap_replace",
    "tma_load",
    "tma_prefetch",
    "tma_store",
]

TensorMapField = Literal[
    "global_address", "rank", "box_dim", "global_dim", "global_stride", "element_stride",
    "elemtype", "interleave_layout", "swizzle_mode", "swizzle_atomicity", "fill_mode",
]  # fmt: skip

_PER_DIMENSION = ("box_dim", "global_dim", "global_stride", "element_stride")
# For each enumerated field: how many codes it has, and how many of them sm_90a has.
_CODES = {
    "elemtype": (16, 13),
    "interleave_layout": (3, 3),
    "swizzle_mode": (4, 4),
    "swizzle_atomicity": (4, 0),
    "fill_mode": (2, 2),
}
_COMPLETE_TX = "mbarrier::complete_tx::bytes"
_PER_LANE = (
    ".reg .b32 own, below; mov.u32 own, %lanemask_eq; mov.u32 below, %lanemask_lt; "
    "and.b32 own, own, below; or.b32 own, own, $dst;"
)
"""`own` is `dst`, but ptxas cannot tell that, and so cannot split a uniform register off it."""


@operation(
    Sample(Int32, Int64, cop="cg"),
    Sample(Int32, Int64, size=4),
    Sample(Int32, Int64, size=8, src_size=Int32),
    Sample(Int32, Int64, cop="cg", src_size=Int32, prefetch="L2::128B", cache_policy=Int64),
)
def cp_async(
    dst: Operand,
    src: Operand,
    *,
    size: Literal[4, 8, 16] = 16,
    cop: Literal["ca", "cg"] = "ca",
    src_size: Operand | None = None,
    prefetch: Literal["L2::64B", "L2::128B", "L2::256B"] | None = None,
    cache_policy: Operand | None = None,
) -> Form:
    """Start copying `size` bytes from global memory at `src` to shared memory at `dst`.

    Both addresses are aligned to `size`. With `src_size`, only that many bytes are read and the rest are
    written as zeros. `cop="cg"` bypasses L1. Finish with `cp_async_commit_group` and `cp_async_wait_group`, or
    with `cp_async_mbarrier_arrive`.

    A `cache_policy` costs one more instruction, which keeps `dst` in an ordinary register. Where part of it is the
    same for a whole warp, ptxas otherwise emits an illegal instruction.
    """
    require(cop == "ca" or size == 16, f'cop="cg" copies 16 bytes only; use cop="ca" for {size}')
    hint, policy, operands = cache_hint(cache_policy)
    operands |= {"dst": address("shared"), "src": address("global")}
    before, dst = (_PER_LANE, "own") if hint else ("", "$dst")
    start = f"{mnemonic('cp.async', cop, 'shared.global', hint, prefetch)} [{dst}], [$src], {size}"
    form = partial(Form, targets=targets.ALL, effect="effectful", before=before)
    if src_size is None:
        return form(f"{start}{policy};", operands, also=(f"{start}, {size}{policy};",))
    return form(f"{start}, $src_size{policy};", operands | {"src_size": scalar(Int32, range(size + 1))})


@operation(Sample())
def cp_async_commit_group() -> Form:
    """Close this thread's uncommitted `cp_async` copies into one group."""
    return Form("cp.async.commit_group;", targets=targets.ALL, effect="effectful")


@operation(Sample(0), Sample(2))
def cp_async_wait_group(pending: int = 0) -> Form:
    """Wait until at most the newest `pending` of this thread's `cp_async` groups are unfinished.

    Other threads may read the data only after a barrier that follows the wait.
    """
    require(pending >= 0, f"`pending` counts groups, so it cannot be {pending}")
    return Form(f"cp.async.wait_group {pending};", targets=targets.ALL, effect="effectful")


@operation(Sample())
def cp_async_wait_all() -> Form:
    """Commit this thread's `cp_async` copies, and wait for all of its groups."""
    return Form("cp.async.wait_all;", targets=targets.ALL, effect="effectful")


@operation(Sample(Int32), Sample(Int32, noinc=True))
def cp_async_mbarrier_arrive(mbar: Operand, *, noinc: bool = False) -> Form:
    """Arrive on an mbarrier once all of this thread's earlier `cp_async` copies have finished.

    With `noinc`, the arrival is one of those that the barrier was initialised to count. Without it, the
    pending count first rises by one, so the arrival only holds the phase open.
    """
    return Form(
        f"{mnemonic('cp.async.mbarrier.arrive', noinc and 'noinc', 'shared.b64')} [$mbar];",
        {"mbar": address("shared")},
        targets=targets.ALL,
        effect="effectful",
    )


@hooked_operation(
    Sample(Int32, Int64, Int32, Int32),
    Sample(Int32, Int64, Int32, Int32, multicast=Int16, cache_policy=Int64),
    Sample(Int32, Int64, Int32, Int32, space="shared", cache_policy=Int64),
    Sample(Int32, Int32, Int32, Int32),
    Sample(Int64, Int32, Int32),
    Sample(Int64, Int32, Int32, cache_policy=Int64),
    settle=cluster_space("dst", "mbar"),
)
def cp_async_bulk(
    dst: Operand,
    src: Operand,
    size: Operand,
    mbar: Operand | None = None,
    *,
    multicast: Operand | None = None,
    cache_policy: Operand | None = None,
    space: Destination = "shared::cluster",
) -> Form:
    """Start copying `size` contiguous bytes; the size and both addresses are multiples of 16.

    The operands give the direction. An `Int32` is a shared address and an `Int64` a global one.

    - Global to shared: the bytes are counted off on `mbar`, which lies in the same block as `dst`. `multicast`
      is a 16-bit mask of the cluster's blocks, each of which gets the data and the count at the same offsets.
      `space="shared"` promises that `dst` is in this block, which is cheaper on sm_120 and sm_121.
    - Shared to another block's shared memory: `dst` and `mbar` come from `mapa`.
    - Shared to global: no `mbar`. Finish with `cp_async_bulk_commit_group` and `cp_async_bulk_wait_group`.

    Ordinary stores to `src` need `fence_proxy("async")` before the copy.
    """
    operands = {"size": bulk_size()}
    if mbar is None:
        require_global(dst)
        require(space == "shared::cluster", "`space` goes with a copy from global to shared memory only")
        hint, rest, slots = cache_hint(cache_policy)
        name = mnemonic("cp.async.bulk.global.shared::cta.bulk_group", hint)
        operands |= {"dst": address("global"), "src": address("shared"), **slots}
    elif space_of(src, "global").startswith("shared"):
        require(space == "shared::cluster", "`space` goes with a copy from global to shared memory only")
        name, rest = f"cp.async.bulk.shared::cluster.shared::cta.{_COMPLETE_TX}", ", [$mbar]"
        operands |= {"dst": address(space), "src": address("shared"), "mbar": address(space)}
    else:
        options, rest, slots = load_options(space, multicast, cache_policy)
        name = mnemonic("cp.async.bulk", state_space(space), "global", _COMPLETE_TX, options)
        operands |= {"src": address("global"), **slots}
    return Form(f"{name} [$dst], [$src], $size{rest};", operands, targets=targets.SM90_UP, effect="effectful")


@operation(
    Sample(Int64, Int32, Int32, dtype=Float32),
    Sample(Int64, Int32, Int32, dtype=BFloat16, cache_policy=Int64),
    Sample(Int64, Int32, Int32, dtype=Float16, op="max"),
    Sample(Int64, Int32, Int32, dtype=Float64),
    Sample(Int64, Int32, Int32, dtype=Uint64, op="xor"),
    Sample(Int64, Int32, Int32, dtype=Int64, op="min"),
    Sample(Int32, Int32, Int32, Int32, dtype=Uint32, op="inc"),
)
def cp_reduce_async_bulk(
    dst: Operand,
    src: Operand,
    size: Operand,
    mbar: Operand | None = None,
    *,
    dtype: type,
    op: Reduction = "add",
    cache_policy: Operand | None = None,
) -> Form:
    """Start combining `size` bytes of shared memory at `src` into `dst`, atomically for each element.

    The size and both addresses are multiples of 16. Without `mbar`, `dst` is global: finish with
    `cp_async_bulk_commit_group` and `cp_async_bulk_wait_group`. With it, `dst` and `mbar` are in another
    block's shared memory and come from `mapa`.

    Global memory takes every op on 32- and 64-bit integers, `add` on 16-, 32- and 64-bit floats, and `min` and
    `max` on 16-bit floats. Shared memory takes every op on 32-bit integers and `add` on 64-bit ones. `inc` and
    `dec` are for `Uint32` only.
    """
    operands = {"src": address("shared"), "size": bulk_size()}
    if mbar is None:
        require_global(dst)
        hint, rest, slots = cache_hint(cache_policy)
        route = mnemonic("global.shared::cta.bulk_group", hint)
        operands |= {"dst": address("global"), **slots}
    else:
        route, rest = f"shared::cluster.shared::cta.{_COMPLETE_TX}", ", [$mbar]"
        operands |= {"dst": address("shared::cluster"), "mbar": address("shared::cluster")}
    name = mnemonic("cp.reduce.async.bulk", route, op, reduction_type(op, dtype, to_global=mbar is None))
    return Form(f"{name} [$dst], [$src], $size{rest};", operands, targets=targets.SM90_UP, effect="effectful")


@operation(Sample(Int64, Int32), Sample(Int64, Int32, cache_policy=Int64))
def cp_async_bulk_prefetch(src: Operand, size: Operand, *, cache_policy: Operand | None = None) -> Form:
    """Start bringing `size` bytes of global memory into L2. The size and the address are multiples of 16."""
    hint, policy, operands = cache_hint(cache_policy)
    return Form(
        f"{mnemonic('cp.async.bulk.prefetch.L2.global', hint)} [$src], $size{policy};",
        {"src": address("global"), "size": scalar(Int32, range(0, 1 << 31, 16)), **operands},
        targets=targets.SM90_UP,
        effect="effectful",
    )


@operation(Sample())
def cp_async_bulk_commit_group() -> Form:
    """Close this thread's uncommitted bulk and tensor copies to global memory into one group."""
    return Form("cp.async.bulk.commit_group;", targets=targets.SM90_UP, effect="effectful")


@operation(Sample(0), Sample(1, read=True))
def cp_async_bulk_wait_group(pending: int = 0, *, read: bool = False) -> Form:
    """Wait until at most the newest `pending` of this thread's bulk groups are unfinished.

    With `read`, wait only until their sources have been read, which is enough to reuse the shared memory.
    """
    require(pending >= 0, f"`pending` counts groups, so it cannot be {pending}")
    name = mnemonic("cp.async.bulk.wait_group", read and "read")
    return Form(f"{name} {pending};", targets=targets.SM90_UP, effect="effectful")


@hooked_operation(
    Sample(Int32, Int64, (Int32,) * 2, Int32),
    Sample(Int32, Int64, (Int32,), Int32, space="shared"),
    Sample(Int32, Int64, (Int32,) * 3, Int32, space="shared", cache_policy=Int64),
    Sample(Int32, Int64, (Int32,) * 5, Int32, multicast=Int16, cache_policy=Int64),
    Sample(Int32, Int64, (Int32,) * 4, Int32, multicast=Int16, cta_group=2),
    Sample(Int32, Int64, (Int32,) * 5, Int32, mode="gather4", space="shared"),
    Sample(Int32, Int64, (Int32,) * 5, Int32, mode="gather4", multicast=Int16),
    Sample(Int32, Int64, (Int32,) * 5, Int32, mode="gather4", space="shared", cta_group=2),
    settle=cluster_space("dst"),
)
def tma_load(
    dst: Operand,
    tensor_map: Operand,
    coords: Registers,
    mbar: Operand,
    *,
    multicast: Operand | None = None,
    cache_policy: Operand | None = None,
    cta_group: Literal[1, 2] = 1,
    space: Destination = "shared::cluster",
    mode: Literal["tile", "gather4"] = "tile",
) -> Form:
    """Start copying one box of a tensor into shared memory: `cp.async.bulk.tensor`.

    `tensor_map` is the generic address of a 128-byte map, such as `cuTensorMapEncodeTiled` makes. `coords` are
    the box's first element, innermost dimension first, one for each of the map's 1 to 5 dimensions. Elements
    outside the tensor get the map's fill value. `dst` is aligned to 128 bytes.

    The whole box's bytes are counted off on `mbar`, which lies in the same block as `dst`; with `cta_group=2`
    it may lie in that block's peer. `multicast` is a 16-bit mask of the cluster's blocks, each of which gets
    the box at the same offset. `space="shared"` promises that `dst` is in this block, which is cheaper on
    sm_120 and sm_121.

    `mode="gather4"` copies four rows of a matrix, whose map has a box of one row. `coords` are then the first
    column and the four rows.
    """
    options, rest, operands = load_options(space, multicast, cache_policy, cta_group, mode)
    position, rank, tile = coordinates(coords, mode)
    operands |= {"tensor_map": address("generic"), "coords": position}
    name = mnemonic("cp.async.bulk.tensor", rank, state_space(space), "global", tile, _COMPLETE_TX, options)
    having = targets.SM90_UP if mode == "tile" else targets.SM100_UP if space == "shared" else targets.TCGEN05
    return Form(
        f"{name} [$dst], [$tensor_map, $coords]{rest};",
        operands,
        targets=targets.TCGEN05 if cta_group == 2 else having,
        effect="effectful",
    )


@operation(
    Sample(Int64, (Int32,) * 4),
    Sample(Int64, (Int32,), cache_policy=Int64),
    Sample(Int64, (Int32,) * 5, mode="gather4"),
)
def tma_prefetch(
    tensor_map: Operand,
    coords: Registers,
    *,
    cache_policy: Operand | None = None,
    mode: Literal["tile", "gather4"] = "tile",
) -> Form:
    """Start bringing into L2 what `tma_load` would copy: `cp.async.bulk.prefetch.tensor`."""
    hint, policy, operands = cache_hint(cache_policy)
    position, rank, tile = coordinates(coords, mode)
    operands |= {"tensor_map": address("generic"), "coords": position}
    return Form(
        f"{mnemonic('cp.async.bulk.prefetch.tensor', rank, 'L2.global', tile, hint)} [$tensor_map, $coords]{policy};",
        operands,
        targets=targets.SM90_UP if mode == "tile" else targets.TCGEN05,
        effect="effectful",
    )


@operation(
    Sample(Int64, (Int32,) * 2, Int32),
    Sample(Int64, (Int32,) * 5, Int32, cache_policy=Int64),
    Sample(Int64, (Int32,), Int32, op="add"),
    Sample(Int64, (Int32,) * 3, Int32, op="max", cache_policy=Int64),
    Sample(Int64, (Int32,) * 5, Int32, mode="scatter4"),
)
def tma_store(
    tensor_map: Operand,
    coords: Registers,
    src: Operand,
    *,
    op: Reduction | None = None,
    cache_policy: Operand | None = None,
    mode: Literal["tile", "scatter4"] = "tile",
) -> Form:
    """Start copying shared memory into one box of a tensor: `cp.async.bulk.tensor`.

    `tensor_map` and `coords` are as in `tma_load`, but no coordinate may be negative. Elements past the
    tensor's end are dropped, but only in whole pieces of 16 bytes: a row that ends within a piece has the rest of
    that piece written too. With `op`, this is `cp.reduce.async.bulk.tensor`, which combines each element
    atomically, in the map's element type. `mode="scatter4"` is the reverse of gather4, and takes no `op`.

    `src` is aligned to 128 bytes, and ordinary stores to it need `fence_proxy("async")` before the copy. Finish
    with `cp_async_bulk_commit_group` and `cp_async_bulk_wait_group`.
    """
    hint, policy, operands = cache_hint(cache_policy)
    require(mode == "tile" or not op, "scatter4 only copies, so it takes no `op`")
    position, rank, tile = coordinates(coords, mode)
    operands |= {"tensor_map": address("generic"), "coords": position, "src": address("shared")}
    name = mnemonic(
        "cp", op and "reduce", "async.bulk.tensor", rank, "global.shared::cta", op, tile, "bulk_group", hint
    )
    return Form(
        f"{name} [$tensor_map, $coords], [$src]{policy};",
        operands,
        targets=targets.SM90_UP if mode == "tile" else targets.TCGEN05,
        effect="effectful",
    )


@operation(
    Sample(Int32, (Int32,), Int32), Sample(Int32, (Float32,) * 2, Int32), Sample(Int32, (Int32,) * 4, Int32)
)
def st_async(ptr: Operand, values: Registers, mbar: Operand) -> Form:
    """Start storing 1, 2 or 4 registers to a block's shared memory, and count their bytes off on `mbar`.

    `ptr` and `mbar` lie in the same block of the cluster, and come from `mapa`.
    """
    count = len(packed_kinds(values))
    require(count in (1, 2, 4), f"`values` must hold 1, 2 or 4 registers, not {count}")
    name = mnemonic("st.async.shared::cluster", _COMPLETE_TX, count > 1 and f"v{count}", "b32")
    return Form(
        f"{name} [$ptr], {'$values' if count > 1 else '$values[0]'}, [$mbar];",
        {"ptr": address("shared::cluster"), "values": words(count), "mbar": address("shared::cluster")},
        targets=targets.SM90_UP,
        effect="effectful",
    )


@hooked_operation(
    Sample(Int32, Int32, Int32),
    Sample(Int32, Uint32, Int32, op="max"),
    Sample(Int32, Int64, Int32),
    Sample(Int64, Uint32, scope="sys"),
    settle=ordered_constant,
)
def red_async(
    ptr: Operand,
    value: Operand,
    mbar: Operand | None = None,
    *,
    op: Reduction = "add",
    scope: Literal["gpu", "sys"] | None = None,
) -> Form:
    """Start applying `op` to an integer in memory, atomically. The type is found as in `atom`.

    With `mbar`, the value's bytes are counted off on it. It lies with `ptr` in another block's shared memory, both
    come from `mapa`, and the types are those of `cp_reduce_async_bulk`. Without `mbar`, this adds to global memory
    and releases at `scope`, by default `gpu`.
    """
    held = Uint32 if op in ("inc", "dec") else pointee(ptr)
    dtype = common_type((value, held or int), WORDS_AND_LONGS)
    if mbar is None:
        require(op == "add", "in global memory it only adds")
        require_global(ptr)
        name = f"red.async.release.{scope or 'gpu'}.global.add"
        return Form(
            f"{name}.{reduction_type(op, dtype, to_global=True)} [$ptr], $value;",
            {"ptr": address("global"), "value": scalar(dtype)},
            targets=targets.SM100_UP,
            effect="effectful",
        )
    require(scope is None, "with `mbar` the scope is the cluster; leave `scope` out")
    name = f"red.async.relaxed.cluster.shared::cluster.{_COMPLETE_TX}.{op}"
    return Form(
        f"{name}.{reduction_type(op, dtype, to_global=False)} [$ptr], $value, [$mbar];",
        {"ptr": address("shared::cluster"), "value": scalar(dtype), "mbar": address("shared::cluster")},
        targets=targets.SM90_UP,
        effect="effectful",
    )


@hooked_operation(Sample(Int32, Int32), on_result=origin.mark_remote)
def mapa(ptr: Operand, rank: Operand) -> Form:
    """The `shared::cluster` address, an `Int32`, of the shared location `ptr` in the cluster's block `rank`.

    An op that gets this address takes its cluster form, or refuses it if it has none. That holds through arithmetic,
    branches, loops and `cute.make_ptr`. It does not hold for an address that went through memory or a register
    tensor, or that a loop only carries into its next round: there, say `space="shared::cluster"`.
    """
    return Form(
        "mapa.shared::cluster.u32 $result, $ptr, $rank;",
        {"ptr": address("shared::cluster"), "rank": scalar(Int32, range(16))},
        scalar(Int32),
        targets=targets.SM90_UP,
        effect="pure",
    )


@operation(
    Sample(Int64, Int64, field="global_address"),
    Sample(Int32, Int32, field="global_dim", ord=1),
    Sample(Int64, Int64, field="global_stride", ord=0),
    Sample(Int32, Int32, field="box_dim", ord=4),
    Sample(Int64, Int32, field="element_stride", ord=2),
    Sample(Int64, Int32, field="rank"),
    Sample(Int64, field="elemtype", code=7),
    Sample(Int64, field="elemtype", code=13),
    Sample(Int32, field="interleave_layout", code=1),
    Sample(Int32, field="swizzle_mode", code=3),
    Sample(Int64, field="swizzle_atomicity", code=1),
    Sample(Int64, field="fill_mode", code=1),
)
def tensormap_replace(
    ptr: Operand,
    value: Operand | None = None,
    *,
    field: TensorMapField,
    ord: Literal[0, 1, 2, 3, 4] | None = None,
    code: int | None = None,
    space: Literal["global", "shared", "generic"] = "global",
) -> Form:
    """Replace one field of a tiled tensor map in global or shared memory.

    `ord` picks the dimension of a per-dimension field. The enumerated fields take PTX's number as `code`, and
    no `value`. `rank` is given less one. This is the bare instruction: a map that the driver encoded for a
    large tensor may fetch up to 128 KiB past its address, so keep that much mapped after shrinking it.
    """
    require(
        (ord is not None) == (field in _PER_DIMENSION), f"`ord` goes with {', '.join(_PER_DIMENSION)} only"
    )
    where = space_of(ptr, space)
    operands, available = {"ptr": address(where)}, targets.SM90A_UP_SPECIFIC
    dtype = Int64 if field in ("global_address", "global_stride") else Int32
    if field in _CODES:
        count, on_hopper = _CODES[field]
        require(code in range(count), f"{field} is enumerated: pass `code=`, from 0 to {count - 1}")
        if code not in range(on_hopper):
            available = targets.BLACKWELL_SPECIFIC
    else:
        require(code is None and value is not None, f"{field} takes a `value` and no `code`")
        operands["value"] = scalar(dtype, range(5) if field == "rank" else None)
    require(where != "shared::cluster", "a map in shared memory must be in this block")
    name = mnemonic("tensormap.replace.tile", field, state_space(where), f"b1024.b{dtype.width}")
    return Form(
        f"{name} [$ptr], {'' if ord is None else f'{ord}, '}{'$value' if code is None else code};",
        operands,
        targets=available,
        effect="effectful",
        inferred={"space": where},
    )
