"""The ring of shared-memory stages through which the preparing warps hand chunks to the state's warps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, ClassVar, NamedTuple

from cutlass import Boolean, Float32, Int32, Uint32, cute

import cula_core
from cula_core import ops
from cula_kernels.chunked.plan import is_drawer
from cula_kernels.chunked.problem import CHUNK, Shape
from cula_kernels.chunked.quorum import QUORUM, Quorum
from cula_kernels.chunked.solve import SYSTEM
from cula_kernels.chunked.stints import DIRECT_SEGMENTS
from cula_kernels.device.flow import await_phase, branch, when
from cula_kernels.device.math import Floats, mod
from cula_kernels.device.ptxas import fresh_lane, lane_index
from cula_kernels.device.shared import Array, Struct, dynamic_shared, shared_capacity
from cula_kernels.device.tiles import Fragment, PanelTile, Tile
from cula_kernels.device.warpgroup import GroupTile, awaited


class Stage:
    """All that the state's warps need to know of one chunk. No part of it depends on the state."""

    @staticmethod
    def layout(shape: Shape) -> Struct:
        key_size = shape.key_size
        return Struct(
            tiles=PanelTile.size(max(key_size, shape.value_size), 4 * CHUNK),
            inverse=Tile.size(CHUNK),  # see `solve`
            scores=Array(32, 16),  # a fragment: what each token's write adds to each output
            factors=Array(CHUNK, Array(2, 8)),  # four fp32 a token, of the rule's choice
            decay=Array(key_size // 16, Array(4, 16)),  # G(-1, 15): by square, and by lane % 4
            is_exact=16,  # see `exact`
        )

    def __init__(self, address: Int32, shape: Shape, lane: Int32, kind: type[PanelTile]) -> None:
        fields = self.layout(shape).at(address)

        def tile(index: int, columns: int) -> Tile:
            return kind(fields.tiles, columns, lane, index * CHUNK, 4 * CHUNK)

        self._fields, self.lane, self._of_lane = fields, lane, partial(Stage, address, shape, kind=kind)
        self.keys = tile(0, shape.key_size)
        """G(-1, t) k_t, which read the state."""
        self.queries = tile(1, shape.key_size)
        """G(-1, t) q_t"""
        self.updates = tile(2, shape.key_size)
        """G(t, 15) k_t, which write to it."""
        self.values = tile(3, max(shape.key_size, shape.value_size))
        """v_t, and until that is copied, scratch."""
        self.inverse = Tile(fields.inverse, CHUNK, lane)

    def afresh(self) -> "Stage":
        """For a path that is seldom taken, whose addresses should not be kept in registers. See `fresh_lane`."""
        return self._of_lane(fresh_lane())

    def mark(self, *, is_exact: bool) -> None:
        when(self.lane == 0, lambda: ops.st_shared(self._fields.is_exact, Int32(is_exact)))

    def is_exact(self) -> Boolean:
        return ops.ld_shared(self._fields.is_exact)[0] != 0

    def store_scores(self, fragment: Fragment) -> None:
        ops.st_shared(self._fields.scores[self.lane], fragment)

    def scores(self) -> Fragment:
        return tuple(ops.ld_shared(self._fields.scores[self.lane], num=4))

    def store_factors(self, first: Float32, second: Float32) -> None:
        """Write four numbers a token: lane `t` gives its first two, and lane `16 + t` the others."""
        ops.st_shared(self._fields.factors[mod(self.lane, 16)][self.lane // 16], (first, second))

    def factors(self, token: Int32) -> Floats:
        return tuple(ops.ld_shared(self._fields.factors[token][0], num=4, dtype=Float32))

    def store_decay(self, block: Int32, decay: Floats) -> None:
        """The inverse of `decay`."""
        address = self._fields.decay[block][mod(self.lane, 4)]
        when(self.lane < 4, lambda: ops.st_shared(address, decay))

    def decay(self, block: int) -> Floats:
        """The decay of this lane's four columns of the `block`th square of the state."""
        return tuple(ops.ld_shared(self._fields.decay[block][mod(self.lane, 4)], num=4, dtype=Float32))

    def slowest_decay(self) -> Float32:
        """The largest among four channels. The lanes have all of them."""
        address = self._fields.decay[0][mod(self.lane, self.keys.columns // 4)]
        return reduce(ops.fmax, ops.ld_shared(address, num=4, dtype=Float32))


class Seat(NamedTuple):
    """Where a turn's stage is, and the phase of a barrier that says when it is ready."""

    stage: Int32
    barrier: Int32
    parity: Int32


Role = Callable[[Any, Int32, Int32], None]
"""What one kind of warp does, given the ring, its index among those of its kind, and the lane."""


def warp_index() -> Int32:
    return cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)


def can_trade_registers() -> bool:
    return cula_core.supports("setmaxnreg", action="inc", count=232, arch=cula_core.current_arch())


def lap(turn: Int32, stages: int) -> Int32:
    """The parity of the barriers' phase in which a turn goes through its stage."""
    return Int32(Uint32(turn) // stages) & 1


@dataclass(frozen=True)
class Ring:
    """The chunk of turn `c` goes through stage `c % stages`. There are at least as many stages as preparing warps.

    The block's first `holders` warps hold the state, and the `preparers` after any `spare` ones prepare.
    """

    shape: Shape
    holders: int
    preparers: int
    stages: int
    registers: tuple[int, int] | None = None
    """Those of a holder and of a preparer, if the two trade."""
    by_warpgroups: bool = False
    """Whether the holders multiply as warpgroups."""
    spare: int = 0
    """Idle warps that fill the holders' last warpgroup, since only whole ones can trade registers."""
    blocks: ClassVar[int] = 1
    """How many take one state between them. See `pair`."""
    is_clustered: ClassVar[bool] = False

    @property
    def threads(self) -> int:
        return 32 * (self.holders + self.spare + self.preparers)

    @property
    def rank(self) -> Int32 | int:
        """This block's place among the `blocks`."""
        return 0

    @property
    def values(self) -> tuple[Int32 | int, int]:
        """The first of the values that this block's preparers copy, and their count."""
        return 0, self.shape.value_size

    @cached_property
    def layout(self) -> Struct:
        size = Stage.layout(self.shape).size
        return Struct(
            segments=DIRECT_SEGMENTS,
            stages=Array(self.stages, size + -size % (1024 if self.by_warpgroups else 128)),
            systems=Array(self.preparers, SYSTEM.size),
            barriers=Array(self.stages, Struct(filled=8, empty=8)),
            ticket=16,
            quorum=QUORUM.size,
        )

    @classmethod
    def fitting(cls, shape: Shape, holders: int, preparers: int, arch: str | None = None) -> "Ring":
        """The longest useful ring that fits `arch`: by default, what is being compiled for.

        It has four preparers if there is no room for more.
        """
        sizes = [(preparers, preparers + spare) for spare in (3, 2)] + [
            (4, stages) for stages in (7, 6, 5, 4)
        ]
        rings = (cls(shape, holders, *each) for each in sizes)
        return next(ring for ring in rings if ring.layout.size <= shared_capacity(arch))

    def post(self, ticket: Int32) -> None:
        """Tell all threads what `draw` gave. They can read it after the block's next barrier, such as `start`'s."""
        when(is_drawer(), lambda: ops.st_shared(self._shared.ticket, ticket))

    def ticket(self) -> Int32:
        return ops.ld_shared(self._shared.ticket)[0]

    def start(self) -> None:
        """Set the barriers up."""
        self._initialise(lambda _: 32, 32 * self.holders)
        cute.arch.sync_threads()

    def finish(self) -> None:
        """All threads call it last."""

    def divide(self, prepare: Role, hold: Role) -> None:
        """Run the block."""
        self.start()
        warp, first = warp_index(), self.holders + self.spare

        def preparing() -> None:
            self.give_registers()
            when(warp < first + self.preparers, lambda: prepare(self, warp - first, lane_index()))

        branch(warp >= first, preparing, partial(self.hold, hold, warp))
        self.finish()

    def give_registers(self) -> None:
        if self.registers:
            ops.setmaxnreg("dec", self.registers[1])

    def hold(self, role: Role, warp: Int32) -> None:
        if self.registers:
            ops.setmaxnreg("inc", self.registers[0])
        when(not self.spare or warp < self.holders, lambda: role(self, warp, lane_index()))

    def rotation(self, preparer: Int32) -> tuple[Int32, int]:
        """A preparing warp's first turn, and the turns from one of its own to the next."""
        return preparer, self.preparers

    def system(self, preparer: Int32) -> Int32:
        """Room for a triangular system, which one preparing warp has to itself."""
        return self._shared.systems[preparer]

    def quorum(self) -> Quorum:
        return Quorum(self._shared.quorum, self.holders)

    def seat(self, turn: Int32) -> Seat:
        """Where the holders find a turn."""
        return self._seat(mod(turn, self.stages), lap(turn, self.stages))

    def vacancy(self, turn: Int32) -> Seat:
        """Where a preparer puts a turn, and what it must wait for first."""
        return Seat(self.seat(turn).stage, self._barriers(turn).empty, lap(turn, self.stages) ^ 1)

    def await_stage(self, seat: Seat, lane: Int32) -> Stage:
        await_phase(seat.barrier, seat.parity)
        return self.stage(seat.stage, lane)

    def is_filled(self, seat: Seat) -> Boolean:
        """It does not wait."""
        return ops.mbarrier_test_wait(seat.barrier, seat.parity)

    def stage(self, address: Int32, lane: Int32) -> Stage:
        return Stage(address, self.shape, lane, GroupTile if self.by_warpgroups else PanelTile)

    def settled(self, rows: Any) -> Any:
        """Results of `update_state`, once they can be used."""
        return awaited(rows) if self.by_warpgroups else rows

    def show_tiles(self) -> None:
        """Let the tensor cores see what this thread has seen. It waits for the thread's stores to global memory too."""
        if self.by_warpgroups:
            ops.fence_proxy("async", space="shared")

    def mark_filled(self, turn: Int32) -> None:
        """The stage counts as filled once this thread's asynchronous copies have landed too."""
        ops.cp_async_mbarrier_arrive(self._barriers(turn).filled)
        ops.mbarrier_arrive(self._barriers(turn).filled)

    def hand_on(self, turn: Int32, lane: Int32) -> None:
        """Give a prepared stage to all that hold the state."""
        self.show_tiles()
        self.mark_filled(turn)

    def mark_empty(self, turn: Int32, lane: Int32) -> None:
        """Every lane arrives. With one for its warp, racecheck reports the other lanes' reads."""
        ops.mbarrier_arrive(self._barriers(turn).empty)

    def _initialise(self, fillers: Callable[[int], int], emptiers: int) -> None:
        """One thread does it. With a thread a stage, racecheck counts the idle threads' addresses as written too."""

        def initialise() -> None:
            barriers = self._shared.barriers
            for stage in range(self.stages):
                ops.mbarrier_init(barriers[stage].filled, fillers(stage))
                ops.mbarrier_init(barriers[stage].empty, emptiers)

        when(cute.arch.thread_idx()[0] == 0, initialise)

    def _seat(self, place: Int32, parity: Int32) -> Seat:
        return Seat(self._shared.stages[place], self._shared.barriers[place].filled, parity)

    def _barriers(self, turn: Int32) -> Any:
        return self._shared.barriers[mod(turn, self.stages)]

    @property
    def _shared(self) -> Any:
        return self.layout.at(dynamic_shared(1024))
