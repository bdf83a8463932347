"""A journal's entries in shared memory, and the two ways in which a block applies them.

An entry is the three vectors of one token's `S <- S Diag(decay) + u k^T`. With G(j) the product of the decays after
entry j, and S the pool's state, the slot's state and its answer to a vector x are

    S Diag(G(-1)) + sum_j u_j (G(j) k_j)^T                (1)
    S (G(-1) x) + sum_j u_j (G(j) k_j . x)                (2)

A kernel that stores the state needs (1), and every output comes from (2). Keys only shrink on the way, so any gate is
safe. The sums are products on the tensor cores, over all the places of the journal, with zeros for the empty ones.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Final

import cutlass
from cutlass import Float16, Float32, Int32, cute

from cula_core import ops
from cula_core.plugin import raw
from cula_kernels.device.flow import fold, pick, repeat, when
from cula_kernels.device.math import QUAD, WARP, Floats, mod, plus, times, widen
from cula_kernels.device.ptxas import forget_loads, issue_loads
from cula_kernels.device.shared import Struct, dynamic_shared
from cula_kernels.recurrent.answers import LANES, Answers, Factor, Product, answers, left_factors, pitch_of
from cula_kernels.recurrent.journal import Journal, Update
from cula_kernels.recurrent.share import Fetched, Rows, Share, Sharing, read_quad
from cula_kernels.recurrent.step import decayed, written
from cula_kernels.recurrent.variant import MAX_DRAFTS, JournalForm, Parts

_PLACES: Final = MAX_DRAFTS
_PART: Final = 32
"""The channels over which one warp takes the inner products in (2)."""


def _layout(form: JournalForm, sharing: Sharing, tokens: int) -> Struct:
    """The journal's arrays as they came, then each G(j) k_j, G(-1), and the inner products by part, probe and entry."""
    copies = Parts(*(4 * _PLACES * size for size in form.words))
    return Struct(
        **copies._asdict(),
        slack=max(4 * tokens * form.value_size - copies.k - copies.decay, 0),  # see `Entries.spare`
        keys=4 * _PLACES * pitch_of(form.key_size, sharing),
        total=4 * form.key_size,
        pairs=4 * form.key_size // _PART * 2 * tokens * _PLACES,
    )


def shared_bytes(form: JournalForm, sharing: Sharing, tokens: int = 0) -> int:
    """For the answers to so many tokens, a multiple of four."""
    return _layout(form, sharing, tokens).size


class Entries:
    """Making it starts the copy of the first `count` into dynamic shared memory. All threads call each method."""

    def __init__(self, journal: Journal, share: Share, count: Int32, tokens: int = 0) -> None:
        self._form, self._share, self._count, self._tokens = journal.form, share, count, tokens
        self._thread, self._pitch = cute.arch.thread_idx()[0], pitch_of(self._form.key_size, share.sharing)
        self._group = mod(self._thread, WARP) // LANES
        self._at = _layout(self._form, share.sharing, tokens).at(dynamic_shared())
        targets = (getattr(self._at, name) for name in Parts._fields)
        for target, source, size in zip(
            targets, journal.entry(0, journal.cursor.bank), self._form.words, strict=True
        ):
            for first in range(0, self._form.capacity * size, QUAD * share.sharing.threads):
                place = first + QUAD * self._thread
                when(
                    place < count * size, partial(ops.cp_async, target + 4 * place, source + place, cop="cg")
                )
        ops.cp_async_commit_group()

    def spare(self) -> cute.Pointer:
        """Room for each token's u, in the place of the copies that `settle` has finished with."""
        return _pointer(self._at.k)

    def settle(self) -> None:
        """Wait for the copy, and apply each G. Thread c takes channel c of every key."""
        form, channel = self._form, self._thread

        def shrink_keys(i: Int32, later: Float32) -> Float32:
            places = [_PLACES - 1 - QUAD * i - back for back in range(QUAD)]
            loaded = [self._channel_of(j, channel) for j in places]
            for j, (k, decay) in zip(places, loaded, strict=True):
                key = pick(j < self._count, k * later, 0.0)
                ops.st_shared(self._key(j, channel), (ops.cvt_tf32(key) if form.is_narrow else key,))
                later = pick(j < self._count, later * decay, later)
            return later

        def clear_keys(first: Int32) -> None:
            for j in range(QUAD):
                ops.st_shared(self._key(first + j, channel), (Float32(0),))

        def shrink() -> None:
            unused = (_PLACES - self._count) // QUAD
            repeat(_PLACES - QUAD * unused, _PLACES, QUAD, clear_keys)
            total = fold(unused, _PLACES // QUAD, 1, shrink_keys, Float32(1))
            ops.st_shared(self._at.total + 4 * channel, (total,))

        ops.cp_async_wait_group(0)
        ops.barrier_sync(0)
        when(channel < form.key_size, shrink)
        ops.barrier_sync(0)

    def answers(self, state: Fetched, probe: Callable[[int], cute.Pointer]) -> tuple[Answers, Answers]:
        """(2), as `answers` gives it. `probe(r)` is where this lane's probe of result r lies."""
        share, results, part = self._share, self._tokens // LANES, self._thread // WARP
        offsets = share.quad_offsets(self._form.key_size)
        total, own = _pointer(self._at.total), share.first_channel

        def relate() -> None:
            places = [_PART * part + own + each for each in share.quad_offsets(_PART)]
            keys = [_pointer(self._key(self._group + j, 0)) for j in (0, 8)]
            rows = tuple(tuple(x for place in places for x in read_quad(key + place)) for key in keys)
            found = answers(
                Fetched.of(rows),
                lambda r, i: read_quad(probe(r) + places[i]),
                results,
                is_exact=self._form.is_narrow,
            )
            for kind, by_result in enumerate(found):
                for result, pair in enumerate(by_result):
                    first = self._pair(part, 8 * result + 2 * share.lane + kind, self._group)
                    for j, x in zip((0, 8), pair, strict=True):
                        ops.st_shared(first + j, (x,))

        def for_pool(result: int, i: int) -> Floats:
            return times(read_quad(probe(result) + own + offsets[i]), read_quad(total + own + offsets[i]))

        when(part < self._form.key_size // _PART, relate)
        of_pool = answers(state, for_pool, results, is_exact=state.dtype is not Float32)
        ops.barrier_sync(0)

        def pairs(result: int, _: int) -> Floats:
            parts = range(self._form.key_size // _PART)
            return reduce(
                plus, (read_quad(self._pair(i, 8 * result + self._group, QUAD * share.lane)) for i in parts)
            )

        of_entries = answers(Fetched.of(self._values(share)), pairs, results, is_exact=self._form.is_narrow)
        keys, queries = (
            [list(plus(tuple(a), tuple(b))) for a, b in zip(*each, strict=True)]
            for each in zip(of_pool, of_entries, strict=True)
        )
        return keys, queries

    def advance(self, state: Fetched, target: cute.Tensor, then: Update | None = None) -> None:
        """Store (1), and `then` one more update. It goes two rows at a time, which is all that the registers hold."""
        size, is_exact = self._form.key_size, self._form.is_narrow
        # Column 2 c + e of the h-th product of a quad is its channel 2 e + h, in lane c of the four.
        column = self._group // 2 * self._share.sharing.run + 2 * mod(self._group, 2)
        keys = [_pointer(self._key(QUAD * self._share.lane + j, column)) for j in range(QUAD)]
        for share, pair in zip(self._share.in_pairs(), state.in_pairs(), strict=True):
            lefts = left_factors(self._values(share), is_exact=is_exact)
            rows: Rows = ((), ())
            u = share.read_per_row(then.u) if then else ()
            for offset, quads in zip(share.quad_offsets(size), pair.quads(), strict=True):
                rights = [ops.ld_shared(key + offset, num=2, dtype=Float32) for key in keys]
                decay = read_quad(_pointer(self._at.total) + share.first_channel + offset)
                sums = []
                for h in (0, 1):
                    product = Product(is_frugal=True)
                    for left, first in zip(lefts, (0, 2), strict=True):
                        product.add(
                            left,
                            Factor.of([each[h] for each in rights[first : first + 2]], is_exact=is_exact),
                        )
                    sums.append(product.total())
                added = ([sums[c % 2][2 * i + c // 2] for c in range(QUAD)] for i in (0, 1))
                after = tuple(plus(a, tuple(b)) for a, b in zip(decayed(quads, decay), added, strict=True))
                if then:
                    decay, k = (
                        read_quad(each + share.first_channel + offset) for each in (then.decay, then.k)
                    )
                    after = written(decayed(after, decay), k, u)
                rows = tuple(row + quad for row, quad in zip(rows, after, strict=True))
            share.store_state(target, rows)
            forget_loads()

    def _channel_of(self, j: Int32, channel: Int32) -> tuple[Float32, Float32]:
        """Of entry j's key and decay."""
        form = self._form
        scale, decay = ops.ld_shared(self._at.note + 8 * j, num=2, dtype=Float32)

        def element(start: Int32) -> Float32:
            index = j * form.key_size + channel
            if form.is_narrow:
                return widen(ops.ld_shared(start + 2 * index, element="u16"), Float16)[0]
            return ops.ld_shared(start + 4 * index, dtype=Float32)[0]

        if form.by_channel:
            decay = ops.ex2(element(self._at.decay), ftz=True) if form.is_narrow else element(self._at.decay)
        return element(self._at.k) * scale if form.is_narrow else element(self._at.k), decay

    def _values(self, share: Share) -> Rows:
        """The u of four entries, for each of the lane's rows."""
        form, dtype = self._form, Float16 if self._form.is_narrow else Float32
        size, columns = dtype.width // 8, []
        num: Any = share.sharing.rows * size // 4
        for j in (QUAD * share.lane + i for i in range(QUAD)):
            words = ops.ld_shared(self._at.u + size * (j * form.value_size + share.first_row), num=num)
            columns.append(widen([pick(j < self._count, word, 0) for word in words], dtype))
        return tuple(zip(*columns, strict=True))

    def _key(self, j: Any, channel: Any) -> Int32:
        address: Int32 = self._at.keys + 4 * (j * self._pitch + channel)
        return address

    def _pair(self, part: Any, probe: Any, j: Any) -> cute.Pointer:
        return _pointer(self._at.pairs) + ((part * 2 * self._tokens + probe) * _PLACES + j)


def store_slot_state(
    journal: Journal, share: Share, count: Int32, source: cute.Tensor, target: cute.Tensor
) -> None:
    """(1) for the first `count` entries, from memory to memory. All threads of the block call it."""
    state = share.fetch_state(source)
    issue_loads()
    entries = Entries(journal, share, cutlass.min(count, journal.cursor.entries))
    entries.settle()
    entries.advance(state, target)


def _pointer(address: Int32) -> cute.Pointer:
    return raw.cute_pointer(address, "shared", Float32, 4)
