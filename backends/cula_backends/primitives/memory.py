"""Loads, stores and atomics through Primitives."""

from typing import Any

from cutlass import Int32

from cula_backends._known_bugs import drops_ordered_load
from cula_backends.primitives._common import backend, member, prims, vector
from cula_core.plugin import Call, here, raw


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
    loaded = prims.load_ext(
        raw.pointer(ptr, "global"),
        dtype=Int32,
        count=num if num > 1 else None,
        l2_cache_hint=cache_policy,
        prefetch=member("L2PrefetchSize", prefetch and prefetch.removeprefix("L2::"), "size_"),
        cache_modifier=member("LoadCacheModifier", cop),
        **_qualifiers(sem, scope, eviction),
        loc=here(),
    )
    return raw.from_vector(loaded.ir_value(), dtype) if num > 1 else (raw.reinterpret(loaded, dtype),)


@backend.implements()
def st_global(
    ptr: Any, values: Any, *, sem: str, scope: str, cop: Any, eviction: Any, cache_policy: Any
) -> None:
    prims.store_ext(
        (vector(values) if len(values) > 1 else values[0]).ir_value(),
        raw.pointer(ptr, "global"),
        l2_cache_hint=cache_policy,
        cache_modifier=member("StoreCacheModifier", cop),
        **_qualifiers(sem, scope, eviction),
        loc=here(),
    )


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


def _qualifiers(sem: str, scope: str, eviction: Any) -> dict[str, Any]:
    priority = eviction and eviction.removeprefix("L1::").removeprefix("evict_").replace("_", "")
    return {
        "order": None if sem == "weak" else member("MemOrder", sem),
        "scope": None if sem in ("weak", "volatile") else member("MemScope", scope),
        "evict": member("L1EvictKind", priority),
    }
