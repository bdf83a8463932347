"""The commit kernel: replay each sequence's accepted drafts on its state, which is read and written once."""

from typing import Any, Final, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.device.flow import fold, when
from cula_kernels.device.jit import JitFunction
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.share import Rows, Share, Sharing
from cula_kernels.recurrent.step import decayed, written
from cula_kernels.recurrent.variant import Size, aligned, fake_pool, strided

MAX_DRAFTS: Final = 8

_LINE = 32
"""The fp32 in a line of the cache."""


class Draft(NamedTuple):
    """What verifying keeps of one token and head: the three vectors of `S <- S Diag(decay) + u k^T`."""

    u: cute.Tensor
    k: cute.Tensor
    decay: cute.Tensor

    @classmethod
    def of(cls, drafts: cute.Tensor, n: Any, t: Any, head: Any, key_size: int) -> "Draft":
        """`drafts` is fp32 `[N, T, HV, V + 2 K]`."""
        start, value_size = drafts[n, t, head, None].iterator, drafts.shape[3] - 2 * key_size
        parts = ((0, value_size), (value_size, key_size), (value_size + key_size, key_size))
        return cls(*(cute.make_tensor(start + offset, cute.make_layout(size)) for offset, size in parts))


def fake_drafts(batch: Size, length: Size, state_shape: tuple[int, int, int]) -> cute.Tensor:
    heads, value_size, key_size = state_shape
    return aligned(Float32, batch, length, heads, value_size + 2 * key_size)


class CommitKernel(JitFunction):
    def __init__(
        self, state_shape: tuple[int, int, int], packed: bool, integers: tuple[type[Numeric], ...]
    ) -> None:
        """A `packed` pool has each head contiguous and aligned. `integers` are the dtypes of indices and counts."""
        self.state_shape, self.packed, self.integers = state_shape, packed, integers
        self.sharing = Sharing.streaming(state_shape[2])

    def fake_arguments(self) -> tuple[object, ...]:
        batch = cute.sym_int()
        return (
            fake_drafts(batch, cute.sym_int(), self.state_shape),
            fake_pool(self.state_shape, self.packed),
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
        blocks = drafts.shape[0] * self.sharing.blocks_per_state(self.state_shape)
        self.commit(drafts, pool, indices, counts).launch(**self.sharing.launch_shape(blocks), stream=stream)

    @cute.kernel
    def commit(
        self, drafts: cute.Tensor, pool: cute.Tensor, indices: cute.Tensor, counts: cute.Tensor
    ) -> None:
        self._run(drafts, pool, indices, counts)

    def _run(self, drafts: cute.Tensor, pool: cute.Tensor, indices: cute.Tensor, counts: cute.Tensor) -> None:
        n, head, first_row = self.sharing.locate(cute.arch.block_idx()[0], self.state_shape)
        of_pool, of_drafts = (Share(self.sharing, first_row, aligned=each) for each in (self.packed, True))
        slot, count = Int64(indices[n]), cutlass.min(Int64(counts[n]), Int64(drafts.shape[1]))

        def load(t: Any) -> tuple[Any, ...]:
            u, k, decay = Draft.of(drafts, n, t, head, self.state_shape[2])
            return of_drafts.load_row_quads(u), of_drafts.load_channels(k), of_drafts.load_channels(decay)

        def replay(state: Rows, draft: Any) -> Rows:
            u, k, decay = draft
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
        _prefetch_drafts(drafts, n, head)
        issue_loads()
        when((count > 0) & (slot >= 0) & (slot < pool.shape[0]), update)


def _prefetch_drafts(drafts: cute.Tensor, n: Int64, head: Int32) -> None:
    """Warp t asks for draft t, a line a lane, so that the loop over the drafts never waits for DRAM."""
    thread, _, _ = cute.arch.thread_idx()
    t, offset = thread >> 5, (thread & 31) * _LINE
    wanted = (t < drafts.shape[1]) & (offset < drafts.shape[3])
    when(wanted, lambda: ops.prefetch(drafts[n, t, head, None].iterator + offset))
