"""The rows of the `[V, K]` state that one warp holds, as squares of fp32 accumulators.

The state's rows never mix, so a square's rows may stand for any rows of it. They are chosen so that a lane
holds neighbouring ones: it then moves its share of a token's v and o in one access, with no transpose.

PYTEST_DONT_REWRITE: with other asserts, its kernels would not be those in the disk cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from cutlass import Float32, Int32, Int64, Numeric, Uint32

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Cursor, Shape, Stored
from cula_kernels.device.flow import either
from cula_kernels.device.math import Floats, mod, narrow, widen
from cula_kernels.device.tiles import Fragment, Square, Tile, column, multiply, position, zeros
from cula_kernels.device.warpgroup import (
    GroupTile,
    multiply_into,
    multiply_transposed,
    multiply_transposed_beside,
)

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
    is_roomy: bool = False
    """Whether it has the registers for a rounded copy of all its rows."""

    @property
    def tokens(self) -> list[Int32]:
        """The four tokens of a chunk that are this lane's columns of a square."""
        return [position(self.lane, element)[1] for element in (0, 1, 4, 5)]

    def zeros(self) -> State:
        return ((zeros(),) * (self.shape.key_size // 16),) * int(self.bands)

    def load(self, stored: Stored) -> State:
        def load(v_first: bool, dtype: type[Numeric]) -> State:
            found: dict[tuple[int, int, int], Float32] = {}
            for where, entries in self._accesses(stored.address, v_first, dtype):
                # Another block may have written it, so the load goes past this one's L1 cache.
                words = ops.ld_global(where, num=len(entries) * dtype.width // 32, cop="cg")
                found.update(zip(entries, widen(words, dtype), strict=True))
            blocks = range(self.shape.key_size // 16)
            return tuple(
                tuple(tuple(found[band, block, e] for e in range(8)) for block in blocks)
                for band in range(self.bands)
            )

        state: State = _by_form(self.shape, stored, load, self.zeros())
        return state

    def store(self, state: State, stored: Stored) -> None:
        def store(v_first: bool, dtype: type[Numeric]) -> Int32:
            for where, entries in self._accesses(stored.address, v_first, dtype):
                values = [state[band][block][e] for band, block, e in entries]
                ops.st_global(where, values if dtype is Float32 else narrow(values, dtype))
            return Int32(0)

        _by_form(self.shape, stored, store, Int32(0))

    def rows(self, tile: Tile, token: Int32) -> Floats:
        """One token's v, in this lane's rows."""
        return widen(ops.ld_shared(tile.at(token, self.first), num=self.bands), self.shape.dtype)

    def columns(self, tile: Tile) -> PerToken:
        """This lane's part of a tile that holds each token's v."""
        values = [self.rows(tile, token) for token in self.tokens]
        return [
            tuple(values[column(e)][2 * band + e // 2 % 2] for e in range(8)) for band in range(self.bands)
        ]

    def store_outputs(self, o: Cursor, chunk: Int32, outputs: PerToken, dtype: type[Numeric]) -> None:
        pieces = (
            (token, 0, narrow([square[element + half] for square in outputs for half in (0, 2)], dtype))
            for token, element in zip((0, 1, 8, 9), (0, 1, 4, 5), strict=True)
        )
        o.store_each(chunk * CHUNK + self.tokens[0], pieces)

    def visit(
        self, state: State, tiles: list[Tile], decay: Any
    ) -> tuple[list[PerToken], Callable[..., State]]:
        """`read_state`, and a function that does `update_state` given the writes.

        A warpgroup with room decays the state while the tensor cores read it.
        """
        if not (self.is_roomy and isinstance(tiles[0], GroupTile)):
            return read_state(state, tiles), partial(update_state, state, decay)
        (squares,) = state
        answers, decayed = multiply_transposed_beside(
            squares,
            tiles[0],
            len(tiles),
            lambda: [scaled([x], decay(block))[0] for block, x in enumerate(squares)],
        )
        return [[each] for each in answers], partial(update_state, (tuple(decayed),), None)

    def _accesses(
        self, address: Int64, v_first: bool, dtype: type[Numeric]
    ) -> Iterator[tuple[Int64, list[tuple[int, int, int]]]]:
        """Addresses in a stored state, each with the band, square and element of the entries there."""
        keys, values, size = self.shape.key_size, self.shape.pitch, dtype.width // 8
        row, column = (size * keys, size) if v_first else (size, size * values)
        address += Int64(Uint32(self.first * row + 2 * mod(self.lane, 4) * column))
        rows = [(band, e) for band in range(self.bands) for e in (0, 2)]
        for block, half in product(range(keys // 16), (0, 1)):
            start = address + (16 * block + 8 * half) * column
            if v_first:
                for i, (band, e) in enumerate(rows):
                    yield start + i * row, [(band, block, 4 * half + e + j) for j in (0, 1)]
            else:
                for j in (0, 1):
                    yield start + j * column, [(band, block, 4 * half + e + j) for band, e in rows]


def _by_form(shape: Shape, stored: Stored, access: Callable[[bool, type[Numeric]], Any], like: Any) -> Any:
    """`access(v_first, dtype)`, for the form that the state has at run time."""

    def by_layout(dtype: type[Numeric]) -> Any:
        return either(stored.v_first, lambda: access(True, dtype), lambda: access(False, dtype), like)

    if stored.is_narrow is False:
        return by_layout(Float32)
    return either(stored.is_narrow, lambda: by_layout(shape.narrow_dtype), lambda: by_layout(Float32), like)


def read_state(state: State, tiles: list[Tile]) -> list[PerToken]:
    """`S X^T` for each tile X: what the state answers to each token's vector."""
    if isinstance(first := tiles[0], GroupTile):
        assert all(each.first == first.first + CHUNK * i for i, each in enumerate(tiles))  # type: ignore[attr-defined]
        (squares,) = state
        return [[each] for each in multiply_transposed(squares, first, len(tiles))]
    answers = [[zeros() for _ in state] for _ in tiles]
    for block in range(len(state[0])):
        fragments = [narrow(squares[block]) for squares in state]
        for i, tile in enumerate(tiles):
            vectors = tile.right_transposed(block)
            answers[i] = [multiply(a, vectors, c) for a, c in zip(fragments, answers[i], strict=True)]
    return answers


def update_state(state: State, decay: Any, *writes: tuple[list[Fragment], Tile]) -> State:
    """`S Diag(decay)`, plus `U X` for the columns U and the tile X of each write.

    `decay(block)` gives four factors. A `decay` of None keeps all. Warpgroups are still at work on the result when it
    returns: see `Ring.settled`.
    """

    def decayed(block: int) -> list[Square]:
        squares = [each[block] for each in state]
        return squares if decay is None else scaled(squares, decay(block))

    blocks = range(len(state[0]))
    if terms := [(values[0], tile) for values, tile in writes if isinstance(tile, GroupTile)]:
        return (tuple(multiply_into([decayed(block)[0] for block in blocks], terms)),)
    updated = []
    for block in blocks:
        squares = decayed(block)
        for values, keys in writes:
            vectors = keys.right(block)
            squares = [multiply(u, vectors, square) for u, square in zip(values, squares, strict=True)]
        updated.append(squares)
    return tuple(zip(*updated, strict=True))


def scaled(columns: PerToken, factors: Sequence[Float32]) -> PerToken:
    """Each token's column times its factor."""
    return [tuple(x * factors[column(e)] for e, x in enumerate(square)) for square in columns]
