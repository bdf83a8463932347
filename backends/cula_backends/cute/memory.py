"""Loads, stores and atomics through `cute.arch` and the universal copy atom."""

from typing import Any

from cutlass import Int32, cute

from cula_backends._known_bugs import drops_ordered_load
from cula_backends.cute._common import backend, fragment, registers
from cula_core.plugin import Call, here, raw

_EVICTIONS = {None: None, "L1::no_allocate": "evict_no_allocate"}


def _hinted_256_bits(call: Call) -> str | None:
    """Up to 4.5.3, `cute.arch.load` and `store` fail verification with eight elements."""
    count = call.modifiers.get("num") or len(call.types["values"])
    hinted = call.modifiers["sem"] != "weak" or any(map(call.modifiers.get, ("cop", "eviction", "prefetch")))
    if count == 8 and hinted and call.build.before("4.6"):
        return "before 4.6, CuTe moves 256 bits only without hints or ordering"
    return None


@backend.implements(refuse=lambda call: drops_ordered_load(call) or _hinted_256_bits(call))
def ld_global(
    ptr: Any, *, num: int, dtype: Any, sem: str, scope: str, cop: Any, eviction: Any, prefetch: Any
) -> tuple[Any, ...]:
    hints = _hints(sem, scope, cop, eviction)
    if prefetch:
        hints["level_prefetch_size"] = f"size_{prefetch.removeprefix('L2::').lower()}"
    if not hints:
        destination = cute.make_rmem_tensor(num, dtype)
        _copy(_memory(ptr, dtype, num), destination)
        return registers(destination, dtype)
    pointer = raw.pointer(ptr, "global")
    if num == 1:
        return (cute.arch.load(pointer, dtype, **hints, loc=here()),)
    return raw.from_vector(cute.arch.load(pointer, raw.vector_type(Int32, num), **hints, loc=here()), dtype)


@backend.implements(refuse=_hinted_256_bits)
def st_global(ptr: Any, values: tuple[Any, ...], *, sem: str, scope: str, cop: Any, eviction: Any) -> None:
    if hints := _hints(sem, scope, cop, eviction):
        value = values[0] if len(values) == 1 else raw.to_vector(values)
        cute.arch.store(raw.pointer(ptr, "global"), value, **hints, loc=here())
    else:
        _copy(fragment(values, Int32), _memory(ptr, Int32, len(values)))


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


def _hints(sem: str, scope: str, cop: Any, eviction: Any) -> dict[str, Any]:
    hints = {
        "sem": None if sem == "weak" else sem,
        "scope": None if sem in ("weak", "volatile") else scope,
        "cop": cop,
        "level1_eviction_priority": _EVICTIONS.get(eviction, str(eviction).removeprefix("L1::")),
    }
    return {name: value for name, value in hints.items() if value}


def _memory(ptr: Any, dtype: Any, count: int) -> Any:
    """The alignment matters: with less, the atom silently splits the access."""
    return cute.make_tensor(raw.cute_pointer(ptr, "global", dtype, 4 * count), cute.make_layout(count))


def _copy(source: Any, destination: Any) -> None:
    bits = 32 * cute.size(source)
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), source.element_type, num_bits_per_copy=bits)
    nested = cute.make_layout(((cute.size(source), 1),))
    cute.copy_atom_call(
        atom, *(cute.make_tensor(each.iterator, nested) for each in (source, destination)), loc=here()
    )
