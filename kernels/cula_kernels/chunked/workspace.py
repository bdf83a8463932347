"""A launch's scratch memory for states: those that blocks hand over, and the summaries of segments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from cula_core import ops
from cula_kernels.chunked.problem import Integer, Problem
from cula_kernels.chunked.rule import Retracer
from cula_kernels.device.flow import either, pick, when
from cula_kernels.device.math import mod, narrow, remainder
from cula_kernels.device.tiles import Square

_FACTOR: Final = 256
"""The bytes that a summary's factor has to itself."""


@dataclass(frozen=True)
class Workspace:
    """It has a state for each block to hand over, the summaries, and a state for each chain.

    A summary is E in fp32, stored `[K, V]`. M is an fp32 *factor*, which is 0 if it has vanished. Where M is a matrix
    any other factor is 1, and `M^T` follows as left fragments, each the sum of two terms in bf16. A chain's state is a
    copy of its initial one, which the sweep may overwrite before it has read it.
    """

    rule: Retracer
    address: Integer
    blocks: Integer
    summaries: Integer
    has_spares: Any = False
    """Whether each block has a second state, to set its own aside in. A launch with `Pool.columns` needs that."""

    @classmethod
    def of(cls, rule: Retracer, problem: Problem) -> "Workspace":
        has_spares = 0 if problem.pool is None else pick(problem.pool.columns > 0, Int64(1), 0)
        return cls(rule, problem.workspace, problem.blocks, problem.summaries, has_spares)

    def handover(self, block: Integer) -> Integer:
        return self.address + block * self.rule.shape.state_bytes

    def spare(self, block: Integer) -> Integer:
        return self.handover(self.blocks + block)

    def summary(self, index: Integer) -> Integer:
        shape = self.rule.shape
        size = shape.state_bytes + _FACTOR + 4 * shape.key_size**2 * self.rule.mixes_channels
        return self.spare(self.blocks * self.has_spares) + index * size

    def initial(self, index: Integer) -> Integer:
        """There are fewer of them than blocks."""
        return self.summary(self.summaries) + index * self.rule.shape.state_bytes


def entry_address(rule: Retracer, problem: Problem, previous: Int32, head: Int32) -> Int64:
    """Where `chain` leaves the state at which a segment starts, given its `Segment.previous`."""
    workspace, index = (
        Workspace.of(rule, problem),
        pick(previous < 0, -2 - previous, previous) * problem.heads + head,
    )
    return pick(previous < 0, workspace.initial(index), workspace.summary(index))


class Record:
    """A warp's 16 channels of one summary. Its squares of a state have a row a channel and a column a value."""

    def __init__(self, rule: Retracer, address: Int64, warp: Int32, lane: Int32) -> None:
        self.rule, self.warp, self.lane, shape = rule, warp, lane, rule.shape
        self._state = address + Int64(Uint32((16 * warp + lane // 4) * 4 * shape.pitch + 8 * mod(lane, 4)))
        self._factor = address + shape.state_bytes
        self._matrix = self._factor + _FACTOR + Int64(Uint32(warp * 64 * shape.key_size + 16 * lane))

    def store_state(self, block: Any, square: Square) -> None:
        for e in range(0, 8, 2):
            ops.st_global(self._pair(block, e), square[e : e + 2])

    def state(self, block: Any) -> Square:
        return tuple(
            x for e in range(0, 8, 2) for x in ops.ld_global(self._pair(block, e), num=2, dtype=Float32)
        )

    def store_transition(self, squares: Sequence[Square], lasts: Boolean) -> None:
        def store_matrix() -> None:
            for block, square in enumerate(squares):
                for term, values in enumerate((square, remainder(square))):
                    ops.st_global(self._matrix + (1024 * block + 512 * term), narrow(values))

        factor = pick(lasts, Float32(1) if self.rule.mixes_channels else squares[0][0], 0)
        when((self.warp == 0) & (self.lane == 0), lambda: ops.st_global(self._factor, factor))
        when(self.rule.mixes_channels and lasts, store_matrix)

    def factor(self) -> Float32:
        return ops.ld_global(self._factor, dtype=Float32)[0]

    def transition(self, block: int, factor: Float32) -> Any:
        """The two terms of a square of `M^T`."""

        def load() -> Any:
            return tuple(
                ops.ld_global(self._matrix + (1024 * block + 512 * term), num=4, eviction="L1::no_allocate")
                for term in (0, 1)
            )

        nothing = ((Int32(0),) * 4,) * 2
        return either(factor != 0, load, lambda: nothing, nothing)

    def _pair(self, block: Any, element: int) -> Int64:
        return self._state + 64 * block + (element // 2 % 2 * 32 * self.rule.shape.pitch + element // 4 * 32)
