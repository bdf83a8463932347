"""Loads, stores and atomics through `cute.arch` and the copy atoms."""

from typing import Any

import cutlass
from cutlass import Int32, cute
from packaging.version import Version

from cula_backends._costs import COSTLY, SLOW_TO_COMPILE
from cula_backends._known_bugs import drops_ordered_load, loses_cache_policy, rejects_prefetch
from cula_backends._reduction import reduction_operand, reduction_type
from cula_backends.cute._common import backend, fragment, lacks, nested, registers
from cula_core.plugin import Call, here, raw

# Up to 4.5.3, `cute.arch.load` and `store` fail verification with eight elements.
_MOST_WORDS = 4 if Version(cutlass.__version__).release < (4, 6) else 8
_EVICTIONS = {None: None, "L1::no_allocate": "evict_no_allocate"}
_CACHE_MODES = {
    "ca": "ALWAYS",
    "cg": "GLOBAL",
    "cs": "STREAMING",
    "lu": "LAST_USE",
    "cv": "NONE",
    "wb": "WRITE_BACK",
    "wt": "WRITE_THROUGH",
}

backend.declines("createpolicy", because="CuTe takes cache policies, but cannot make one")


def _count(call: Call) -> int:
    return call.modifiers.get("num") or len(call.types["values"])


def _hinted_256_bits(call: Call) -> str | None:
    hinted = call.modifiers["sem"] != "weak" or any(map(call.modifiers.get, ("cop", "eviction", "prefetch")))
    if _count(call) == 8 and hinted and call.build.before("4.6"):
        return "before 4.6, CuTe moves 256 bits only without hints or ordering"
    return None


def _through_an_atom(call: Call) -> str | None:
    return SLOW_TO_COMPILE if "cache_policy" in call.types or _count(call) > _MOST_WORDS else None


def _no_access(call: Call) -> str | None:
    if call.modifiers.get("nc"):
        return "CuTe's invariant load leaves memory order, rejects cache hints and drops a cache policy"
    if "cache_policy" not in call.types:
        return _hinted_256_bits(call)
    if call.modifiers["sem"] != "weak":
        return "CuTe takes a cache policy only through copy atoms, which serve plain accesses"
    return lacks(cute.nvgpu, "CopyG2ROp") or loses_cache_policy(call)


@backend.implements(
    refuse=lambda call: drops_ordered_load(call) or _no_access(call),
    priority=COSTLY,
    because=_through_an_atom,
)
def ld_global(
    ptr: Any,
    *,
    num: int,
    dtype: Any,
    sem: str,
    scope: str,
    nc: bool,
    cop: Any,
    eviction: Any,
    prefetch: Any,
    cache_policy: Any,
) -> tuple[Any, ...]:
    hints = _hints(sem, scope, cop, eviction)
    if prefetch:
        hints["level_prefetch_size"] = f"size_{prefetch.removeprefix('L2::').lower()}"
    if cache_policy is None and (hints or num <= _MOST_WORDS):
        return _load(raw.pointer(ptr, "global"), num, dtype, hints)
    source, destination = _memory(ptr, dtype, num), cute.make_rmem_tensor(num, dtype)
    if cache_policy is None:
        _copy(cute.nvgpu.CopyUniversalOp(), source, destination)
    else:
        traits = _traits("load", cop, eviction, prefetch)
        _copy(cute.nvgpu.CopyG2ROp(), source, destination, traits, cache_policy=cache_policy)
    return registers(destination, dtype)


@backend.implements(refuse=_no_access, priority=COSTLY, because=_through_an_atom)
def st_global(
    ptr: Any, values: tuple[Any, ...], *, sem: str, scope: str, cop: Any, eviction: Any, cache_policy: Any
) -> None:
    hints = _hints(sem, scope, cop, eviction)
    if cache_policy is None and (hints or len(values) <= _MOST_WORDS):
        _store(raw.pointer(ptr, "global"), values, hints)
        return
    source, destination = fragment(values, Int32), _memory(ptr, Int32, len(values))
    if cache_policy is None:
        _copy(cute.nvgpu.CopyUniversalOp(), source, destination)
    else:
        traits = _traits("store", cop, eviction, None)
        _copy(cute.nvgpu.CopyR2GOp(), source, destination, traits, cache_policy=cache_policy)


@backend.implements(refuse=drops_ordered_load)
def ld_shared(ptr: Any, *, num: int, dtype: Any, sem: str, scope: str, space: str) -> tuple[Any, ...]:
    return _load(raw.pointer(ptr, "shared"), num, dtype, _shared_hints(sem, scope, space))


@backend.implements()
def st_shared(ptr: Any, values: tuple[Any, ...], *, sem: str, scope: str, space: str) -> None:
    _store(raw.pointer(ptr, "shared"), values, _shared_hints(sem, scope, space))


def _no_atomic(call: Call) -> str | None:
    op, dtype = call.modifiers["op"], call.types["value"]
    if op in ("inc", "dec"):
        return f"cute.arch has no atomic {op}"
    if op in ("min", "max") and not dtype.signed and call.build.before("4.5"):
        return f"before 4.5, cute.arch.atomic_{op} compares unsigned values as signed"
    if isinstance(dtype, tuple) or dtype.width < 32 or call.modifiers["space"] == "shared::cluster":
        return "cute.arch's atomics take 32- and 64-bit scalars, outside the cluster window"
    return None


@backend.implements(refuse=_no_atomic)
def atom(ptr: Any, value: Any, *, op: str, sem: str, scope: str, compare: Any, space: str) -> Any:
    pointer = raw.pointer(ptr, space)
    if op == "cas":
        return cute.arch.atomic_cas(pointer, cmp=compare, val=value, sem=sem, scope=scope, loc=here())
    return getattr(cute.arch, f"atomic_{op}")(pointer, value, sem=sem, scope=scope, loc=here())


def _no_reduction(call: Call) -> str | None:
    if call.modifiers["space"] == "shared::cluster":
        return "cute.arch.red cannot reach the cluster window"
    return lacks(cute.arch, "red")


@backend.implements(refuse=_no_reduction)
def red(ptr: Any, value: Any, *, op: str, sem: str, scope: str, fmt: Any, space: str) -> None:
    cute.arch.red(
        raw.pointer(ptr, space),
        reduction_operand(value),
        op=op,
        dtype=fmt or reduction_type(op, value),
        sem=sem,
        scope=scope,
        loc=here(),
    )


def _no_prefetch(call: Call) -> str | None:
    if "::" in call.modifiers["kind"]:
        return "cute.arch.prefetch takes an eviction priority only as an NVVM enum, which is not public"
    return lacks(cute.arch, "prefetch") or rejects_prefetch(call)


@backend.implements(refuse=_no_prefetch)
def prefetch(ptr: Any, *, kind: str) -> None:
    if kind == "tensormap":
        cute.arch.prefetch(raw.pointer(ptr, "generic"), tensormap=True, loc=here())
    else:
        cute.arch.prefetch(raw.pointer(ptr, "global"), cache_level=kind, loc=here())


def _load(pointer: Any, num: int, dtype: Any, hints: dict[str, Any]) -> tuple[Any, ...]:
    if num == 1:
        return (cute.arch.load(pointer, dtype, **hints, loc=here()),)
    return raw.from_vector(cute.arch.load(pointer, raw.vector_type(Int32, num), **hints, loc=here()), dtype)


def _store(pointer: Any, values: tuple[Any, ...], hints: dict[str, Any]) -> None:
    cute.arch.store(pointer, values[0] if len(values) == 1 else raw.to_vector(values), **hints, loc=here())


def _hints(sem: str, scope: str, cop: Any, eviction: Any) -> dict[str, Any]:
    hints = {
        "sem": None if sem == "weak" else sem,
        "scope": None if sem in ("weak", "volatile") else scope,
        "cop": cop,
        "level1_eviction_priority": _EVICTIONS.get(eviction, str(eviction).removeprefix("L1::")),
    }
    return {name: value for name, value in hints.items() if value}


def _shared_hints(sem: str, scope: str, space: str) -> dict[str, Any]:
    return _hints(sem, scope, None, None) | ({"ss": "cluster"} if space == "shared::cluster" else {})


def _traits(direction: str, cop: Any, eviction: Any, prefetch: Any) -> dict[str, Any]:
    """Cache hints, as the global copy atoms take them."""
    traits = {}
    if cop:
        traits[f"{direction}_cache_mode"] = getattr(cute.nvgpu, f"{direction.title()}CacheMode")[
            _CACHE_MODES[cop]
        ]
    if eviction:
        traits["l1c_evict_priority"] = cute.nvgpu.CacheEvictionPriority[eviction.removeprefix("L1::").upper()]
    if prefetch:
        traits["l2_prefetch_size"] = cute.nvgpu.L2PrefetchSize[f"SIZE_{prefetch.removeprefix('L2::')}"]
    return traits


def _memory(ptr: Any, dtype: Any, count: int) -> Any:
    """The alignment matters: with less, the atom silently splits the access."""
    return cute.make_tensor(raw.cute_pointer(ptr, "global", dtype, 4 * count), cute.make_layout(count))


def _copy(
    kind: Any, source: Any, destination: Any, traits: dict[str, Any] | None = None, **operands: Any
) -> None:
    bits = 32 * cute.size(source)
    atom = cute.make_copy_atom(kind, source.element_type, num_bits_per_copy=bits, **(traits or {}))
    cute.copy_atom_call(atom, nested(source), nested(destination), **operands, loc=here())
