"""Rings for two blocks that take one state between them, each half of its rows."""

from dataclasses import dataclass
from typing import ClassVar, Final

from cutlass import Boolean, Int32, cute

from cula_core import ops
from cula_kernels.chunked.ring import Ring, Seat, Stage, lap
from cula_kernels.device.flow import await_phase, pick, when
from cula_kernels.device.math import mod

_GUESTS: Final = 3


@dataclass(frozen=True)
class SplitRing(Ring):
    """Each block prepares every chunk for itself, with its own half of the values."""

    blocks: ClassVar[int] = 2

    @property
    def rank(self) -> Int32:
        return cute.arch.block_idx()[0] & 1

    @property
    def values(self) -> tuple[Int32 | int, int]:
        half = self.shape.value_size // 2
        return self.rank * half, half


@dataclass(frozen=True)
class SharedRing(SplitRing):
    """The two blocks are a cluster, and each prepares every other turn.

    A bulk copy takes the prepared stage to one of the other block's last stages, which are its *guests*. The holders of
    both blocks mark the turn empty in the block that prepared it.
    """

    is_clustered: ClassVar[bool] = True

    @property
    def values(self) -> tuple[Int32 | int, int]:
        return 0, self.shape.value_size

    def start(self) -> None:
        self._initialise(lambda stage: 32 if stage < self._own else 1, 33 * self.holders)
        ops.fence_mbarrier_init()
        self.finish()

    def finish(self) -> None:
        """Neither block may end while the other can still reach into it."""
        ops.barrier_cluster_arrive(sem="relaxed")
        ops.barrier_cluster_wait()

    def rotation(self, preparer: Int32) -> tuple[Int32, int]:
        return 2 * preparer + self.rank, 2 * self.preparers

    def seat(self, turn: Int32) -> Seat:
        index, is_own = turn >> 1, self._is_own(turn)
        place = pick(is_own, mod(index, self._own), self._guest(index))
        return self._seat(place, pick(is_own, lap(index, self._own), lap(index, _GUESTS)))

    def await_empty(self, turn: Int32, lane: Int32) -> Stage:
        self._await_lap_before(turn >> 1)
        return self._stage(self._shared.stages[mod(turn >> 1, self._own)], lane)

    def hand_on(self, turn: Int32, lane: Int32) -> None:
        index, shared, other = turn >> 1, self._shared, self.rank ^ 1
        own, guest = mod(index, self._own), self._guest(index)
        self._await_lap_before(index + (self._own - _GUESTS))  # the turn that was last in that guest
        ops.cp_async_commit_group()
        ops.cp_async_wait_group(0)
        ops.fence_proxy("async", space="shared::cluster")
        cute.arch.sync_warp()

        def send() -> None:
            filled, size = ops.mapa(shared.barriers[guest].filled, other), Stage.layout(self.shape).size
            ops.mbarrier_arrive(filled, expect_tx=size)
            ops.cp_async_bulk(ops.mapa(shared.stages[guest], other), shared.stages[own], size, filled)

        when(lane == 0, send)
        ops.mbarrier_arrive(shared.barriers[own].filled)

    def mark_empty(self, turn: Int32, lane: Int32) -> None:
        """One lane of a warp arrives in the other block, and all arrive in this one.

        The arrival orders only reads of this block's shared memory. A wider scope would wait for the outputs.
        """
        empty, is_own = self._shared.barriers[mod(turn >> 1, self._own)].empty, self._is_own(turn)
        cute.arch.sync_warp()
        when(is_own, lambda: ops.mbarrier_arrive(empty))
        when(~is_own & (lane == 0), lambda: ops.mbarrier_arrive(ops.mapa(empty, self.rank ^ 1)))

    def _await_lap_before(self, index: Int32) -> None:
        """Until both blocks are done with the turn that had the stage of this block's `index`th before it."""
        await_phase(self._shared.barriers[mod(index, self._own)].empty, lap(index, self._own) ^ 1)

    def _is_own(self, turn: Int32) -> Boolean:
        return (turn & 1) == self.rank

    def _guest(self, index: Int32) -> Int32:
        return self._own + mod(index, _GUESTS)

    @property
    def _own(self) -> int:
        return self.stages - _GUESTS
