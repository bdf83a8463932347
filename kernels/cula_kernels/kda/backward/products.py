"""`do_t . r_j` and `x_t . r_j` for the pairs of a chunk's tokens, which every warp of `gradients` needs."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Final

from cutlass import Int32

from cula_core import ops
from cula_kernels.chunked.squares import Operand, Square, position
from cula_kernels.chunked.work import narrow, remainder
from cula_kernels.flow import pick, when
from cula_kernels.indexing import mod

RUNS: Final = (1, 2, 4, 8)
"""A pair of tokens lies in two neighbouring runs of one of these lengths."""


@dataclass(frozen=True)
class Products:
    """8 x 8 blocks in shared memory, with a row for t and a column for j, each as the sum of two terms in bf16.

    The pairs of each length of run have blocks of their own, one for each half of the chunk that j may be in.
    """

    address: Any
    lane: Int32
    size: ClassVar[int] = 512 * (2 * len(RUNS) - 1)

    def store(self, of_x: Int32, half: Int32, columns: Square) -> None:
        """Write one kind of product, given its columns of one half."""
        terms = narrow(columns), narrow(remainder(columns))
        within = [pick(half == 0, *words) for words in terms]
        row = 256 * of_x + 16 * mod(self.lane, 16)
        for run in RUNS[:-1]:
            ops.stmatrix(self._blocks(run, half) + row, [word & self._mask(run) for word in within])
        when(half == 0, partial(ops.stmatrix, self._blocks(8, 0) + row, [words[1] for words in terms]))

    def load(self, run: int, half: int, *, transposed: bool) -> Operand:
        """The two terms of `do . r`, and then those of `x . r`. As they are, a right operand sums over j."""
        return tuple(ops.ldmatrix(self._blocks(run, half) + 16 * self.lane, num=4, trans=transposed))

    def _blocks(self, run: int, half: Any) -> Int32:
        return self.address + 512 * (2 * RUNS.index(run) + half)

    def _mask(self, run: int) -> Int32:
        mask = Int32(0)
        for element, bits in enumerate((0xFFFF, -0x10000)):
            t, j = position(self.lane, element)
            mask |= pick((t > j) & ((t ^ j) // run == 1), Int32(bits), 0)
        return mask
