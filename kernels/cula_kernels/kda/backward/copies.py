"""The copies between global memory and the stages of a block of `gradients`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from cutlass import BFloat16, Int32, Int64, Uint32, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK
from cula_kernels.chunked.squares import Tile
from cula_kernels.chunked.work import Stream, Work, narrow, widen
from cula_kernels.flow import pick, when
from cula_kernels.indexing import mod
from cula_kernels.kda.backward.problem import Backward
from cula_kernels.kda.backward.stages import Memory, Stage


@dataclass(frozen=True)
class Copier:
    """A thread's part in moving whole tiles, 16 bytes at a time."""

    memory: Memory
    backward: Backward
    work: Work
    thread: Int32

    def start(self) -> None:
        """Put the addresses at which the strided tensors start in shared memory, for want of registers."""

        def write() -> None:
            for i, stream in enumerate(self._strided()):
                ops.st_shared(self.memory.table + 8 * i, (Int32(stream.address), Int32(stream.address >> 32)))

        when(self.thread == 0, write)
        cute.arch.sync_threads()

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
            self.work.dense(self.backward.dv, 2 * stage.x.columns, 2 * column).store(
                chunk * CHUNK + token, words
            )

        self._each_piece(stage.x, store)

    def _fetch(self, chunk: Int32) -> None:
        work, backward, stage = self.work, self.backward, self._stage(chunk)

        def copy(tile: Tile, stream: Stream, token: Int32, column: Int32) -> None:
            source = stream.at(chunk * CHUNK + token) + Int64(Uint32(2 * column))
            ops.cp_async(tile.at(token, column), source, size=16, cop="cg")

        words = [word for i in (0, 16) for word in ops.ld_shared(self.memory.table + i, num=4)]
        starts = [
            Int64(Uint32(high)) << 32 | Int64(Uint32(low))
            for low, high in zip(words[::2], words[1::2], strict=True)
        ]
        streams = [replace(each, address=start) for each, start in zip(self._strided(), starts, strict=True)]
        streams += [work.dense(each, 2 * stage.r.columns, 0) for each in (backward.problem.o, backward.dv)]
        for tile, stream in zip(
            (stage.q, stage.k, stage.g, stage.do, stage.r, stage.x), streams, strict=True
        ):
            self._each_piece(tile, partial(copy, tile, stream))

        def copy_factors() -> None:
            token = chunk * CHUNK + self.thread
            source, wanted = work.dense(backward.factors, 16, 0).at(token), token < work.count
            address = stage.factors_address + 16 * self.thread
            ops.cp_async(address, source, size=16, cop="cg", src_size=pick(wanted, Int32(16), 0))

        when(self.thread < CHUNK, copy_factors)

    def _strided(self) -> list[Stream]:
        problem = self.backward.problem
        grouped = [self.work.stream(each, 0, grouped=True) for each in (problem.q, problem.k)]
        return [*grouped, *(self.work.stream(each, 0) for each in (problem.g, self.backward.do))]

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
