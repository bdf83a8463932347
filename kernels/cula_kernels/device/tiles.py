"""16 x 16 matrices in the registers of a warp, and tiles of 16 rows in shared memory.

A `Square` is a tensor-core accumulator. Its element `e` lies in row `lane // 4 + 8 * (e // 2 % 2)` and in
column `2 * (lane % 4) + e % 2 + 8 * (e // 4)`. Rounded to bf16 with `narrow`, it is a left fragment as it stands.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final

from cutlass import BFloat16, Float16, Float32, Int32, Numeric, cute

import cula_core
from cula_core import ops
from cula_kernels.device.flow import pick
from cula_kernels.device.math import Floats, Words, mod, narrow, plus, widen

Square = Floats

Fragment = Words
"""A 16 x 16 matrix in bf16, as one side of a product takes it."""

STRIP: Final = 64
"""The columns of a row of a `PanelTile`'s swizzle."""


def zeros() -> Square:
    return (Float32(0),) * 8


def position(lane: Int32, element: int) -> tuple[Int32, Int32]:
    """The row and the column of one of a lane's elements."""
    return lane // 4 + 8 * (element // 2 % 2), 2 * mod(lane, 4) + element % 2 + 8 * (element // 4)


def column(element: int) -> int:
    """Which of a lane's four columns an element of a square is in."""
    return element % 2 + element // 4 * 2


def by_column(lane: Int32, function: Callable[[Int32], Any]) -> tuple[Any, ...]:
    """`function` of each element's column."""
    values = [function(position(lane, element)[1]) for element in (0, 1, 4, 5)]
    return tuple(values[column(element)] for element in range(8))


def on_diagonal(square: Square, lane: Int32) -> Square:
    """The diagonal's entries in the lane's two rows. They are right where `lane % 4` is `lane // 8`."""
    return tuple(pick((lane & 4) == 0, square[e], square[e + 1]) for e in (0, 6))


def multiply(a: Fragment, b: Fragment, c: Square, atype: Any = "bf16") -> Square:
    """`a b + c`."""
    left, right = (
        ops.mma_sync(a, b[i : i + 2], c[2 * i : 2 * i + 4], shape="m16n8k16", atype=atype) for i in (0, 2)
    )
    return (*left, *right)


def transposed(square: Square) -> Fragment:
    """The transpose of `square`, as a right fragment."""
    words = narrow(square)
    return words[0], words[2], words[1], words[3]


def flipped(fragment: Fragment) -> Fragment:
    """The transpose of a right fragment."""
    return tuple(ops.movmatrix(fragment[i]) for i in (0, 2, 1, 3))


@dataclass(frozen=True)
class Tile:
    """16 rows of `columns` bf16 at a shared `address`. The padding of its rows spreads them over the banks."""

    address: Int32
    columns: int
    lane: Int32

    @staticmethod
    def size(columns: int) -> int:
        return 16 * (2 * columns + 16)

    def store(self, block: Any, square: Square) -> Fragment:
        """Write the `block`th 16 columns, and return them as a left fragment."""
        words = narrow(square)
        if cula_core.supports("stmatrix", Int32, (Int32,) * 4, arch=cula_core.current_arch()):
            ops.stmatrix(self._along(block), words)
        else:
            for element, word in zip(range(0, 8, 2), words, strict=True):
                ops.st_shared(self.at(*position(self.lane, element), block), word)
        return words

    def to_bf16(self, dtype: type[Numeric]) -> None:
        """Convert the tile in place, from `dtype`."""
        if dtype is not BFloat16:
            for block in range(self.columns // 16):
                address = self._along(block)
                ops.st_shared(address, narrow(widen(ops.ld_shared(address, num=4), dtype)))
            cute.arch.sync_warp()

    def left(self, block: Any) -> Fragment:
        """The `block`th 16 columns, as a left fragment."""
        return tuple(ops.ldmatrix(self._along(block), num=4))

    def right(self, block: Any) -> Fragment:
        """The `block`th 16 columns, as a right fragment."""
        return tuple(ops.ldmatrix(self._along(block), num=4, trans=True))

    def right_transposed(self, block: int) -> Fragment:
        """The transpose of the `block`th 16 columns, as a right fragment."""
        return tuple(ops.ldmatrix(self._across(block), num=4))

    def channels(self, block: Any) -> Fragment:
        """The transpose of the `block`th 16 columns, as a left fragment: a row a channel and a column a token."""
        return tuple(ops.ldmatrix(self._across(block), num=4, trans=True))

    def row(self, row: Int32) -> Iterator[Words]:
        """Of one row, the entries in the lane's four columns of each square. It loads them as they are wanted."""
        for block in range(0, self.columns // 16, 2):
            words = ops.ldmatrix(self.at(row, self.lane // 8 * 8, block), num=4)
            yield from (words[:2], words[2:])

    def _along(self, block: Any) -> Int32:
        return self.at(mod(self.lane, 16), self.lane // 16 * 8, block)

    def _across(self, block: Any) -> Int32:
        return self.at(mod(self.lane, 8) + self.lane // 16 * 8, mod(self.lane // 8, 2) * 8, block)

    def at(self, row: Any, column: Any, block: Any = 0) -> Int32:
        """With a `block`, `column` is one of that block's 16, or of an even one's 32."""
        return self.address + 2 * column + row * (2 * self.columns + 16) + 32 * block


@dataclass(frozen=True)
class PanelTile(Tile):
    """The 16 rows from `first` on of a panel of `height` rows, which starts at `address`, a multiple of 128.

    A panel lies in strips of 64 columns, swizzled as the tensor cores read them. Unlike padded rows, these start on
    multiples of 128 bytes, which takes a copy from global memory under half as many passes.
    """

    first: int = 0
    height: int = 16

    @staticmethod
    def size(columns: int, height: int = 16) -> int:
        return 2 * height * STRIP * -(-columns // STRIP)

    def at(self, row: Any, column: Any, block: Any = 0) -> Int32:
        within = 2 * STRIP * row + (2 * column & 2 * STRIP - 1 ^ (row & 7) << 4)
        strip = (column >> 6) + (block >> 2)
        # The block enters last, or a loop would keep each block's offset in a register.
        return (self.address + within ^ (block & 3) << 5) + 2 * STRIP * (self.first + strip * self.height)


def inner_products(lefts: list[Tile], right: Tile, dtype: type[Numeric] = BFloat16) -> list[Square]:
    """`left right^T` for each of `lefts`: the inner product of every pair of tokens."""
    products, atype = [zeros() for _ in lefts], "f16" if dtype is Float16 else "bf16"
    for block in range(right.columns // 16):
        fragment = right.right_transposed(block)
        products = [
            multiply(left.left(block), fragment, each, atype)
            for left, each in zip(lefts, products, strict=True)
        ]
    return products


def diagonal(square: Square, lane: Int32) -> Float32:
    """Entry t of the diagonal, in lanes t and 16 + t."""
    holder = mod(lane, 8) * 4 + mod(lane, 8) // 2
    return pick((lane & 8) == 0, *(ops.shfl(x, holder) for x in on_diagonal(square, lane)))


def half_products(left: Tile, right: Tile, first: Int32) -> Square:
    """The 8 columns of `left right^T` from column `first` on. All is loaded first, to keep the latency short."""
    lane, blocks = right.lane, range(right.columns // 16)
    pairs = (right.at(first + mod(lane, 8), lane // 8 * 8, block) for block in blocks[::2])
    rights = [word for address in pairs for word in ops.ldmatrix(address, num=4)]
    lefts, sums = [left.left(block) for block in blocks], [zeros()[:4]] * 2
    for block, a in enumerate(lefts):
        b = rights[2 * block : 2 * block + 2]
        sums[block % 2] = tuple(ops.mma_sync(a, b, sums[block % 2], shape="m16n8k16", atype="bf16"))
    return plus(*sums)
