"""A slot's journal: its latest updates, kept beside its state so that the state is written only now and then.

When more entries come than fit, a kernel stores the slot's state and empties the journal.
A block takes a whole head, so each cursor has one owner. The heads of a slot fill and empty together.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.device.bounds import clamped
from cula_kernels.device.flow import pick, when
from cula_kernels.device.math import QUAD, WARP, mod
from cula_kernels.recurrent.share import Share
from cula_kernels.recurrent.step import Prepared
from cula_kernels.recurrent.variant import JournalForm


class Update(NamedTuple):
    """Where the fp32 vectors of one token and head lie."""

    u: cute.Tensor
    k: cute.Tensor
    decay: cute.Tensor

    @classmethod
    def at(cls, start: cute.Pointer, *parts: tuple[Any, int]) -> "Update":
        """Each part is an offset and a size."""
        return cls(*(cute.make_tensor(start + offset, cute.make_layout(size)) for offset, size in parts))


def move_cursor(row: cute.Pointer, head: Int32, count: Int32) -> None:
    """A barrier must part this from the block's reads of that cursor. Other blocks may guess from it at any time."""
    when(cute.arch.thread_idx()[0] == 0, lambda: ops.st_global(row + head, (count,), sem="relaxed"))


class Journal:
    """One head's, as the threads of its block see it. Making it starts the load of the cursor.

    Another block's is a *guess*, which serves only to `prefetch`.
    """

    def __init__(
        self, form: JournalForm, rows: cute.Tensor, slot: Int64, head: Int32, *, is_guess: bool = False
    ) -> None:
        self.form, self._row, self._head = form, rows[slot, None].iterator, head
        self._thread = cute.arch.thread_idx()[0]
        order: Any = {"sem": "relaxed"} if is_guess else {}
        self._cursor = ops.ld_global(self._row + head, dtype=Int32, **order)[0]

    @property
    def count(self) -> Int32:
        return clamped(self._cursor, 0, self.form.capacity)

    def forget_unless(self, counts: Boolean) -> None:
        self._cursor = pick(counts, self._cursor, 0)

    def has_room(self, entries: Any) -> Boolean:
        return self.count + entries <= self.form.capacity

    def prefetch(self) -> None:
        """One thread asks L2 for the entries."""

        def ask() -> None:
            for vector in self.entry(0):
                ops.cp_async_bulk_prefetch(vector.iterator, (4 * cute.size(vector) * self.count + 15) & -16)

        when((self._thread == 0) & (self.count > 0), ask)

    def append(self, share: Share, token: Prepared, u: Float32) -> None:
        """Add a token that is in registers. `u` is that of the thread's own row."""
        entry, group = self.entry(self.count), self._thread // share.sharing.lanes
        share.store_own(entry.u, u)
        when((group == 0) & self._keeps_keys(), lambda: share.store_channels(entry.k, token.k))
        if self.form.by_channel:
            when(group == 1, lambda: share.store_channels(entry.decay, token.decay))
        else:
            when(self._thread == 0, lambda: ops.st_global(entry.decay.iterator, token.decay[:1]))
        self.move_to(self.count + 1)

    def copy_in(self, index: Int32, update: Update) -> None:
        """One warp writes the entry that lies `index` past the cursor."""
        entry, lane, copies = self.entry(self.count + index), mod(self._thread, WARP), []
        for source, target, wanted in zip(update, entry, (True, self._keeps_keys(), True), strict=True):
            size = cute.size(target)
            width: Any = min(size, QUAD)
            for first in range(0, size, QUAD * WARP):
                place = first + width * lane
                piece = ops.ld_global(source.iterator + cutlass.min(place, size - width), num=width)
                copies.append(((place < size) & wanted, target.iterator + place, piece))
        for wanted, address, piece in copies:
            when(wanted, partial(ops.st_global, address, piece))

    def move_to(self, count: Int32) -> None:
        move_cursor(self._row, self._head, count)

    def _keeps_keys(self) -> Boolean:
        """The first of the heads that share a key writes it."""
        return mod(self._head, self.form.group) == 0

    def entry(self, j: Any) -> Update:
        form = self.form
        heads = self._head, self._head // form.group, self._head
        parts = zip(form.starts, heads, form.widths, strict=False)
        return Update.at(
            self._row, *((start + (head * form.capacity + j) * size, size) for start, head, size in parts)
        )
