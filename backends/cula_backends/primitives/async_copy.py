"""Asynchronous copies through Primitives."""

from typing import Any

from cutlass import BFloat16, Float, Int32

from cula_backends._tensormap import FIELD_CODES
from cula_backends.primitives._common import backend, member, prims, takes
from cula_core.plugin import Call, here, raw

backend.declines("st_async", because="Primitives have no st.async")


def _hinted(call: Call) -> str | None:
    if call.modifiers["prefetch"] or "cache_policy" in call.types:
        return "Primitives' cp_async_shared_global takes no L2 hints"
    return None


@backend.implements(refuse=_hinted)
def cp_async(
    dst: Any, src: Any, *, size: int, cop: str, src_size: Any, prefetch: Any, cache_policy: Any
) -> None:
    prims.cp_async_shared_global(
        raw.pointer(dst, "shared"),
        raw.pointer(src, "global"),
        size,
        member("LoadCacheModifier", cop),
        cp_size=src_size,
        loc=here(),
    )


@backend.implements()
def cp_async_commit_group() -> None:
    prims.cp_async_commit_group(loc=here())


@backend.implements()
def cp_async_wait_group(pending: int) -> None:
    prims.cp_async_wait_group(pending, loc=here())


@backend.implements()
def cp_async_mbarrier_arrive(mbar: Any, *, noinc: bool) -> None:
    prims.cp_async_mbarrier_arrive(raw.pointer(mbar, "shared"), noinc=noinc, loc=here())


def _widens_destination(call: Call) -> str | None:
    if call.modifiers["space"] == "shared" and call.build.before("4.9"):
        return "before 4.9, Primitives' bulk copy turns every shared destination into shared::cluster"
    return None


@backend.implements(refuse=_widens_destination)
def cp_async_bulk(
    dst: Any, src: Any, size: Any, mbar: Any, *, multicast: Any, cache_policy: Any, space: str
) -> None:
    if mbar is None:
        prims.cp_async_bulk_global_shared_cta(
            raw.pointer(dst, "global"),
            raw.pointer(src, "shared"),
            size,
            l2_cache_hint=cache_policy,
            loc=here(),
        )
        return
    destination, barrier = raw.pointer(dst, space), raw.pointer(mbar, "shared")
    if type(src) is Int32:
        prims.cp_async_bulk_shared_cluster_shared_cta(
            destination, raw.pointer(src, "shared"), barrier, size, loc=here()
        )
    else:
        prims.cp_async_bulk_shared_cluster_global(
            destination,
            raw.pointer(src, "global"),
            barrier,
            size,
            multicast_mask=multicast,
            l2_cache_hint=cache_policy,
            loc=here(),
        )


def _reduces_into_shared(call: Call) -> str | None:
    return "Primitives reduce in bulk into global memory only" if "mbar" in call.types else None


@backend.implements(refuse=_reduces_into_shared)
def cp_reduce_async_bulk(
    dst: Any, src: Any, size: Any, mbar: Any, *, dtype: Any, op: str, cache_policy: Any
) -> None:
    prims.cp_reduce_async_bulk_global_shared_cta(
        raw.pointer(dst, "global"),
        raw.pointer(src, "shared"),
        size,
        op=member("CpReduceOp", op),
        type=member("CpReduceType", _reduced_type(op, dtype)),
        noftz=op == "add" and dtype.width == 16,
        l2_cache_hint=cache_policy,
        loc=here(),
    )


def _reduced_type(op: str, dtype: Any) -> str:
    if op in ("and", "or", "xor"):
        return f"b{dtype.width}"
    if issubclass(dtype, Float):
        return "bf16" if dtype is BFloat16 else f"f{dtype.width}"
    signed = dtype.signed and (op, dtype.width) != ("add", 64)
    return f"{'s' if signed else 'u'}{dtype.width}"


@backend.implements()
def cp_async_bulk_commit_group() -> None:
    prims.cp_async_bulk_commit_group(loc=here())


@backend.implements()
def cp_async_bulk_wait_group(pending: int, *, read: bool) -> None:
    prims.cp_async_bulk_wait_group(pending, read=read or None, loc=here())


def _redirects_barrier(call: Call) -> str | None:
    if call.modifiers["cta_group"] == 2:
        return "with cta_group=2, Primitives move the mbarrier's address to the pair's even block"
    return None


@backend.implements(refuse=_redirects_barrier)
def tma_load(
    dst: Any,
    tensor_map: Any,
    coords: tuple[Any, ...],
    mbar: Any,
    *,
    multicast: Any,
    cache_policy: Any,
    cta_group: int,
    space: str,
) -> None:
    operands = (
        raw.pointer(dst, space),
        raw.pointer(tensor_map, "generic"),
        list(coords),
        raw.pointer(mbar, "shared"),
    )
    if space == "shared":
        prims.cp_async_bulk_tensor_shared_cta_global(*operands, l2_cache_hint=cache_policy, loc=here())
    else:
        prims.cp_async_bulk_tensor_shared_cluster_global(
            *operands, [], multicast_mask=multicast, l2_cache_hint=cache_policy, loc=here()
        )


@backend.implements()
def tma_store(tensor_map: Any, coords: tuple[Any, ...], src: Any, *, op: Any, cache_policy: Any) -> None:
    ends = raw.pointer(tensor_map, "generic"), raw.pointer(src, "shared")
    if op is None:
        prims.cp_async_bulk_tensor_global_shared_cta(
            *ends, list(coords), l2_cache_hint=cache_policy, loc=here()
        )
    else:
        prims.cp_async_bulk_tensor_reduce(
            *ends, member("TMARedux", op), list(coords), l2_cache_hint=cache_policy, loc=here()
        )


@backend.implements()
def mapa(ptr: Any, rank: Any) -> Any:
    return Int32(prims.mapa(raw.pointer(ptr, "shared"), rank, loc=here()).data_ptr().toint(Int32))


def _rejects_dimension_zero(call: Call) -> str | None:
    if call.modifiers["ord"] == 0 and call.build.before("4.9"):
        return "before 4.9, Primitives' tensormap_replace rejects ord=0"
    return None


@backend.implements(refuse=_rejects_dimension_zero)
def tensormap_replace(ptr: Any, value: Any, *, field: str, ord: Any, code: Any, space: str) -> None:
    setting = None if code is None else member(FIELD_CODES[field][0], FIELD_CODES[field][1][code])
    # Left to itself, 4.9 follows the instruction with a load and a store that edit the map.
    alone = {"keep_oob_fetch_window": True} if takes("tensormap_replace", "keep_oob_fetch_window") else {}
    prims.tensormap_replace(
        member("TensormapField", field),
        raw.pointer(ptr, space),
        new_value=value,
        ord=ord,
        new_value_attr=setting,
        **alone,
        loc=here(),
    )
