"""A slot's journal: its latest updates, kept beside its state so that the state is written only now and then.

A block takes a whole head, so each cursor has one owner. The heads of a slot fill and empty together.

A narrow entry is in fp16. Its u and its key are each divided by a power of two that brings them into range, and its
note has the product of the two. A decay by channel is kept as its logarithm, so a slow one loses nothing.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, Final, NamedTuple

import cutlass
from cutlass import Boolean, Float16, Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.device.flow import either, pick, when
from cula_kernels.device.math import QUAD, WARP, Floats, mod, narrow
from cula_kernels.recurrent.share import read_quad
from cula_kernels.recurrent.variant import JournalForm, Parts

_INFINITY: Final = 0x7F800000
_TOP_EXPONENT: Final = 127 + 14
"""That of the largest number of a narrow vector, with fp32's bias."""


class JournalCursor(NamedTuple):
    """The four bytes of a head's word. Whatever they hold, `read` gives places within the journal."""

    entries: Int32
    """How many belong to the slot's state."""
    start: Int32
    """Where the latest drafts begin."""
    drafts: Int32
    """How many await their commit."""
    bank: Int32
    """Which of the arrays of keys is in use."""

    @classmethod
    def read(cls, word: Int32, form: JournalForm) -> "JournalCursor":
        entries, start = (cutlass.min(word >> shift & 255, Int32(form.capacity)) for shift in (0, 8))
        drafts = cutlass.min(word >> 16 & 255, form.capacity - start)
        return cls(entries, start, drafts, word >> 24 & form.banks - 1)

    def word(self) -> Int32:
        return Int32(self.entries | self.start << 8 | self.drafts << 16 | self.bank << 24)


class Update(NamedTuple):
    """Where the fp32 vectors of one token and head lie."""

    u: Any
    k: Any
    decay: Any


class Journal:
    """One head's, as the threads that own it see it. Making it starts the load of the cursor.

    Another block's is a *guess*, which serves only to `prefetch`.
    """

    def __init__(
        self, form: JournalForm, rows: cute.Tensor, slot: Int64, head: Int32, *, is_guess: bool = False
    ) -> None:
        self.form, self._row, self._head = form, rows[slot, None].iterator, head
        order: Any = {"sem": "relaxed"} if is_guess else {}
        self._word = ops.ld_global(self._row + head, dtype=Int32, **order)[0]

    @property
    def cursor(self) -> JournalCursor:
        return JournalCursor.read(self._word, self.form)

    def forget_unless(self, counts: Boolean) -> None:
        self._word = pick(counts, self._word, 0)

    def move_to(self, cursor: JournalCursor) -> None:
        """One thread calls it, after all have read the cursor."""
        ops.st_global(self._row + self._head, (cursor.word(),), sem="relaxed")

    def entry(self, j: Any, bank: Int32) -> Parts:
        form, head = self.form, self._head
        arrays = Parts(head, head, head // form.group * form.banks + bank, head)
        parts = zip(form.starts, arrays, form.words, strict=False)
        return Parts(*(self._row + (start + (i * form.capacity + j) * size) for start, i, size in parts))

    def prefetch(self) -> None:
        """The block's first thread asks L2 for the entries."""
        count, bank = self.cursor.entries, self.cursor.bank

        def ask() -> None:
            for start, size in zip(self.entry(0, bank), self.form.words, strict=True):
                if size:
                    ops.cp_async_bulk_prefetch(start, (4 * size * count + 15) & -16)

        when((cute.arch.thread_idx()[0] == 0) & (count > 0), ask)

    def write(self, j: Int32, bank: Int32, update: Update) -> None:
        """One warp makes entry j of vectors in shared memory."""
        form, entry = self.form, self.entry(j, bank)
        u, k = _quads(update.u, form.value_size), _quads(update.k, form.key_size)
        decay = _quads(update.decay, form.key_size) if form.by_channel else []
        scale = Float32(1)
        if form.is_narrow:
            (u, of_u), (k, of_k) = _in_range(u), _in_range(k)
            decay, scale = [tuple(ops.lg2(x, ftz=True) for x in quad) for quad in decay], of_u * of_k
        note = scale, *ops.ld_shared(update.decay, dtype=Float32)
        when(_lane() == 0, partial(ops.st_global, entry.note, note))
        for start, size, quads, wanted in zip(
            entry[1:], form.words[1:], (u, k, decay), self._owns()[1:], strict=True
        ):
            for i, quad in enumerate(quads):
                words = narrow(quad, Float16) if form.is_narrow else quad
                place = len(words) * (WARP * i + _lane())
                when((place < size) & wanted, partial(ops.st_global, start + place, words))

    def move(self, source: Int32, target: Int32) -> None:
        """One warp copies an entry. A lane takes the same words of every entry."""
        bank, copies = self.cursor.bank, []
        parts = zip(
            self.entry(source, bank), self.entry(target, bank), self.form.words, self._owns(), strict=True
        )
        zeros = (Int32(0),) * 2
        for old, new, size, is_own in parts:
            for place in (first + 2 * _lane() for first in range(0, size, 2 * WARP)):
                wanted, load = (place < size) & is_own, partial(ops.ld_global, old + place, num=2)
                copies.append((wanted, new + place, either(wanted, load, lambda: zeros, zeros)))
        for wanted, address, words in copies:
            when(wanted, partial(ops.st_global, address, words))

    def _owns(self) -> Parts:
        """The first of the heads that share a key writes it."""
        return Parts(True, True, mod(self._head, self.form.group) == 0, True)


def drop_journal(rows: cute.Tensor, slot: Int64, head: Int32) -> None:
    """The block's first thread empties it, after all have read its cursor."""
    cursor = rows[slot, None].iterator + head
    when(cute.arch.thread_idx()[0] == 0, lambda: ops.st_global(cursor, (Int32(0),), sem="relaxed"))


def _lane() -> Int32:
    return mod(cute.arch.thread_idx()[0], WARP)


def _quads(vector: cute.Pointer, size: int) -> list[Floats]:
    """A lane that has no quad left reads the last one again."""
    places = (
        cutlass.min(first + QUAD * _lane(), Int32(size - QUAD)) for first in range(0, size, QUAD * WARP)
    )
    return [read_quad(vector + place) for place in places]


def _in_range(quads: Sequence[Floats]) -> tuple[list[Floats], Float32]:
    """A warp's vector over a power of two that suits its finite numbers, and that power."""
    exponents = (ops.bitcast(x, Int32) & _INFINITY for quad in quads for x in quad)
    largest = reduce(cutlass.max, (pick(each == _INFINITY, Int32(0), each) for each in exponents))
    excess = cutlass.max(ops.redux(largest, op="max"), Int32(15 << 23)) - (_TOP_EXPONENT << 23)
    factor, power = (ops.bitcast((127 << 23) + each, Float32) for each in (-excess, excess))
    return [tuple(x * factor for x in quad) for quad in quads], power
