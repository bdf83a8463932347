"""The commit of drafts that verify left in a journal: a move of the cursor. Only a tree's entries move as well.

Checkpoints take a second launch, which reads the states.

PYTEST_DONT_REWRITE: with other asserts, its kernels would not be those in the disk cache.
"""

from typing import Any, Final, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.device.bounds import is_kept, is_live
from cula_kernels.device.fakes import Dtype, strided
from cula_kernels.device.flow import repeat, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import WARP, ceil_div, mod
from cula_kernels.device.overlap import admit_next, await_previous, can_overlap
from cula_kernels.recurrent.entries import shared_bytes, store_slot_state
from cula_kernels.recurrent.journal import Journal, JournalCursor, drop_journal
from cula_kernels.recurrent.share import Share
from cula_kernels.recurrent.variant import PoolForm
from cula_kernels.speculative.accepted import Accepted, Choice

_WARPS: Final = 16


class _Tensors(NamedTuple):
    length: Int32
    pool: cute.Tensor
    indices: cute.Tensor
    counts: cute.Tensor
    tree: cute.Tensor | None
    null_slot: Int64 | None
    rows: cute.Tensor
    offsets: Any
    kept_indices: Any


class JournalCommitKernel(JitFunction):
    def __init__(
        self,
        form: PoolForm,
        integers: tuple[type[Numeric], ...],
        choice: Choice | None,
        checkpoints: tuple[Dtype, ...],
    ) -> None:
        """`integers` are the dtypes of the indices and the counts, and `checkpoints` of the offsets and their slots."""
        assert form.journal is not None
        self.form, self.journal, self.sharing = form, form.journal, form.journal_sharing()
        self.integers, self.choice, self.checkpoints = integers, choice, checkpoints

    def fake_arguments(self) -> tuple[object, ...]:
        batch, columns, pool = cute.sym_int(), cute.sym_int(), self.form.fake(self.journal.state_shape)
        return (
            Int32(1),
            pool,
            *(strided(dtype, batch) for dtype in self.integers),
            self.choice and strided(self.choice.dtype, batch, cute.sym_int()),
            self.form.fake_null_slot(),
            self.form.fake_journal(pool),
            *(strided(dtype, batch, columns) for dtype in self.checkpoints),
        )

    @cute.jit
    def __call__(
        self,
        length: Int32,
        pool: cute.Tensor,
        indices: cute.Tensor,
        counts: cute.Tensor,
        tree: cute.Tensor | None,
        null_slot: Int64 | None,
        journal: cute.Tensor,
        offsets: cute.Tensor | None,
        kept_indices: cute.Tensor | None,
        stream: CUstream,
    ) -> None:
        self._launch((length, pool, indices, counts, tree, null_slot, journal, offsets, kept_indices), stream)

    def _launch(self, tensors: Bundle, stream: CUstream) -> None:
        heads = _Tensors(*tensors).indices.shape[0] * self.journal.value_heads
        self.move_cursors(tensors).launch(
            grid=(ceil_div(heads, _WARPS), 1, 1),
            block=(WARP * _WARPS, 1, 1),
            use_pdl=can_overlap(),
            stream=stream,
        )
        if any(self.checkpoints):
            self.leave_checkpoints(tensors).launch(
                **self.sharing.launch_shape(heads),
                smem=shared_bytes(self.journal, self.sharing),
                stream=stream,
            )

    @cute.kernel
    def move_cursors(self, tensors: Bundle) -> None:
        self._move_cursors(_Tensors(*tensors))

    @cute.kernel
    def leave_checkpoints(self, tensors: Bundle) -> None:
        self._leave_checkpoints(_Tensors(*tensors))

    def _move_cursors(self, tensors: _Tensors) -> None:
        """A warp takes a head."""
        thread, heads = cute.arch.thread_idx()[0], self.journal.value_heads
        warp = cute.arch.block_idx()[0] * _WARPS + thread // WARP
        # This kernel moves next to no bytes, so the next may start to prefetch while the previous one still runs.
        admit_next()
        await_previous()
        n = cutlass.min(warp // heads, tensors.indices.shape[0] - 1)
        slot, accepted = Int64(tensors.indices[n]), self._accepted(tensors, n)

        def commit() -> None:
            journal = Journal(self.journal, tensors.rows, slot, mod(warp, heads))
            entries, start, drafts, bank = journal.cursor
            count = accepted.among(cutlass.min(drafts, self.journal.capacity - entries))

            def close_up(i: Int32) -> None:
                source = start + accepted.token(i)
                when(source != entries + i, lambda: journal.move(source, entries + i))

            repeat(0, count, 1, close_up)
            cute.arch.sync_warp()
            when(
                mod(thread, WARP) == 0,
                lambda: journal.move_to(JournalCursor(entries + count, entries, Int32(0), bank)),
            )

        when((n == warp // heads) & is_live(slot, tensors.pool, tensors.null_slot), commit)

    def _leave_checkpoints(self, tensors: _Tensors) -> None:
        n, head, _ = self.sharing.locate(cute.arch.block_idx()[0], self.journal.state_shape)
        share, slot, pool = (
            Share(self.sharing, Int32(0), aligned=True),
            Int64(tensors.indices[n]),
            tensors.pool,
        )
        count = self._accepted(tensors, n).count

        def leave(offset: Int32, target: Int64) -> None:
            journal = Journal(self.journal, tensors.rows, slot, head)
            states = (pool[each, head, None, None] for each in (slot, target))
            store_slot_state(journal, share, journal.cursor.start + offset, *states)
            drop_journal(tensors.rows, target, head)
            ops.barrier_sync(0)

        def visit(column: Int32) -> None:
            offset, target = Int64(tensors.offsets[n, column]), Int64(tensors.kept_indices[n, column])
            wanted = is_kept(offset, count, target, pool, tensors.null_slot)
            when(wanted, lambda: leave(Int32(offset), target))

        when(is_live(slot, pool, tensors.null_slot), lambda: repeat(0, tensors.offsets.shape[1], 1, visit))

    def _accepted(self, tensors: _Tensors, n: Any) -> Accepted:
        return Accepted(self.choice, tensors.counts, tensors.tree, n, tensors.length)
