"""The part of verifying that needs no state. A group of K / 4 lanes takes one token, a run of channels each."""

from functools import partial

from cutlass import Float32, Int32

from cula_core import ops
from cula_kernels.flow import pick, when
from cula_kernels.recurrent.rule import Step, times
from cula_kernels.recurrent.tile import Tile
from cula_kernels.speculative.board import Board, read_run, write_run


def publish(board: Board, tile: Tile, t: Int32, step: Step) -> None:
    write_run(board.key(t), tile.lane, step.k)
    write_run(board.decay(t), tile.lane, step.decay)
    if step.beta:
        when(tile.lane == 0, lambda: ops.st_shared(board.beta(t), step.beta))


def relate(board: Board, tile: Tile, t: Int32, step: Step, capacity: int) -> None:
    """Carry token t's key and query back to the start, past each earlier token, and publish them as probes.

    They only ever shrink on the way, so any gate is safe. The pairs with later tokens are never used.
    """
    k, q = step.k, step.q
    for j in reversed(range(capacity)):
        key = read_run(board.key(j), tile.lane)
        pair = (tile.dot(k, key) if step.beta else Float32(0), tile.dot(q, key))
        when(tile.lane == 0, partial(ops.st_shared, board.pair(t, j), pair))
        decay = tuple(pick(j <= t, x, 1.0) for x in read_run(board.decay(j), tile.lane))
        k, q = times(k, decay), times(q, decay)
    write_run(board.probe(2 * t), tile.lane, k)
    write_run(board.probe(2 * t + 1), tile.lane, q)
