"""Which tokens and slots are real. `cu_seqlens` is read as its running maximum, and clamped to `[0, T]`."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Final

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cula_core import ops
from cula_kernels.device.flow import pick, repeat
from cula_kernels.device.math import WARP, mod

LOOK_BACK: Final = 256
"""How many bounds a warp takes the maximum of. For more sequences than this, the host takes it before the launch."""


def packed_span(bounds: cute.Tensor, n: Int64, length: Int32) -> tuple[Int32, Int32]:
    """Where sequence `n` starts and stops. Every lane of the warp calls it."""
    nearest = Int32(n) - mod(cute.arch.thread_idx()[0], WARP)
    earlier = [bounds[cutlass.max(nearest - back, Int32(0))] for back in range(0, LOOK_BACK, WARP)]
    start = ops.redux(clamped(Int64(reduce(cutlass.max, earlier)), 0, length), op="max")
    return start, clamped(Int64(bounds[n + 1]), start, length)


def for_unclaimed(
    bounds: cute.Tensor, n: Int64, span: tuple[Int32, Int32], length: Int32, visit: Callable[[Int32], None]
) -> None:
    """The first sequence visits the tokens before it, and the last those after it."""
    repeat(0, pick(n == 0, span[0], 0), 1, visit)
    repeat(pick(n == bounds.shape[0] - 2, span[1], length), length, 1, visit)


def is_live(slot: Int64, pool: cute.Tensor, null_slot: Int64 | None) -> Boolean:
    """Whether `slot` holds a state. Any other index is padding."""
    inside = (slot >= 0) & (slot < pool.shape[0])
    return inside if null_slot is None else inside & (slot != null_slot)


def is_kept(offset: Int64, tokens: Any, slot: Int64, pool: cute.Tensor, null_slot: Int64 | None) -> Boolean:
    """Whether a checkpoint is written: it lies within its sequence's `tokens`, and its slot is live."""
    return (offset >= 0) & (offset <= tokens) & is_live(slot, pool, null_slot)


def clamped(x: Any, least: Any, most: Any) -> Int32:
    return Int32(cutlass.min(cutlass.max(x, type(x)(least)), type(x)(most)))
