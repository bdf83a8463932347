"""The commit kernel: replay each sequence's accepted records on its state, which is read and written once."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.flow import fold, when
from cula_kernels.recurrent.form import fake_pool, strided
from cula_kernels.recurrent.rule import decayed, written
from cula_kernels.recurrent.tile import Rows, Tile, Tiling, issue_loads
from cula_kernels.speculative.record import Record, fake_drafts

_LINE = 32
"""The fp32 in a line of the cache."""


class CommitKernel:
    options = ""

    def __init__(
        self, state_shape: tuple[int, int, int], aligned: bool, integers: tuple[type[Numeric], ...]
    ) -> None:
        """`integers` are the dtypes of the indices and the counts."""
        self.state_shape, self.aligned, self.integers = state_shape, aligned, integers
        self.tiling = Tiling.streaming(state_shape[2])

    def fake_arguments(self) -> tuple[object, ...]:
        batch = cute.sym_int()
        return (
            fake_drafts(batch, cute.sym_int(), self.state_shape),
            fake_pool(self.state_shape, self.aligned),
            *(strided(dtype, batch) for dtype in self.integers),
        )

    @cute.jit
    def __call__(
        self,
        drafts: cute.Tensor,
        pool: cute.Tensor,
        indices: cute.Tensor,
        counts: cute.Tensor,
        stream: CUstream,
    ) -> None:
        blocks = drafts.shape[0] * self.tiling.blocks_per_state(self.state_shape)
        self.commit(drafts, pool, indices, counts).launch(**self.tiling.launch_shape(blocks), stream=stream)

    @cute.kernel
    def commit(
        self, drafts: cute.Tensor, pool: cute.Tensor, indices: cute.Tensor, counts: cute.Tensor
    ) -> None:
        self._run(drafts, pool, indices, counts)

    def _run(self, drafts: cute.Tensor, pool: cute.Tensor, indices: cute.Tensor, counts: cute.Tensor) -> None:
        n, head, first_row = self.tiling.locate(cute.arch.block_idx()[0], self.state_shape)
        of_pool, of_records = (Tile(self.tiling, first_row, aligned=each) for each in (self.aligned, True))
        slot, count = Int64(indices[n]), cutlass.min(Int64(counts[n]), Int64(drafts.shape[1]))

        def load(t: Any) -> tuple[Any, ...]:
            u, k, decay = Record.of(drafts, n, t, head, self.state_shape[2])
            return of_records.load_row_runs(u), of_records.load_channels(k), of_records.load_channels(decay)

        def replay(state: Rows, record: Any) -> Rows:
            u, k, decay = record
            return written(decayed(state, decay), k, u)

        def load_and_replay(t: Int32, carried: Any) -> Any:
            following = load(t)
            issue_loads()
            return replay(*carried), following

        def update() -> None:
            stored = pool[slot, head, None, None]
            carried = fold(1, Int32(count), 1, load_and_replay, (of_pool.load_state(stored), first))
            of_pool.store_state(stored, replay(*carried))

        first = load(0)
        _prefetch_records(drafts, n, head)
        issue_loads()
        when((count > 0) & (slot >= 0) & (slot < pool.shape[0]), update)


def _prefetch_records(drafts: cute.Tensor, n: Int64, head: Int32) -> None:
    """Warp t asks for record t, a line a lane, so that the loop over the records never waits for DRAM."""
    thread, _, _ = cute.arch.thread_idx()
    t, offset = thread >> 5, (thread & 31) * _LINE
    wanted = (t < drafts.shape[1]) & (offset < drafts.shape[3])
    when(wanted, lambda: ops.prefetch(drafts[n, t, head, None].iterator + offset))
