"""The second kernel of the backward pass, which gives the gradients of the tokens. The equations head the package.

A block takes a span of one head from its last chunk back. Each warp has 16 channels, as squares with a row a channel
and a column a token. The warps meet once a chunk. By then they have the next chunk's pairs (9), and their shares of
this one's sums for (16).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.backward import BackwardProblem, find_span, store_channels
from cula_kernels.chunked.checkpoints import Checkpoints, Strip
from cula_kernels.chunked.problem import CHUNK, Tokens, Work, load_parameters
from cula_kernels.device.flow import either, fold, pick, repeat, when
from cula_kernels.device.math import (
    LOG2_E,
    Floats,
    mod,
    narrow,
    plus,
    sum_over_lanes,
    times,
    widen,
)
from cula_kernels.device.ptxas import finished, forget_loads, fresh_block, fresh_lane
from cula_kernels.device.tiles import (
    Square,
    by_column,
    column,
    half_products,
    multiply,
    on_diagonal,
    zeros,
)
from cula_kernels.kda.backward.memory import (
    STATE_CHUNKS,
    ChunkInputs,
    Copier,
    SpanMemory,
)
from cula_kernels.kda.backward.pairs import Flows, PairProducts, Passage, by_row, decay_to_end, pass_through
from cula_kernels.kda.gate import Gate
from cula_kernels.kda.prefill import KdaChunkRule

_StripGradient = tuple[Square, ...]
"""16 channels of dS, in fp32."""


def run_spans(memory: SpanMemory, backward: BackwardProblem, scale: Float32, lower_bound: Float32) -> None:
    problem, block = backward.problem, cute.arch.block_idx()[0]

    def one(span: Int32) -> None:
        index, work = find_span(backward, span, mod(block, problem.heads))
        is_used = (index >= 0) & (work.count > 0)
        when(is_used, lambda: _Span(memory, backward, work, scale, lower_bound).run(index))

    if memory.rule.gate != "ready":
        ops.st_global(_gate_sum(memory, backward, cute.arch.thread_idx()[0]), Float32(0))
    repeat(block // Int32(problem.heads), Int32(backward.spans), Int32(backward.span_blocks), one)


def _gate_sum(memory: SpanMemory, backward: BackwardProblem, thread: Int32) -> Int64:
    """The address of a thread's own entry of `gate_sums`, which is `[HV, 2, span_blocks, K]`."""
    block, heads = fresh_block(), Int32(backward.problem.heads)
    row = (2 * mod(block, heads) + (thread >> 1 & 1)) * Int32(backward.span_blocks) + block // heads
    channel = (thread >> 5) * 16 + (thread >> 2 & 7) + 8 * (thread & 1)
    address: Int64 = backward.gate_sums + 4 * (Int64(row) * memory.rule.shape.key_size + channel)
    return address


class _Span:
    def __init__(
        self, memory: SpanMemory, backward: BackwardProblem, work: Work, scale: Float32, lower_bound: Float32
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        self.warp, self.lane = cute.arch.make_warp_uniform(thread // 32), mod(thread, 32)
        self.memory, self.backward, self.work, self.scale = memory, backward, work, scale
        self.copier = Copier(memory, backward, work, thread)
        self.outputs = _Outputs(memory, backward, work, scale, self.warp, self.lane)
        self.gate = _load_gate(memory.rule, work, self.outputs.channel, lower_bound)
        self.states = Checkpoints.of(
            memory.rule.shape, work, backward.states, STATE_CHUNKS, work.problem.initial
        )

    def run(self, index: Int32) -> None:
        backward, depth, last = self.backward, self.memory.depth, self.work.chunks - 1
        self.copier.start()
        for i in range(depth):
            self.copier.fetch(last - i)
        work, shape = self.work, self.memory.rule.shape
        d_states = Checkpoints.of(
            shape, work, backward.d_states, Int32(backward.span_chunks), backward.d_final
        )
        after = d_states.number(index + 1, work.skipped + work.count == work.length)
        d_state = tuple(widen(words, BFloat16) for words in d_states.load(after, self.warp, self.lane))
        state = self.states.load(self._checkpoint(last), self.warp, self.lane)
        for i in range(STATE_CHUNKS):
            self.copier.settle(last - i, depth - 1 - i)
        cute.arch.sync_threads()
        self.outputs.store_pairs(last)
        cute.arch.sync_threads()
        carried = d_state, state, (Float32(0),) * 4
        *_, sums = fold(0, last + 1, 1, lambda turn, each: self._chunk(last - turn, *each), carried)
        if self.gate.kind != "ready":
            self.outputs.add_gate_sums(sums)

    def _chunk(self, chunk: Int32, d_state: _StripGradient, state: Strip, sums: Square) -> Any:
        """From dS after a chunk and the checkpoint of S before it, to those of the chunk before.

        `sums` gathers the lane's terms in the gradients of `dt_bias` and `A_log`.
        """
        inputs, pairs = (
            self.memory.inputs(chunk, self.lane),
            PairProducts(self.memory.exchange(chunk).pairs, self.lane),
        )
        state = fold(chunk - mod(chunk, STATE_CHUNKS), chunk, 1, self._replay, state)
        flows, passing = _from_ends(state, d_state, inputs)
        passage = pass_through(self._logs(chunk, inputs), *self._a_and_w(inputs), flows, passing, pairs)
        flows, dg, d_state = passage.flows, passage.dg, finished(_retreat(d_state, inputs, passage))

        # There are not the registers to keep q, k and g.
        forget_loads()
        state = self.states.load(self._checkpoint(chunk - 1), self.warp, self.lane)
        dg = tuple(map(pick, self._is_token(chunk), dg, zeros()))
        terms = self.gate.gradients(inputs.vectors(inputs.g, self.warp), dg)
        self.outputs.store(self.backward.dg, chunk, terms[0], self.memory.rule.g_dtype)
        sums = plus(sums, tuple(x[e] + x[e + 1] + x[e + 4] + x[e + 5] for x in terms for e in (0, 2)))
        finish_vectors = self.outputs.begin_vectors(chunk, flows)
        when(chunk > 0, lambda: self.outputs.store_pairs(chunk - 1))
        self.copier.store_dv(chunk)

        self.copier.settle(chunk - STATE_CHUNKS, self.memory.depth - STATE_CHUNKS - 1)
        cute.arch.sync_threads()
        finish_vectors()
        self.copier.fetch(chunk - self.memory.depth)
        return d_state, state, sums

    def _checkpoint(self, chunk: Int32) -> Int32:
        """The number of the checkpoint that a chunk starts from."""
        index = (self.work.skipped // CHUNK + cutlass.max(chunk, 0)) // STATE_CHUNKS
        return self.states.number(index, index == 0)

    def _replay(self, chunk: Int32, state: Strip) -> Strip:
        """(5): the state after the chunk."""
        inputs = self.memory.inputs(chunk, self.lane)
        to_end, total = decay_to_end(self._logs(chunk, inputs), self.lane)
        writes = narrow(times(self._a_and_w(inputs)[1], to_end))
        return tuple(
            narrow(multiply(writes, inputs.r.right(block), times(widen(words, BFloat16), by_row(total))))
            for block, words in enumerate(state)
        )

    def _logs(self, chunk: Int32, inputs: ChunkInputs) -> Square:
        logs = self.gate.log_decay(inputs.vectors(inputs.g, self.warp), unit=LOG2_E)
        return tuple(map(pick, self._is_token(chunk), logs, zeros()))

    def _a_and_w(self, inputs: ChunkInputs) -> tuple[Square, Square]:
        k_norm, beta, q_norm, _ = inputs.column_factors()
        q, k = (inputs.vectors(tile, self.warp) for tile in (inputs.q, inputs.k))
        return times(q, tuple(self.scale * each for each in q_norm)), times(k, times(k_norm, beta))

    def _is_token(self, chunk: Int32) -> tuple[Any, ...]:
        return by_column(self.lane, lambda token: token < self.work.count - chunk * CHUNK)


def _load_gate(rule: KdaChunkRule, work: Work, channel: Int32, lower_bound: Float32) -> Gate:
    """The gate of a lane's square, whose two rows are `channel` and the one 8 further."""
    first = Int64(work.head) * rule.shape.key_size + channel
    (a_log,) = load_parameters(work.problem.rates, Int64(work.head), 1)
    biases = [load_parameters(work.problem.dt_bias, first + offset, 1)[0] for offset in (0, 8)]
    return Gate.of(rule.gate, a_log, tuple(biases[e // 2 % 2] for e in range(8)), lower_bound)


def _retreat(d_state: _StripGradient, inputs: ChunkInputs, passage: Passage) -> _StripGradient:
    """(6): the gradient of the state before the chunk."""
    queries, keys, total = passage.queries, passage.keys, by_row(passage.total)
    return tuple(
        multiply(
            keys,
            inputs.x.right(block),
            multiply(queries, inputs.do.right(block), times(square, total)),
        )
        for block, square in enumerate(d_state)
    )


def _from_ends(state: Strip, d_state: _StripGradient, inputs: ChunkInputs) -> tuple[Flows, Floats]:
    """The first terms of (10) to (12) and of (15), each without its decay."""
    query = recall = write = both = zeros()
    for block, (words, square) in enumerate(zip(state, d_state, strict=True)):
        query = multiply(words, inputs.do.right_transposed(block), query)
        recall = multiply(words, inputs.x.right_transposed(block), recall)
        write = multiply(rounded := narrow(square), inputs.r.right_transposed(block), write)
        both = multiply(words, tuple(rounded[i] for i in (0, 2, 1, 3)), both)
    holder = inputs.lane // 4 * 4 + inputs.lane // 8
    return Flows(query, recall, write), tuple(
        ops.shfl(each, holder) for each in on_diagonal(both, inputs.lane)
    )


@dataclass(frozen=True)
class _Outputs:
    """The steps that reach beyond a warp: what it tells the others, and what it writes to global memory."""

    memory: SpanMemory
    backward: BackwardProblem
    work: Work
    scale: Float32
    warp: Int32
    lane: Int32

    @property
    def channel(self) -> Int32:
        """The first of the lane's two."""
        return 16 * self.warp + self.lane // 4

    def store(self, tokens: Tokens, chunk: Int32, square: Square, dtype: type[Numeric]) -> None:
        size = self.memory.rule.shape.key_size * dtype.width // 8
        store_channels(partial(self.work.dense, tokens, size), chunk, self.warp, square, dtype)

    def begin_vectors(self, chunk: Int32, flows: Flows) -> Callable[[], None]:
        """dq and dk, by (13) and (14). The function that is returned applies (16), once the warps have met."""
        inputs, exchange = self.memory.inputs(chunk, self.lane), self.memory.exchange(chunk)
        (k_norm, beta, q_norm, _), scale = inputs.column_factors(), self.scale
        q, k = (
            times(inputs.vectors(inputs.q, self.warp), q_norm),
            times(inputs.vectors(inputs.k, self.warp), k_norm),
        )
        p_own = by_column(self.lane, lambda token: ops.ld_shared(exchange.diagonal[token], dtype=Float32)[0])
        dq = tuple(scale * (flows.query[e] + p_own[e] * beta[e] * k[e]) for e in range(8))
        dk = tuple(beta[e] * (flows.write[e] - flows.recall[e] + p_own[e] * scale * q[e]) for e in range(8))
        has_norm = self.work.problem.l2norm != 0
        when(has_norm, lambda: self._share_sums(exchange, times(q, dq), times(k, dk)))

        def project() -> tuple[Square, ...]:
            return tuple(
                tuple(norm[e] * (gradient[e] - along[e] * unit[e]) for e in range(8))
                for unit, norm, gradient, along in zip(
                    (q, k), (q_norm, k_norm), (dq, dk), self._sums(exchange), strict=True
                )
            )

        def finish() -> None:
            gradients = either(has_norm, project, lambda: (dq, dk), (dq, dk))
            for tokens, gradient in zip((self.backward.dq, self.backward.dk), gradients, strict=True):
                self.store(tokens, chunk, gradient, self.memory.rule.shape.dtype)

        return finish

    def store_pairs(self, chunk: Int32) -> None:
        """(9), for eight tokens j a warp. Warps 0 and 1 make p. Warps 2 and 3 make c, whose diagonal is (4)."""
        lane, of_do, half = self.lane, self.warp < 2, self.warp & 1
        inputs, exchange = self.memory.inputs(chunk, lane), self.memory.exchange(chunk)

        def products() -> None:
            left = replace(inputs.x, address=pick(of_do, inputs.do.address, inputs.x.address))
            columns = half_products(left, inputs.r, 8 * half)
            PairProducts(exchange.pairs, lane).store(self.warp >> 1, half, columns)
            token, is_holder = 8 * half + lane // 4, mod(lane, 4) == lane // 8
            product = pick(half == 0, *on_diagonal(columns + columns, lane))
            when(is_holder & of_do, lambda: ops.st_shared(exchange.diagonal[token], product))
            ceiling, (_, unapplied, _, beta) = Float32(self.work.problem.beta_ceiling), inputs.factors(token)
            dbeta = product * pick(unapplied == 1, ops.rcp(beta * beta, ftz=True), 1)
            dbeta *= pick(ceiling != 0, beta - beta * beta * ops.rcp(ceiling, ftz=True), 1)
            dtype = self.memory.rule.beta_dtype
            cursor = self.work.dense(self.backward.dbeta, dtype.width // 8, 0)
            when(is_holder & ~of_do, lambda: cursor.store_number(chunk * CHUNK + token, dbeta, dtype))

        when(self.warp < 4, products)

    def add_gate_sums(self, sums: Square) -> None:
        """`sums` are the lane's share of the gradients of `dt_bias`, and then of `A_log`, for its two channels."""
        address = _gate_sum(self.memory, self.backward, 32 * self.warp + fresh_lane())
        ops.st_global(
            address, ops.ld_global(address, dtype=Float32)[0] + sum_over_lanes(list(sums), self.lane)
        )

    def _share_sums(self, exchange: Any, *squares: Square) -> None:
        """Sum two squares over this warp's channels. Lanes `4 i` to `4 i + 3` get the `i`th of their 8 columns."""
        columns = [square[e] + square[e + 2] for square in squares for e in (0, 1, 4, 5)]
        address = exchange.sums[self.lane][self.warp]
        ops.st_shared(address, sum_over_lanes(columns, self.lane, 4))

    def _sums(self, exchange: Any) -> list[Square]:
        """The same over all channels."""
        warps = self.memory.rule.shape.key_size // 16
        addresses = [exchange.sums[self.lane][i] for i in range(0, warps, 4)]
        total = reduce(
            add, [x for each in addresses for x in ops.ld_shared(each, num=4, dtype=Float32)][:warps]
        )
        columns = [ops.shfl(total, 4 * i + mod(self.lane, 4)) for i in range(8)]
        return [tuple(columns[first + column(e)] for e in range(8)) for first in (0, 4)]
