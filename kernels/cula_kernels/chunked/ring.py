"""The ring of shared-memory stages through which the preparing warps hand chunks to the state's warps."""

from dataclasses import dataclass
from typing import Any, Final

from cutlass import Float32, Int32, Uint32, cute

from cula_core import ops
from cula_kernels.chunked.squares import Operand, Tile
from cula_kernels.flow import await_phase, when
from cula_kernels.indexing import mod

WARPS: Final = 4
"""Warps on each side of the ring."""


class Stage:
    """All that the state's warps need to know of one chunk. No part of it depends on the state."""

    def __init__(self, address: Any, key_size: int, lane: Any) -> None:
        tile = Tile.size(key_size)
        self.lane = lane
        self.queries, self.keys, self.updates, self.values = (
            Tile(address + i * tile, key_size, lane) for i in range(4)
        )
        self.mixer = Tile(address + 4 * tile, 16, lane)
        self._scores = self.mixer.address + Tile.size(16)
        self._factors = self._scores + 512
        self._decay = self._factors + 256
        self.end = self._decay + 4 * key_size

    def store_scores(self, operand: Operand) -> None:
        ops.st_shared(self._scores + 16 * self.lane, operand)

    def scores(self) -> Operand:
        return tuple(ops.ld_shared(self._scores + 16 * self.lane, num=4))

    def store_factors(self, first: Float32, second: Float32) -> None:
        """Write four numbers a token: lane `t` gives its first two, and lane `16 + t` the others."""
        ops.st_shared(self._factors + 16 * mod(self.lane, 16) + 8 * (self.lane // 16), (first, second))

    def factors(self, token: Int32) -> tuple[Float32, ...]:
        return tuple(ops.ld_shared(self._factors + 16 * token, num=4, dtype=Float32))

    def store_decay(self, decay: list[Float32]) -> None:
        """Write each channel's decay over the chunk, in the order in which `decay` reads them."""
        for i in range(0, len(decay), 2):
            pair = (len(decay) * self.lane + i) // 2
            ops.st_shared(
                self._decay + pair // 8 * 64 + mod(pair, 4) * 16 + mod(pair // 4, 2) * 8, decay[i : i + 2]
            )

    def decay(self, block: int) -> tuple[Float32, ...]:
        """The decay of this lane's four columns of the `block`th square of the state."""
        return tuple(ops.ld_shared(self._decay + mod(self.lane, 4) * 16 + 64 * block, num=4, dtype=Float32))


@dataclass(frozen=True)
class Ring:
    """The chunk of turn `c` goes through stage `c % stages`. There are at least as many stages as preparing warps."""

    key_size: int
    stages: int

    @classmethod
    def fitting(cls, key_size: int, capacity: int) -> "Ring":
        """The longest useful ring that fits in `capacity` bytes."""
        rings = (cls(key_size, stages) for stages in range(2 * WARPS, WARPS - 1, -1))
        return next(ring for ring in rings if ring.size <= capacity)

    @property
    def size(self) -> int:
        return self._barriers + 16 * self.stages

    def start(self, thread: Int32) -> None:
        def initialise() -> None:
            ops.mbarrier_init(self._filled(thread), 32)
            ops.mbarrier_init(self._filled(thread) + 8, 32 * WARPS)

        when(thread < self.stages, initialise)
        cute.arch.sync_threads()

    def scratch(self, warp: Int32, lane: Int32) -> Tile:
        """A tile that one preparing warp has to itself."""
        return Tile(
            _base() + self.stages * self._stage + warp * Tile.size(self.key_size), self.key_size, lane
        )

    def await_empty(self, turn: Int32, lane: Int32) -> Stage:
        return self._await(turn, lane, 8, 1)

    def await_filled(self, turn: Int32, lane: Int32) -> Stage:
        return self._await(turn, lane, 0, 0)

    def mark_filled(self, turn: Int32) -> None:
        """The stage counts as filled once this thread's asynchronous copies have landed too."""
        ops.cp_async_mbarrier_arrive(self._filled(self._index(turn)))
        ops.mbarrier_arrive(self._filled(self._index(turn)))

    def mark_empty(self, turn: Int32) -> None:
        ops.mbarrier_arrive(self._filled(self._index(turn)) + 8)

    def _await(self, turn: Int32, lane: Int32, offset: int, flip: int) -> Stage:
        index = self._index(turn)
        await_phase(self._filled(index) + offset, Int32(Uint32(turn) // self.stages) & 1 ^ flip)
        return Stage(_base() + index * self._stage, self.key_size, lane)

    def _index(self, turn: Int32) -> Int32:
        return mod(turn, self.stages)

    def _filled(self, index: Int32) -> Int32:
        """The barrier that says a stage is filled. The one that says it is empty follows it."""
        return _base() + self._barriers + 16 * index

    @property
    def _stage(self) -> int:
        return int(Stage(0, self.key_size, None).end)

    @property
    def _barriers(self) -> int:
        return self.stages * self._stage + WARPS * Tile.size(self.key_size)


def _base() -> Int32:
    return cute.arch.get_dyn_smem(Int32, alignment=16).toint()
