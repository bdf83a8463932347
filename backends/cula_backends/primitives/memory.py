"""Loads, stores and atomics through Primitives."""

from typing import Any

from cutlass import Float, Int32

from cula_backends._known_bugs import drops_ordered_load, rejects_prefetch
from cula_backends._reduction import reduction_operand, reduction_type
from cula_backends.primitives._common import backend, member, prims, vector
from cula_core.plugin import Call, here, raw

backend.declines("createpolicy", because="Primitives take cache policies, but cannot make one")


@backend.implements(refuse=drops_ordered_load)
def ld_global(
    ptr: Any,
    *,
    num: int,
    dtype: Any,
    sem: str,
    scope: str,
    cop: Any,
    eviction: Any,
    prefetch: Any,
    cache_policy: Any,
) -> tuple[Any, ...]:
    return _load(
        raw.pointer(ptr, "global"),
        num,
        dtype,
        l2_cache_hint=cache_policy,
        prefetch=member("L2PrefetchSize", prefetch and prefetch.removeprefix("L2::"), "size_"),
        cache_modifier=member("LoadCacheModifier", cop),
        **_qualifiers(sem, scope, eviction),
    )


@backend.implements()
def st_global(
    ptr: Any, values: Any, *, sem: str, scope: str, cop: Any, eviction: Any, cache_policy: Any
) -> None:
    _store(
        raw.pointer(ptr, "global"),
        values,
        l2_cache_hint=cache_policy,
        cache_modifier=member("StoreCacheModifier", cop),
        **_qualifiers(sem, scope, eviction),
    )


@backend.implements(refuse=drops_ordered_load)
def ld_shared(ptr: Any, *, num: int, dtype: Any, sem: str, scope: str, space: str) -> tuple[Any, ...]:
    return _load(raw.pointer(ptr, "shared"), num, dtype, **_shared_qualifiers(sem, scope, space))


@backend.implements()
def st_shared(ptr: Any, values: Any, *, sem: str, scope: str, space: str) -> None:
    _store(raw.pointer(ptr, "shared"), values, **_shared_qualifiers(sem, scope, space))


def _no_atomic(call: Call) -> str | None:
    dtype = call.types["value"]
    if isinstance(dtype, tuple) or dtype.width < 32:
        return "Primitives' atomicrmw takes 32- and 64-bit scalars"
    return None


@backend.implements(refuse=_no_atomic)
def atom(ptr: Any, value: Any, *, op: str, sem: str, scope: str, compare: Any, space: str) -> Any:
    old = prims.atomicrmw(
        member("AtomicOp", op),
        raw.pointer(ptr, space),
        compare if op == "cas" else value,
        b=value if op == "cas" else None,
        mem_order=member("MemOrder", sem),
        syncscope=member("MemScope", scope),
        loc=here(),
    )
    return type(value)(old)


def _no_reduction(call: Call) -> str | None:
    if call.modifiers["space"] != "shared::cluster":
        return None
    if call.modifiers["fmt"] or issubclass(call.types["value"], Float):
        return "in the cluster window, Primitives' floating-point red fails to compile with a constant"
    return None


@backend.implements(refuse=_no_reduction)
def red(
    ptr: Any, value: Any, *, op: str, sem: str, scope: str, fmt: Any, space: str, cache_policy: Any
) -> None:
    prims.red(
        member("ReductionOp", op),
        member("ReductionType", fmt or reduction_type(op, value)),
        raw.pointer(ptr, space),
        reduction_operand(value),
        mem_order=member("MemOrder", sem),
        mem_scope=member("MemScope", scope),
        cache_hint=cache_policy,
        loc=here(),
    )


@backend.implements(refuse=rejects_prefetch)
def prefetch(ptr: Any, *, kind: str) -> None:
    if kind == "tensormap":
        prims.prefetch_tensormap(raw.pointer(ptr, "generic"), loc=here())
    elif kind == "L1":
        prims.prefetch_l1(raw.pointer(ptr, "global"), loc=here())
    else:
        priority = member("EvictPriority", kind.partition("::evict_")[2] or None)
        prims.prefetch_l2(raw.pointer(ptr, "global"), evict_priority=priority, loc=here())


def _load(pointer: Any, num: int, dtype: Any, **qualifiers: Any) -> tuple[Any, ...]:
    loaded = prims.load_ext(pointer, dtype=Int32, count=num if num > 1 else None, **qualifiers, loc=here())
    return raw.from_vector(loaded.ir_value(), dtype) if num > 1 else (raw.reinterpret(loaded, dtype),)


def _store(pointer: Any, values: Any, **qualifiers: Any) -> None:
    value = vector(values) if len(values) > 1 else values[0]
    prims.store_ext(value.ir_value(), pointer, **qualifiers, loc=here())


def _shared_qualifiers(sem: str, scope: str, space: str) -> dict[str, Any]:
    window = prims.SharedSpace.shared_cluster if space == "shared::cluster" else None
    return {**_qualifiers(sem, scope, None), "shared_space": window}


def _qualifiers(sem: str, scope: str, eviction: Any) -> dict[str, Any]:
    priority = eviction and eviction.removeprefix("L1::").removeprefix("evict_").replace("_", "")
    return {
        "order": None if sem == "weak" else member("MemOrder", sem),
        "scope": None if sem in ("weak", "volatile") else member("MemScope", scope),
        "evict": member("L1EvictKind", priority),
    }
