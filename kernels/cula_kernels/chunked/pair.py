"""Rings for two blocks that take one state between them, each half of its rows.

PYTEST_DONT_REWRITE: with other asserts, its kernels would not be those in the disk cache.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Final

from cutlass import Boolean, Int32, cute

from cula_core import ops
from cula_kernels.chunked.ring import Ring, Role, Seat, Stage, lap, warp_index
from cula_kernels.device.flow import await_phase, branch, either, pick, when
from cula_kernels.device.math import mod
from cula_kernels.device.ptxas import lane_index

STAGES: Final = 11
"""Of either ring."""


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

    guests: int = 3
    is_clustered: ClassVar[bool] = True

    @property
    def values(self) -> tuple[Int32 | int, int]:
        return 0, self.shape.value_size

    def start(self) -> None:
        self._initialise(lambda stage: 32 if stage < self._own else 1, 33 * self.holders)
        # These two fences release the barriers and the ticket. A releasing arrival would wait for global memory too.
        ops.fence_mbarrier_init()
        ops.fence("release", scope="cluster", sync_restrict=True)
        self.finish()

    def ticket(self) -> Int32:
        """That of the first block serves both."""
        return ops.ld_shared(ops.mapa(self._shared.ticket, 0))[0]

    def finish(self) -> None:
        """Neither block may end while the other can still reach into it."""
        ops.barrier_cluster_arrive(sem="relaxed")
        ops.barrier_cluster_wait()

    def rotation(self, preparer: Int32) -> tuple[Int32, int]:
        return 2 * preparer + self.rank, 2 * self.preparers

    def seat(self, turn: Int32) -> Seat:
        index, is_own = turn >> 1, self._is_own(turn)
        place = pick(is_own, mod(index, self._own), self._guest(index))
        return self._seat(place, pick(is_own, lap(index, self._own), lap(index, self.guests)))

    def vacancy(self, turn: Int32) -> Seat:
        return self._vacancy(turn >> 1)

    def hand_on(self, turn: Int32, lane: Int32) -> None:
        index, shared, other = turn >> 1, self._shared, self.rank ^ 1
        own, guest = mod(index, self._own), self._guest(index)
        await_phase(
            *self._vacancy(index + (self._own - self.guests))[1:]
        )  # for the turn that was last in that guest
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

    def _vacancy(self, index: Int32) -> Seat:
        """That of this block's `index`th turn. Both blocks must be done with the turn that had its stage before."""
        place, shared = mod(index, self._own), self._shared
        return Seat(shared.stages[place], shared.barriers[place].empty, lap(index, self._own) ^ 1)

    def _is_own(self, turn: Int32) -> Boolean:
        return (turn & 1) == self.rank

    def _guest(self, index: Int32) -> Int32:
        return self._own + mod(index, self.guests)

    @property
    def _own(self) -> int:
        return self.stages - self.guests


@dataclass(frozen=True)
class EitherRing:
    """A block's ring if it works alone, or else its `SharedRing`. To its preparers it is a `Ring`.

    They run one copy of their code for both. On an H100 each further thousand instructions in the sweep cost a call
    with cut sequences about 4 us, even instructions that never ran.
    """

    alone: Ring
    paired: SharedRing
    is_paired: Boolean

    def __post_init__(self) -> None:
        rings = self.alone, self.paired
        assert (
            len({(each.preparers, each.values, each.registers and each.registers[1]) for each in rings}) == 1
        )

    @property
    def preparers(self) -> int:
        return self.alone.preparers

    @property
    def values(self) -> tuple[Int32 | int, int]:
        return self.alone.values

    @property
    def blocks(self) -> Int32:
        return pick(self.is_paired, Int32(2), 1)

    @property
    def rank(self) -> Int32:
        return pick(self.is_paired, self.paired.rank, 0)

    def post(self, ticket: Int32) -> None:
        branch(self.is_paired, partial(self.paired.post, ticket), partial(self.alone.post, ticket))

    def ticket(self) -> Int32:
        ticket: Int32 = either(self.is_paired, self.paired.ticket, self.alone.ticket, Int32(0))
        return ticket

    def divide(self, prepare: Role, hold: Role) -> None:
        """The last warps prepare. If a pair needs fewer of the others, the rest give their registers up."""
        alone, paired, warp = self.alone, self.paired, warp_index()
        branch(self.is_paired, paired.start, alone.start)

        def preparing() -> None:
            alone.give_registers()
            prepare(self, warp - alone.holders, lane_index())

        def in_pair() -> None:
            if paired.holders == alone.holders:
                paired.hold(hold, warp)
            else:
                branch(warp < paired.holders, partial(paired.hold, hold, warp), paired.give_registers)

        holding = partial(branch, self.is_paired, in_pair, partial(alone.hold, hold, warp))
        branch(warp >= alone.holders, preparing, holding)
        when(self.is_paired, paired.finish)

    def rotation(self, preparer: Int32) -> tuple[Any, ...]:
        return self._chosen(self.paired.rotation(preparer), self.alone.rotation(preparer))

    def system(self, preparer: Int32) -> Int32:
        return pick(self.is_paired, self.paired.system(preparer), self.alone.system(preparer))

    def vacancy(self, turn: Int32) -> Seat:
        return Seat(*self._chosen(self.paired.vacancy(turn), self.alone.vacancy(turn)))

    def await_stage(self, seat: Seat, lane: Int32) -> Stage:
        return self.alone.await_stage(seat, lane)

    def hand_on(self, turn: Int32, lane: Int32) -> None:
        branch(
            self.is_paired, partial(self.paired.hand_on, turn, lane), partial(self.alone.hand_on, turn, lane)
        )

    def _chosen(self, paired: tuple[Any, ...], alone: tuple[Any, ...]) -> tuple[Int32, ...]:
        return tuple(pick(self.is_paired, Int32(a), b) for a, b in zip(paired, alone, strict=True))
