"""The shared memory of a block of `gradients`, and the copies that fill it."""

from functools import reduce
from operator import add
from typing import Any, Final

import cutlass
from cutlass import Float32, Int32, cute

from cula_core import ops
from cula_kernels.chunked.backward import BackwardProblem
from cula_kernels.chunked.problem import CHUNK, Shape, Work
from cula_kernels.device.flow import branch, pick, when
from cula_kernels.device.math import Floats, mod
from cula_kernels.device.shared import Array, Struct, dynamic_shared, shared_capacity
from cula_kernels.device.tiles import PanelTile, Tile

SPAN_CHUNKS: Final = 4
SPAN: Final = SPAN_CHUNKS * CHUNK
WARPS: Final = 8
SCRIBE: Final = WARPS - 1
"""The warp that looks after the tokens' numbers."""
SQUARES: Final = [(late, early) for late in range(SPAN_CHUNKS) for early in range(late + 1)]
"""The squares of pairs on or below the diagonal, by the chunks of t and of j."""


class SpanInputs:
    """One value head of one span. Each of q, k, do, dv and r gives a chunk's `Tile`."""

    @staticmethod
    def layout(shape: Shape) -> Struct:
        keys, values = (
            Array(SPAN_CHUNKS, PanelTile.size(each)) for each in (shape.key_size, shape.value_size)
        )
        return Struct(q=keys, k=keys, do=values, dv=values, r=values, factors=Array(SPAN, 16))

    def __init__(self, shape: Shape, fields: Any, lane: Int32) -> None:
        self.shape, self.fields, self.lane = shape, fields, lane
        self.q, self.k = (self._tiles(each, shape.key_size) for each in (fields.q, fields.k))
        self.do, self.dv, self.r = (
            self._tiles(each, shape.value_size) for each in (fields.do, fields.dv, fields.r)
        )
        self.p, self.c = (self._tiles(each, SPAN) for each in (fields.do, fields.dv))
        """16 rows of the pairs (1). They take the place of do and dv after a span's last head."""

    def factors(self, token: Int32) -> Floats:
        """Those that `GdnPreparer` leaves, or zeros past the last token. The scribe makes the logs a running sum."""
        return tuple(ops.ld_shared(self.fields.factors[token], num=4, dtype=Float32))

    def fetch(self, backward: BackwardProblem, work: Work, warp: Int32) -> None:
        """Start this warp's copies, as one group. Chunks past the end repeat the last."""
        problem, own = backward.problem, mod(warp, SPAN_CHUNKS)

        def copy(tokens: Any, tile: Tile, *, grouped: bool = False) -> None:
            work.cursor(tokens, 0, grouped=grouped).copy_chunk(
                cutlass.min(own, work.chunks - 1), tile, tile.columns
            )

        def vectors() -> None:
            copy(problem.q, self.q(own), grouped=True)
            copy(problem.k, self.k(own), grouped=True)

        def values() -> None:
            copy(problem.o, self.r(own))
            copy(backward.dv, self.dv(own))

        def factors() -> None:
            for token in (2 * self.lane, 2 * self.lane + 1):
                source, size = (
                    work.cursor(backward.factors, 0).at(token),
                    pick(token < work.count, Int32(16), 0),
                )
                ops.cp_async(self.fields.factors[token], source, size=16, cop="cg", src_size=size)

        branch(warp < SPAN_CHUNKS, vectors, values)
        when(warp < SPAN_CHUNKS, lambda: copy(backward.do, self.do(own)))
        when(warp == SCRIBE, factors)
        ops.cp_async_commit_group()

    def settle(self, warp: Int32, pending: int) -> None:
        """Wait for this warp's copies, after which it started `pending` other groups."""
        own, dtype = mod(warp, SPAN_CHUNKS), self.shape.dtype
        ops.cp_async_wait_group(pending)
        cute.arch.sync_warp()
        branch(
            warp < SPAN_CHUNKS,
            lambda: [each(own).to_bf16(dtype) for each in (self.q, self.k, self.do)],
            lambda: self.dv(own).to_bf16(dtype),
        )

    def _tiles(self, addresses: Any, columns: int) -> Any:
        return lambda chunk: PanelTile(addresses[chunk], columns, self.lane)


class SpanBuffers:
    """Room for `depth` of the `SpanInputs`, and for what the warps tell each other."""

    def __init__(self, shape: Shape, depth: int) -> None:
        self.shape, self.depth = shape, depth
        self.layout = Struct(
            inputs=Array(depth, SpanInputs.layout(shape)),
            ends=Array(SPAN, 16),  # the factors of the three vectors (2), and beta
            sums=Array(
                SPAN,
                Struct(
                    channels=Array(2, Array(WARPS, 4)),  # two sums over each warp's channels
                    columns=Array(2, Array(SPAN_CHUNKS, 4)),  # of y, with its diagonal and without
                    rows=Array(SPAN_CHUNKS, 4),  # of beta y, without it
                ),
            ),
            pairs=Array(
                len(SQUARES) - WARPS, Array(4, Array(32, 16))
            ),  # sums for which there are no registers
            diagonal=Array(SPAN, 4),  # dv_t . r_t
            passing=Array(WARPS, 4),  # S . dS
        )

    @classmethod
    def fitting(cls, shape: Shape, arch: str | None = None) -> "SpanBuffers":
        """The deepest that fits `arch`: by default, what is being compiled for."""
        return next(
            each for each in (cls(shape, 2), cls(shape, 1)) if each.layout.size <= shared_capacity(arch)
        )

    @property
    def fields(self) -> Any:
        return self.layout.at(dynamic_shared(128))

    def inputs(self, turn: Int32, lane: Int32) -> SpanInputs:
        return SpanInputs(self.shape, self.fields.inputs[mod(turn, self.depth)], lane)

    def ends(self, chunk: int, token: Int32) -> Floats:
        return tuple(ops.ld_shared(self.fields.ends[CHUNK * chunk + token], num=4, dtype=Float32))

    def sum_strips(self, address: Int32) -> Float32:
        """The sum of an array that has a number for each warp's 16 channels."""
        strips = self.shape.key_size // 16
        values = [
            x for i in range(0, strips, 4) for x in ops.ld_shared(address + 4 * i, num=4, dtype=Float32)
        ]
        return reduce(add, values[:strips])
