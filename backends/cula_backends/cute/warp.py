"""Warp exchanges through `cute.arch`."""

from typing import Any

from cutlass import cute

from cula_backends.cute._common import backend
from cula_core.plugin import here


@backend.implements()
def shfl(value: Any, lane: Any, *, mode: str, width: int, membermask: Any) -> Any:
    shuffle = getattr(cute.arch, "shuffle_sync" if mode == "idx" else f"shuffle_sync_{mode}")
    clamp = (32 - width) << 8 | (0 if mode == "up" else 31)
    return shuffle(value, lane, -1 if membermask is None else membermask, mask_and_clamp=clamp, loc=here())
