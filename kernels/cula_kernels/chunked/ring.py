"""The ring of shared-memory stages through which the preparing warps hand chunks to the state's warps."""

from functools import partial
from typing import Any

from cutlass import Float32, Int32, Uint32, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK, Shape
from cula_kernels.chunked.solve import SYSTEM
from cula_kernels.device.flow import await_phase, when
from cula_kernels.device.math import Floats, mod
from cula_kernels.device.shared import Array, Struct, dynamic_shared, shared_capacity
from cula_kernels.device.tiles import Fragment, Tile, has_channels


class Stage:
    """All that the state's warps need to know of one chunk. No part of it depends on the state."""

    @staticmethod
    def layout(shape: Shape) -> Struct:
        key_size = shape.key_size
        tile = Tile.size(key_size)
        return Struct(
            queries=tile,  # G(-1, t) q_t
            keys=tile,  # G(-1, t) k_t, which read the state
            updates=tile,  # G(t, 15) k_t, which write to it
            values=Tile.size(max(key_size, shape.value_size)),  # v_t, and until that is copied, scratch
            inverse=Tile.size(CHUNK),  # see `solve`
            scores=Array(32, 16),  # a fragment: what each token's write adds to each output
            factors=Array(CHUNK, Array(2, 8)),  # four fp32 a token, of the rule's choice
            decay=Array(
                key_size // 16, Array(4, Array(2, 8))
            ),  # G(-1, 15): by square, by lane % 4, in two pairs
            votes=Struct(vanished=Array(8, 4), stop=16),  # see `summary`
        )

    def __init__(self, fields: Any, shape: Shape, lane: Int32) -> None:
        self._fields, self.lane = fields, lane
        self.queries, self.keys, self.updates = (
            Tile(each, shape.key_size, lane) for each in (fields.queries, fields.keys, fields.updates)
        )
        self.values = Tile(fields.values, max(shape.key_size, shape.value_size), lane)
        self.scratch = Tile(fields.values, shape.key_size, lane)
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

    def store_decay(self, decay: list[Float32]) -> None:
        """Write the decay over the chunk of this lane's channels."""
        for i in range(0, len(decay), 2):
            pair = (len(decay) * self.lane + i) // 2
            address = self._fields.decay[pair // 8][mod(pair, 4)][mod(pair // 4, 2)]
            is_own = has_channels(self.lane, len(decay), self.keys.columns)
            when(is_own, partial(ops.st_shared, address, decay[i : i + 2]))

    def decay(self, block: int) -> Floats:
        """The decay of this lane's four columns of the `block`th square of the state."""
        return tuple(ops.ld_shared(self._fields.decay[block][mod(self.lane, 4)][0], num=4, dtype=Float32))


class Ring:
    """The chunk of turn `c` goes through stage `c % stages`. There are at least as many stages as preparing warps.

    The block's first `holders` warps hold the state, and the `preparers` after them prepare.
    """

    def __init__(self, shape: Shape, holders: int, preparers: int, stages: int) -> None:
        self.shape, self.holders, self.preparers, self.stages = shape, holders, preparers, stages
        self.threads = 32 * (holders + preparers)
        self.layout = Struct(
            stages=Array(stages, Stage.layout(shape)),
            systems=Array(preparers, SYSTEM.size),
            barriers=Array(stages, Struct(filled=8, empty=8)),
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
        return cute.arch.make_warp_uniform(thread // 32), mod(thread, 32)

    def system(self, preparer: Int32) -> Int32:
        """Room for a triangular system, which one preparing warp has to itself."""
        return self._shared.systems[preparer]

    def await_empty(self, turn: Int32, lane: Int32) -> Stage:
        await_phase(self._barriers(turn).empty, self._parity(turn) ^ 1)
        return self._stage(turn, lane)

    def await_filled(self, turn: Int32, lane: Int32) -> Stage:
        await_phase(self._barriers(turn).filled, self._parity(turn))
        return self._stage(turn, lane)

    def mark_filled(self, turn: Int32) -> None:
        """The stage counts as filled once this thread's asynchronous copies have landed too."""
        ops.cp_async_mbarrier_arrive(self._barriers(turn).filled)
        ops.mbarrier_arrive(self._barriers(turn).filled)

    def mark_empty(self, turn: Int32) -> None:
        ops.mbarrier_arrive(self._barriers(turn).empty)

    def _stage(self, turn: Int32, lane: Int32) -> Stage:
        return Stage(self._shared.stages[mod(turn, self.stages)], self.shape, lane)

    def _barriers(self, turn: Int32) -> Any:
        return self._shared.barriers[mod(turn, self.stages)]

    def _parity(self, turn: Int32) -> Int32:
        return Int32(Uint32(turn) // self.stages) & 1

    @property
    def _shared(self) -> Any:
        return self.layout.at(dynamic_shared())
