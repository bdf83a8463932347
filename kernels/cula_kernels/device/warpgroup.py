"""Hopper's products of a warpgroup: four warps, each with 16 rows on the left, share the right factor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int64

import cula_core
from cula_core import ops
from cula_kernels.device.math import narrow
from cula_kernels.device.tiles import STRIP, Fragment, PanelTile, Square


def has_warpgroups() -> bool:
    return cula_core.supports("wgmma_fence", arch=cula_core.current_arch())


@dataclass(frozen=True)
class GroupTile(PanelTile):
    """A tile that warpgroups multiply by. Its panel starts on a multiple of 1024."""

    def descriptor(self, block: int = 0) -> Int64:
        """Of the columns from the `block`th 16 on."""
        offset = 2 * STRIP * (self.first + block // 4 * self.height) + block % 4 * 32
        offsets = {"leading_byte_offset": 2 * STRIP * self.height, "stride_byte_offset": 8 * 2 * STRIP}
        return ops.wgmma_matrix_descriptor(self.address, swizzle="128B", **offsets) + offset // 16


def multiply_transposed(lefts: Sequence[Square], tile: GroupTile, tiles: int) -> list[Square]:
    """The products of a row of squares with the transposes of `tile` and of those under it, `tiles` in all.

    It rounds and multiplies four squares at a time, to spare registers.
    """
    sums = None
    for first in range(0, len(lefts), 4):
        sums = _awaited(_start_products(lefts[first : first + 4], first, tile, tiles, sums))
    return _squares(sums)


def multiply_transposed_beside(
    lefts: Sequence[Square], tile: GroupTile, tiles: int, other: Callable[[], list[Square]]
) -> tuple[list[Square], list[Square]]:
    """`multiply_transposed` all at once, and the result of `other`, which runs while the tensor cores work."""
    sums = _start_products(lefts, 0, tile, tiles, None)
    result = [tuple(ops.reg_fence(each)) for each in other()]
    return _squares(_awaited(sums)), result


def _start_products(lefts: Sequence[Square], first: int, tile: GroupTile, tiles: int, sums: Any) -> Any:
    fragments = [ops.reg_fence(narrow(each)) for each in lefts]
    ops.wgmma_fence()
    for block, left in enumerate(fragments, first):
        sums = ops.wgmma_mma_async(left, tile.descriptor(block), sums, n=16 * tiles, atype="bf16")
    ops.wgmma_commit_group()
    return sums


def multiply_into(sums: Sequence[Square], terms: Sequence[tuple[Fragment, GroupTile]]) -> list[Square]:
    """A row of squares, plus the product of each term's square with as many columns of its tile.

    The tensor cores are still at work when it returns. The result and the tiles are theirs until `awaited`.
    """
    flat, lefts = (
        ops.reg_fence([x for square in sums for x in square]),
        [ops.reg_fence(each) for each, _ in terms],
    )
    ops.wgmma_fence()
    for left, (_, tile) in zip(lefts, terms, strict=True):
        flat = ops.wgmma_mma_async(
            left, tile.descriptor(), flat, n=16 * len(sums), atype="bf16", trans_b=True
        )
    ops.wgmma_commit_group()
    return _squares(flat)


def awaited(rows: Sequence[Sequence[Square]]) -> tuple[tuple[Square, ...], ...]:
    """Results of `multiply_into`, once they are there."""
    ops.wgmma_wait_group(0)
    return tuple(tuple(tuple(ops.reg_fence(square)) for square in row) for row in rows)


def _awaited(sums: Any) -> Any:
    ops.wgmma_wait_group(0)
    return ops.reg_fence(sums)


def _squares(sums: Any) -> list[Square]:
    return [tuple(sums[i : i + 8]) for i in range(0, len(sums), 8)]
