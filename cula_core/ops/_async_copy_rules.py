"""Operand rules that several asynchronous copies share."""

from typing import Any, Literal

from cutlass import BFloat16, Float16, Float32, Float64, Int16, Int32, Int64, Uint32, Uint64

from cula_core.ops._common import cache_hint, space_of
from cula_core.spec import Slot, address, group, mnemonic, require, scalar
from cula_core.spec.operands import spell

Destination = Literal["shared::cluster", "shared"]
Reduction = Literal["add", "min", "max", "inc", "dec", "and", "or", "xor"]

_BITWISE = ("and", "or", "xor")
_ORDERED = ("add", "min", "max")
_INTEGER = (*_ORDERED, *_BITWISE)
# For each element type: its name in PTX, and its reductions into global and into shared memory.
_REDUCTIONS: dict[Any, tuple[str, tuple[str, ...], tuple[str, ...]]] = {
    Int32: ("s32", _INTEGER, _INTEGER),
    Uint32: ("u32", (*_INTEGER, "inc", "dec"), (*_INTEGER, "inc", "dec")),
    Int64: ("s64", _INTEGER, ("add",)),
    Uint64: ("u64", _INTEGER, ("add",)),
    Float16: ("f16", _ORDERED, ()),
    BFloat16: ("bf16", _ORDERED, ()),
    Float32: ("f32", ("add",), ()),
    Float64: ("f64", ("add",), ()),
}


def state_space(space: str) -> str | None:
    """A state space as these instructions spell it."""
    return {"shared": "shared::cta", "generic": None}.get(space, space)


def require_global(dst: Any) -> None:
    """Reject a shared destination in a copy that has no mbarrier."""
    require(
        not space_of(dst, "global").startswith("shared"),
        "a copy into shared memory completes on an mbarrier: pass `mbar`",
    )


def bulk_size() -> Slot:
    """A bulk copy's length in bytes. One end is in shared memory, and an mbarrier counts below 2**20."""
    return scalar(Int32, range(0, 1 << 20, 16))


def coordinates(coords: tuple[Any, ...], mode: str) -> tuple[Slot, str, str]:
    """The position of a box in a tensor: its slot, and the modifiers for the rank and for `mode`."""
    if mode != "tile":
        require(
            len(coords) == 5, f"{mode} takes a column and four rows as `coords`, not {len(coords)} values"
        )
        return group(Int32, 5), "2d", f"tile::{mode}"
    require(1 <= len(coords) <= 5, f"a tensor map has 1 to 5 dimensions, but `coords` has {len(coords)}")
    return group(Int32, len(coords)), f"{len(coords)}d", mode


def load_options(
    space: str, multicast: Any, cache_policy: Any, cta_group: int = 1, mode: str = "tile"
) -> tuple[str, str, dict[str, Slot]]:
    """For a copy from global to shared memory: its last modifiers, its PTX from the mbarrier on, and slots."""
    require(
        space == "shared::cluster" or (multicast is None and (cta_group == 1 or mode != "tile")),
        '`multicast` and `cta_group=2` reach other blocks, so they need space="shared::cluster"',
    )
    hint, rest, operands = cache_hint(cache_policy)
    operands |= {"dst": address(space), "mbar": address("shared::cluster" if cta_group == 2 else space)}
    if multicast is not None:
        rest, operands["multicast"] = f", $multicast{rest}", scalar(Int16, range(1, 1 << 16))
    options = mnemonic(
        multicast is not None and "multicast::cluster", cta_group == 2 and "cta_group::2", hint
    )
    return options, f", [$mbar]{rest}", operands


def reduction_type(op: str, dtype: Any, *, to_global: bool) -> str:
    """The modifiers that follow `op` in a bulk reduction of `dtype`."""
    name, into_global, into_shared = _REDUCTIONS.get(dtype, ("", (), ()))
    allowed = into_global if to_global else into_shared
    require(
        op in allowed,
        f"{'global' if to_global else 'shared'} memory has no bulk {op} of {spell(dtype)}; "
        f"that type has {', '.join(allowed) or 'no reduction there'}",
    )
    if op in _BITWISE:
        return f"b{dtype.width}"
    if op == "add" and dtype.width == 16:
        return f"noftz.{name}"
    # PTX has no signed 64-bit add; the unsigned one gives the same bits.
    return "u64" if op == "add" and dtype is Int64 else name
