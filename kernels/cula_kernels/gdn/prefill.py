"""Gated DeltaNet over chunks of 16 tokens: its rule for the chunked kernels, in the notation of `chunked`.

A decay is a number here, so q and k enter every product as they were given, and all else is a factor on its result.
Let n_t normalise k_t, and m_t be `scale` times what normalises q_t. With

    L_tj = n_t (k_t . k_j) G(j, t) n_j beta_j,    P_tj = m_t (q_t . k_j) G(j, t) n_j beta_j        (1)
    recall_t = n_t G(-1, t),    output_t = m_t G(-1, t),    write_j = G(j, 15) n_j beta_j           (2)

the tokens' errors r solve a triangular system, and give the outputs and the state after the chunk:

    r_t + sum_{j<t} L_tj r_j = v_t - recall_t S k_t                                                 (3)
    o_t = output_t S q_t + sum_{j<=t} P_tj r_j                                                      (4)
    S  <- G(-1, 15) S + sum_j write_j r_j k_j^T                                                     (5)

The gradient flows back through the transposes, with dS as it is after the chunk:

    dv_j + sum_{t>j} L_tj dv_t = write_j dS k_j + sum_{t>=j} P_tj do_t                              (6)
    dS <- G(-1, 15) dS + sum_t output_t do_t q_t^T - recall_t dv_t k_t^T                            (7)

No exponent is positive, so gates of any strength take one path. Keys that repeat take that of `chunked.exact`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import eq, gt, or_
from typing import Any, NamedTuple

from cutlass import BFloat16, Boolean, Float32, Int32, Numeric

from cula_core import ops
from cula_kernels.chunked.exact import ExactSteps, fill_exactly, has_reflections, has_repeats, when_fragile
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.plan import Costs
from cula_kernels.chunked.problem import CHUNK, Shape, Tokens, Work, await_copies, copy_chunks
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.rule import Job
from cula_kernels.chunked.solve import solve, store_inverse
from cula_kernels.chunked.state import PerToken, Place, State, scaled
from cula_kernels.device.flow import either, pick, when
from cula_kernels.device.math import (
    LOG2_E,
    Floats,
    inverse_norm,
    magnitude,
    mod,
    narrow,
    running_sum,
    sigmoid,
    times,
)
from cula_kernels.device.ptxas import seldom
from cula_kernels.device.tiles import (
    Fragment,
    Square,
    Tile,
    by_column,
    column,
    diagonal,
    flipped,
    inner_products,
    multiply,
    position,
    transposed,
    zeros,
)
from cula_kernels.gdn.gate import STEEPEST_LOG, head_gate
from cula_kernels.kda.gate import GateKind


@dataclass(frozen=True)
class GdnChunkRule:
    """The call's rates are `A_log`, and its constant is the gate's lower bound."""

    shape: Shape
    gate: GateKind
    g_dtype: type[Numeric]
    beta_dtype: type[Numeric]
    reverses = takes_excess = False
    mixes_channels = True
    exact = ExactSteps(decays_by_channel=False)
    costs = Costs(
        summary=1.0, link=1.6, pair=0.63, prefers_warpgroups=True, microseconds=0.75, keys_for_192=96
    )

    def preparer(self, job: Job) -> "GdnPreparer":
        return GdnPreparer(self, job)

    def step(self, place: Place, stage: Stage, state: State) -> tuple[State, PerToken]:
        return Chunk.of(place, stage).advance(state, place.columns(stage.values))

    def retrace(self, work: Work, place: Place, stage: Stage, transition: State) -> tuple[State, Square]:
        """The steps of S and of dS are each other's transposes, so each summarises the other."""
        chunk = Chunk.of(place, stage)

        def of_state() -> tuple[State, PerToken]:
            return chunk.retreat(transition, None)

        def of_gradient() -> tuple[State, PerToken]:
            return chunk.advance(transition, [zeros()])

        if isinstance(reverse := work.problem.reverse, int):
            after, (weights,) = of_gradient() if reverse else of_state()
        else:
            after, (weights,) = either(reverse == 0, of_state, of_gradient, (transition, [zeros()]))
        return after, weights


class Chunk(NamedTuple):
    """A stage, with the factors (2) of a lane's four tokens and the decay over all 16."""

    place: Place
    stage: Stage
    recall: Floats
    write: Floats
    output: Floats
    total: Floats

    @classmethod
    def of(cls, place: Place, stage: Stage) -> "Chunk":
        recall, write, output, total = zip(*map(stage.factors, place.tokens), strict=True)
        return cls(place, stage, recall, write, output, total[:1] * 4)

    def advance(self, state: State, v: PerToken) -> tuple[State, PerToken]:
        """The state after the chunk, and its outputs."""
        (recalled, answers), update = self._visit(state, self.stage.keys, self.stage.queries)
        r, scores = self._errors(v, recalled), self.stage.scores()
        earlier = scaled(answers, self.output)
        o = [multiply(narrow(x), scores, y) for x, y in zip(r, earlier, strict=True)]  # (4)
        return update(self._writes(r)), o

    def correct(self, state: State, v: PerToken) -> tuple[State, PerToken]:
        """The state after the chunk, and r."""
        (recalled,), update = self._visit(state, self.stage.keys)
        r = self._errors(v, recalled)
        return update(self._writes(r)), r

    def retreat(self, d_state: State, do: PerToken | None) -> tuple[State, PerToken]:
        """dS before the chunk by (7), and dv by (6). A `do` of None is zeros."""
        stage, reads = self.stage, []
        (answers,), update = self._visit(d_state, stage.keys)
        sides = scaled(answers, self.write)
        if do is not None:
            scores = flipped(stage.scores())
            sides = [multiply(narrow(each), scores, side) for each, side in zip(do, sides, strict=True)]
            reads = [(list(map(narrow, scaled(do, self.output))), stage.queries)]
        inverse = stage.inverse.right(0)
        dv = [solve(side, inverse) for side in sides]
        erased = list(map(narrow, scaled(dv, [-x for x in self.recall])))
        return update(*reads, (erased, stage.keys)), dv

    def _visit(self, state: State, *tiles: Tile) -> tuple[list[PerToken], Callable[..., State]]:
        return self.place.visit(state, list(tiles), lambda _: self.total)

    def _errors(self, v: PerToken, recalled: PerToken) -> PerToken:
        """(3), given each `S k_t`."""
        inverse = self.stage.inverse.right_transposed(0)
        return [
            solve(tuple(own[e] - self.recall[column(e)] * old[e] for e in range(8)), inverse)
            for own, old in zip(v, recalled, strict=True)
        ]

    def _writes(self, r: PerToken) -> tuple[list[Fragment], Tile]:
        """Those of (5)."""
        return list(map(narrow, scaled(r, self.write))), self.stage.keys


class GdnPreparer:
    """One warp's work on a chunk. Lane `t` looks after token t's key, and lane `16 + t` after its query.

    In reverse it leaves four numbers a token in `factors`: k's norm, beta, q's norm and the base-2 log-decay.
    """

    def __init__(self, rule: GdnChunkRule, job: Job, factors: Tokens | None = None) -> None:
        self.rule, self.job, self.factors, work = rule, job, factors, job.work
        self.gate = head_gate(rule.gate, work, job.constant)
        self.vectors = [
            work.cursor(each, 0, grouped=True) for each in (work.problem.k, work.problem.q)[: 1 + job.queries]
        ]

    def prefetch(self, chunk: Int32) -> None:
        for each in self.vectors:
            each.prefetch_chunk(chunk, self.job.lane, 2 * self.rule.shape.key_size)

    def load(self, chunk: Int32) -> Any:
        work, token = self.job.work, chunk * CHUNK + mod(self.job.lane, 16)
        tensors = (work.problem.g, self.rule.g_dtype), (work.problem.beta, self.rule.beta_dtype)
        return tuple(work.cursor(each, 0).load_number(token, dtype) for each, dtype in tensors)

    def prepare(self, chunk: Int32, loaded: Any, stage: Stage, copy_values: Callable[[], None]) -> None:
        job, shape, tiles = self.job, self.rule.shape, [stage.keys, stage.queries][: len(self.vectors)]
        copy_chunks(self.vectors, chunk, tiles)
        copy_values()

        lane, problem, token = job.lane, job.work.problem, chunk * CHUNK + mod(job.lane, 16)
        (g, beta), is_token, has_key = (x.to(Float32) for x in loaded), token < job.work.count, lane < 16
        (own_log,) = self.gate.log_decay((g,), unit=LOG2_E, is_token=is_token)
        log = running_sum(own_log := ops.fmax(own_log, Float32(STEEPEST_LOG), nan=True), lane, 16)
        beta = pick(problem.beta_ceiling != 0, Float32(problem.beta_ceiling) * sigmoid(beta), beta)

        await_copies()
        for tile in tiles:
            tile.to_bf16(shape.dtype)
        products, one = inner_products(tiles, stage.keys), Float32(1)

        def normalise() -> Float32:
            squared = diagonal(products[0], lane)
            if job.queries:
                squared = pick(has_key, squared, diagonal(inner_products(tiles[1:], tiles[1])[0], lane))
            return inverse_norm(squared)

        norm = either(problem.l2norm != 0, normalise, lambda: one, one)
        if self.factors is not None:
            address = job.work.cursor(self.factors, lane // 16 * 8).at(token)
            values = norm, pick(has_key, beta, own_log)
            when((problem.reverse != 0) & is_token, lambda: ops.st_global(address, values))
        reader = pick(is_token, norm * pick(has_key, one, job.scale), 0)
        system = self._store(stage, products, log, reader, reader * beta)

        def look_closer() -> None:
            own = stage.afresh()
            squared = diagonal(products[0], own.lane)
            repeats = has_repeats(products[0], squared, own.lane)
            reflects = has_reflections(beta * reader * reader * squared, own.lane)
            when_fragile(own, repeats, reflects, lambda each: each.factors(Int32(0))[3], make_exact)

        def make_exact(stage: Stage) -> None:
            numbers = (
                pick(is_token, pick(has_key, one, job.scale), 0),
                pick(has_key, beta, ops.ex2(own_log, ftz=True)),
            )
            fill_exactly(stage, job.work, chunk, self.vectors, shape.dtype, numbers)

        stage.mark(is_exact=False)
        if shape.dtype is BFloat16:
            seldom(_is_coupled(system, lane), look_closer)
        else:  # Rounding the keys to bf16 blurs what tells them apart, however small beta is.
            look_closer()

    def _store(
        self, stage: Stage, products: list[Square], log: Float32, reader: Float32, writer: Float32
    ) -> Square:
        """(1) and (2). `log` is that of G(-1, t), `reader` is n or m, and `writer` is n beta. Returns L."""
        lane, total = self.job.lane, ops.shfl(log, 15)
        to_end = ops.ex2(pick(lane < 16, total - log, total), ftz=True)
        stage.store_factors(reader * ops.ex2(log, ftz=True), pick(lane < 16, writer * to_end, to_end))

        def by_row(value: Float32, first: int) -> Square:
            rows = [ops.shfl(value, first + lane // 4 + half) for half in (0, 8)]
            return tuple(rows[e // 2 % 2] for e in range(8))

        logs, writers = (by_column(lane, lambda token, x=x: ops.shfl(x, token)) for x in (log, writer))  # type: ignore[misc]
        decays = [
            pick(row >= column, ops.ex2(late - early, ftz=True), 0)
            for (row, column), late, early in zip(
                (position(lane, e) for e in range(8)), by_row(log, 0), logs, strict=True
            )
        ]
        weights = times(tuple(decays), writers)
        system, *scores = (
            times(times(each, weights), by_row(reader, 16 * i)) for i, each in enumerate(products)
        )
        if scores:
            stage.store_scores(transposed(scores[0]))
        store_inverse(stage.inverse, self.job.system, system, lambda *_: (Float32(1), Float32(1)))
        return system


def _is_coupled(system: Square, lane: Int32) -> Boolean:
    """A quick test that spares most chunks `when_fragile`. `system` is L, with each token's gain on its diagonal.

    A repeated key gives an entry of beta, and where that is small, so are the errors.
    """
    limits = (pick(eq(*position(lane, e)), Float32(1.9), 0.3) for e in (0, 1))
    largest = [ops.fmax(magnitude(system[e]), magnitude(system[6 + e])) for e in (0, 1)]
    is_large = ops.fmax(magnitude(system[2]), magnitude(system[3])) > 0.3
    return ops.vote(reduce(or_, map(gt, largest, limits), is_large), mode="any")


EXAMPLE = GdnChunkRule(Shape(128, 128, BFloat16), "ready", Float32, Float32)
"""What the targets of prefill and of the backward pass compile: heads of 128 in bf16, with g and beta in fp32."""


def example() -> tuple[object, ...]:
    return PrefillKernel(EXAMPLE).as_target()
