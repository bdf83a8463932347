"""A delta rule's chunk taken token by token in fp32, where factors in bf16 are not enough.

Rounding those factors moves what a chunk does to the state by about 2^-9. Keys that differ overwrite such errors, and
gates fade them. But one key that repeats makes the same error in every chunk and never overwrites the rest of the
state, and a beta near 2 reflects the state instead of overwriting it. The errors then add up, or grow without bound.

So a preparer asks `when_fragile` of each chunk, and makes the stage of such a one *exact*. The answer depends on that
chunk's inputs alone, so it is the same in any batch. An exact stage has k and q as they were given, and four factors a
token: n, which normalises k; beta; m, which is the scale times what normalises q; and the decay. A decay that differs
by channel is in the tile of the updates instead, as base-2 logarithms in fp16. For each token in turn, then:

    S <- S Diag(decay),    r = v - n S k,    S <- S + beta n r k^T,    o = m S q                  (1)

The gradient flows back through the transpose, from the last token to the first:

    dS <- dS + m do q^T,    x = n dS k,    dS <- (dS - beta n x k^T) Diag(decay)                  (2)
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add, gt
from typing import Any, Final, NamedTuple

from cutlass import BFloat16, Boolean, Float16, Float32, Int32, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Cursor, Work, await_copies, copy_chunks
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.state import PerToken, Place, State, scaled
from cula_kernels.device.flow import fold, pick, when
from cula_kernels.device.math import (
    Floats,
    inverse_norm,
    magnitude,
    mod,
    plus,
    powers_of_two,
    sum_over_warp,
    widen,
)
from cula_kernels.device.ptxas import forget_loads, seldom
from cula_kernels.device.tiles import Square, Tile, by_column, position, zeros

_PARALLEL: Final = 0.95
"""The cosine above which two keys count as one."""
_REPEATS: Final = 4
"""How many lanes must find such a pair. They do in a run of 4 keys, and in any cycle of up to 12."""
_REFLECTIONS: Final = 8
"""How many tokens must have a gain above 1.92. One above 1.99 is enough."""
_REPEATS_LAST: Final = 2.0**-5
_REFLECTIONS_LAST: Final = 0.8
"""What a chunk must leave of some channel, for the errors of either to outlive it."""
_COUPLING: Final = 7.0
"""The sum of squares of the inverse's entries from which repeats matter within the chunk itself."""


def has_repeats(products: Square, squared: Float32, lane: Int32) -> Boolean:
    """`products` are those of a chunk's keys, with no decay, and lane t has key t's `squared` norm."""
    shrink, nearest = inverse_norm(squared), []
    columns = by_column(lane, lambda token: ops.shfl(shrink, token))
    for half, elements in ((0, (0, 1)), (8, (2, 3, 6, 7))):
        terms = (
            pick(e in (2, 3) or gt(*position(lane, e)), magnitude(products[e]) * columns[e], 0)
            for e in elements
        )
        nearest.append(reduce(ops.fmax, terms) * ops.shfl(shrink, half + lane // 4))
    return _count_lanes(ops.fmax(*nearest) > _PARALLEL) >= _REPEATS


def has_reflections(gain: Float32, lane: Int32) -> Boolean:
    """Lane t's `gain` is `beta |n k|^2` of token t."""
    gain = pick(lane < CHUNK, gain, 0)
    return (_count_lanes(gain > 1.92) >= _REFLECTIONS) | ops.vote(gain > 1.99, mode="any")


def _count_lanes(holds: Boolean) -> Int32:
    return ops.popc(ops.vote(holds, mode="ballot"))


def when_fragile(
    stage: Stage,
    repeats: Boolean,
    reflects: Boolean,
    decay: Callable[[Stage], Float32],
    make_exact: Callable[[Stage], None],
) -> None:
    """Make a finished stage exact if it has to be. `decay` gives the largest G(-1, 15) among the lane's channels."""

    def remake() -> None:
        cute.arch.sync_warp()
        make_exact(stage.afresh())
        stage.mark(is_exact=True)

    def look_closer() -> None:
        own, least = stage.afresh(), pick(repeats, Float32(_REPEATS_LAST), _REFLECTIONS_LAST)
        coupling = sum_over_warp(reduce(add, (x * x for x in widen(own.inverse.left(0), BFloat16))))
        when(ops.vote((decay(own) > least) | repeats & (coupling > _COUPLING), mode="any"), remake)

    seldom(repeats | reflects, look_closer)


def fill_exactly(
    stage: Stage,
    work: Work,
    chunk: Int32,
    vectors: Sequence[Cursor],
    dtype: type[Numeric],
    numbers: tuple[Float32, Float32],
) -> None:
    """All of an exact stage but the values and the channels' decays. `vectors` are k, and q if it is wanted.

    Lane t's `numbers` are 1 and beta, and those of lane 16 + t the scale and the decay.
    """
    lane, tiles = stage.lane, (stage.keys, stage.queries)[: len(vectors)]
    copy_chunks(vectors, chunk, tiles)
    await_copies()

    # The tensor cores round their sums down, and a beta of 2 multiplies a norm's error by the number of tokens.
    def add_squares(first: Int32, total: Float32) -> Float32:
        address = pick(lane < CHUNK, *(tiles[i].at(mod(lane, CHUNK), first) for i in (0, -1)))
        return total + reduce(add, (x * x for x in widen(ops.ld_shared(address, num=4), dtype)))

    squared = fold(0, stage.keys.columns, 8, add_squares, Float32(0))
    stage.store_factors(numbers[0] * pick(work.problem.l2norm != 0, inverse_norm(squared), 1), numbers[1])


@dataclass(frozen=True)
class ExactSteps:
    """What the state's warps do with an exact stage."""

    decays_by_channel: bool

    def step(self, place: Place, stage: Stage, state: State) -> tuple[State, PerToken]:
        """The state after the chunk, and its outputs."""
        return self._advance(place, stage, state, has_values=True, answers=True, errors=False)

    def errors(self, place: Place, stage: Stage, state: State) -> tuple[State, PerToken]:
        """The state after the chunk, and r."""
        return self._advance(place, stage, state, has_values=True, answers=False, errors=True)

    def both(self, place: Place, stage: Stage, state: State) -> tuple[State, PerToken, PerToken]:
        """The state after the chunk, its outputs, and r."""
        after, found = self._advance(place, stage, state, has_values=True, answers=True, errors=True)
        return after, found[: len(state)], found[len(state) :]

    def step_back(self, place: Place, stage: Stage, d_state: State) -> tuple[State, PerToken]:
        """dS before the chunk, and x. The stage's values are do."""
        return self._retreat(place, stage, d_state, has_values=True)

    def retrace(self, work: Work, place: Place, stage: Stage, transition: State) -> tuple[State, Square]:
        """That of a `Retracer`. (1) and (2) each summarise the other."""
        if work.problem.reverse:
            after, (weights,) = self._advance(
                place, stage, transition, has_values=False, answers=True, errors=False
            )
            return after, weights
        after, x = self._retreat(place, stage, transition, has_values=False)
        return after, scaled(x, betas(place, stage))[0]

    def _advance(
        self, place: Place, stage: Stage, state: State, *, has_values: bool, answers: bool, errors: bool
    ) -> tuple[State, PerToken]:
        def take(token: _Token, state: State) -> tuple[State, Floats]:
            state = self._decayed(token, state)
            r = [-token.n * x for x in token.read(state, stage.keys)]
            if has_values:
                r = [v + x for v, x in zip(token.values(), r, strict=True)]
            state = token.write(state, [token.beta * token.n * x for x in r], stage.keys)
            o = [token.m * x for x in token.read(state, stage.queries)] if answers else []
            return state, tuple(o + r if errors else o)

        return _each_token(place, stage, state, take, lambda turn: turn, answers + errors)

    def _retreat(
        self, place: Place, stage: Stage, state: State, *, has_values: bool
    ) -> tuple[State, PerToken]:
        def take(token: _Token, state: State) -> tuple[State, Floats]:
            if has_values:
                state = token.write(state, [token.m * do for do in token.values()], stage.queries)
            x = tuple(token.n * each for each in token.read(state, stage.keys))
            state = token.write(state, [-token.beta * token.n * each for each in x], stage.keys)
            return self._decayed(token, state), x

        return _each_token(place, stage, state, take, lambda turn: CHUNK - 1 - turn)

    def _decayed(self, token: "_Token", state: State) -> State:
        decays: Iterable[Floats] = [(token.decay,) * 4] * len(state[0])
        if self.decays_by_channel:
            decays = map(powers_of_two, token.channels(token.stage.updates, Float16))
        return _by_band(scaled(squares, each) for squares, each in zip(_by_block(state), decays, strict=True))


def betas(place: Place, stage: Stage) -> Floats:
    """Those of the lane's four tokens."""
    return tuple(stage.factors(token)[1] for token in place.tokens)


class _Token(NamedTuple):
    """One token of an exact stage, as a lane sees it. It has one number for each of the lane's rows, two a band."""

    place: Place
    stage: Stage
    row: Int32
    n: Float32
    beta: Float32
    m: Float32
    decay: Float32

    def values(self) -> Floats:
        return self.place.rows(self.stage.values, self.row)

    def channels(self, tile: Tile, dtype: type[Numeric]) -> Iterator[Floats]:
        """For each square of the state, the entries in the lane's four columns."""
        forget_loads()
        return (widen(words, dtype) for words in tile.row(self.row))

    def read(self, state: State, tile: Tile) -> Floats:
        """The state times the token's vector."""
        halves = [zeros()[:4]] * len(state)
        for squares, x in zip(_by_block(state), self.channels(tile, self.place.shape.dtype), strict=True):
            for first in (0, 4):
                terms = (each[first : first + 4] for each in scaled(squares, x))
                halves = list(map(plus, halves, terms))
        sums = [each[e] + each[e + 1] for each in halves for e in (0, 2)]
        for distance in (1, 2):
            sums = [x + ops.shfl(x, distance, mode="bfly") for x in sums]
        return tuple(sums)

    def write(self, state: State, amounts: Sequence[Float32], tile: Tile) -> State:
        """The state, plus the token's vector in each row by that row's amount."""
        rows, vector = _by_row(amounts), self.channels(tile, self.place.shape.dtype)
        return _by_band(
            list(map(plus, squares, scaled(rows, x)))
            for squares, x in zip(_by_block(state), vector, strict=True)
        )


def _by_row(numbers: Sequence[Float32]) -> PerToken:
    """For each band, a square that has the numbers of the lane's two rows in all its columns."""
    return [tuple(numbers[first + e // 2 % 2] for e in range(8)) for first in range(0, len(numbers), 2)]


def _by_block(state: State) -> Iterator[list[Square]]:
    """Going through a state by its channels keeps few of a vector's entries in registers."""
    return map(list, zip(*state, strict=True))


def _by_band(blocks: Iterable[list[Square]]) -> State:
    return tuple(zip(*blocks, strict=True))


def _each_token(
    place: Place,
    stage: Stage,
    state: State,
    take: Callable[[_Token, State], tuple[State, Floats]],
    order: Callable[[Int32], Int32],
    count: int = 1,
) -> tuple[State, PerToken]:
    """The state after `take` has had every token, and the numbers that it gave for each: `count` for each row."""
    stage = stage.afresh()
    place = replace(place, lane=stage.lane)

    def one(turn: Int32, carried: Any) -> Any:
        row = order(turn)
        after, numbers = take(_Token(place, stage, row, *stage.factors(row)), carried[0])
        is_here = by_column(place.lane, lambda token: token == row)
        pairs = zip(_by_row(numbers), carried[1], strict=True)
        return after, tuple(tuple(map(pick, is_here, new, old)) for new, old in pairs)

    after, results = fold(0, CHUNK, 1, one, (state, (zeros(),) * (count * len(state))))
    return after, list(results)
