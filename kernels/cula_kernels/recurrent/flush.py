"""The flush kernel: fold each slot's journal into its state, so that the pool alone holds it.

PYTEST_DONT_REWRITE: with other asserts, its kernels would not be those in the disk cache.
"""

from typing import Any, NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.device.bounds import is_kept, is_live, packed_span
from cula_kernels.device.fakes import strided
from cula_kernels.device.flow import repeat, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.recurrent.entries import shared_bytes, store_slot_state
from cula_kernels.recurrent.journal import Journal, drop_journal
from cula_kernels.recurrent.share import Share
from cula_kernels.recurrent.variant import PoolForm


class Prefill(NamedTuple):
    """The tensors of a prefill that follows, or their dtypes. It takes and leaves states without journals.

    So the journal of a slot that starts afresh or gets a checkpoint is dropped, and an empty sequence's is left alone.
    """

    bounds: Any = None
    has_state: Any = None
    offsets: Any = None
    kept_indices: Any = None


class FlushKernel(JitFunction):
    def __init__(self, form: PoolForm, index_dtype: type[Numeric], prefill: Prefill) -> None:
        assert form.journal is not None
        self.form, self.journal, self.index_dtype, self.prefill = form, form.journal, index_dtype, prefill
        self.sharing = form.journal_sharing()

    def fake_arguments(self) -> tuple[object, ...]:
        batch, columns, prefill = cute.sym_int(), cute.sym_int(), self.prefill
        pool = self.form.fake(self.journal.state_shape)
        return (
            pool,
            self.form.fake_journal(pool),
            strided(self.index_dtype, batch),
            strided(prefill.bounds, cute.sym_int()),
            strided(prefill.has_state, batch),
            *(strided(dtype, batch, columns) for dtype in prefill[2:]),
            Int32(0),
            self.form.fake_null_slot(),
        )

    @cute.jit
    def __call__(
        self,
        pool: cute.Tensor,
        journal: cute.Tensor,
        indices: cute.Tensor,
        bounds: cute.Tensor | None,
        has_state: cute.Tensor | None,
        offsets: cute.Tensor | None,
        kept_indices: cute.Tensor | None,
        tokens: Int32,
        null_slot: Int64 | None,
        stream: CUstream,
    ) -> None:
        self.flush(
            (pool, journal, indices, tokens, null_slot), (bounds, has_state, offsets, kept_indices)
        ).launch(
            **self.sharing.launch_shape(indices.shape[0] * self.journal.value_heads),
            smem=shared_bytes(self.journal, self.sharing),
            stream=stream,
        )

    @cute.kernel
    def flush(self, tensors: Bundle, prefill: Bundle) -> None:
        self._run(Prefill(*prefill), *tensors)

    def _run(
        self,
        prefill: Prefill,
        pool: cute.Tensor,
        rows: cute.Tensor,
        indices: cute.Tensor,
        tokens: Int32,
        null_slot: Int64 | None,
    ) -> None:
        n, head, _ = self.sharing.locate(cute.arch.block_idx()[0], self.journal.state_shape)
        share, slot = Share(self.sharing, Int32(0), aligned=True), Int64(indices[n])
        start, stop = (0, 1) if prefill.bounds is None else packed_span(prefill.bounds, n, tokens)
        goes_on = Boolean(True) if prefill.has_state is None else prefill.has_state[n] != 0

        def fold_in(journal: Journal) -> None:
            stored = pool[slot, head, None, None]
            store_slot_state(journal, share, journal.cursor.entries, stored, stored)

        def drop_for_checkpoint(column: Int32) -> None:
            offset, kept = (Int64(each[n, column]) for each in (prefill.offsets, prefill.kept_indices))
            wanted = is_kept(offset, stop - start, kept, pool, null_slot)
            when(wanted, lambda: drop_journal(rows, kept, head))

        def empty() -> None:
            journal = Journal(self.journal, rows, slot, head)
            when(goes_on & (journal.cursor.entries > 0), lambda: fold_in(journal))
            ops.barrier_sync(0)
            # A flush of its own keeps the drafts that await their commit.
            emptied = journal.cursor._replace(entries=Int32(0))
            if prefill.bounds is None:
                when(cute.arch.thread_idx()[0] == 0, lambda: journal.move_to(emptied))
            else:
                drop_journal(rows, slot, head)
            if prefill.offsets is not None:
                repeat(0, prefill.offsets.shape[1], 1, drop_for_checkpoint)

        when(is_live(slot, pool, null_slot) & (stop > start), empty)
