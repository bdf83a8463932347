"""Lightning Attention over chunks of 16 tokens.

With a head's decay `r` a token, the state S of shape `[V, K]` and a chunk of n tokens:

    o_t = scale * (r^(t+1) S q_t + sum_{j<=t} r^(t-j) (q_t . k_j) v_j)
    S  <- r^n S + sum_j r^(n-1-j) v_j k_j^T

No exponent is positive, so nothing overflows however fast a head decays.

In reverse, the same kernel carries the gradient of S. With k in the place of q, q of k and do of v, it gives dv: the
factors of the reads and of the writes change places, and each token sees the later ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.chunked import state as states
from cula_kernels.chunked.assembler import assembler_options
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.problem import CHUNK, Shape
from cula_kernels.chunked.recurrence import Job
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.squares import inner_products, multiply, position, transposed
from cula_kernels.chunked.state import Columns, Rows, State
from cula_kernels.chunked.work import Work, narrow, parameters, widen
from cula_kernels.compiled import as_target
from cula_kernels.flow import pick
from cula_kernels.indexing import mod


@dataclass(frozen=True)
class Lightning:
    """The launch's `gate` is the log-decay of head 1. That of head h is h times as large, plus its entry of `rates`."""

    shape: Shape
    transition_rows = 0
    splits = True
    reverses = True
    options = assembler_options(crowded=False)

    def preparer(self, job: Job) -> "Preparer":
        return Preparer(self.shape, job)

    def step(
        self, rows: Rows, stage: Stage, state: State, v: Columns, outputs: bool
    ) -> tuple[State, Columns]:
        of_write, chunk_decay, of_read, _ = zip(*map(stage.factors, rows.tokens), strict=True)
        results = []
        if outputs:
            (answers,), scores = states.read(state, [stage.queries]), stage.scores()
            earlier = states.scaled(answers, of_read)
            results = [
                multiply(narrow(values), scores, each) for values, each in zip(v, earlier, strict=True)
            ]
        writes = list(map(narrow, states.scaled(v, of_write)))
        return states.update(state, lambda _: chunk_decay, (writes, stage.updates)), results

    def segment_decay(self, work: Work, gate: Float32) -> Float32:
        return ops.ex2(_log_decay(work, gate) * Float32(work.count), ftz=True)


class Preparer:
    """Copies q and k into the stage, and works out the scores and the powers of the decay."""

    def __init__(self, shape: Shape, job: Job) -> None:
        self.shape, self.job, self.words = shape, job, shape.key_size // 64
        problem, self.log_decay = job.work.problem, _log_decay(job.work, job.gate)
        self.sources = [problem.k, problem.q] if job.outputs else [problem.k]

    def load(self, chunk: Int32) -> Any:
        job = self.job
        streams = [
            job.work.stream(tokens, 4 * self.words * job.lane, grouped=True) for tokens in self.sources
        ]
        return tuple(stream.load_chunk(chunk, self.words) for stream in streams)

    def prepare(self, chunk: Int32, inputs: Any, stage: Stage, load_next: Callable[[], Any]) -> Any:
        job, dtype = self.job, self.shape.dtype
        for tile, tokens in zip((stage.updates, stage.queries), inputs, strict=False):
            for token, words in enumerate(tokens):
                tile.store_words(token, words if dtype is BFloat16 else narrow(widen(words, dtype)))
        following = load_next()

        count, token = cutlass.min(job.work.count - chunk * CHUNK, CHUNK), mod(job.lane, 16)
        forward = job.work.problem.reverse == 0
        to_end, from_start = self._power(count - 1 - token), job.scale * self._power(token + 1)
        factor = pick((job.lane < 16) == forward, to_end, from_start)
        stage.store_factors(pick(token < count, factor, 0), self._power(count))
        if job.outputs:
            cute.arch.sync_warp()
            (products,) = inner_products([stage.queries], stage.updates)
            scores = []
            for element, product in enumerate(products):
                row, column = position(job.lane, element)
                gap = pick(forward, row - column, column - row)
                scores.append(
                    pick((gap >= 0) & (column < count), product * (job.scale * self._power(gap)), 0)
                )
            stage.store_scores(transposed(tuple(scores)))
        return following

    def _power(self, exponent: Int32) -> Float32:
        return ops.ex2(self.log_decay * Float32(exponent), ftz=True)


def _log_decay(work: Work, gate: Float32) -> Float32:
    """The base-2 logarithm of the head's decay a token."""
    return (gate * Float32(work.head) + parameters(work.problem.rates, Int64(work.head), 1)[0]) * math.log2(
        math.e
    )


def example() -> tuple[object, ...]:
    """A target for `cula compare`: heads of 128 in bf16."""
    return as_target(PrefillKernel(Lightning(Shape(128, 128, BFloat16))))
