"""How a kernel tells one that runs beside it how far it has come.

Each of its blocks has a *mark* in global memory. That is 0 at first, and says that the block has stored all that it
will for the tokens before it. A token counts from the start of its row of the batch.
"""

from functools import reduce
from typing import Final, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cula_core import ops
from cula_kernels.device.flow import either, persist, pick, when
from cula_kernels.device.math import QUAD, WARP

MOST_BLOCKS: Final = QUAD * WARP
TABLE_BYTES: Final = 4 * MOST_BLOCKS
DONE: Final = 2**31 - 1


class Marks(NamedTuple):
    address: Int64
    blocks: Int32

    def advance(self, block: Int32, token: Int32 | int) -> None:
        """One thread does so, after a barrier that the block's stores came before."""
        ops.red(self.address + Int64(4 * block), Int32(token), op="max", sem="release")

    def reach(self, token: Int32, lane: Int32, known: Int32) -> Int32:
        """Wait until all blocks have come to `token`. A warp's lanes do so together.

        Returns how far they are then. Pass that as `known` the next time, which mostly saves the look.
        """

        def look(_: Int32) -> tuple[Boolean, Int32]:
            marks = ops.ld_global(self.address + Int64(4 * QUAD * lane), num=4, sem="acquire")
            own = (pick(QUAD * lane + i < self.blocks, x, DONE) for i, x in enumerate(marks))
            least = ops.redux(reduce(cutlass.min, own), op="min")
            when(least < token, lambda: ops.nanosleep(500))
            cute.arch.sync_warp()
            return least < token, least

        reached: Int32 = either(known < token, lambda: persist(look, known), lambda: known, known)
        return reached
