"""The products of a chunk's pairs of tokens over the values, which every warp of `gradients` needs."""

from cutlass import Float32, Int32

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK
from cula_kernels.chunked.squares import Tile, half_products, on_diagonal
from cula_kernels.chunked.work import narrow, remainder
from cula_kernels.flow import pick, when
from cula_kernels.indexing import mod
from cula_kernels.kda.backward.outputs import Outputs


def share_products(outputs: Outputs, chunk: Int32) -> None:
    """Warps 0 and 1 multiply do by eight tokens of r each. Warps 2 and 3 multiply x, which gives dbeta too."""
    lane, of_do, first = outputs.lane, outputs.warp < 2, 8 * (outputs.warp & 1)
    stage, exchange = outputs.memory.stage(chunk, lane), outputs.memory.exchange(chunk, lane)

    def multiply() -> None:
        left = Tile(pick(of_do, stage.do.address, stage.x.address), stage.x.columns, lane)
        products = half_products(left, stage.r, first)
        target = Tile(pick(of_do, *(each.address for each in exchange.products)), 32, lane)
        ops.stmatrix(
            target.at(mod(lane, 16), first + lane // 16 * 16), narrow(products + remainder(products))
        )

        token, is_holder = first + lane // 4, mod(lane, 4) == lane // 8
        product = pick(first == 0, *on_diagonal(products + products, lane))
        when(is_holder & of_do, lambda: ops.st_shared(exchange.diagonal + 4 * token, product))
        ceiling, beta = Float32(outputs.work.problem.beta_ceiling), stage.factors(token)[1]
        dbeta = product * pick(ceiling != 0, beta - beta * beta * ops.rcp(ceiling, ftz=True), 1)
        stream = outputs.work.dense(outputs.backward.dbeta, 4, 0)
        when(is_holder & ~of_do, lambda: stream.store(chunk * CHUNK + token, (dbeta,)))

    when(outputs.warp < 4, multiply)
