"""The decayed inner products of a KDA chunk's pairs of tokens.

A pair's decay `D(j, t)` differs by channel, so it must be split between the two operands of a matrix product.
Splitting every pair at the chunk's start takes one product, but the factors grow as the inverse of the chunk's
whole decay. Where that would leave the range of bf16, `halved` splits each pair at a token between the two: five
products, and no factor exceeds one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK
from cula_kernels.chunked.squares import Square, Tile, inner_products, position, zeros
from cula_kernels.flow import pick

Channels = tuple[Float32, ...]
Factors = Iterator[tuple[int, Channels | None]]
"""Tokens, each with a factor a channel. None stands for ones."""

_FOLDABLE_BITS = 120.0


def can_fold(total: Channels, squared_norm: Float32) -> Any:
    """Whether every pair can split at the chunk's start, given the base-2 logarithm of the chunk's decay."""
    # Non-negative floats order as their bits do, and a NaN ranks above them all.
    steepest = reduce(cutlass.max, (ops.bitcast(each, Int32) & 0x7FFFFFFF for each in total))
    spread = ops.bitcast(ops.redux(steepest, op="max"), Float32)
    size = pick(squared_norm > 0, ops.lg2(squared_norm, ftz=True) / 2, 0)
    return ops.vote(spread + ops.fmax(size, -size) <= _FOLDABLE_BITS, mode="all")


def halved(
    loads: Sequence[Callable[[int], Channels]], decay: list[Channels], tiles: Sequence[Tile]
) -> tuple[Square, ...]:
    """A, and P if `loads` gives each token's query as well as its key. Entries above the diagonal are arbitrary.

    The pairs that lie in two neighbouring runs of `run` tokens split between the runs. The vectors are loaded
    again for each length of run, since there are not the registers to keep them.
    """
    lefts = list(tiles[: len(loads)])
    results = [zeros() for _ in lefts]
    for run in (8, 4, 2, 1, 0)[: 3 + len(loads)]:
        factors = list(_within_runs(decay, run))
        vectors = [
            (tile, token, load(token), factor)
            for load, tile in zip(loads, lefts, strict=True)
            for token, factor in factors
            if tile is lefts[0] or token & run or not run
        ]
        for tile, token, vector, factor in vectors:
            tile.store_row(token, times(vector, factor))
        cute.arch.sync_warp()
        products = inner_products(lefts, lefts[0])
        cute.arch.sync_warp()
        apart = [row ^ column for row, column in (position(lefts[0].lane, e) for e in range(8))]
        here = [(each >= run) & (each < max(2 * run, 1)) for each in apart]
        results = [tuple(map(pick, here, new, old)) for new, old in zip(products, results, strict=True)]
    return tuple(results)


def to_end(decay: list[Channels], tokens: range) -> Factors:
    """The decay from after each of `tokens` to after the last, from the last back."""
    factor = None
    for token in reversed(tokens):
        yield token, factor
        factor = times(decay[token], factor)


def times(values: Channels, factors: Channels | None) -> Channels:
    return values if factors is None else tuple(x * factor for x, factor in zip(values, factors, strict=True))


def _within_runs(decay: list[Channels], run: int) -> Factors:
    """For each token, the decay to the end of its run if that is an even one, and else from its start."""
    for start in range(0, CHUNK, run or 1):
        yield from (_from_start if start & run else to_end)(decay, range(start, start + (run or 1)))


def _from_start(decay: list[Channels], tokens: range) -> Factors:
    factor = None
    for token in tokens:
        yield token, (factor := times(decay[token], factor))
