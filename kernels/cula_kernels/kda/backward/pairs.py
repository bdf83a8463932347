"""The gradients that flow between the tokens of one chunk, for 16 channels.

Each square has a row a channel and a column a token. A pair of tokens lies in two neighbouring runs of 1, 2, 4 or 8
tokens, and its decay is split between them there, so no factor exceeds one however steep the gate. A token's log-decay
gets the terms of the pairs that pass over it and no others, so nothing has to cancel.
"""

from functools import reduce
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from cula_core import ops
from cula_kernels.chunked.squares import Operand, Square, plus, times
from cula_kernels.chunked.work import narrow
from cula_kernels.flow import pick
from cula_kernels.kda.backward.products import RUNS, Products

_WHOLE = 16


class Flows(NamedTuple):
    """The gradients of a, of -w where it reads the state, and of w where it is written."""

    query: Square
    recall: Square
    write: Square


class Decays:
    """The decay of a chunk's tokens, over each length of run."""

    def __init__(self, decay: Square, lane: Int32) -> None:
        self.decay, self.lane, self.total = decay, lane, decay
        self.before: dict[int, Square] = {}
        """For a token in the later of two runs, the decay over the earlier. 1 for the others."""
        self.after: dict[int, Square] = {}
        for run in RUNS:
            other, later = _across(self.total, run), _is_later(lane, run)
            self.before[run] = tuple(pick(each, x, 1) for each, x in zip(later, other, strict=True))
            self.after[run] = tuple(pick(each, Float32(1), x) for each, x in zip(later, other, strict=True))
            self.total = times(self.total, other)

    def from_start(self, vectors: Square, run: int = _WHOLE) -> Square:
        """`vectors`, decayed from before the first token of their run."""
        return _apply(times(vectors, self.decay), self.before, run)

    def to_end(self, vectors: Square, run: int = _WHOLE) -> Square:
        return _apply(vectors, self.after, run)


def through_pairs(
    decays: Decays, a: Square, w: Square, flows: Flows, passing: Square, products: Products
) -> tuple[Flows, Square]:
    """The gradients of the tokens' own vectors, less each token's pair with itself, and of their log-decays.

    `flows` is what the chunk's two ends give the vectors as decayed to them, and `passing` what the state that goes
    from one end to the other gives every log-decay.
    """
    lane = decays.lane
    dg = passing
    for run in reversed(RUNS):
        queries, keys, writes = decays.from_start(a, run), decays.from_start(w, run), decays.to_end(w, run)
        before, after = decays.before[run], decays.after[run]
        flows = Flows(times(flows.query, before), times(flows.recall, before), times(flows.write, after))
        terms = map(pick, _is_later(lane, run), _read_terms(queries, keys, flows), times(writes, flows.write))
        dg = plus(dg, _across(_sum_runs(tuple(terms), run), run))

        readers, written = (narrow(queries), narrow([-x for x in keys])), narrow(writes)
        query, recall, write = map(list, flows)
        for late, early in ((1, 0),) if run == 8 else ((0, 0), (1, 1)):
            by_writer, by_reader = (products.load(run, early, transposed=each) for each in (False, True))
            reading = [x for each in readers for x in each[2 * late : 2 * late + 2]]
            for term in (0, 1):
                for flow, word in zip((query, recall), by_writer[term::2], strict=True):
                    _accumulate(flow, late, written[2 * early : 2 * early + 2], [word])
                _accumulate(write, early, reading, by_reader[term::2])
        flows = Flows(tuple(query), tuple(recall), tuple(write))
    dg = plus(dg, _read_terms(queries, keys, flows))
    return Flows(times(flows.query, decays.decay), times(flows.recall, decays.decay), flows.write), dg


def _read_terms(queries: Square, keys: Square, flows: Flows) -> Square:
    return tuple(
        q * dq - k * dk for q, k, dq, dk in zip(queries, keys, flows.query, flows.recall, strict=True)
    )


def _apply(vectors: Square, factors: dict[int, Square], run: int) -> Square:
    """The factors of runs longer than 1 are the same for neighbouring tokens, so those are multiplied first."""
    longer = [factors[each] for each in RUNS if 1 < each < run]
    vectors = times(vectors, factors[1]) if run > 1 else vectors
    return times(vectors, reduce(times, longer)) if longer else vectors


def _accumulate(flow: list[Float32], half: int, a: Any, b: Operand | list[Int32]) -> None:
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
    for shorter in RUNS[: RUNS.index(run)]:
        values = plus(values, _across(values, shorter))
    return values


def _element_bit(run: int) -> int:
    return 1 if run == 1 else 4
