"""The commit kernel: replay each sequence's accepted drafts on its state, which is read and written once."""

from typing import Any, Final

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.device.bounds import is_kept, is_live
from cula_kernels.device.fakes import Dtype, Size, aligned, strided
from cula_kernels.device.flow import fold, repeat, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import mod
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.journal import Update
from cula_kernels.recurrent.share import Rows, Share
from cula_kernels.recurrent.step import decayed, written
from cula_kernels.recurrent.transit import Transit
from cula_kernels.recurrent.variant import MAX_DRAFTS, PoolForm
from cula_kernels.speculative.accepted import Accepted, Choice

_LINE: Final = 32
"""The fp32 in a line of the cache."""
_MOST_LINES: Final = 16
"""Those of a draft with the largest heads."""


def draft_of(drafts: cute.Tensor, n: Any, t: Any, head: Any, key_size: int) -> Update:
    """What verifying keeps of one token and head. `drafts` is fp32 `[N, T, HV, V + 2 K]`."""
    value_size = drafts.shape[3] - 2 * key_size
    parts = ((0, value_size), (value_size, key_size), (value_size + key_size, key_size))
    start = drafts[n, t, head, None].iterator
    return Update(*(cute.make_tensor(start + offset, cute.make_layout(size)) for offset, size in parts))


def fake_drafts(batch: Size, length: Size, state_shape: tuple[int, int, int]) -> cute.Tensor:
    heads, value_size, key_size = state_shape
    return aligned(Float32, batch, length, heads, value_size + 2 * key_size)


class CommitKernel(JitFunction):
    def __init__(
        self,
        state_shape: tuple[int, int, int],
        form: PoolForm,
        integers: tuple[type[Numeric], ...],
        choice: Choice | None = None,
        checkpoints: tuple[Dtype, ...] = (None, None),
    ) -> None:
        """`integers` are the dtypes of the indices and the counts, and `checkpoints` of the offsets and their slots."""
        self.state_shape, self.form, self.integers, self.choice = state_shape, form, integers, choice
        self.checkpoints = checkpoints
        self.sharing = form.sharing(state_shape[2])
        self.transit = Transit(form, self.sharing, state_shape[2])

    def fake_arguments(self) -> tuple[object, ...]:
        batch, columns, pool = cute.sym_int(), cute.sym_int(), self.form.fake(self.state_shape)
        return (
            fake_drafts(batch, cute.sym_int(), self.state_shape),
            pool,
            *(strided(dtype, batch) for dtype in self.integers),
            self.choice and strided(self.choice.dtype, batch, cute.sym_int()),
            self.form.fake_null_slot(),
            *(strided(dtype, batch, columns) for dtype in self.checkpoints),
        )

    @cute.jit
    def __call__(
        self,
        drafts: cute.Tensor,
        pool: cute.Tensor,
        indices: cute.Tensor,
        counts: cute.Tensor,
        tree: cute.Tensor | None,
        null_slot: Int64 | None,
        offsets: cute.Tensor | None,
        kept_indices: cute.Tensor | None,
        stream: CUstream,
    ) -> None:
        blocks = drafts.shape[0] * self.sharing.blocks_per_state(self.state_shape)
        self.commit((drafts, pool, indices, counts, tree, null_slot, offsets, kept_indices)).launch(
            **self.sharing.launch_shape(blocks, resident=self._resident()),
            smem=self.transit.shared_bytes(),
            stream=stream,
        )

    def _resident(self) -> int:
        """Small blocks hold many rows a thread, and two drafts beside them."""
        return 384 if self.sharing.threads < 256 else 512

    @cute.kernel
    def commit(self, tensors: Bundle) -> None:
        self._run(*tensors)

    def _run(
        self,
        drafts: cute.Tensor,
        pool: cute.Tensor,
        indices: cute.Tensor,
        counts: cute.Tensor,
        tree: cute.Tensor | None,
        null_slot: Int64 | None,
        offsets: Any,
        kept_indices: Any,
    ) -> None:
        n, head, first_row = self.sharing.locate(cute.arch.block_idx()[0], self.state_shape)
        share, slot = Share(self.sharing, first_row, aligned=True), Int64(indices[n])
        accepted = Accepted(self.choice, counts, tree, n, drafts.shape[1])
        count = accepted.count

        def load(i: Any) -> tuple[Any, ...]:
            u, k, decay = draft_of(drafts, n, accepted.token(i), head, self.state_shape[2])
            return share.load_per_row(u), share.load_channels(k), share.load_channels(decay)

        def replay(state: Rows, loaded: Any) -> Rows:
            u, k, decay = loaded
            return written(decayed(state, decay), k, u)

        def load_and_replay(i: Int32, carried: Any) -> Any:
            following = load(i)
            issue_loads()
            return replay(*carried), following

        def update() -> None:
            stored = pool[slot, head, None, None]
            carried = fold(1, count, 1, load_and_replay, (self.transit.fetch(share, stored)(), first))
            self.transit.store(share, stored, replay(*carried))

        def leave(target: Int64, tokens: Int32) -> None:
            before = self.transit.fetch(share, pool[slot, head, None, None])()
            state = fold(0, tokens, 1, lambda i, x: replay(x, load(i)), before)
            self.transit.store(share, pool[target, head, None, None], state)

        def leave_checkpoint(column: Int32) -> None:
            offset, target = Int64(offsets[n, column]), Int64(kept_indices[n, column])
            wanted = is_kept(offset, count, target, pool, null_slot)
            when(wanted, lambda: leave(target, Int32(offset)))
            ops.barrier_sync(0)

        if offsets is not None:
            when(is_live(slot, pool, null_slot), lambda: repeat(0, offsets.shape[1], 1, leave_checkpoint))
        first = load(0)
        _prefetch_drafts(drafts, n, head, self.sharing.threads)
        issue_loads()
        when((count > 0) & is_live(slot, pool, null_slot), update)


def _prefetch_drafts(drafts: cute.Tensor, n: Int64, head: Int32, threads: int) -> None:
    """Ask for a line a thread, so that the loop over the drafts never waits for DRAM."""

    def prefetch(line: Int32) -> None:
        t, offset = line // _MOST_LINES, mod(line, _MOST_LINES) * _LINE
        wanted = (t < drafts.shape[1]) & (offset < drafts.shape[3])
        when(wanted, lambda: ops.prefetch(drafts[n, t, head, None].iterator + offset))

    for first in range(0, MAX_DRAFTS * _MOST_LINES, threads):
        prefetch(first + cute.arch.thread_idx()[0])
