"""Useful work for a block that starts before the stream's previous kernel has finished."""

from cutlass import Int32, Int64, cute

from cula_core import inline_ptx, ops


def prefetch_rows(pool: cute.Tensor, index: cute.Pointer, head: Int32, first: Int32, count: int) -> None:
    """Ask L2 for ``count`` contiguous state rows, of the slot that ``index`` holds at the moment.

    The previous kernel may yet write the index or the state. Neither does harm: the slot is only a
    guess, read past L1 and never used again, and L2 stays coherent with every later write. For an
    int64 index the low half is guess enough.
    """
    guess = Int64(ops.ld_global(index, sem="relaxed")[0])
    thread, _, _ = cute.arch.thread_idx()
    inline_ptx(
        "cp.async.bulk.prefetch.L2.global [$0], $1;",
        pool[guess, head, first, None].iterator,
        count * pool.shape[3] * pool.element_type.width // 8,
        predicate=(thread == 0) & (guess >= 0) & (guess < pool.shape[0]),
    )


def await_previous_kernel() -> None:
    """Wait until the previous kernel's writes are visible, then let the next kernel's blocks start.

    In this order no kernel overlaps any but its neighbour.
    """
    ops.griddepcontrol("wait")
    ops.griddepcontrol("launch_dependents")
