"""The part of a KDA chunk that does not depend on the state: gate, norms, pairs of tokens and the inverse."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

from cutlass import Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_core.plugin import raw
from cula_kernels.chunked.lanes import share, sum_over_lanes
from cula_kernels.chunked.problem import CHUNK, Shape, Tokens
from cula_kernels.chunked.recurrence import Job
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.squares import Square, Tile, inner_products, position, transposed, zeros
from cula_kernels.chunked.work import narrow, parameters, widen
from cula_kernels.flow import pick, rarely
from cula_kernels.indexing import mod
from cula_kernels.kda.prefill_pairs import Channels, can_fold, halved, times, to_end
from cula_kernels.kda.rule import GateKind
from cula_kernels.recurrent.functions import exp, sigmoid, softplus

_LOG2_E = math.log2(math.e)
_SYSTEM_PITCH = 80


class Preparer:
    """One warp's work on a chunk. Lane `t` also looks after token t's key, and lane `16 + t` after its query."""

    def __init__(
        self, shape: Shape, gate: GateKind, g_dtype: type[Numeric], beta_dtype: type[Numeric], job: Job
    ) -> None:
        self.shape, self.gate, self.g_dtype, self.beta_dtype, self.job = shape, gate, g_dtype, beta_dtype, job
        work, problem, channels = job.work, job.work.problem, shape.key_size // 32
        self.sources = [(problem.g, g_dtype, False), (problem.k, shape.dtype, True)]
        self.sources += [(problem.q, shape.dtype, True)] if job.outputs else []
        self.rate = exp(parameters(problem.rates, Int64(work.head), 1)[0])
        self.bias = parameters(
            problem.dt_bias, Int64(work.head) * shape.key_size + channels * job.lane, channels
        )

    def load(self, chunk: Int32) -> Any:
        job, loaded = self.job, []
        for tokens, dtype, grouped in self.sources:
            size = self.shape.key_size * dtype.width // 8
            loaded.append(
                job.work.stream(tokens, size // 32 * job.lane, grouped=grouped).load_chunk(chunk, size // 128)
            )
        address = job.work.stream(job.work.problem.beta, 0).at(chunk * CHUNK + mod(job.lane, 16))
        beta = raw.cute_pointer(address, "global", self.beta_dtype, self.beta_dtype.width // 8)
        return cute.make_tensor(beta, cute.make_layout(1))[0], *loaded

    def prepare(self, chunk: Int32, inputs: Any, stage: Stage, load_next: Callable[[], Any]) -> Any:
        job, lane = self.job, self.job.lane
        beta, g, *vectors = inputs
        count, lefts = job.work.count - chunk * CHUNK, [stage.keys, stage.queries][: len(vectors)]
        decay, total, squares = self._decay_from_start(g, vectors, lefts, count)
        stage.store_decay([ops.ex2(each, ftz=True) for each in total])
        growth = tuple(ops.ex2(-each, ftz=True) for each in total)
        for token, factor in to_end(decay, range(CHUNK)):
            stage.updates.store_row(token, key := times(widen(vectors[0][token], self.shape.dtype), factor))
            job.scratch.store_row(token, times(key, growth))
        squared = sum_over_lanes(squares, lane)
        strength = self._store_factors(
            chunk, stage, *self._beta_and_norm(beta, squared, mod(lane, 16) < count)
        )
        cute.arch.sync_warp()
        pairs = tuple(inner_products(lefts, job.scratch))
        cute.arch.sync_warp()
        pairs = rarely(~can_fold(total, squared), partial(self._halved, chunk, stage), tuple(decay), pairs)
        following = load_next()
        if job.outputs:
            causal = [row >= column for row, column in (position(lane, e) for e in range(8))]
            stage.store_scores(transposed(tuple(map(pick, causal, pairs[1], zeros()))))
        self._store_mixer(stage, pairs[0], strength)
        return following

    def _decay_from_start(
        self, g: Any, vectors: list[Any], tiles: list[Tile], count: Int32
    ) -> tuple[list[Channels], Channels, list[Float32]]:
        """Write each of `vectors`, decayed from the chunk's start, to its tile.

        Returns each token's decay, the logarithm of the whole chunk's, and the squared norms half summed.
        """
        decay, total, factor = [], (Float32(0),) * len(self.bias), None
        squares = []
        for token in range(CHUNK):
            logs = self._log_decay(widen(g[token], self.g_dtype), token < count)
            decay.append(tuple(ops.ex2(x, ftz=True) for x in logs))
            total, factor = tuple(map(add, total, logs)), times(decay[token], factor)
            widened = [widen(words[token], self.shape.dtype) for words in vectors]
            for tile, vector in zip(tiles, widened, strict=True):
                tile.store_row(token, times(vector, factor))
            own = [reduce(add, (x * x for x in vector)) for vector in widened]
            squares.append(share(own[0], own[-1], self.job.lane, 16))
        return decay, total, squares

    def _halved(self, chunk: Int32, stage: Stage, zero: Int32, decay: Any) -> tuple[Square, ...]:
        job, words = self.job, self.shape.key_size // 64
        lane, first = job.lane + zero, chunk * CHUNK + zero

        def load(tokens: Tokens, token: int) -> Channels:
            stream = job.work.stream(tokens, 4 * words * lane, grouped=True)
            return widen(stream.load(first + token, words), self.shape.dtype)

        loads = [partial(load, tokens) for tokens, _, _ in self.sources[1:]]
        tiles = [replace(tile, lane=lane) for tile in (job.scratch, stage.values)]
        return halved(loads, list(decay), tiles)

    def _log_decay(self, g: Channels, is_token: Any) -> Channels:
        """In base 2. Past the end of the segment nothing decays."""
        if self.gate == "ready":
            logs = [x * _LOG2_E for x in g]
        elif self.gate == "softplus":
            logs = [-_LOG2_E * self.rate * softplus(x + bias) for x, bias in zip(g, self.bias, strict=True)]
        else:
            slope, floor = -_LOG2_E * self.rate, _LOG2_E * self.job.gate
            powers = [
                ops.ex2(x * slope + bias * slope, ftz=True) for x, bias in zip(g, self.bias, strict=True)
            ]
            return tuple(pick(is_token, floor, 0) * ops.rcp(1.0 + power, ftz=True) for power in powers)
        return tuple(pick(is_token, x, 0) for x in logs)

    def _beta_and_norm(self, beta: Any, squared: Float32, is_token: Any) -> tuple[Float32, Float32]:
        """Beta in lane t and the scale in lane 16 + t, or 0 past the end; and what normalises the lane's vector."""
        job, problem = self.job, self.job.work.problem
        beta = beta.to(Float32)
        beta = pick(problem.beta_ceiling != 0, Float32(problem.beta_ceiling) * sigmoid(beta), beta)
        norm = pick(problem.l2norm != 0, ops.rsqrt(squared + 1e-6, ftz=True), 1)
        return pick(is_token, pick(job.lane < 16, beta, job.scale), 0), norm

    def _store_factors(self, chunk: Int32, stage: Stage, beta: Float32, norm: Float32) -> Float32:
        """Write what multiplies each token's value, recalled value and output. Returns the second, in lane t."""
        stage.store_factors(beta * norm, strength := beta * norm * norm)
        return strength

    def _weights(self, strength: Float32, row: Int32, column: Int32) -> tuple[Float32, Float32]:
        """What multiplies an entry of A in the system, and the entry to its right."""
        return (ops.shfl(strength, row),) * 2

    def _store_mixer(self, stage: Stage, products: Square, strength: Float32) -> None:
        """Invert `I + Diag(strength) A` by substitution in fp32, which repeated keys cannot upset.

        Lane j solves for column j, and writes it less the identity as row j of the mixer.
        """
        lane, system = self.job.lane, self.job.scratch.address
        for element in range(0, 8, 2):
            row, column = position(lane, element)
            entries = zip(self._weights(strength, row, column), products[element : element + 2], strict=True)
            ops.st_shared(
                system + row * _SYSTEM_PITCH + 4 * column,
                [-weight * x for weight, x in entries],
            )
        cute.arch.sync_warp()
        solution: list[Float32] = []
        below: list[Float32] = []
        for row in range(CHUNK):
            known = [
                x
                for i in range(0, row, 4)
                for x in ops.ld_shared(system + row * _SYSTEM_PITCH + 4 * i, num=4, dtype=Float32)
            ]
            below.append(
                reduce(add, (entry * x for entry, x in zip(known, solution, strict=False)))
                if row
                else Float32(0)
            )
            solution.append(pick(mod(lane, 16) == row, Float32(1), below[-1]))
        half = narrow([pick(lane < 16, below[i], below[8 + i]) for i in range(8)])
        ops.st_shared(stage.mixer.at(mod(lane, 16), lane // 16 * 8), half)
        cute.arch.sync_warp()
