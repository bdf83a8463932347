"""The rows of the `[V, K]` state that one warp holds, as squares of fp32 accumulators.

The state's rows never mix, so a square's rows may stand for any rows of it. They are chosen so that a lane
holds neighbouring ones: it then moves its share of a token's v and o in one access, with no transpose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, Numeric

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Cursor, Shape
from cula_kernels.chunked.ring import WARPS
from cula_kernels.device.flow import pick
from cula_kernels.device.math import mod, narrow, widen
from cula_kernels.device.tiles import Fragment, Square, Tile, column, multiply, position, zeros

State = tuple[tuple[Square, ...], ...]
"""For each band of 16 rows, its squares along K."""

PerToken = list[Square]
"""For each band of 16 rows, a square with one column a token."""


@dataclass(frozen=True)
class Place:
    """One lane's place in the state. Its warp holds `bands` bands, and its own `2 * bands` rows begin at `first`."""

    shape: Shape
    bands: Any
    lane: Int32
    first: Int32

    @property
    def tokens(self) -> list[Int32]:
        """The four tokens of a chunk that are this lane's columns of a square."""
        return [position(self.lane, element)[1] for element in (0, 1, 4, 5)]

    def build(self, element: Any) -> State:
        """The state whose entries are `element(row, column)`."""
        return tuple(
            tuple(tuple(element(*self._entry(band, block, e)) for e in range(8)) for block in self._blocks)
            for band in range(self.bands)
        )

    def identity(self, diagonal: Any) -> State:
        """Ones where the row exceeds the column by `diagonal`, and zeros elsewhere."""
        return self.build(lambda row, column: pick(row - column == diagonal, Float32(1), 0))

    def load(self, address: Int64, row_stride: Any, column_stride: Any) -> State:
        return self.build(
            lambda row, column: ops.ld_global(
                address + row * row_stride + column * column_stride, dtype=Float32
            )[0]
        )

    def store(self, state: State, address: Int64, row_stride: Any, column_stride: Any) -> None:
        for band, squares in enumerate(state):
            for block, square in enumerate(squares):
                for e, value in enumerate(square):
                    row, column = self._entry(band, block, e)
                    ops.st_global(address + row * row_stride + column * column_stride, value)

    def columns(self, tile: Tile) -> PerToken:
        """This lane's part of a tile that holds the block's rows of each token's v."""
        addresses = [tile.at(token, mod(self.first, 16 * WARPS * self.bands)) for token in self.tokens]
        values = [widen(ops.ld_shared(address, num=self.bands), self.shape.dtype) for address in addresses]
        return [
            tuple(values[column(e)][2 * band + e // 2 % 2] for e in range(8)) for band in range(self.bands)
        ]

    def store_outputs(self, o: Cursor, chunk: Int32, outputs: PerToken, dtype: type[Numeric]) -> None:
        for token, element in zip(self.tokens, (0, 1, 4, 5), strict=True):
            words = narrow([square[element + half] for square in outputs for half in (0, 2)], dtype)
            o.store(chunk * CHUNK + token, words)

    @property
    def _blocks(self) -> range:
        return range(self.shape.key_size // 16)

    def _entry(self, band: int, block: int, element: int) -> tuple[Int32, Int32]:
        return self.first + 2 * band + element // 2 % 2, position(self.lane, element)[1] + 16 * block


def read_state(state: State, tiles: list[Tile]) -> list[PerToken]:
    """`S X^T` for each tile X: what the state answers to each token's vector."""
    answers = [[zeros() for _ in state] for _ in tiles]
    for block in range(len(state[0])):
        fragments = [narrow(squares[block]) for squares in state]
        for i, tile in enumerate(tiles):
            vectors = tile.right_transposed(block)
            answers[i] = [multiply(a, vectors, c) for a, c in zip(fragments, answers[i], strict=True)]
    return answers


def update_state(state: State, decay: Any, *writes: tuple[list[Fragment], Tile]) -> State:
    """`S Diag(decay)`, plus `U X` for the columns U and the tile X of each write. `decay(block)` gives four factors."""
    blocks = []
    for block in range(len(state[0])):
        factors = decay(block)
        squares = [tuple(x * factors[column(e)] for e, x in enumerate(each[block])) for each in state]
        for values, keys in writes:
            vectors = keys.right(block)
            squares = [multiply(u, vectors, square) for u, square in zip(values, squares, strict=True)]
        blocks.append(squares)
    return tuple(zip(*blocks, strict=True))


def scaled(columns: PerToken, factors: Sequence[Float32]) -> PerToken:
    """Each token's column times its factor."""
    return [tuple(x * factors[column(e)] for e, x in enumerate(square)) for square in columns]
