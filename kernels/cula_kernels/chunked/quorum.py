"""How a block's holding warps agree to stop before their last turn, and tell the preparing ones."""

from typing import Final, NamedTuple

from cutlass import Boolean, Int32, cute

from cula_core import ops
from cula_kernels.device.flow import when
from cula_kernels.device.math import mod
from cula_kernels.device.shared import Array, Struct

QUORUM: Final = Struct(votes=Array(8, 4), stopped=16)
"""Each warp's number, and an mbarrier."""


class Quorum(NamedTuple):
    address: Int32
    warps: int
    """Those that hold the state."""

    def open(self) -> None:
        """Before the block's barrier."""
        when(cute.arch.thread_idx()[0] == 0, lambda: ops.mbarrier_init(self._stopped, 32 * self.warps))

    def largest(self, warp: Int32, lane: Int32, number: Int32) -> Int32:
        """Of the numbers of all holding threads."""
        votes, own = QUORUM.at(self.address).votes, ops.redux(number, op="max")
        when(lane == 0, lambda: ops.st_shared(votes[warp], own))
        ops.barrier_sync(1, 32 * self.warps)
        largest = ops.redux(ops.ld_shared(votes[mod(lane, self.warps)])[0], op="max")
        ops.barrier_sync(1, 32 * self.warps)
        return largest

    def stop(self) -> None:
        ops.mbarrier_arrive(self._stopped)

    def has_stopped(self) -> Boolean:
        return ops.mbarrier_test_wait(self._stopped, 0)

    @property
    def _stopped(self) -> Int32:
        address: Int32 = QUORUM.at(self.address).stopped
        return address
