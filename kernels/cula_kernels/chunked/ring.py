"""The ring of shared-memory stages through which the preparing warps hand chunks to the state's warps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass import Float32, Int32, Uint32, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Shape
from cula_kernels.chunked.solve import SYSTEM
from cula_kernels.device.flow import await_phase, branch, when
from cula_kernels.device.math import Floats, mod
from cula_kernels.device.ptxas import lane_index
from cula_kernels.device.shared import Array, Struct, dynamic_shared, shared_capacity
from cula_kernels.device.tiles import Fragment, Tile
from cula_kernels.device.warpgroup import PanelTile


class Stage:
    """All that the state's warps need to know of one chunk. No part of it depends on the state."""

    @staticmethod
    def layout(shape: Shape, *, panels: bool) -> Struct:
        key_size, width = shape.key_size, max(shape.key_size, shape.value_size)
        tiles = (
            PanelTile.panel_size(4 * CHUNK, width) if panels else 3 * Tile.size(key_size) + Tile.size(width)
        )
        return Struct(
            tiles=tiles,
            inverse=Tile.size(CHUNK),  # see `solve`
            scores=Array(32, 16),  # a fragment: what each token's write adds to each output
            factors=Array(CHUNK, Array(2, 8)),  # four fp32 a token, of the rule's choice
            decay=Array(key_size // 16, Array(4, 16)),  # G(-1, 15): by square, and by lane % 4
            votes=Struct(vanished=Array(8, 4), stop=16),  # see `summary`
        )

    def __init__(self, fields: Any, shape: Shape, lane: Int32, *, panels: bool) -> None:
        def tile(index: int, columns: int) -> Tile:
            if panels:
                return PanelTile(fields.tiles, columns, lane, index * CHUNK, 4 * CHUNK)
            return Tile(fields.tiles + index * Tile.size(shape.key_size), columns, lane)

        self._fields, self.lane = fields, lane
        self.keys = tile(0, shape.key_size)
        """G(-1, t) k_t, which read the state."""
        self.queries = tile(1, shape.key_size)
        """G(-1, t) q_t"""
        self.updates = tile(2, shape.key_size)
        """G(t, 15) k_t, which write to it."""
        self.values = tile(3, max(shape.key_size, shape.value_size))
        """v_t, and until that is copied, scratch."""
        self.votes = fields.votes
        self.inverse = Tile(fields.inverse, CHUNK, lane)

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


@dataclass(frozen=True)
class Ring:
    """The chunk of turn `c` goes through stage `c % stages`. There are at least as many stages as preparing warps.

    The block's first `holders` warps hold the state, and the `preparers` after them prepare.
    """

    shape: Shape
    holders: int
    preparers: int
    stages: int
    registers: tuple[int, int] | None = None
    """Those of a holder and of a preparer, if the two trade."""
    panels: bool = False
    """Whether the holders multiply as warpgroups."""

    @property
    def threads(self) -> int:
        return 32 * (self.holders + self.preparers)

    @cached_property
    def layout(self) -> Struct:
        stage = Stage.layout(self.shape, panels=self.panels)
        return Struct(
            stages=Array(
                self.stages, Struct(stage=stage, padding=-stage.size % (1024 if self.panels else 16))
            ),
            systems=Array(self.preparers, SYSTEM.size),
            barriers=Array(self.stages, Struct(filled=8, empty=8)),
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

    def start(self) -> tuple[Int32, Int32]:
        """Set the barriers up, and return this thread's warp and lane."""
        thread = cute.arch.thread_idx()[0]

        def initialise() -> None:
            ops.mbarrier_init(self._shared.barriers[thread].filled, 32)
            ops.mbarrier_init(self._shared.barriers[thread].empty, 32 * self.holders)

        when(thread < self.stages, initialise)
        cute.arch.sync_threads()
        return cute.arch.make_warp_uniform(thread // 32), lane_index()

    def divide(self, warp: Int32, prepare: Callable[[], None], hold: Callable[[], None]) -> None:
        def role(work: Callable[[], None], action: Any, index: int) -> None:
            if self.registers:
                ops.setmaxnreg(action, self.registers[index])
            work()

        branch(warp >= self.holders, lambda: role(prepare, "dec", 1), lambda: role(hold, "inc", 0))

    def system(self, preparer: Int32) -> Int32:
        """Room for a triangular system, which one preparing warp has to itself."""
        return self._shared.systems[preparer]

    def await_empty(self, turn: Int32, lane: Int32) -> Stage:
        await_phase(self._barriers(turn).empty, self._parity(turn) ^ 1)
        return self._stage(turn, lane)

    def await_filled(self, turn: Int32, lane: Int32) -> Stage:
        await_phase(self._barriers(turn).filled, self._parity(turn))
        return self._stage(turn, lane)

    def show_tiles(self) -> None:
        """Let the tensor cores see what this thread has seen. It waits for the thread's stores to global memory too."""
        if self.panels:
            ops.fence_proxy("async", space="shared")

    def mark_filled(self, turn: Int32) -> None:
        """The stage counts as filled once this thread's asynchronous copies have landed too."""
        ops.cp_async_mbarrier_arrive(self._barriers(turn).filled)
        ops.mbarrier_arrive(self._barriers(turn).filled)

    def mark_empty(self, turn: Int32) -> None:
        """Every lane arrives. With one for its warp, racecheck reports the other lanes' reads."""
        ops.mbarrier_arrive(self._barriers(turn).empty)

    def _stage(self, turn: Int32, lane: Int32) -> Stage:
        return Stage(self._shared.stages[mod(turn, self.stages)].stage, self.shape, lane, panels=self.panels)

    def _barriers(self, turn: Int32) -> Any:
        return self._shared.barriers[mod(turn, self.stages)]

    def _parity(self, turn: Int32) -> Int32:
        return Int32(Uint32(turn) // self.stages) & 1

    @property
    def _shared(self) -> Any:
        return self.layout.at(dynamic_shared(1024 if self.panels else 16))
