"""Asynchronous copies through `cute.arch` and the `cpasync` atoms."""

from typing import Any

import cutlass
from cutlass import Int8, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from cula_backends._costs import COSTLY, SLOW_TO_COMPILE
from cula_backends.cute._common import backend, fragment, lacks
from cula_core.plugin import Call, here, raw, targets

backend.declines("cp_async_bulk", because="CuTe's bulk atoms take their size from a static layout")
backend.declines("cp_reduce_async_bulk", because="CuTe reduces in bulk only through a tensor map")
backend.declines(
    "tma_load", because="CuTe's TMA atoms need the layouts that their own tensor map was made from"
)
backend.declines(
    "tma_store", because="CuTe's TMA atoms need the layouts that their own tensor map was made from"
)
backend.declines("tensormap_replace", because="CuTe's update_tma_descriptor rewrites several fields at once")


def _beyond_the_atom(call: Call) -> str | None:
    if call.modifiers["prefetch"] or "cache_policy" in call.types:
        return "CuTe's cp.async takes no L2 hints"
    return lacks(cute.arch, "cp_async_shared_global") if "src_size" in call.types else None


@backend.implements(refuse=_beyond_the_atom, priority=COSTLY, because=SLOW_TO_COMPILE)
def cp_async(
    dst: Any, src: Any, *, size: int, cop: str, src_size: Any, prefetch: Any, cache_policy: Any
) -> None:
    source, destination = (
        raw.cute_pointer(src, "global", Int32, size),
        raw.cute_pointer(dst, "shared", Int32, size),
    )
    if src_size is not None:
        cute.arch.cp_async_shared_global(destination, source, size, cop, cp_size=src_size, loc=here())
        return
    modes = getattr(cute.nvgpu, "LoadCacheMode", None) or cpasync.LoadCacheMode
    _copy(cpasync.CopyG2SOp(modes.GLOBAL if cop == "cg" else modes.ALWAYS), source, destination, size // 4)


@backend.implements()
def cp_async_commit_group() -> None:
    cute.arch.cp_async_commit_group(loc=here())


@backend.implements()
def cp_async_wait_group(pending: int) -> None:
    cute.arch.cp_async_wait_group(pending, loc=here())


def _not_noinc_on_hopper(call: Call) -> str | None:
    if call.modifiers["noinc"] and call.arch in targets.SM90_UP:
        return None
    return "cute.arch has only the noinc form, and only from sm_90 on"


@backend.implements(refuse=_not_noinc_on_hopper)
def cp_async_mbarrier_arrive(mbar: Any, *, noinc: bool) -> None:
    cute.arch.cp_async_mbarrier_arrive_noinc(raw.cute_pointer(mbar, "shared", Int64, 8), loc=here())


@backend.implements()
def cp_async_bulk_commit_group() -> None:
    cute.arch.cp_async_bulk_commit_group(loc=here())


@backend.implements()
def cp_async_bulk_wait_group(pending: int, *, read: bool) -> None:
    cute.arch.cp_async_bulk_wait_group(pending, read=read or None, loc=here())


def _no_store_atom(call: Call) -> str | None:
    if call.build.flavour == "cu12" and call.build.before("4.5"):
        return "in the cu12 flavour of 4.4, making a CopyDsmemStoreOp raises NameError"
    return lacks(cpasync, "CopyDsmemStoreOp")


@backend.implements(refuse=_no_store_atom, priority=COSTLY, because=SLOW_TO_COMPILE)
def st_async(ptr: Any, values: tuple[Any, ...], mbar: Any) -> None:
    # The atom takes pointers into the cluster window as smem until the DSL gives them a space of their own.
    space = "shared::cluster" if hasattr(cutlass, "AddressSpace") else "shared"
    _copy(
        cpasync.CopyDsmemStoreOp(),
        fragment(values, Int32).iterator,
        raw.cute_pointer(ptr, space, Int32, 4 * len(values)),
        len(values),
        mbar_ptr=raw.cute_pointer(mbar, space, Int64, 8),
    )


def _no_mapa(call: Call) -> str | None:
    if call.build.flavour == "cu13" and call.build.before("4.5"):
        return "in the cu13 flavour of 4.4, CuTe's mapa takes four instructions more than asm"
    return lacks(cute.arch, "mapa") and lacks(cute.arch, "map_dsmem_ptr")


@backend.implements(refuse=_no_mapa)
def mapa(ptr: Any, rank: Any) -> Any:
    local = raw.cute_pointer(ptr, "shared", Int8, 1)
    if hasattr(cute.arch, "map_dsmem_ptr"):
        return Int32(cute.arch.map_dsmem_ptr(local, rank, loc=here()).toint())
    return Int32(raw.cute_pointer(cute.arch.mapa(local, rank, loc=here()), "shared", Int8, 1).toint())


def _copy(operation: Any, source: Any, destination: Any, count: int, **fields: Any) -> None:
    """One call of an atom that moves `count` words between two pointers."""
    atom = cute.make_copy_atom(operation, Int32, num_bits_per_copy=32 * count)
    nested = cute.make_layout(((count, 1),))
    cute.copy_atom_call(
        atom, cute.make_tensor(source, nested), cute.make_tensor(destination, nested), **fields, loc=here()
    )
