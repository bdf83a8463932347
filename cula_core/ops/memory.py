"""Loads, stores and atomics. The caller guarantees each access's natural alignment.

Loads and stores move 32-bit registers, unless `element` names another size. Each register then holds one element, and
may be a wider integer: a load extends `u8` and `u16` with zeros and `s8` and `s16` with their sign, and a store takes
the lowest bits. A load of `b64` gives `Int64` unless `dtype` says otherwise. A 16-bit float loads as `u16`.
"""

import struct
from typing import Any, Literal

from cutlass import BFloat16, Float16, Float32, Float64, Int16, Int32, Int64, Uint32, Uint64

from cula_core.ops._common import MemoryScope, cache_hint, pointee, scope_targets, space_of
from cula_core.ops._hooks import cluster_space, hooked_operation
from cula_core.ops._transfers import LoadElement, StoreElement, Transfer, loaded, stored
from cula_core.ops._types import ordered_constant
from cula_core.spec import (
    Effect,
    Form,
    Operand,
    Registers,
    Sample,
    Slot,
    address,
    dtype_of,
    mnemonic,
    operation,
    require,
    scalar,
    targets,
    words,
)
from cula_core.spec.operands import spell

__all__ = [
    "atom",
    "createpolicy",
    "ld_generic",
    "ld_global",
    "ld_param",
    "ld_shared",
    "prefetch",
    "red",
    "st_generic",
    "st_global",
    "st_shared",
]

Eviction = Literal[
    "L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"
]
L2Eviction = Literal["L2::evict_normal", "L2::evict_first", "L2::evict_last"]
SharedSpace = Literal["shared", "shared::cluster"]
AtomicSpace = Literal["global", "shared", "shared::cluster", "generic"]

_BITWISE = {Int32: "b32", Uint32: "b32", Int64: "b64", Uint64: "b64"}
_ORDERED = {Int32: "s32", Uint32: "u32", Int64: "s64", Uint64: "u64"}
_ANY_BITS = _BITWISE | {Float32: "b32", Float64: "b64"}
_ATOMIC_TYPES = {
    "add": _ORDERED | {Int64: "u64", Float32: "f32", Float64: "f64", Float16: "f16", BFloat16: "bf16"},
    **dict.fromkeys(("min", "max"), _ORDERED),
    **dict.fromkeys(("inc", "dec"), {Uint32: "u32"}),  # noqa: RUF024
    **dict.fromkeys(("and", "or", "xor"), _BITWISE),
    **dict.fromkeys(("exch", "cas"), _ANY_BITS),
}


def _settle_atomic(arguments: dict[str, Any]) -> dict[str, Any]:
    return cluster_space("ptr")(arguments) | ordered_constant(arguments)


@operation(
    Sample(Int64),
    Sample(Int64, num=2, dtype=Float32),
    Sample(Int64, num=4, eviction="L1::no_allocate"),
    Sample(Int64, num=8, dtype=Float32),
    Sample(Int64, num=8, eviction="L1::evict_last"),
    Sample(Int64, num=8, nc=True, eviction="L1::no_allocate", l2_eviction="L2::evict_first"),
    Sample(Int64, num=4, cop="cg", prefetch="L2::128B"),
    Sample(Int64, cop="cs"),
    Sample(Int64, num=4, nc=True),
    Sample(Int64, num=4, nc=True, eviction="L1::no_allocate", prefetch="L2::256B"),
    Sample(Int64, num=2, cache_policy=Int64),
    Sample(Int64, sem="acquire"),
    Sample(Int64, num=2, sem="relaxed", scope="cluster"),
    Sample(Int64, sem="volatile"),
    Sample(Int64, element="u8"),
    Sample(Int64, element="u16", dtype=BFloat16, nc=True),
    Sample(Int64, element="b64", num=2, sem="relaxed", scope="sys"),
    Sample(Int64, element="b64", num=4, dtype=Float64),
)
def ld_global(
    ptr: Operand,
    *,
    num: Literal[1, 2, 4, 8] = 1,
    dtype: type = Int32,
    sem: Literal["weak", "relaxed", "acquire", "volatile"] = "weak",
    scope: MemoryScope = "gpu",
    nc: bool = False,
    cop: Literal["ca", "cg", "cs", "lu", "cv"] | None = None,
    eviction: Eviction | None = None,
    l2_eviction: L2Eviction | None = None,
    prefetch: Literal["L2::64B", "L2::128B", "L2::256B"] | None = None,
    cache_policy: Operand | None = None,
    element: LoadElement = "b32",
) -> Form:
    """Load `num` registers from global memory, as a tuple. `nc` promises that the data is read-only.

    An access of 256 bits needs sm_100 or later, and only it takes an `l2_eviction` priority.
    `cache_policy` comes from `createpolicy`.
    """
    require(not nc or (sem == "weak" and cop not in ("lu", "cv")), "`nc` excludes `sem`, and cop lu or cv")
    moved = loaded(num, dtype, element, most_bits=256)
    _check_caching(moved, sem, cop, eviction, l2_eviction, cache_policy)
    hint, policy, slots = cache_hint(cache_policy)
    caching = mnemonic(cop, nc and "nc", eviction, l2_eviction, hint, prefetch)
    return Form(
        f"{mnemonic('ld', _ordering(sem, scope), 'global', caching, moved.suffix)} {moved.registers}, [$ptr]{policy};",
        {"ptr": address("global"), **slots},
        moved.slot,
        targets=targets.SM100_UP if moved.bits == 256 else scope_targets(scope),
        effect=_effect(sem),
    )


@operation(
    Sample(Int64, (Float32,) * 4),
    Sample(Int64, (Int32,)),
    Sample(Int64, (Int32,) * 2, cop="cs"),
    Sample(Int64, (Int32,) * 8),
    Sample(Int64, (Float32,) * 8, eviction="L1::no_allocate"),
    Sample(Int64, (Int32,) * 8, l2_eviction="L2::evict_last"),
    Sample(Int64, (Int32,) * 4, eviction="L1::evict_first"),
    Sample(Int64, (Int32,) * 4, cop="wt", cache_policy=Int64),
    Sample(Int64, (Int32,), sem="release", scope="sys"),
    Sample(Int64, (Int32,) * 2, sem="relaxed"),
    Sample(Int64, (Int32,), sem="volatile"),
    Sample(Int64, (Int32,), element="b8"),
    Sample(Int64, (BFloat16,), element="b16"),
    Sample(Int64, (Int64,) * 2, element="b64", sem="relaxed", scope="sys"),
)
def st_global(
    ptr: Operand,
    values: Registers,
    *,
    sem: Literal["weak", "relaxed", "release", "volatile"] = "weak",
    scope: MemoryScope = "gpu",
    cop: Literal["wb", "cg", "cs", "wt"] | None = None,
    eviction: Eviction | None = None,
    l2_eviction: L2Eviction | None = None,
    cache_policy: Operand | None = None,
    element: StoreElement = "b32",
) -> Form:
    """Store 1, 2, 4 or 8 registers to global memory in one access.

    An access of 256 bits needs sm_100 or later, and only it takes an `l2_eviction` priority.
    `cache_policy` comes from `createpolicy`.
    """
    moved = stored(values, element, most_bits=256)
    _check_caching(moved, sem, cop, eviction, l2_eviction, cache_policy)
    hint, policy, slots = cache_hint(cache_policy)
    name = mnemonic("st", _ordering(sem, scope), "global", cop, eviction, l2_eviction, hint, moved.suffix)
    return Form(
        f"{name} [$ptr], {moved.registers}{policy};",
        {"ptr": address("global"), "values": moved.slot, **slots},
        targets=targets.SM100_UP if moved.bits == 256 else scope_targets(scope),
        effect=_effect(sem),
    )


@hooked_operation(
    Sample(Int32),
    Sample(Int32, num=4, dtype=Float32),
    Sample(Int32, num=2, space="shared::cluster"),
    Sample(Int32, num=2, sem="volatile"),
    Sample(Int32, sem="acquire", scope="cta"),
    Sample(Int32, element="s16"),
    Sample(Int32, element="b64", space="shared::cluster"),
    settle=cluster_space("ptr"),
)
def ld_shared(
    ptr: Operand,
    *,
    num: Literal[1, 2, 4] = 1,
    dtype: type = Int32,
    sem: Literal["weak", "relaxed", "acquire", "volatile"] = "weak",
    scope: MemoryScope = "gpu",
    space: SharedSpace = "shared",
    element: LoadElement = "b32",
) -> Form:
    """Load `num` registers from shared memory, as a tuple.

    With `space="shared::cluster"`, `ptr` may be another block's address. One from `mapa` implies that.
    """
    return _plain_load(loaded(num, dtype, element), sem, scope, space)


@hooked_operation(
    Sample(Int32, (Float32,) * 4),
    Sample(Int32, (Int32,)),
    Sample(Int32, (Int32,) * 2, space="shared::cluster"),
    Sample(Int32, (Int32,) * 2, sem="volatile"),
    Sample(Int32, (Int32,), sem="release", scope="cluster"),
    Sample(Int32, (Int16,), element="b16"),
    Sample(Int32, (Float64,) * 2, element="b64"),
    settle=cluster_space("ptr"),
)
def st_shared(
    ptr: Operand,
    values: Registers,
    *,
    sem: Literal["weak", "relaxed", "release", "volatile"] = "weak",
    scope: MemoryScope = "gpu",
    space: SharedSpace = "shared",
    element: StoreElement = "b32",
) -> Form:
    """Store 1, 2 or 4 registers to shared memory in one access.

    With `space="shared::cluster"`, `ptr` may be another block's address. One from `mapa` implies that.
    """
    return _plain_store(stored(values, element), sem, scope, space)


@operation(Sample(Int64, num=4), Sample(Int64, element="b64", sem="acquire", scope="sys"))
def ld_generic(
    ptr: Operand,
    *,
    num: Literal[1, 2, 4] = 1,
    dtype: type = Int32,
    sem: Literal["weak", "relaxed", "acquire", "volatile"] = "weak",
    scope: MemoryScope = "gpu",
    element: LoadElement = "b32",
) -> Form:
    """Load `num` registers through a generic address, as a tuple: `ld` with no state space."""
    return _plain_load(loaded(num, dtype, element), sem, scope, "generic")


@operation(Sample(Int64, (Int32,) * 4), Sample(Int64, (Int32,), element="b16", sem="release"))
def st_generic(
    ptr: Operand,
    values: Registers,
    *,
    sem: Literal["weak", "relaxed", "release", "volatile"] = "weak",
    scope: MemoryScope = "gpu",
    element: StoreElement = "b32",
) -> Form:
    """Store 1, 2 or 4 registers through a generic address: `st` with no state space."""
    return _plain_store(stored(values, element), sem, scope, "generic")


@operation(Sample(Int64), Sample(Int64, element="b64"))
def ld_param(
    ptr: Operand, *, num: Literal[1, 2, 4] = 1, dtype: type = Int32, element: LoadElement = "b32"
) -> Form:
    """Load `num` registers from the kernel's parameters, as a tuple.

    `ptr` is the generic address of a grid-constant parameter, such as `tensor_map_address` gives.
    """
    moved = loaded(num, dtype, element)
    return Form(
        f"ld.param::entry.{moved.suffix} {moved.registers}, [offset];",
        {"ptr": address("generic")},
        moved.slot,
        targets=targets.ALL,
        effect="pure",
        before=".reg .u64 offset; cvta.to.param::entry.u64 offset, $ptr;",
    )


@hooked_operation(
    Sample(Int64, Float32),
    Sample(Int64, Int32, sem="acq_rel", scope="sys"),
    Sample(Int32, Int32, scope="cta"),
    Sample(Int64, Uint64),
    Sample(Int64, Float64),
    Sample(Int64, Float16),
    Sample(Int64, Int32, fmt="bf16x2"),
    Sample(Int64, (Float32,) * 4),
    Sample(Int64, Int32, op="min", sem="release"),
    Sample(Int64, Uint32, op="max", sem="acquire"),
    Sample(Int64, Uint32, op="inc"),
    Sample(Int64, Uint32, op="dec"),
    Sample(Int64, Int32, op="and"),
    Sample(Int64, Int64, op="or"),
    Sample(Int32, Int32, op="xor", scope="cluster", space="shared::cluster"),
    Sample(Int64, Int32, op="exch", space="generic"),
    Sample(Int64, Int32, op="cas", compare=Int32),
    settle=_settle_atomic,
)
def atom(
    ptr: Operand,
    value: Operand,
    *,
    op: Literal["add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"] = "add",
    sem: Literal["relaxed", "acquire", "release", "acq_rel"] = "relaxed",
    scope: MemoryScope = "gpu",
    compare: Operand | None = None,
    fmt: Literal["f16x2", "bf16x2"] | None = None,
    space: AtomicSpace = "global",
) -> Form:
    """Apply `op` to memory atomically, and return the old value. `cas` writes where it finds `compare`.

    The type is that of `value`, or the pointer's for a constant; with `fmt` it is a packed word. A tuple of
    two or four adds as a vector. A pointer or an address from `mapa` brings its own `space`, and any other
    `Int32` address is in the block's shared memory.

    A CuTe pointer has no signedness. For `min` and `max`, a constant takes that of the tensor which the pointer came
    from, if a calling function holds that tensor. Otherwise it is unsigned if only that holds it, and else signed,
    with a warning in the log. `Int32(...)` or `Uint32(...)` around it settles the matter.
    """
    require((compare is not None) == (op == "cas"), '`compare` goes with op="cas", and only it')
    where = space_of(ptr, space)
    suffix, slot, available = _atomic_value(ptr, value, op, fmt, where)
    name = mnemonic("atom", sem, scope, where != "generic" and where, op, suffix)
    operands = f"$result, [$ptr], {'$compare, ' if op == 'cas' else ''}$value;"
    return Form(
        f"{name} {operands}",
        {"ptr": address(where), "value": slot} | ({"compare": slot} if op == "cas" else {}),
        slot,
        targets=available & scope_targets(scope),
        effect="effectful",
        inferred={"space": where},
        # The compiler narrows a generic address that it can prove global.
        also=(f"{name}.global {operands}",) if where == "generic" else (),
    )


@hooked_operation(
    Sample(Int64, Float32),
    Sample(Int64, Int32, sem="release", scope="sys"),
    Sample(Int32, Uint32, op="max", scope="cta"),
    Sample(Int64, Int64, op="min", cache_policy=Int64),
    Sample(Int64, Uint32, op="inc", space="generic"),
    Sample(Int32, Int32, op="xor", scope="cluster", space="shared::cluster"),
    Sample(Int64, Float16),
    Sample(Int64, Int32, fmt="bf16x2"),
    Sample(Int64, (Float32,) * 4),
    Sample(Int64, (Int32,) * 2, fmt="f16x2"),
    settle=_settle_atomic,
)
def red(
    ptr: Operand,
    value: Operand,
    *,
    op: Literal["add", "min", "max", "inc", "dec", "and", "or", "xor"] = "add",
    sem: Literal["relaxed", "release"] = "relaxed",
    scope: MemoryScope = "gpu",
    fmt: Literal["f16x2", "bf16x2"] | None = None,
    space: AtomicSpace = "global",
    cache_policy: Operand | None = None,
) -> Form:
    """Apply `op` to memory atomically, without waiting for the old value.

    Types, vectors and spaces are those of `atom`. `cache_policy` comes from `createpolicy`.
    """
    where = space_of(ptr, space)
    require(cache_policy is None or "shared" not in where, "`cache_policy` applies only to global memory")
    suffix, slot, available = _atomic_value(ptr, value, op, fmt, where)
    hint, policy, slots = cache_hint(cache_policy)
    name = mnemonic("red", sem, scope, where != "generic" and where, op, hint, suffix)
    operands = f"[$ptr], $value{policy};"
    return Form(
        f"{name} {operands}",
        {"ptr": address(where), "value": slot, **slots},
        targets=available & scope_targets(scope),
        effect="effectful",
        inferred={"space": where},
        also=(f"{name}.global {operands}",) if where == "generic" else (),
    )


@operation(
    Sample(Int64),
    Sample(Int64, kind="L1"),
    Sample(Int64, kind="L2::evict_last"),
    Sample(Int64, kind="tensormap"),
)
def prefetch(
    ptr: Operand, *, kind: Literal["L1", "L2", "L2::evict_normal", "L2::evict_last", "tensormap"] = "L2"
) -> Form:
    """Bring the line of global memory at `ptr` into a cache, or the tensor map there into the TMA unit's."""
    space = "generic" if kind == "tensormap" else "global"
    return Form(
        f"{mnemonic('prefetch', space == 'global' and space, kind)} [$ptr];",
        {"ptr": address(space)},
        targets=targets.SM90_UP if kind == "tensormap" else targets.ALL,
        effect="effectful",
    )


@operation(
    Sample("L2::evict_first"),
    Sample("L2::evict_last", fraction=0.25, secondary="L2::evict_first"),
)
def createpolicy(
    priority: Literal["L2::evict_first", "L2::evict_normal", "L2::evict_last", "L2::evict_unchanged"],
    *,
    fraction: float | int = 1.0,
    secondary: Literal["L2::evict_first", "L2::evict_unchanged"] = "L2::evict_unchanged",
) -> Form:
    """Make the `Int64` that loads, stores and copies take as `cache_policy`.

    A `fraction` of the accesses get the eviction `priority`, and the rest get `secondary`.
    """
    require(0 < fraction <= 1, f"`fraction` must be above 0 and at most 1, not {fraction}")
    name = mnemonic("createpolicy.fractional", priority, secondary != "L2::evict_unchanged" and secondary)
    return Form(
        f"{name}.b64 $result, 0f{struct.pack('>f', fraction).hex().upper()};",
        result=scalar(Int64),
        targets=targets.ALL,
        effect="pure",
    )


def _plain_load(moved: Transfer, sem: str, scope: str, space: str) -> Form:
    name = mnemonic("ld", _ordering(sem, scope), space != "generic" and space, moved.suffix)
    having = scope_targets(scope) & _space_targets(space)
    return Form(
        f"{name} {moved.registers}, [$ptr];",
        {"ptr": address(space)},
        moved.slot,
        targets=having,
        effect=_effect(sem),
    )


def _plain_store(moved: Transfer, sem: str, scope: str, space: str) -> Form:
    name = mnemonic("st", _ordering(sem, scope), space != "generic" and space, moved.suffix)
    return Form(
        f"{name} [$ptr], {moved.registers};",
        {"ptr": address(space), "values": moved.slot},
        targets=scope_targets(scope) & _space_targets(space),
        effect=_effect(sem),
    )


def _effect(sem: str) -> Effect:
    return "memory" if sem == "weak" else "effectful"


def _atomic_value(ptr: Any, value: Any, op: str, fmt: Any, space: str) -> tuple[str, Slot, frozenset[str]]:
    """The type modifiers of an atomic, the slot of its value and the targets that have it."""
    count = len(value) if isinstance(value, tuple) else None
    require(count in (None, 2, 4), f"a vector holds 2 or 4 registers, not {count}")
    kind = value[0] if count else value
    if fmt:
        require(op == "add", f"{fmt} has only add")
        name, slot = fmt, words(count)
    else:
        held = Uint32 if op in ("inc", "dec") and pointee(ptr) in (None, Int32) else pointee(ptr)
        dtype = held if held and kind in (int, float) else dtype_of(kind)
        types = _ATOMIC_TYPES[op]
        require(dtype in types, f"{op} takes {', '.join(map(spell, types))}, not {spell(dtype)}")
        name, slot = types[dtype], Slot(dtype, count)
    require(
        not count or (op == "add" and space in ("global", "generic") and (fmt or name == "f32")),
        "a vector must add Float32, f16x2 or bf16x2 to global memory",
    )
    newer = count or "bf16" in name
    suffix = mnemonic("f16" in name and "noftz", f"v{count}" if count else None, name)
    return suffix, slot, targets.SM90_UP if newer else _space_targets(space)


def _ordering(sem: str, scope: str) -> str | None:
    if sem in ("weak", "volatile"):
        require(scope == "gpu", f"a {sem} access has no `scope`; give `sem` too")
        return None if sem == "weak" else sem
    return f"{sem}.{scope}"


def _space_targets(space: str) -> frozenset[str]:
    return targets.SM90_UP if space == "shared::cluster" else targets.ALL


def _check_caching(
    moved: Transfer, sem: str, cop: Any, eviction: Any, l2_eviction: Any, cache_policy: Any
) -> None:
    priority = eviction or l2_eviction
    require(not cop or (sem == "weak" and not priority), "`cop` excludes `sem` and eviction priorities")
    require(sem != "volatile" or not (priority or cache_policy), "a volatile access takes no cache hints")
    require(
        moved.bits == 256 or not l2_eviction,
        f"`l2_eviction` needs 8 registers, not {moved.slot.count}, or 4 of 64 bits; "
        "pass a `cache_policy` from ops.createpolicy instead",
    )
