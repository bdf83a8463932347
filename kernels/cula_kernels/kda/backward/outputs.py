"""The steps of `gradients` that reach beyond a warp: what it tells the others, and what it writes to memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

from cutlass import Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.lanes import sum_over_lanes
from cula_kernels.chunked.problem import CHUNK, Tokens
from cula_kernels.chunked.squares import (
    Square,
    Tile,
    by_column,
    column,
    half_products,
    on_diagonal,
    position,
    times,
)
from cula_kernels.chunked.work import Work, narrow
from cula_kernels.flow import pick, when
from cula_kernels.indexing import mod
from cula_kernels.kda.backward.pairs import Flows
from cula_kernels.kda.backward.problem import Backward
from cula_kernels.kda.backward.stages import Exchange, Memory


@dataclass(frozen=True)
class Outputs:
    memory: Memory
    backward: Backward
    work: Work
    warp: Int32
    lane: Int32

    @property
    def channel(self) -> Int32:
        """The first of the lane's two."""
        return 16 * self.warp + self.lane // 4

    def store(self, tokens: Tokens, chunk: Int32, square: Square, dtype: type[Numeric]) -> None:
        lane, work, size = self.lane, self.work, self.memory.kda.shape.key_size * dtype.width // 8
        if dtype is Float32:
            for e, value in enumerate(square):
                stream = work.dense(tokens, size, 4 * self.channel + 32 * (e // 2 % 2))
                stream.store(chunk * CHUNK + position(lane, e)[1], (value,))
            return
        # Transposed, a lane has two channels of each 8. It trades with its neighbour to have four in a row.
        words, odd = [ops.movmatrix(word) for word in narrow(square, dtype)], (lane & 1) != 0
        stream = work.dense(tokens, size, 32 * self.warp + (lane & 1) * 16 + (lane & 2) * 4)
        for first, (low, high) in ((0, words[:2]), (8, words[2:])):
            traded = ops.shfl(pick(odd, low, high), 1, mode="bfly")
            stream.store(chunk * CHUNK + first + lane // 4, (pick(odd, traded, low), pick(odd, high, traded)))

    def begin_vectors(self, chunk: Int32, flows: Flows) -> Callable[[], None]:
        """Begin on dq and dk. The function that is returned writes them, once the warps have met."""
        stage, exchange = self.memory.stage(chunk, self.lane), self.memory.exchange(chunk, self.lane)
        k_norm, beta, q_norm, scale = stage.column_factors()
        q, k = (
            times(stage.vectors(stage.q, self.warp), q_norm),
            times(stage.vectors(stage.k, self.warp), k_norm),
        )
        own = by_column(
            self.lane, lambda token: ops.ld_shared(exchange.diagonal + 4 * token, dtype=Float32)[0]
        )
        dq = tuple(scale[e] * (flows.query[e] + own[e] * beta[e] * k[e]) for e in range(8))
        dk = tuple(beta[e] * (flows.write[e] - flows.recall[e] + own[e] * scale[e] * q[e]) for e in range(8))
        self._share_sums(exchange, times(q, dq), times(k, dk))

        def finish() -> None:
            both = (self.backward.dq, q, q_norm, dq), (self.backward.dk, k, k_norm, dk)
            for (tokens, unit, norm, gradient), along in zip(both, self._sums(exchange), strict=True):
                projected = tuple(norm[e] * (gradient[e] - along[e] * unit[e]) for e in range(8))
                self.store(tokens, chunk, projected, self.memory.kda.shape.dtype)

        return finish

    def multiply_tokens(self, chunk: Int32) -> None:
        """Warps 0 and 1 multiply do by eight tokens of r each. Warps 2 and 3 multiply x, which gives dbeta too."""
        lane, of_do, half = self.lane, self.warp < 2, self.warp & 1
        stage, exchange = self.memory.stage(chunk, lane), self.memory.exchange(chunk, lane)

        def multiply() -> None:
            left = Tile(pick(of_do, stage.do.address, stage.x.address), stage.x.columns, lane)
            columns = half_products(left, stage.r, 8 * half)
            exchange.products.store(self.warp >> 1, half, columns)
            token, is_holder = 8 * half + lane // 4, mod(lane, 4) == lane // 8
            product = pick(half == 0, *on_diagonal(columns + columns, lane))
            when(is_holder & of_do, lambda: ops.st_shared(exchange.diagonal + 4 * token, product))
            ceiling, beta = Float32(self.work.problem.beta_ceiling), stage.factors(token)[1]
            dbeta = product * pick(ceiling != 0, beta - beta * beta * ops.rcp(ceiling, ftz=True), 1)
            stream = self.work.dense(self.backward.dbeta, 4, 0)
            when(is_holder & ~of_do, lambda: stream.store(chunk * CHUNK + token, (dbeta,)))

        when(self.warp < 4, multiply)

    def store_gate_sums(self, sums: Square) -> None:
        """`sums` are the lane's share of the gradients of `dt_bias`, and then of `A_log`, for its two channels."""
        size, which = self.memory.kda.shape.key_size, mod(self.lane, 4)
        address = self.backward.gate_sums + Int64(cute.arch.block_idx()[0]) * (8 * size)
        place = which // 2 * size + self.channel + 8 * mod(which, 2)
        ops.st_global(address + 4 * place, sum_over_lanes(list(sums), self.lane))

    def _share_sums(self, exchange: Exchange, *squares: Square) -> None:
        """Sum two squares over this warp's channels. Lanes `4 i` to `4 i + 3` get the `i`th of their eight columns."""
        columns = [square[e] + square[e + 2] for square in squares for e in (0, 1, 4, 5)]
        address = exchange.sums + 4 * (self.lane * (self.memory.kda.shape.key_size // 16) + self.warp)
        ops.st_shared(address, sum_over_lanes(columns, self.lane, 4))

    def _sums(self, exchange: Exchange) -> list[Square]:
        """The same over all channels, or zeros without the l2norm."""
        warps = self.memory.kda.shape.key_size // 16
        addresses = [exchange.sums + 4 * (self.lane * warps + i) for i in range(0, warps, 4)]
        total = reduce(add, (x for each in addresses for x in ops.ld_shared(each, num=4, dtype=Float32)))
        total = pick(self.work.problem.l2norm != 0, total, 0)
        columns = [ops.shfl(total, 4 * i + mod(self.lane, 4)) for i in range(8)]
        return [tuple(columns[first + column(e)] for e in range(8)) for first in (0, 4)]
