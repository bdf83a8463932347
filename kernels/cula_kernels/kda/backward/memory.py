"""What the backward kernels work on: the tensors of a launch, and the shared memory of a block of `gradients`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

from cutlass import BFloat16, Float32, Int32, Int64, Uint32, cute

from cula_core import ops
from cula_kernels.chunked.backward import BackwardProblem
from cula_kernels.chunked.problem import CHUNK, Cursor, Work
from cula_kernels.device.flow import pick, when
from cula_kernels.device.math import Floats, mod, narrow, widen
from cula_kernels.device.ptxas import seldom
from cula_kernels.device.shared import Array, Struct, dynamic_shared, shared_capacity
from cula_kernels.device.tiles import PanelTile, Square, Tile, by_column, position
from cula_kernels.kda.backward.pairs import PairProducts
from cula_kernels.kda.prefill import KdaChunkRule

STATE_CHUNKS: Final = 2
"""The chunks from one checkpoint of the state to the next."""


class ChunkInputs:
    """One chunk's tokens in shared memory."""

    @staticmethod
    def layout(rule: KdaChunkRule) -> Struct:
        tiles = {name: PanelTile.size(columns) for name, columns in _columns(rule).items()}
        return Struct(**tiles, factors=Array(CHUNK, 16))

    def __init__(self, rule: KdaChunkRule, fields: Any, lane: Int32) -> None:
        self.rule, self.fields, self.lane = rule, fields, lane
        self.q, self.k, self.g, self.do, self.r, self.x = (
            PanelTile(getattr(fields, name), columns, lane) for name, columns in _columns(rule).items()
        )

    def factors(self, token: Int32) -> Floats:
        """n; beta, or 1 if the sweeps have applied it to r and x; m; and beta. Past the last token they are zeros."""
        return tuple(ops.ld_shared(self.fields.factors[token], num=4, dtype=Float32))

    def column_factors(self) -> list[Square]:
        """Each of the four, for a square with a column a token."""
        return list(zip(*by_column(self.lane, self.factors), strict=True))

    def vectors(self, tile: Tile, block: Int32) -> Square:
        """16 channels of q, k or g, with a row a channel."""
        dtype = self.rule.g_dtype if tile is self.g else self.rule.shape.dtype
        if dtype is not Float32:
            return widen(tile.channels(block), dtype)
        places = (position(self.lane, e) for e in range(8))
        return tuple(
            ops.ld_shared(tile.at(token, 2 * (16 * block + channel)), dtype=Float32)[0]
            for channel, token in places
        )


def _columns(rule: KdaChunkRule) -> dict[str, int]:
    """The width of each tile, in 16-bit columns."""
    keys, values = rule.shape.key_size, rule.shape.value_size
    return {
        "q": keys,
        "k": keys,
        "g": keys * rule.g_dtype.width // 16,
        "do": values,
        "r": values,
        "x": values,
    }


class SpanMemory:
    """The shared memory of a block of `gradients`. It holds the inputs of `depth` chunks, and two exchanges."""

    def __init__(self, rule: KdaChunkRule, depth: int) -> None:
        self.rule, self.depth = rule, depth
        exchange = Struct(
            pairs=PairProducts.layout,
            diagonal=Array(CHUNK, 4),  # p_tt in fp32
            sums=Array(
                32, Array(-(-rule.shape.key_size // 64) * 4, 4)
            ),  # for each lane, one fp32 from each warp
        )
        self.layout = Struct(
            inputs=Array(depth, ChunkInputs.layout(rule)),
            exchanges=Array(2, exchange),
            starts=Array(4, 8),  # the addresses of the span's q, k, g and do
        )

    @classmethod
    def fitting(cls, rule: KdaChunkRule, arch: str | None = None) -> "SpanMemory":
        """The deepest that fits `arch`: by default, what is being compiled for."""
        return next(
            each
            for each in (cls(rule, STATE_CHUNKS + spare) for spare in (2, 1))
            if each.layout.size <= shared_capacity(arch)
        )

    @property
    def fields(self) -> Any:
        return self.layout.at(dynamic_shared(128))

    def inputs(self, chunk: Int32, lane: Int32) -> ChunkInputs:
        return ChunkInputs(self.rule, self.fields.inputs[mod(chunk, self.depth)], lane)

    def exchange(self, chunk: Int32) -> Any:
        """What the warps tell each other of one chunk."""
        return self.fields.exchanges[chunk & 1]


@dataclass(frozen=True)
class Copier:
    """A thread's part in moving whole tiles between global memory and `SpanMemory`, 16 bytes at a time."""

    memory: SpanMemory
    backward: BackwardProblem
    work: Work
    thread: Int32

    def start(self) -> None:
        """Put the addresses at which the strided tensors start in shared memory, for want of registers."""

        def write() -> None:
            for i, cursor in enumerate(self._strided()):
                ops.st_shared(
                    self.memory.fields.starts[i], (Int32(cursor.address), Int32(cursor.address >> 32))
                )

        when(self.thread == 0, write)
        cute.arch.sync_threads()

    def fetch(self, chunk: Int32) -> None:
        """Start the copies of a chunk, if the span has it. They make one group either way."""
        when(chunk >= 0, lambda: self._fetch(chunk))
        ops.cp_async_commit_group()

    def settle(self, chunk: Int32, pending: int) -> None:
        """Wait for this thread's copies of a chunk, after which `pending` others were fetched."""
        ops.cp_async_wait_group(pending)
        if (dtype := self.memory.rule.shape.dtype) is not BFloat16:
            do = self._inputs(chunk).do

            def convert(token: Int32, column: Int32) -> None:
                words = ops.ld_shared(address := do.at(token, column), num=4)
                ops.st_shared(address, narrow(widen(words, dtype)))

            when(chunk >= 0, lambda: self._each_piece(do, convert))

    def store_dv(self, chunk: Int32) -> None:
        """(3), for the tokens whose x is not dv already."""
        inputs, dtype = self._inputs(chunk), self.memory.rule.shape.dtype

        def piece(token: Int32, column: Int32) -> None:
            beta = inputs.factors(token)[1]

            def store() -> None:
                x = widen(ops.ld_shared(inputs.x.at(token, column), num=4), BFloat16)
                dv = self.work.dense(self.backward.dv, 2 * inputs.x.columns, 2 * column)
                dv.store(chunk * CHUNK + token, narrow([beta * each for each in x], dtype))

            if dtype is BFloat16:
                seldom(beta != 1, store)
            else:
                store()

        self._each_piece(inputs.x, piece)

    def _fetch(self, chunk: Int32) -> None:
        work, backward, inputs = self.work, self.backward, self._inputs(chunk)

        def copy(tile: Tile, cursor: Cursor, token: Int32, column: Int32) -> None:
            source = cursor.at(chunk * CHUNK + token) + Int64(Uint32(2 * column))
            ops.cp_async(tile.at(token, column), source, size=16, cop="cg")

        words = [word for i in (0, 2) for word in ops.ld_shared(self.memory.fields.starts[i], num=4)]
        starts = [
            Int64(Uint32(high)) << 32 | Int64(Uint32(low))
            for low, high in zip(words[::2], words[1::2], strict=True)
        ]
        cursors = [replace(each, address=start) for each, start in zip(self._strided(), starts, strict=True)]
        cursors += [work.dense(each, 2 * inputs.r.columns, 0) for each in (backward.problem.o, backward.dv)]
        for tile, cursor in zip(
            (inputs.q, inputs.k, inputs.g, inputs.do, inputs.r, inputs.x), cursors, strict=True
        ):
            self._each_piece(tile, partial(copy, tile, cursor))

        def copy_factors() -> None:
            token = chunk * CHUNK + self.thread
            source, wanted = work.dense(backward.factors, 16, 0).at(token), token < work.count
            address = inputs.fields.factors[self.thread]
            ops.cp_async(address, source, size=16, cop="cg", src_size=pick(wanted, Int32(16), 0))

        when(self.thread < CHUNK, copy_factors)

    def _strided(self) -> list[Cursor]:
        problem = self.backward.problem
        grouped = [self.work.cursor(each, 0, grouped=True) for each in (problem.q, problem.k)]
        return [*grouped, *(self.work.cursor(each, 0) for each in (problem.g, self.backward.do))]

    def _each_piece(self, tile: Tile, action: Callable[[Int32, Int32], None]) -> None:
        """Call `action(token, column)` for this thread's pieces of a tile."""
        lanes = tile.columns // 8
        token, column = self.thread // lanes, mod(self.thread, lanes) * 8
        rows = 2 * self.memory.rule.shape.key_size // lanes
        for first in range(0, CHUNK, rows):
            when(first + rows <= CHUNK or token < CHUNK - first, partial(action, first + token, column))

    def _inputs(self, chunk: Int32) -> ChunkInputs:
        return self.memory.inputs(chunk, mod(self.thread, 32))
