"""What flows through a chunk's pairs of tokens: (10) to (12) and (15), for a warp's 16 channels.

A square has a row a channel and a column a token. A pair's decay has to be split between the two sides of a product.
Where the gate allows, all are split in the middle of the chunk. Else a pair is split between the two neighbouring runs
of 1, 2, 4 or 8 tokens in which it lies, so that no factor exceeds one however steep the gate.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, Final, NamedTuple

from cutlass import BFloat16, Float32, Int32

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK
from cula_kernels.device.flow import either, pick
from cula_kernels.device.math import (
    Floats,
    magnitude,
    mod,
    narrow,
    plus,
    powers_of_two,
    remainder,
    times,
    widen,
)
from cula_kernels.device.shared import Array
from cula_kernels.device.tiles import Fragment, Square, Tile, multiply, position, zeros

_RUNS: Final = (1, 2, 4, 8)
_SAFE_BITS: Final = 60.0
"""How far half a chunk may decay for one split. The other half of bf16's exponents is left to the gradients."""


class Flows(NamedTuple):
    """The vectors of (10), (11) and (12)."""

    query: Square
    recall: Square
    write: Square


class Passage(NamedTuple):
    flows: Flows
    dg: Square
    queries: Fragment
    """`G(-1, t) a_t`"""
    keys: Fragment
    """`-G(-1, t) w_t`"""
    total: Floats
    """G(-1, 15), for the lane's two channels."""


@dataclass(frozen=True)
class PairProducts:
    """The p and c of (9), with a row for t and a column for j, and zeros unless j < t. Each is two terms in bf16."""

    tiles: Any
    lane: Int32
    layout: ClassVar[Array] = Array(2, Array(2, Tile.size(CHUNK)))

    def store(self, of_x: Int32, half: Int32, columns: Square) -> None:
        """Write p, or c if `of_x`, given its columns of one half."""
        places = [(t, 8 * half + j) for t, j in (position(self.lane, e) for e in range(4))]
        columns = tuple(pick(j < t, x, 0) for (t, j), x in zip(places, columns, strict=True))
        for term, values in enumerate((columns, remainder(columns))):
            for place, word in zip(places[::2], narrow(values), strict=True):
                ops.st_shared(Tile(self.tiles[of_x][term], CHUNK, self.lane).at(*place), word)

    def terms(self) -> list[tuple[Tile, ...]]:
        """For each term, that of p and that of c."""
        return [tuple(Tile(self.tiles[each][term], CHUNK, self.lane) for each in (0, 1)) for term in (0, 1)]


def by_row(values: Floats) -> Square:
    """A square from one number for each of the lane's two channels."""
    return tuple(values[e // 2 % 2] for e in range(8))


def _sum_halves(values: Square, lane: Int32, *, earlier: tuple[bool, bool]) -> tuple[Square, Floats]:
    """For each token, the sum over the later tokens of its half of the chunk, or if `earlier` over it and the earlier.

    Also returns the totals of the two channels in the first half, and then in the second.
    """
    sums: list[Float32] = []
    totals = []
    for e in range(0, 8, 2):
        own, is_earlier = values[e] + values[e + 1], earlier[e // 4]
        near = ops.shfl(own, 1, mode="bfly")
        far = ops.shfl(own + near, 2, mode="bfly")
        counts = [pick(((lane & bit) != 0) == is_earlier, Float32(1), 0) for bit in (1, 2)]
        others = counts[0] * near + counts[1] * far
        sums += (others + values[e], others + own) if is_earlier else (others + values[e + 1], others)
        totals.append(own + near + far)
    return tuple(sums), tuple(totals)


def decay_to_end(logs: Square, lane: Int32) -> tuple[Square, Floats]:
    """G(j, 15) and G(-1, 15), from each token's base-2 log-decay."""
    # No infinity may meet a factor of zero.
    logs = tuple(ops.fmax(x, Float32(-256), nan=True) for x in logs)
    later, totals = _sum_halves(logs, lane, earlier=(False, False))
    exponents = plus(later[:4], by_row(totals[2:])[:4]) + later[4:]
    return powers_of_two(exponents), powers_of_two(plus(totals[:2], totals[2:]))


def pass_through(
    logs: Square, a: Square, w: Square, ends: Flows, passing: Floats, pairs: PairProducts
) -> Passage:
    """`ends` are the first terms of (10) to (12) and `passing` that of (15), each without its decay."""
    from_middle, totals = _sum_halves(logs, pairs.lane, earlier=(False, True))
    steepest = reduce(lambda most, x: ops.fmax(most, x, nan=True), map(magnitude, totals))

    def flat(passage: Passage) -> Any:
        return (tuple(passage.flows), *passage[1:])

    words = (Int32(0),) * 4
    flows, *others = either(
        ops.vote(steepest <= _SAFE_BITS, mode="all"),
        lambda: flat(_split_in_the_middle(from_middle, totals, a, w, ends, passing, pairs)),
        lambda: flat(
            _split_between_runs(_ChunkDecay(powers_of_two(logs), pairs.lane), a, w, ends, passing, pairs)
        ),
        ((zeros(),) * 3, zeros(), words, words, zeros()[:2]),
    )
    return Passage(Flows(*flows), *others)


def _split_in_the_middle(
    from_middle: Square,
    totals: Floats,
    a: Square,
    w: Square,
    ends: Flows,
    passing: Floats,
    pairs: PairProducts,
) -> Passage:
    """Here dg is a running sum, in which a pair's term comes at t and goes at j.

    The two cancel to 16 bits or more, since both are made of the same rounded readers, and of writers in two terms.
    With writers in one, nearly repeated keys gave `A_log` a sixth more error.
    """
    lane, logs = pairs.lane, tuple(-x if e < 4 else x for e, x in enumerate(from_middle))
    decay, growth, halves = powers_of_two(logs), powers_of_two([-x for x in logs]), powers_of_two(totals)
    first, second, total = by_row(halves[:2]), by_row(halves[2:]), times(halves[:2], halves[2:])
    queries, keys = times(a, decay), tuple(-x for x in times(w, decay))
    readers, writers = (narrow(queries), narrow(keys)), times(w, growth)
    high, low = narrow(writers), narrow(remainder(writers))
    rounded = [widen(each, BFloat16) for each in readers]
    query, recall, write = times(ends.query, first), times(ends.recall, first), times(ends.write, second)

    lasting = [sum(writers[e + i] * write[e + i] for i in (1, 4, 5)) + writers[e] * write[e] for e in (0, 2)]
    for distance in (1, 2):
        lasting = [x + ops.shfl(x, distance, mode="bfly") for x in lasting]
    for (p, c), parts in zip(pairs.terms(), ((high, low), (high,)), strict=True):
        of_query, of_recall = p.right_transposed(0), c.right_transposed(0)
        for part in parts:
            query, recall = multiply(part, of_query, query), multiply(part, of_recall, recall)
        write = multiply(readers[1], c.right(0), multiply(readers[0], p.right(0), write))

    terms = tuple(
        rounded[0][e] * query[e] + rounded[1][e] * recall[e] - writers[e] * write[e] for e in range(8)
    )
    later, sums = _sum_halves(terms, lane, earlier=(False, False))
    at_end = plus(times(passing, total), tuple(lasting))
    dg = plus(plus(later, terms), by_row(plus(at_end, sums[2:]))[:4] + by_row(at_end)[:4])
    flows = Flows(times(query, decay), times(recall, decay), times(write, growth))
    return Passage(flows, dg, narrow(times(queries, first)), narrow(times(keys, first)), total)


class _ChunkDecay:
    """The decay of a chunk's tokens, over each length of run."""

    def __init__(self, decay: Square, lane: Int32) -> None:
        self.decay, self.lane, self.total = decay, lane, decay
        self.before: dict[int, Square] = {}
        """For a token in the later of two runs, the decay over the earlier. 1 for the others."""
        self.after: dict[int, Square] = {}
        for run in _RUNS:
            other, later = _across(self.total, run), _is_later(lane, run)
            self.before[run] = tuple(pick(each, x, 1) for each, x in zip(later, other, strict=True))
            self.after[run] = tuple(pick(each, Float32(1), x) for each, x in zip(later, other, strict=True))
            self.total = times(self.total, other)

    def from_start(self, vectors: Square, run: int = CHUNK) -> Square:
        """`vectors`, decayed from before the first token of their run."""
        return _apply(times(vectors, self.decay), self.before, run)

    def to_end(self, vectors: Square, run: int) -> Square:
        return _apply(vectors, self.after, run)


def _split_between_runs(
    decays: _ChunkDecay, a: Square, w: Square, flows: Flows, passing: Floats, pairs: PairProducts
) -> Passage:
    """It goes from long runs to short ones, and nothing has to cancel.

    Each round decays the flows to the ends of the shorter runs, gives dg the terms that pass over a whole run, and adds
    the pairs that lie in two neighbouring runs.
    """
    lane, dg = decays.lane, times(by_row(passing), decays.total)
    for run in reversed(_RUNS):
        queries, keys, writes = decays.from_start(a, run), decays.from_start(w, run), decays.to_end(w, run)
        before, after = decays.before[run], decays.after[run]
        flows = Flows(times(flows.query, before), times(flows.recall, before), times(flows.write, after))
        terms = map(pick, _is_later(lane, run), _read_terms(queries, keys, flows), times(writes, flows.write))
        dg = plus(dg, _across(_sum_runs(tuple(terms), run), run))

        readers, written, mask = (
            (narrow(queries), narrow([-x for x in keys])),
            narrow(writes),
            _mask(lane, run),
        )
        query, recall, write = map(list, flows)
        for tiles in pairs.terms():
            by_writer, by_reader = (
                [each.right_transposed(0) for each in tiles],
                [each.right(0) for each in tiles],
            )
            for late, early in ((1, 0),) if run == 8 else ((0, 0), (1, 1)):
                for flow, words in zip((query, recall), by_writer, strict=True):
                    _accumulate(
                        flow, late, written[2 * early : 2 * early + 2], [words[2 * late + early] & mask]
                    )
                reading = [x for each in readers for x in each[2 * late : 2 * late + 2]]
                _accumulate(write, early, reading, [words[2 * early + late] & mask for words in by_reader])
        flows = Flows(tuple(query), tuple(recall), tuple(write))
    return Passage(
        Flows(times(flows.query, decays.decay), times(flows.recall, decays.decay), flows.write),
        plus(dg, _read_terms(queries, keys, flows)),
        narrow(decays.from_start(a)),
        narrow([-x for x in decays.from_start(w)]),
        decays.total[:4:2],
    )


def _mask(lane: Int32, run: int) -> Any:
    """Keeps the pairs of two neighbouring runs, in a word of 8 x 8 of them."""
    if run == 8:
        return -1
    apart = (lane // 4 ^ 2 * mod(lane, 4) + e for e in (0, 1))
    low, high = (
        pick(each // run == 1, Int32(bits), 0) for each, bits in zip(apart, (0xFFFF, -0x10000), strict=True)
    )
    return low | high


def _read_terms(queries: Square, keys: Square, flows: Flows) -> Square:
    return tuple(
        q * dq - k * dk for q, k, dq, dk in zip(queries, keys, flows.query, flows.recall, strict=True)
    )


def _apply(vectors: Square, factors: dict[int, Square], run: int) -> Square:
    """The factors of runs longer than 1 are the same for neighbouring tokens, so those are multiplied first."""
    longer = [factors[each] for each in _RUNS if 1 < each < run]
    vectors = times(vectors, factors[1]) if run > 1 else vectors
    return times(vectors, reduce(times, longer)) if longer else vectors


def _accumulate(flow: list[Float32], half: int, a: Any, b: Fragment | list[Int32]) -> None:
    """Add `a b` to 8 tokens of `flow`."""
    shape: Any = f"m16n8k{8 * len(b)}"
    flow[4 * half : 4 * half + 4] = ops.mma_sync(
        a, b, flow[4 * half : 4 * half + 4], shape=shape, atype="bf16"
    )


def _is_later(lane: Int32, run: int) -> list[Any]:
    """Whether each element's token is in the later of two runs. A lane holds both runs of 1 and of 8."""
    if run in (1, 8):
        return [bool(e & _element_bit(run)) for e in range(8)]
    return [(lane & run // 2) != 0] * 8


def _across(values: Square, run: int) -> Square:
    """The value of the other run, given one value a run."""
    if run in (1, 8):
        return tuple(values[e ^ _element_bit(run)] for e in range(8))
    others = [ops.shfl(x, run // 2, mode="bfly") for x in values[::2]]
    return tuple(others[e // 2] for e in range(8))


def _sum_runs(values: Square, run: int) -> Square:
    for shorter in _RUNS[: _RUNS.index(run)]:
        values = plus(values, _across(values, shorter))
    return values


def _element_bit(run: int) -> int:
    return 1 if run == 1 else 4
