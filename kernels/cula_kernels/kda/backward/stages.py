"""The shared memory of a block of `gradients`, and the copies that fill it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from cutlass import BFloat16, Float32, Int32, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK
from cula_kernels.chunked.squares import Square, Tile, position
from cula_kernels.chunked.work import Work, narrow, widen
from cula_kernels.flow import pick, when
from cula_kernels.indexing import mod
from cula_kernels.kda.backward.problem import Backward
from cula_kernels.kda.prefill import Kda


class Stage:
    """One chunk's inputs."""

    def __init__(self, kda: Kda, address: Any, lane: Any) -> None:
        keys, values, tiles = kda.shape.key_size, kda.shape.value_size, []
        for columns in (keys, keys, keys * kda.g_dtype.width // 16, values, values, values):
            tiles.append(Tile(address, columns, lane))
            address = address + Tile.size(columns)
        self.q, self.k, self.g, self.do, self.r, self.x = tiles
        self.kda, self.lane, self.factors_address, self.end = kda, lane, address, address + 16 * CHUNK

    def factors(self, token: Int32) -> tuple[Float32, ...]:
        """Those of `Backward.factors`, or zeros past the last token."""
        return tuple(ops.ld_shared(self.factors_address + 16 * token, num=4, dtype=Float32))

    def vectors(self, tile: Tile, block: Int32) -> Square:
        """16 channels of q, k or g, with a row a channel."""
        dtype = self.kda.g_dtype if tile is self.g else self.kda.shape.dtype
        if dtype is not Float32:
            return widen(tile.channels(block), dtype)
        places = (position(self.lane, e) for e in range(8))
        return tuple(
            ops.ld_shared(tile.at(token, 2 * (16 * block + channel)), dtype=Float32)[0]
            for channel, token in places
        )


class Exchange:
    """What the warps tell each other of one chunk."""

    def __init__(self, kda: Kda, address: Any, lane: Any) -> None:
        self.products = Tile(address, 16, lane), Tile(address + Tile.size(16), 16, lane)
        self.diagonal = address + 2 * Tile.size(16)
        """Each token's `do . r`, in fp32."""
        self.sums = self.diagonal + 4 * CHUNK
        """For each lane, one fp32 from each warp."""
        self.end = self.sums + 8 * kda.shape.key_size


@dataclass(frozen=True)
class Memory:
    """Chunk c has stage `c % stages`, and exchange `c % 2`."""

    kda: Kda
    stages: int

    @classmethod
    def fitting(cls, kda: Kda, capacity: int) -> "Memory":
        return next(each for each in (cls(kda, 4), cls(kda, 3)) if each.size <= capacity)

    @property
    def size(self) -> int:
        return self._scratch + Tile.size(self.kda.shape.key_size)

    def stage(self, chunk: Int32, lane: Int32) -> Stage:
        return Stage(self.kda, _base() + mod(chunk, self.stages) * self._stage, lane)

    def exchange(self, chunk: Int32, lane: Int32) -> Exchange:
        return Exchange(self.kda, _base() + self.stages * self._stage + (chunk & 1) * self._exchange, lane)

    def scratch(self, lane: Int32) -> Tile:
        """A tile of which each warp has its own 16 columns to itself."""
        return Tile(_base() + self._scratch, self.kda.shape.key_size, lane)

    @property
    def _stage(self) -> int:
        return int(Stage(self.kda, 0, None).end)

    @property
    def _exchange(self) -> int:
        return int(Exchange(self.kda, 0, None).end)

    @property
    def _scratch(self) -> int:
        return self.stages * self._stage + 2 * self._exchange


@dataclass(frozen=True)
class Copier:
    """A thread's part in moving whole tiles, 16 bytes at a time."""

    memory: Memory
    backward: Backward
    work: Work
    thread: Int32

    def fetch(self, chunk: Int32) -> None:
        """Start the copies of a chunk, if the span has it. They make one group either way."""
        when(chunk >= 0, lambda: self._fetch(chunk))
        ops.cp_async_commit_group()

    def settle(self, chunk: Int32, pending: int) -> None:
        """Wait for this thread's copies of a chunk, after which `pending` others were fetched."""
        ops.cp_async_wait_group(pending)
        if (dtype := self.memory.kda.shape.dtype) is not BFloat16:
            do = self._stage(chunk).do

            def convert(token: Int32, column: Int32) -> None:
                words = ops.ld_shared(address := do.at(token, column), num=4)
                ops.st_shared(address, narrow(widen(words, dtype)))

            when(chunk >= 0, lambda: self._each_piece(do, convert))

    def store_dv(self, chunk: Int32) -> None:
        stage = self._stage(chunk)

        def store(token: Int32, column: Int32) -> None:
            x, beta = (
                widen(ops.ld_shared(stage.x.at(token, column), num=4), BFloat16),
                stage.factors(token)[1],
            )
            words = narrow([beta * each for each in x], self.memory.kda.shape.dtype)
            self.work.stream(self.backward.dv, 2 * column).store(chunk * CHUNK + token, words)

        self._each_piece(stage.x, store)

    def _fetch(self, chunk: Int32) -> None:
        backward, problem, stage = self.backward, self.backward.problem, self._stage(chunk)

        def copy(tile: Tile, tokens: Any, token: Int32, column: Int32) -> None:
            stream = self.work.stream(tokens, 2 * column, grouped=tile is stage.q or tile is stage.k)
            ops.cp_async(tile.at(token, column), stream.at(chunk * CHUNK + token), size=16, cop="cg")

        tiles = stage.q, stage.k, stage.g, stage.do, stage.r, stage.x
        sources = problem.q, problem.k, problem.g, backward.do, problem.o, backward.dv
        for tile, tokens in zip(tiles, sources, strict=True):
            self._each_piece(tile, partial(copy, tile, tokens))

        def copy_factors() -> None:
            token = chunk * CHUNK + self.thread
            source, wanted = self.work.stream(backward.factors, 0).at(token), token < self.work.count
            address = stage.factors_address + 16 * self.thread
            ops.cp_async(address, source, size=16, cop="cg", src_size=pick(wanted, Int32(16), 0))

        when(self.thread < CHUNK, copy_factors)

    def _each_piece(self, tile: Tile, action: Callable[[Int32, Int32], None]) -> None:
        """Call `action(token, column)` for this thread's pieces of a tile."""
        lanes = tile.columns // 8
        token, column = self.thread // lanes, mod(self.thread, lanes) * 8
        if (rows := 2 * self.memory.kda.shape.key_size // lanes) > CHUNK:
            when(token < CHUNK, lambda: action(token, column))
        else:
            for first in range(0, CHUNK, rows):
                action(first + token, column)

    def _stage(self, chunk: Int32) -> Stage:
        return self.memory.stage(chunk, mod(self.thread, 32))


def _base() -> Int32:
    return cute.arch.get_dyn_smem(Int32, alignment=16).toint()
