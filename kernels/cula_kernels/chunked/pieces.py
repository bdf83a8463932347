"""Summarises one run of tokens for another GPU: the same work as `summary`, left as plain matrices.

The run is cut into pieces of equal length, and each head of each piece gets a block. A piece takes the state before
it, as `[K, V]`, to `transition @ state + added`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.chunked.kernel import ChunkedFunction, launch_blocks, without_pool
from cula_kernels.chunked.problem import NO_PROBLEM, Integer, Problem, Work, unflatten
from cula_kernels.chunked.rule import Retracer
from cula_kernels.chunked.summary import summarise_work, summary_ring
from cula_kernels.device.flow import pick, when
from cula_kernels.device.jit import Bundle
from cula_kernels.device.math import mod
from cula_kernels.device.tiles import Square, position


class Pieces(NamedTuple):
    problem: Problem = NO_PROBLEM
    """One sequence that is not packed."""
    count: Integer = 0
    chunks: Integer = 0
    """Of each piece but the last."""
    added: Integer = 0
    """The address of fp32 `[count, HV, K, V]`."""
    transitions: Integer = 0
    """The address of fp32 `[count, HV, K, K]`, or of `[count, HV]` if the recurrence does not mix channels."""


class PieceKernel(ChunkedFunction):
    """With `reverse` it summarises how the state's gradient flows, from the last token to the first."""

    def __init__(self, retracer: Retracer, reverse: bool) -> None:
        super().__init__(retracer, Pieces())  # type: ignore[arg-type]
        self.reverse = reverse

    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None:
        pieces, ring = unflatten(Pieces(), integers), summary_ring(self.rule)
        blocks = Int32(pieces.count * pieces.problem.heads)
        launch_blocks(
            self.summarise(integers, scale, constant), stream, blocks, ring.threads, ring.layout.size
        )

    @cute.kernel
    def summarise(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        pieces, block = unflatten(Pieces(), integers), cute.arch.block_idx()[0]
        problem, chunks = (
            without_pool(pieces.problem)._replace(reverse=int(self.reverse)),
            Int32(pieces.chunks),
        )
        whole = Work.whole(problem, Int32(0), mod(block, problem.heads), Int32(0), Int32(problem.length))
        work = whole.part(block // Int32(problem.heads) * chunks, chunks)
        record = partial(_Matrices, self.rule, pieces, Int64(block))
        summarise_work(self.rule, work, record, scale, constant, queries=self.reverse)


@dataclass(frozen=True)
class _Matrices:
    """A warp's 16 rows of a piece's results."""

    rule: Retracer
    pieces: Pieces
    block: Int64
    warp: Int32
    lane: Int32

    def store_state(self, block: int, square: Square) -> None:
        self._store(self.pieces.added, self.rule.shape.value_size, block, square)

    def store_transition(self, transition: Sequence[Square], lasts: Boolean) -> None:
        squares = [tuple(pick(lasts, x, 0) for x in square) for square in transition]
        if not self.rule.mixes_channels:
            address = self.pieces.transitions + 4 * self.block
            when((self.warp == 0) & (self.lane == 0), lambda: ops.st_global(address, squares[0]))
            return
        for block, square in enumerate(squares):
            self._store(self.pieces.transitions, self.rule.shape.key_size, block, square)

    def _store(self, matrices: Int64, columns: int, block: int, square: Square) -> None:
        for element in range(0, 8, 2):
            i, j = position(self.lane, element)
            row = self.block * self.rule.shape.key_size + 16 * self.warp + i
            ops.st_global(matrices + 4 * (row * columns + 16 * block + j), square[element : element + 2])
