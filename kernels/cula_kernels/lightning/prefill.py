"""Lightning Attention over chunks of 16 tokens: its rule for the chunked kernels, in the notation of `chunked`.

A head has one log-decay g, so `G(j, t)` is the number `exp((t - j) g)`. For a chunk whose last token is n:

    o_t = scale * (G(-1, t) S q_t + sum_{j<=t} G(j, t) (q_t . k_j) v_j)     (1)
    S  <- G(-1, n) S + sum_j G(j, n) v_j k_j^T                              (2)

No exponent is positive, so nothing overflows however fast a head decays. The products `q_t . k_j` are taken before fp16
vectors are rounded to bf16, and `q_t . k_t` gets any excess. `layer.excess` says why.

In reverse, the same kernel carries the gradient of S. With k in the place of q, q of k and do of v, it gives dv: the
factors of the reads and of the writes change places, and each token sees the later ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.plan import Costs
from cula_kernels.chunked.problem import CHUNK, Shape, Work, await_copies, copy_chunks, load_parameters
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.rule import Job
from cula_kernels.chunked.state import PerToken, Place, State, read_state, scaled, update_state
from cula_kernels.device.flow import pick
from cula_kernels.device.math import LOG2_E, Floats, mod, narrow, widen
from cula_kernels.device.tiles import Square, inner_products, multiply, position, transposed
from cula_kernels.layer.excess import TERM_CHANNELS
from cula_kernels.lightning.gate import log_decay


@dataclass(frozen=True)
class LightningChunkRule:
    """The call's rates are `g_gamma`, and its constant is the gate's slope."""

    shape: Shape
    takes_excess: bool = False
    reverses = True
    mixes_channels = False
    exact = None
    costs = Costs(summary=0.6, link=1.0, state=5, pair=0.56, prepares_little=True, prefers_warpgroups=True)

    def preparer(self, job: Job) -> "LightningPreparer":
        return LightningPreparer(self.shape, job, self.takes_excess and job.queries)

    def step(self, place: Place, stage: Stage, state: State) -> tuple[State, PerToken]:
        v = place.columns(stage.values)
        of_write, chunk_decay, of_read, _ = zip(*map(stage.factors, place.tokens), strict=True)
        (answers,), scores = read_state(state, [stage.queries]), stage.scores()
        earlier = scaled(answers, of_read)
        o = [multiply(narrow(values), scores, each) for values, each in zip(v, earlier, strict=True)]  # (1)
        writes = list(map(narrow, scaled(v, of_write)))
        return update_state(state, lambda _: chunk_decay, (writes, stage.updates)), o  # (2)

    def retrace(self, work: Work, place: Place, stage: Stage, transition: State) -> tuple[State, Square]:
        later = transition[0][0][0]
        of_write, chunk_decay, _, _ = zip(*map(stage.factors, place.tokens), strict=True)
        keys = widen(stage.updates.channels(place.first // 16), BFloat16)
        return (((later * chunk_decay[0],),),), scaled([keys], [later * x for x in of_write])[0]


class LightningPreparer:
    """Copies q and k into the stage, and works out the scores and the powers of the decay."""

    def __init__(self, shape: Shape, job: Job, takes_excess: bool) -> None:
        self.shape, self.job, problem = shape, job, job.work.problem
        self.log2_decay = _log2_decay(job.work, job.constant)
        self.vectors = [
            job.work.cursor(each, 0, grouped=True) for each in (problem.k, problem.q)[: 1 + job.queries]
        ]
        terms = shape.key_size // TERM_CHANNELS * takes_excess
        self.excess = [job.work.cursor(problem.beta, 4 * term) for term in range(terms)]

    def prefetch(self, chunk: Int32) -> None:
        """Nothing: the warps have little to do but wait, and together they wait for enough."""

    def load(self, chunk: Int32) -> Floats:
        """The terms of one token's excess. All else goes straight to the stage."""
        return tuple(
            each.load_number(chunk * CHUNK + mod(self.job.lane, 16), Float32) for each in self.excess
        )

    def prepare(self, chunk: Int32, loaded: Floats, stage: Stage, copy_values: Callable[[], None]) -> None:
        job, shape, tiles = self.job, self.shape, (stage.updates, stage.queries)[: len(self.vectors)]
        copy_chunks(self.vectors, chunk, tiles)
        copy_values()
        if job.queries or shape.dtype is not BFloat16:
            await_copies()

        count, token = cutlass.min(job.work.count - chunk * CHUNK, CHUNK), mod(job.lane, 16)
        forward = job.work.problem.reverse == 0
        to_end, from_start = self._power(count - 1 - token), job.scale * self._power(token + 1)
        factor = pick((job.lane < 16) == forward, to_end, from_start)
        stage.store_factors(pick(token < count, factor, 0), self._power(count))
        if job.queries:
            cute.arch.sync_warp()
            (products,) = inner_products([stage.queries], stage.updates, shape.dtype)
            if loaded:
                products = _plus_diagonal(products, reduce(add, loaded), job.lane)
            scores = []
            for element, pair in enumerate(products):
                row, column = position(job.lane, element)
                gap = pick(forward, row - column, column - row)
                scores.append(pick((gap >= 0) & (column < count), pair * (job.scale * self._power(gap)), 0))
            stage.store_scores(transposed(tuple(scores)))
        if shape.dtype is not BFloat16:
            cute.arch.sync_warp()
            for tile in tiles:
                tile.to_bf16(shape.dtype)

    def _power(self, exponent: Int32) -> Float32:
        return ops.ex2(self.log2_decay * Float32(exponent), ftz=True)


def _plus_diagonal(square: Square, own: Float32, lane: Int32) -> Square:
    """Lane t has what is added to entry t of the diagonal."""
    of_rows = [ops.shfl(own, position(lane, element)[0]) for element in (0, 2)]
    places = (position(lane, element) for element in range(len(square)))
    return tuple(pick(i == j, square[e] + of_rows[e // 2 % 2], square[e]) for e, (i, j) in enumerate(places))


def _log2_decay(work: Work, constant: Float32) -> Float32:
    """The base-2 logarithm of the head's decay a token. It is finite, so that the power 0 of the decay is 1."""
    rate = load_parameters(work.problem.rates, Int64(work.head), 1)[0]
    return ops.fmax(log_decay(work.head, constant, rate) * LOG2_E, Float32(-256), nan=True)


def example() -> tuple[object, ...]:
    """A target for `cula compare`: heads of 128 in bf16."""
    return PrefillKernel(LightningChunkRule(Shape(128, 128, BFloat16))).as_target()
