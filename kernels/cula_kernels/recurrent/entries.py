"""A journal's entries in shared memory, and the two ways in which a block applies them.

An entry is the three vectors of one token's `S <- S Diag(decay) + u k^T`. With G(j) the product of the decays after
entry j, and S the pool's state, the slot's state and its answer to a vector x are

    S Diag(G(-1)) + sum_j u_j (G(j) k_j)^T                (1)
    S (G(-1) x) + sum_j u_j (G(j) k_j . x)                (2)

A kernel that stores the state needs (1). The others take (2), in which an entry costs next to nothing. Keys only shrink
on the way, so any gate is safe.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cula_core import ops
from cula_core.plugin import raw
from cula_kernels.device.flow import fold, pick, repeat, when
from cula_kernels.device.math import QUAD, WARP, Channels, times
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.device.shared import dynamic_shared
from cula_kernels.recurrent.journal import Journal
from cula_kernels.recurrent.share import Rows, Share
from cula_kernels.recurrent.step import Prepared, decayed, written
from cula_kernels.recurrent.transit import Transit
from cula_kernels.recurrent.variant import MAX_DRAFTS, JournalForm


class Probes(NamedTuple):
    """A token's key and query, times all of the decay since the last entry. A recurrence with no beta needs no key."""

    k: Channels
    q: Channels


def _sizes(form: JournalForm) -> list[int]:
    """Of G(-1), and of every entry's key, decay, u and pairs."""
    each = form.key_size, form.key_size, form.value_size, 2 * MAX_DRAFTS
    return [form.key_size, *(form.capacity * size for size in each)]


def shared_bytes(form: JournalForm | None) -> int:
    return 0 if form is None else 4 * sum(_sizes(form))


class Entries:
    """Making it starts their copy into dynamic shared memory, from `offset` on. All `threads` of the block do so."""

    def __init__(self, journal: Journal, threads: int, offset: int = 0) -> None:
        self._form, self.count, self._thread = journal.form, journal.count, cute.arch.thread_idx()[0]
        form, sizes = journal.form, _sizes(journal.form)
        first = raw.cute_pointer(dynamic_shared() + offset, "shared", Float32, 16)
        self._total, self._keys, self._decays, self._values, self._pairs = (
            first + sum(sizes[:i]) for i in range(len(sizes))
        )
        for start in range(0, form.capacity * form.value_size, QUAD * threads):
            place = start + QUAD * self._thread
            copy = partial(ops.cp_async, self._values + place, journal.entry(0).u.iterator + place, cop="cg")
            when(place < self.count * form.value_size, copy)

        def copy_channel(j: Int32) -> None:
            entry, place = journal.entry(j), j * form.key_size + self._thread
            ops.cp_async(self._keys + place, entry.k.iterator + self._thread, size=4)
            ops.cp_async(self._decays + place, entry.decay.iterator + self._thread * form.by_channel, size=4)

        repeat(0, self._own_count(), 1, copy_channel)
        ops.cp_async_commit_group()

    def settle(self) -> None:
        """Wait for the copy, and apply each G. A barrier of the block must part this from the methods below."""

        def shrink_key(i: Int32, later: Float32) -> Float32:
            place = (self.count - 1 - i) * self._form.key_size + self._thread
            (k,), (decay,) = (
                ops.ld_shared(each + place, dtype=Float32) for each in (self._keys, self._decays)
            )
            ops.st_shared(self._keys + place, (k * later,))
            return later * decay

        ops.cp_async_wait_group(0)
        total = fold(0, self._own_count(), 1, shrink_key, Float32(1))
        when(self._thread < self._form.key_size, lambda: ops.st_shared(self._total + self._thread, (total,)))

    def advance(self, share: Share, state: Rows) -> Rows:
        """(1), for a thread's part of the state. It settles the entries itself."""

        def add(j: Int32, state: Rows) -> Rows:
            return written(
                state, self._key(share, j), share.read_per_row(self._values + j * self._form.value_size)
            )

        self.settle()
        ops.barrier_sync(0)
        rows: Rows = fold(0, self.count, 1, add, decayed(state, self._whole_decay(share)))
        return rows

    def for_pool(self, share: Share, probes: Probes) -> Probes:
        """What the pool's state is multiplied by in (2)."""
        total = self._whole_decay(share)
        return Probes(*(times(each, total) for each in probes))

    def relate(self, share: Share, t: Any, probes: Probes, j: Int32, wanted: Boolean | bool = True) -> None:
        """A group of lanes leaves the inner products in (2) for token t and entry j."""
        key = self._key(share, j)
        pair = tuple(share.dot(each, key) if each else Float32(0) for each in probes)
        when((share.lane == 0) & wanted, lambda: ops.st_shared(self._pair(t, j), pair))

    def add_answers(
        self, tokens: Sequence[Any], row: Int32, sums: Sequence[Sequence[Sequence[Float32]]]
    ) -> Any:
        """Add the sum in (2), once a barrier has followed `relate`.

        `sums` has the answers to keys and then those to queries, each by token, and then by row from `row` on.
        """
        rows: Any = len(sums[0][0])

        def add(j: Int32, sums: Any) -> Any:
            u = ops.ld_shared(self._values + (j * self._form.value_size + row), num=rows, dtype=Float32)
            pairs = [ops.ld_shared(self._pair(t, j), num=2, dtype=Float32) for t in tokens]
            return [
                [
                    [x + pair[i] * y for x, y in zip(own, u, strict=True)]
                    for own, pair in zip(each, pairs, strict=True)
                ]
                for i, each in enumerate(sums)
            ]

        return fold(0, self.count, 1, add, [list(map(list, each)) for each in sums])

    def take_token(self, share: Share, state: Rows, token: Prepared, v: Float32) -> tuple[Float32, Float32]:
        """By (2), the u and the unscaled output of the thread's own row. It settles the entries itself."""
        probes = Probes(times(token.k, token.decay) if token.beta else (), times(token.q, token.decay))
        group, overlap = self._thread // share.sharing.lanes, share.dot(token.q, token.k)
        self.settle()
        ops.barrier_sync(0)
        relate = partial(
            self.relate, share, 0, probes, cutlass.min(group, self.count - 1), group < self.count
        )
        when((group & -(WARP // share.sharing.lanes)) < self.count, relate)
        sums = [[(share.own_dot(state, x) if x else Float32(0),)] for x in self.for_pool(share, probes)]
        ops.barrier_sync(0)
        ((recalled,),), ((answer,),) = self.add_answers([0], share.own_row, sums)
        u = token.beta[0] * (v - recalled) if token.beta else v
        return u, answer + u * overlap

    def _own_count(self) -> Int32:
        """Thread c copies and shrinks channel c of every key, so it need not wait for another."""
        count: Int32 = pick(self._thread < self._form.key_size, self.count, 0)
        return count

    def _whole_decay(self, share: Share) -> Channels:
        return share.read_channels(self._total, self._form.key_size)

    def _key(self, share: Share, j: Int32) -> Channels:
        return share.read_channels(self._keys + j * self._form.key_size, self._form.key_size)

    def _pair(self, t: Any, j: Int32) -> cute.Pointer:
        return self._pairs + 2 * (j * MAX_DRAFTS + t)


def slot_state(journal: Journal, transit: Transit, share: Share, stored: cute.Tensor) -> Rows:
    """A thread's part of (1), from memory. All threads of the block call it."""
    fetched = transit.fetch(share, stored)
    issue_loads()
    return Entries(journal, share.sharing.threads, transit.shared_bytes()).advance(share, fetched())
