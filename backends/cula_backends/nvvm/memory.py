"""Global loads, stores and atomics through the NVVM bindings."""

from typing import Any

import cutlass
from cutlass import Int32

from cula_backends._known_bugs import drops_ordered_load, loses_cache_policy
from cula_backends.nvvm._common import backend, build, member, takes
from cula_core.plugin import Call, raw


def _faulty(call: Call) -> str | None:
    count = call.modifiers.get("num") or len(call.types["values"])
    if count == 8 and call.build.before("4.6"):
        return "before 4.6, load_ext and store_ext fail verification with eight elements"
    return loses_cache_policy(call)


@backend.implements(refuse=lambda call: drops_ordered_load(call) or _faulty(call))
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
    loaded = build(
        "load_ext",
        res=raw.vector_type(Int32, num) if num > 1 else Int32.mlir_type,
        prefetch=member("L2PrefetchSize", prefetch and prefetch.removeprefix("L2::"), "size_"),
        cache_modifier=member(("LoadCacheModifierExtKind", "LoadCacheModifierKind"), cop),
        **_access(ptr, sem, scope, eviction, cache_policy),
    )
    return raw.from_vector(loaded, dtype) if num > 1 else (raw.reinterpret(Int32(loaded), dtype),)


@backend.implements(refuse=_faulty)
def st_global(
    ptr: Any, values: Any, *, sem: str, scope: str, cop: Any, eviction: Any, cache_policy: Any
) -> None:
    build(
        "store_ext",
        value=raw.to_vector(values) if len(values) > 1 else values[0],
        cache_modifier=member("StoreCacheModifierKind", cop),
        **_access(ptr, sem, scope, eviction, cache_policy),
    )


def _no_atomic(call: Call) -> str | None:
    dtype = call.types["value"]
    if isinstance(dtype, tuple) or dtype.width < 32 or call.modifiers["space"] == "shared::cluster":
        return "atomicrmw takes 32- and 64-bit scalars, outside the cluster window"
    return None


@backend.implements(refuse=_no_atomic)
def atom(ptr: Any, value: Any, *, op: str, sem: str, scope: str, compare: Any, space: str) -> Any:
    dtype = type(value)
    # The operands of cas swapped places when the binding lost its `is_shared_cluster` flag.
    compares_first = op == "cas" and not takes("atomicrmw", "is_shared_cluster")
    if issubclass(dtype, cutlass.Float):
        op = "fadd" if op == "add" else op
    elif op in ("min", "max") and not dtype.signed:
        op = f"u{op}"
    old = build(
        "atomicrmw",
        res=dtype.mlir_type,
        op=member("AtomicOpKind", op),
        ptr=raw.pointer(ptr, space),
        a=compare if compares_first else value,
        b=value if compares_first else compare,
        mem_order=member("MemOrderKind", sem),
        syncscope=member("MemScopeKind", scope),
    )
    return dtype(old)


def _access(ptr: Any, sem: str, scope: str, eviction: Any, cache_policy: Any) -> dict[str, Any]:
    priority = eviction and eviction.removeprefix("L1::").removeprefix("evict_").replace("_", "")
    return {
        "addr": raw.pointer(ptr, "global"),
        "l2_cache_hint": cache_policy,
        "order": None if sem == "weak" else member("MemOrderKind", sem),
        "scope": None if sem in ("weak", "volatile") else member("MemScopeKind", scope),
        "evict": member("EvictKind", priority),
    }
