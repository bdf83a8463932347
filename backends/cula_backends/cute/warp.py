"""Warp exchanges and special registers through `cute.arch`."""

from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from cula_backends.cute._common import backend, lacks, needs
from cula_core.plugin import Call, here, raw

# The special registers that `cute.arch` reads under another name.
_READERS = {
    "laneid": "lane_idx",
    "cluster_ctarank": "block_idx_in_cluster",
    "cluster_nctarank": "cluster_size",
}


@backend.implements()
def shfl(value: Any, lane: Any, *, mode: str, width: int, membermask: Any) -> Any:
    shuffle = getattr(cute.arch, "shuffle_sync" if mode == "idx" else f"shuffle_sync_{mode}")
    clamp = (32 - width) << 8 | (0 if mode == "up" else 31)
    return shuffle(value, lane, _members(membermask), mask_and_clamp=clamp, loc=here())


def _constant_mask_only(call: Call) -> str | None:
    if call.types["value"] is Float32 and "membermask" in call.types:
        return "for a Float32, cute.arch.warp_redux_sync takes only a constant mask"
    return None


@backend.implements(refuse=_constant_mask_only)
def redux(value: Any, *, op: str, abs: bool, nan: bool, membermask: Any) -> Any:
    # Some builds compare a Uint32 as signed unless the kind says otherwise.
    kind = f"u{op}" if type(value) is Uint32 and op in ("min", "max") else op
    return cute.arch.warp_redux_sync(
        value, kind, _members(membermask), abs=abs or None, nan=nan or None, loc=here()
    )


def _drops_masked_vote(call: Call) -> str | None:
    affected = call.build.before("4.6") and call.build.flavour == "cu12"
    if affected and "membermask" in call.types and call.modifiers["mode"] != "ballot":
        return "on cu12 builds before 4.6, cute.arch silently drops a vote whose mask is not a constant"
    return None


@backend.implements(refuse=_drops_masked_vote)
def vote(predicate: Any, *, mode: str, membermask: Any) -> Any:
    return getattr(cute.arch, f"vote_{mode}_sync")(predicate, _members(membermask), loc=here())


def _no_reader(call: Call) -> str | None:
    name = call.modifiers["name"]
    if name in ("warpid", "smid"):
        return f"NVVM treats %{name} as a constant, and merges its reads"
    if name == "dynamic_smem_size" and call.build.before("4.6"):
        return "before 4.6, an unused read of %dynamic_smem_size through cute.arch stays in the kernel"
    return lacks(cute.arch, _READERS.get(name, name))


@backend.implements(refuse=_no_reader)
def special_register(name: str) -> Any:
    value = getattr(cute.arch, _READERS.get(name, name))(loc=here())
    return raw.reinterpret(value, Int64 if value.width == 64 else Int32)


@backend.implements(refuse=needs(cute.arch, "nanosleep"))
def nanosleep(nanoseconds: Any) -> None:
    cute.arch.nanosleep(sleep_time=nanoseconds, loc=here())


def _members(membermask: Any) -> Any:
    return -1 if membermask is None else membermask
