"""Warp exchanges through Primitives."""

from typing import Any

from cula_backends.primitives._common import backend, member, prims
from cula_core.plugin import here


@backend.implements()
def shfl(value: Any, lane: Any, *, mode: str, width: int, membermask: Any) -> Any:
    clamp = (32 - width) << 8 | (0 if mode == "up" else 31)
    mask = 0xFFFFFFFF if membermask is None else membermask
    return prims.shfl_sync(mask, value, lane, clamp, member("Shfl", mode), loc=here())
