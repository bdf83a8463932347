"""Hopper's products of a warpgroup: four warps, each with 16 rows on the left, share the right factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

from cutlass import Int32, Int64

import cula_core
from cula_core import ops
from cula_kernels.device.math import narrow
from cula_kernels.device.tiles import Fragment, Square, Tile

_STRIP: Final = 64
"""The columns of a row of the swizzle."""


def has_warpgroups() -> bool:
    return cula_core.supports("wgmma_fence", arch=cula_core.current_arch())


@dataclass(frozen=True)
class PanelTile(Tile):
    """The 16 rows from `first` on of a panel of `height` rows, which starts at `address`, a multiple of 1024.

    A panel lies in strips of 64 columns, swizzled as the tensor cores read them.
    """

    first: int
    height: int

    @staticmethod
    def panel_size(height: int, columns: int) -> int:
        return 2 * height * columns

    def at(self, row: Any, column: Any, block: Any = 0) -> Int32:
        within = 2 * _STRIP * row + (2 * column & 2 * _STRIP - 1 ^ (row & 7) << 4 ^ (block & 3) << 5)
        strip = (column >> 6) + (block >> 2)
        return self.address + within + 2 * _STRIP * (self.first + strip * self.height)

    def descriptor(self, block: int = 0) -> Int64:
        """Of the columns from the `block`th 16 on."""
        offset = 2 * _STRIP * (self.first + block // 4 * self.height) + block % 4 * 32
        offsets = {"leading_byte_offset": 2 * _STRIP * self.height, "stride_byte_offset": 8 * 2 * _STRIP}
        return ops.wgmma_matrix_descriptor(self.address, swizzle="128B", **offsets) + offset // 16


def multiply_transposed(lefts: Sequence[Square], tile: PanelTile, tiles: int) -> list[Square]:
    """The products of a row of squares with the transposes of `tile` and of those under it, `tiles` in all.

    It rounds and multiplies four squares at a time, to spare registers.
    """
    sums = None
    for first in range(0, len(lefts), 4):
        fragments = [ops.reg_fence(narrow(each)) for each in lefts[first : first + 4]]
        ops.wgmma_fence()
        for block, left in enumerate(fragments, first):
            sums = ops.wgmma_mma_async(left, tile.descriptor(block), sums, n=16 * tiles, atype="bf16")
        sums = _awaited(sums)
    return _squares(sums)


def multiply_into(sums: Sequence[Square], terms: Sequence[tuple[Fragment, PanelTile]]) -> list[Square]:
    """A row of squares, plus the product of each term's square with as many columns of its tile."""
    flat, lefts = (
        ops.reg_fence([x for square in sums for x in square]),
        [ops.reg_fence(each) for each, _ in terms],
    )
    ops.wgmma_fence()
    for left, (_, tile) in zip(lefts, terms, strict=True):
        flat = ops.wgmma_mma_async(
            left, tile.descriptor(), flat, n=16 * len(sums), atype="bf16", trans_b=True
        )
    return _squares(_awaited(flat))


def _awaited(sums: Any) -> Any:
    ops.wgmma_commit_group()
    ops.wgmma_wait_group(0)
    return ops.reg_fence(sums)


def _squares(sums: Any) -> list[Square]:
    return [tuple(sums[i : i + 8]) for i in range(0, len(sums), 8)]
