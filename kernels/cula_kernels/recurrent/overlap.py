"""Keep DRAM busy between one kernel and the next, under programmatic dependent launch."""

from cutlass import Int32, Int64, const_expr, cute

from cula_core import inline_ptx, ops
from cula_core.dsl.target import target
from cula_kernels.recurrent.tile import Tiling

_WAVE = 256
"""About how many blocks an H100 holds at once, at two a multiprocessor."""


def reserved_bytes() -> int:
    """Unused shared memory that holds Hopper to two blocks a multiprocessor, whatever registers a backend takes."""
    return 76 << 10 if target().startswith("sm_90") else 0


@cute.jit
def await_previous_kernel(tiling: Tiling, pool: cute.Tensor, indices: cute.Tensor, *, prefetch: bool) -> None:
    """Wait until the previous kernel's writes are visible, then let the next kernel's blocks start.

    In that order no kernel overlaps any but its neighbour. ``prefetch`` needs contiguous, aligned heads.
    """
    block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    if const_expr(prefetch):
        _prefetch_rows(tiling, pool, indices, block)
    ops.griddepcontrol("wait")
    ops.griddepcontrol("launch_dependents")
    if const_expr(prefetch):
        # The first wave finds its rows in L2 already, so DRAM would idle until the second wave starts.
        if (thread == 0) & (block < _WAVE // 2) & (block + _WAVE < cute.arch.grid_dim()[0]):
            _prefetch_rows(tiling, pool, indices, block + _WAVE)


def _prefetch_rows(tiling: Tiling, pool: cute.Tensor, indices: cute.Tensor, block: Int32) -> None:
    """Ask L2 for the state rows of ``block``, in the slot that its index holds at the moment.

    The previous kernel may yet write the index or the state. Neither does harm: the slot is only a
    guess, read past L1 and never used again, and L2 stays coherent with every later write. For an
    int64 index the low half is guess enough.
    """
    n, head, first_row = tiling.locate(block, pool.shape[1:])
    guess = Int64(ops.ld_global(indices.iterator + n * indices.stride[0], sem="relaxed")[0])
    inline_ptx(
        "cp.async.bulk.prefetch.L2.global [$0], $1;",
        pool[guess, head, first_row, None].iterator,
        tiling.block_rows * pool.shape[3] * pool.element_type.width // 8,
        predicate=(cute.arch.thread_idx()[0] == 0) & (guess >= 0) & (guess < pool.shape[0]),
    )
