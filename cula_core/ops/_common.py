"""Pieces that the specs of several families share."""

from typing import Any, Literal

from cutlass import Int32, Int64

from cula_core.spec import Slot, require, scalar, targets
from cula_core.spec.operands import PointerKind, spell

MemoryScope = Literal["cta", "cluster", "gpu", "sys"]
Rounding = Literal["rn", "rz", "rm", "rp"]
NarrowType = Literal["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"]
HalfFormat = Literal["f16x2", "bf16x2"]

_POINTER_SPACES = {"smem": "shared", "dsmem": "shared::cluster", "generic": "generic"}


def register_dtype(dtype: Any) -> Any:
    """`dtype`, if it fills one 32-bit register."""
    require(
        dtype.width == 32,
        f"`dtype` must be 32 bits wide, not {spell(dtype)}; take Int32 words and use ops.unpack or ops.bitcast",
    )
    return dtype


def space_of(ptr: Any, space: str) -> str:
    """The state space of an address whose op defaults to `global`: a pointer or an `Int32` overrides that."""
    if space != "global":
        return space
    if isinstance(ptr, PointerKind):
        return _POINTER_SPACES.get(ptr.space or "", space)
    return "shared" if getattr(ptr, "width", 0) == Int32.width else space


def pointee(ptr: Any) -> Any:
    """The element type of an address's kind, or None if it tells none."""
    return ptr.dtype if isinstance(ptr, PointerKind) else None


def scope_targets(scope: str | None) -> frozenset[str]:
    """The targets that have a memory scope."""
    return targets.SM90_UP if scope == "cluster" else targets.ALL


def cache_hint(cache_policy: Any) -> tuple[str | None, str, dict[str, Slot]]:
    """For an optional `cache_policy` operand: its modifier, its place in the PTX and its slot."""
    if cache_policy is None:
        return None, "", {}
    return "L2::cache_hint", ", $cache_policy", {"cache_policy": scalar(Int64)}
