"""A slot's journal: its latest updates, kept beside its state so that the state is written only now and then.

An entry is the three vectors of one token's `S <- S Diag(decay) + u k^T`. With G(j) the product of the decays after
entry j, the slot's state is

    S Diag(G(-1)) + sum_j u_j (G(j) k_j)^T

so a kernel that has the pool's state in registers gets the slot's for one multiply-add an entry. Keys only shrink on
the way, and any gate is safe. When more entries come than fit, the kernel stores that state and empties the journal.

A block takes a whole head, so each cursor has one owner. The heads of a slot fill and empty together.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cula_core import ops
from cula_core.plugin import raw
from cula_kernels.device.flow import fold, pick, repeat, when
from cula_kernels.device.math import mod
from cula_kernels.device.shared import dynamic_shared
from cula_kernels.recurrent.bounds import clamped
from cula_kernels.recurrent.share import QUAD, WARP, Rows, Share
from cula_kernels.recurrent.step import Prepared, decayed, written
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


def shared_bytes(form: JournalForm | None) -> int:
    """What `Journal.fetch` needs: G(-1), and each entry's key, u and decay."""
    return 0 if form is None else 4 * (form.key_size + form.capacity * (2 * form.key_size + form.value_size))


def move_cursor(row: cute.Pointer, head: Int32, count: Int32) -> None:
    """A barrier must part this from the block's reads of that cursor."""
    when(cute.arch.thread_idx()[0] == 0, lambda: ops.st_global(row + head, (count,)))


class Journal:
    """One head's, as the threads of its block see it. Making it starts the load of the cursor."""

    def __init__(self, form: JournalForm, rows: cute.Tensor, slot: Int64, head: Int32) -> None:
        self._form, self._row, self._head = form, rows[slot, None].iterator, head
        self._thread = cute.arch.thread_idx()[0]
        self._cursor = ops.ld_global(self._row + head, dtype=Int32)[0]

    @property
    def count(self) -> Int32:
        return clamped(self._cursor, 0, self._form.capacity)

    def has_room(self, entries: Any) -> Boolean:
        return self.count + entries <= self._form.capacity

    def fetch(self, share: Share, offset: int = 0) -> Callable[[Rows], Rows]:
        """Start loading the entries, into dynamic shared memory from `offset` on.

        The function that it gives advances a thread's part of the pool's state by them. It is a barrier of the block.
        """
        form, count, thread = self._form, self.count, self._thread
        total = raw.cute_pointer(dynamic_shared() + offset, "shared", Float32, 16)
        keys, values = total + form.key_size, total + form.key_size * (1 + form.capacity)
        for first in range(0, form.capacity * form.value_size, QUAD * share.sharing.threads):
            place = first + QUAD * thread
            copy = partial(ops.cp_async, values + place, self._entry(0).u.iterator + place, cop="cg")
            when(place < count * form.value_size, copy)
        own_count, channel = pick(thread < form.key_size, count, 0), thread if form.by_channel else 0
        own_keys, own_decays = keys + thread, values + (form.capacity * form.value_size + thread)

        def copy_channel(j: Int32) -> None:
            """Thread c takes channel c, so it need not wait for another."""
            entry = self._entry(j)
            ops.cp_async(own_keys + j * form.key_size, entry.k.iterator + thread, size=4)
            ops.cp_async(own_decays + j * form.key_size, entry.decay.iterator + channel, size=4)

        repeat(0, own_count, 1, copy_channel)
        ops.cp_async_commit_group()

        def shrink_key(i: Int32, later: Float32) -> Float32:
            place = (count - 1 - i) * form.key_size
            (k,), (decay,) = (ops.ld_shared(each + place, dtype=Float32) for each in (own_keys, own_decays))
            ops.st_shared(own_keys + place, (k * later,))
            return later * decay

        def add(j: Int32, state: Rows) -> Rows:
            k = share.read_channels(keys + j * form.key_size, form.key_size)
            return written(state, k, share.read_per_row(values + j * form.value_size))

        def advance(state: Rows) -> Rows:
            ops.cp_async_wait_group(0)
            whole = fold(0, own_count, 1, shrink_key, Float32(1))
            when(thread < form.key_size, lambda: ops.st_shared(total + thread, (whole,)))
            ops.barrier_sync(0)
            rows: Rows = fold(0, count, 1, add, decayed(state, share.read_channels(total, form.key_size)))
            return rows

        return advance

    def append(self, share: Share, token: Prepared, u: Float32) -> None:
        """Add a token, whose `u` is that of the thread's own row. With no room, the caller must store the state."""
        when(self.has_room(1), partial(self._write, share, token, u))
        self.move_to(pick(self.has_room(1), self.count + 1, 0))

    def _write(self, share: Share, token: Prepared, u: Float32) -> None:
        entry, group = self._entry(self.count), self._thread // share.sharing.lanes
        share.store_own(entry.u, u)
        when((group == 0) & self._keeps_keys(), lambda: share.store_channels(entry.k, token.k))
        if self._form.by_channel:
            when(group == 1, lambda: share.store_channels(entry.decay, token.decay))
        else:
            when(self._thread == 0, lambda: ops.st_global(entry.decay.iterator, token.decay[:1]))

    def copy_in(self, index: Int32, update: Update) -> None:
        """One warp writes the entry that lies `index` past the cursor."""
        entry, lane, copies = self._entry(self.count + index), mod(self._thread, WARP), []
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
        return mod(self._head, self._form.group) == 0

    def _entry(self, j: Any) -> Update:
        form = self._form
        heads = self._head, self._head // form.group, self._head
        parts = zip(form.starts, heads, form.widths, strict=False)
        return Update.at(
            self._row, *((start + (head * form.capacity + j) * size, size) for start, head, size in parts)
        )
