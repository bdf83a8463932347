"""Asking L2 for the state and the journal of a block that starts later, to keep DRAM busy while this one computes."""

from typing import Any, Final

import cutlass
from cutlass import Int64, cute

from cula_kernels.device.bounds import is_live
from cula_kernels.device.flow import pick
from cula_kernels.device.overlap import can_overlap
from cula_kernels.recurrent.journal import Journal
from cula_kernels.recurrent.pool import Overlap, can_prefetch, prefetch_rows
from cula_kernels.recurrent.share import Sharing
from cula_kernels.recurrent.variant import PoolForm

_RESIDENT: Final = 132 * 512
"""The threads of such blocks that an H100 holds at once."""


class Lookahead:
    """For blocks that each take a head. Making it waits for the previous kernel, and starts the load of a later slot.

    The later block is a `fraction` of a wave away. On an H100 a whole wave was slower than no prefetch at all.
    The first wave prefetches for itself. With a fraction of 0, or with no dependent launch, it does nothing.
    """

    def __init__(
        self, form: PoolForm, sharing: Sharing, pool: cute.Tensor, indices: cute.Tensor, fraction: float
    ) -> None:
        self._form, self._pool, wave = form, pool, _RESIDENT // sharing.threads
        self._journal: Journal | None = None
        overlaps = fraction > 0 and can_overlap()
        self._is_used = overlaps and can_prefetch(form)
        if overlaps:
            Overlap(form, sharing, early=wave).await_previous_kernel(pool, indices)
        if self._is_used:
            block, blocks = cute.arch.block_idx()[0] + int(fraction * wave), cute.arch.grid_dim()[0]
            n, self._head, _ = sharing.locate(cutlass.min(block, blocks - 1), pool.shape[1:])
            self._slot = pick((block >= wave) & (block < blocks), Int64(indices[n]), -1)

    def guess_cursor(self, rows: Any) -> None:
        """Start its load, so that `prefetch` need not wait."""
        if self._is_used and (form := self._form.journal):
            is_real = is_live(self._slot, self._pool, None)
            self._journal = Journal(form, rows, pick(is_real, self._slot, 0), self._head, is_guess=True)
            self._journal.forget_unless(is_real)

    def prefetch(self) -> None:
        if self._is_used:
            prefetch_rows(self._pool, self._slot, self._head, 0, self._pool.shape[2])
        if self._journal:
            self._journal.prefetch()
