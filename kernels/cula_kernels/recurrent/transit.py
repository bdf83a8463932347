"""How a block's rows of a state pass between memory and its threads' registers.

A state stored as `[V, K]` goes straight there. In one stored as `[K, V]`, a warp's rows are a few bytes of each of many
lines, and moving them so costs 15% of the bandwidth. Such a state goes through a tile of shared memory, which the block
fills and empties in whole lines.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final

from cutlass import Float32, Int32, cute

from cula_core import ops
from cula_kernels.device.math import QUAD, mod, narrow, widen
from cula_kernels.device.shared import dynamic_shared, shared_capacity
from cula_kernels.recurrent.share import Rows, Share, Sharing, pieces_of
from cula_kernels.recurrent.variant import PoolForm

_PIECE: Final = 16
"""The bytes of one access. As much padding after each quad of channels parts neighbouring lanes' banks."""
_OTHER_USES: Final = 4 << 10


@dataclass(frozen=True)
class Transit:
    """All threads of the block call each method."""

    form: PoolForm
    sharing: Sharing
    key_size: int

    def shared_bytes(self) -> int:
        """What the launch has to ask for: 0 if there is no tile, or the card has no room for it."""
        size = self._offset(self.key_size)
        return size if self.form.layout == "channels" and size + _OTHER_USES <= shared_capacity() else 0

    def fetch(self, share: Share, state: cute.Tensor) -> Callable[[], Rows]:
        """As `Share.fetch_state`."""
        if not self.shared_bytes():
            return share.fetch_state(state).rows
        for in_tile, in_memory in self._lines(share, state):
            ops.cp_async(in_tile, in_memory, cop="cg")
        ops.cp_async_commit_group()

        def rows() -> Rows:
            ops.cp_async_wait_group(0)
            ops.barrier_sync(0)
            addresses, num = self._runs(share)
            values = widen(
                [word for each in addresses for word in ops.ld_shared(each, num=num)], self.form.dtype
            )
            return tuple(zip(*pieces_of(values, self.sharing.rows), strict=True))

        return rows

    def store(self, share: Share, state: cute.Tensor, rows: Rows) -> None:
        """A thread writes the very part of the tile that it read, so no barrier comes first."""
        if not self.shared_bytes():
            share.store_state(state, rows)
            return
        values = [x for channel in zip(*rows, strict=True) for x in channel]
        addresses, num = self._runs(share)
        words = values if self.form.dtype is Float32 else narrow(values, self.form.dtype)
        for address, run in zip(addresses, pieces_of(words, num), strict=True):
            ops.st_shared(address, run)
        ops.barrier_sync(0)
        lines = list(self._lines(share, state))
        for (_, in_memory), piece in zip(
            lines, [ops.ld_shared(each, num=4) for each, _ in lines], strict=True
        ):
            ops.st_global(in_memory, piece)

    @property
    def _bytes(self) -> int:
        size: int = self.form.dtype.width // 8
        return size

    def _offset(self, channel: Any) -> Any:
        """Of a channel's line in the tile."""
        return channel * self.sharing.block_rows * self._bytes + channel // QUAD * _PIECE

    def _lines(self, share: Share, state: cute.Tensor) -> Iterator[tuple[Int32, cute.Pointer]]:
        """The pieces that this thread copies. Neighbouring threads take neighbouring pieces."""
        thread, per_line = cute.arch.thread_idx()[0], self.sharing.block_rows * self._bytes // _PIECE
        channel, piece, value_size = thread // per_line, mod(thread, per_line), state.shape[0]
        in_tile = dynamic_shared() + self._offset(channel) + piece * _PIECE
        in_memory = state.iterator + (
            channel * value_size + share.block_row + piece * (_PIECE // self._bytes)
        )
        for first in range(0, self.key_size, self.sharing.threads // per_line):
            yield in_tile + self._offset(first), in_memory + first * value_size

    def _runs(self, share: Share) -> tuple[list[Int32], Any]:
        """Where this thread's share lies in the tile, channel by channel, and the registers of one access."""
        starts, width = share.row_runs(self.form.dtype)
        first = (
            dynamic_shared()
            + self._offset(QUAD * share.lane)
            + (share.first_row - share.block_row) * self._bytes
        )
        channels = share.channel_offsets(self.key_size)
        addresses = [first + (self._offset(c) + row * self._bytes) for c in channels for row in starts]
        return addresses, width * self._bytes // 4
