"""Running sums and maxima over the threads of a block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from cula_core import ops
from cula_kernels.device.flow import pick, when
from cula_kernels.device.math import mod


@dataclass(frozen=True)
class Scanner:
    """All threads of the block call it together. `totals` is an array in shared memory, with a word for each warp."""

    totals: Any
    warps: int

    def scan(
        self, value: Int32, combine: Callable[[Int32, Int32], Int32], start: Any = 0
    ) -> tuple[Int32, Int32]:
        """`start` combined with the values of the threads before this one, and with those of all."""
        thread = cute.arch.thread_idx()[0]
        warp, lane = thread // 32, mod(thread, 32)
        for distance in (1, 2, 4, 8, 16):
            value = pick(lane >= distance, combine(value, ops.shfl(value, distance, mode="up")), value)
        cute.arch.sync_threads()
        when(lane == 31, lambda: ops.st_shared(self.totals[warp], value))
        cute.arch.sync_threads()
        before = total = Int32(start)
        totals = [x for first in range(0, self.warps, 4) for x in ops.ld_shared(self.totals[first], num=4)]
        for index, each in enumerate(totals):
            total = combine(total, each)
            before = pick(warp > index, total, before)
        return pick(lane > 0, combine(before, ops.shfl(value, 1, mode="up")), before), total

    def reduce(self, value: Int32, combine: Callable[[Int32, Int32], Int32]) -> Int32:
        """The values of all threads, combined with 0."""
        return self.scan(value, combine)[1]
