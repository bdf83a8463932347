"""Reaching a pool of states: asking L2 for a state before it is needed."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_kernels.device.bounds import is_live
from cula_kernels.device.flow import when
from cula_kernels.device.overlap import take_over
from cula_kernels.recurrent.share import Sharing
from cula_kernels.recurrent.variant import PoolForm


def can_prefetch(form: PoolForm) -> bool:
    return form.layout != "strided" and cula_core.supports("cp_async_bulk_prefetch")


def prefetch_rows(pool: cute.Tensor, slot: Int64, head: Int32, first_row: Any, rows: int) -> None:
    """One thread asks L2 for the part of a head's memory that these rows take when it is stored as `[V, K]`.

    Stored as `[K, V]` that is other elements, but the head's blocks run together, and between them ask for all.
    """
    key_size = pool.shape[3]
    start = pool[slot, head, None, None].iterator + first_row * key_size
    size = rows * key_size * pool.element_type.width // 8
    wanted = (cute.arch.thread_idx()[0] == 0) & is_live(slot, pool, None)
    when(wanted, lambda: ops.cp_async_bulk_prefetch(start, size))


@dataclass(frozen=True)
class Overlap:
    """Lets a kernel's blocks start while the stream's previous kernel drains, on cards with dependent launch.

    Until that kernel has finished they only prefetch, which keeps DRAM busy between the two.
    """

    form: PoolForm
    sharing: Sharing
    wave: int = 0
    """About how many blocks an H100 holds at once."""
    leaders: int = 0
    """How many of the first blocks also prefetch for the block one wave later."""
    early: int = 0
    """If not 0, only so many of the first blocks prefetch for themselves. The others never have to wait."""

    def await_previous_kernel(self, pool: cute.Tensor, indices: cute.Tensor) -> None:
        """`take_over`, with the prefetches around it."""
        block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        if can_prefetch(self.form):
            when(not self.early or block < self.early, lambda: self._prefetch(pool, indices, block))
        take_over()
        if can_prefetch(self.form) and self.leaders:
            # The first wave finds its rows in L2 already, so DRAM would idle until the second wave starts.
            leads = (thread == 0) & (block < self.leaders) & (block + self.wave < cute.arch.grid_dim()[0])
            when(leads, lambda: self._prefetch(pool, indices, block + self.wave))

    def _prefetch(self, pool: cute.Tensor, indices: cute.Tensor, block: Int32) -> None:
        """Ask L2 for the state rows of `block`, in the slot that its index holds at the moment.

        The previous kernel may yet write the index or the state. Neither does harm: the slot is only a
        guess, read past L1 and never used again, and L2 stays coherent with every later write. For an
        int64 index the low half is guess enough.
        """
        n, head, first_row = self.sharing.locate(block, pool.shape[1:])
        guess = Int64(ops.ld_global(indices.iterator + n * indices.stride[0], sem="relaxed")[0])
        prefetch_rows(pool, guess, head, first_row, self.sharing.block_rows)
