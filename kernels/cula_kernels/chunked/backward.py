"""The backward pass of a recurrence whose tokens read the state before they write to it. It has two kernels.

The first takes S forward and dS in reverse, side by side. Each direction leaves one vector a token, and checkpoints.
With those, no *span* of chunks depends on another, so the second, which is the recurrence's own, takes all at once.

A forward pass may *save* what the direction of S leaves. The first kernel then only takes dS.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Numeric, Uint32, cute

from cula_core import ops
from cula_kernels.chunked.checkpoints import Checkpoints, clear_edge
from cula_kernels.chunked.keeper import Keeper
from cula_kernels.chunked.kernel import PrefillKernel, without_pool
from cula_kernels.chunked.plan import Plan, last_where
from cula_kernels.chunked.problem import (
    CHUNK,
    NO_PROBLEM,
    Cursor,
    Integer,
    Problem,
    States,
    Tokens,
    Work,
    flatten,
    unflatten,
)
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.rule import ChunkRule
from cula_kernels.chunked.state import PerToken, Place, State
from cula_kernels.chunked.stints import Planned
from cula_kernels.chunked.sweep import EachChunk
from cula_kernels.device.flow import either, pick, when
from cula_kernels.device.jit import Bundle
from cula_kernels.device.math import ceil_div, mod, narrow
from cula_kernels.device.tiles import Square


class BackwardProblem(NamedTuple):
    """What one backward launch works on. All that is written is contiguous."""

    problem: Problem = NO_PROBLEM
    """The forward's, with what its sweep leaves in bf16 as the output, and no final state."""
    do: Tokens = Tokens()
    dq: Tokens = Tokens()
    dk: Tokens = Tokens()
    dv: Tokens = Tokens()
    """The output of the reverse sweep."""
    dg: Tokens = Tokens()
    dbeta: Tokens = Tokens()
    factors: Tokens = Tokens()
    """Four fp32 a token, which the reverse sweep leaves for the second kernel."""
    d_final: States = States()
    d_initial: States = States()
    workspace: Integer = 0
    """The gradient's own."""
    states: Integer = 0
    """The checkpoints of S."""
    d_states: Integer = 0
    """The checkpoints of dS, one after each span."""
    span_chunks: Integer = 0
    """The chunks of a span, which is a power of two and a multiple of `BothWays.state_chunks`."""
    spans: Integer = 0
    """How many spans are numbered. Packed sequences leave some empty."""
    span_blocks: Integer = 0
    """How many blocks take a head's spans in turn."""
    gate_sums: Integer = 0
    """Where the second kernel leaves the terms of the gradients of `Problem.dt_bias` and `Problem.rates`."""

    def reversed(self) -> Problem:
        """The recurrence of dS."""
        return self.problem._replace(
            v=self.do,
            o=self.dv,
            initial=self.d_final,
            final=self.d_initial,
            workspace=self.workspace,
            reverse=1,
        )


@dataclass(frozen=True)
class BothWays(ABC):
    """The task of a sweep, in the direction that its problem gives. A recurrence adds its preparer and its steps."""

    rule: ChunkRule
    backward: BackwardProblem
    state_chunks: ClassVar[int]
    """The chunks from one checkpoint of S to the next."""
    parts: ClassVar[int] = 1
    """See `Keeper`. More than one takes 34 registers."""

    @property
    def back_dtype(self) -> Any:
        """That of the outputs of `step_back`."""
        return BFloat16

    @abstractmethod
    def step(self, place: Place, stage: Stage, state: State, exact: bool) -> tuple[State, PerToken]:
        """S after a chunk, and the vectors that its tokens leave."""

    @abstractmethod
    def step_back(self, place: Place, stage: Stage, state: State, exact: bool) -> tuple[State, PerToken]:
        """dS before a chunk, and the vectors that its tokens leave."""

    @abstractmethod
    def zero_gradients(self, problem: Problem, thread: Int32, threads: Int32) -> None:
        """Call `zero_padding` on each tensor of gradients."""

    def carry(self, each_chunk: EachChunk, work: Work, place: Place, state: State) -> State:
        def forward() -> State:
            keeper = self.keeper(work, place)
            return keeper.carry(each_chunk, lambda _, *rest: self.step(place, *rest), BFloat16, state)

        def reverse() -> State:
            keeper = self._keeper_in_reverse(work, place)
            return keeper.carry(
                each_chunk, lambda _, *rest: self.step_back(place, *rest), self.back_dtype, state
            )

        after: State = either(work.problem.reverse == 0, forward, reverse, state)
        return after

    def keeper(self, work: Work, place: Place) -> Keeper:
        """That of the checkpoints of S."""
        given, every, skipped = work.problem.initial, self.state_chunks, work.skipped // CHUNK
        checkpoints = Checkpoints.of(self.rule.shape, work, self.backward.states, every, given)

        def is_due(chunk: Int32) -> Boolean:
            return (mod(skipped + chunk, every) == 0) & ((skipped + chunk > 0) | (given.address != 0))

        def number(chunk: Int32) -> Int32:
            return checkpoints.number((skipped + chunk) // every, skipped + chunk == 0)

        return Keeper(checkpoints, place, self.parts, is_due, number)

    def _keeper_in_reverse(self, work: Work, place: Place) -> Keeper:
        given, span, first = work.problem.initial, Int32(self.backward.span_chunks), work.skipped // CHUNK + 1
        checkpoints = Checkpoints.of(self.rule.shape, work, self.backward.d_states, span, given)
        end = ceil_div(work.length, CHUNK)

        def is_due(chunk: Int32) -> Boolean:
            return pick(first + chunk == end, given.address != 0, (first + chunk) & (span - 1) == 0)

        def number(chunk: Int32) -> Int32:
            return checkpoints.number(Int32(Uint32(first + chunk) // Uint32(span)), first + chunk == end)

        return Keeper(checkpoints, place, self.parts, is_due, number)

    def clear(self, problem: Problem, thread: Int32, threads: Int32) -> None:
        backward, is_forward = self.backward, problem.reverse == 0
        when(~Boolean(is_forward), lambda: self.zero_gradients(problem, thread, threads))
        edge = pick(is_forward, backward.states, backward.d_states)
        clear_edge(self.rule.shape, problem, edge, thread, threads)


class BothWaysKernel(PrefillKernel):
    """Both directions follow one plan, each on half of the card. If there is only one, it is the reverse."""

    directions = 2
    is_backward = True

    def __init__(self, rule: ChunkRule) -> None:
        super().__init__(rule, BackwardProblem())

    def problem(self, integers: Bundle) -> Problem:
        return without_pool(unflatten(BackwardProblem(), integers).problem)._replace(marks=0)

    def own_problem(self, integers: Bundle, block: Int32, each: Int32) -> Problem:
        """The second half of the blocks goes in reverse. Alternating them measured 15% slower on an H100."""
        backward = unflatten(BackwardProblem(), integers)
        # The state needs no queries, so reading the keys twice saves their traffic.
        forward = backward.problem._replace(q=backward.problem.k, reverse=0)
        if self.directions == 1:
            return Planned._make(without_pool(backward.reversed())._replace(marks=0))
        pairs = zip(flatten(forward), flatten(backward.reversed()), strict=True)
        own = [a if a is b else pick(block < each, Int64(a), b) for a, b in pairs]
        return Planned._make(without_pool(unflatten(NO_PROBLEM, own))._replace(marks=0))


def count_spans(sequences: int, tokens: int, length: int, chunks: int, *, packed: bool) -> int:
    """Enough numbers for the spans of `chunks` chunks, wherever packed sequences end."""
    size = chunks * CHUNK
    return tokens // size + sequences if packed else sequences * -(-length // size)


def find_span(backward: BackwardProblem, span: Int32, head: Int32) -> tuple[Int32, Work]:
    """A span's index in its sequence, and its tokens. An unused number gives a negative index, or no tokens."""
    problem, chunks = backward.problem, Int32(backward.span_chunks)
    plan, size = Plan(problem), chunks * CHUNK

    def first_span(sequence: Int32) -> Int32:
        return plan.segment(sequence).start // size + sequence

    def search() -> tuple[Int32, Int32]:
        sequence = last_where(Int32(problem.sequences), lambda each: first_span(each) <= span)
        return sequence, span - first_span(sequence)

    each = ceil_div(Int32(problem.length), size)
    evenly = span // each, mod(span, each)
    sequence, index = either(problem.bounds.address != 0, search, lambda: evenly, evenly)
    return index, plan.segment(sequence).work(problem, head).part(index * chunks, chunks)


def store_channels(
    cursor: Callable[[Any], Cursor], chunk: Any, strip: Int32, square: Square, dtype: type[Numeric]
) -> None:
    """Write the `strip`th 16 channels of a chunk, from a square with a row a channel. `cursor` takes an offset."""
    lane = cute.arch.lane_idx()
    if dtype is Float32:
        pieces = ((e % 2 + e // 4 * 8, 32 * (e // 2 % 2), (value,)) for e, value in enumerate(square))
        cursor(4 * (16 * strip + lane // 4)).store_each(chunk * CHUNK + 2 * mod(lane, 4), pieces)
        return
    # Transposed, a lane has two channels of each 8. It trades with its neighbour to have four in a row.
    words, odd = [ops.movmatrix(word) for word in narrow(square, dtype)], (lane & 1) != 0
    halves = []
    for first, (low, high) in ((0, words[:2]), (8, words[2:])):
        traded = ops.shfl(pick(odd, low, high), 1, mode="bfly")
        halves.append((first, 0, (pick(odd, traded, low), pick(odd, high, traded))))
    cursor(32 * strip + (lane & 1) * 16 + (lane & 2) * 4).store_each(chunk * CHUNK + lane // 4, halves)
