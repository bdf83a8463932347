"""One token on a slot that has a journal, for the block that takes one of its heads."""

from cutlass import Boolean, Float32, Int32, cute

from cula_kernels.device.flow import branch, pick, when
from cula_kernels.device.math import WARP, Floats, mod, times
from cula_kernels.recurrent.answers import LANES, pitch_of
from cula_kernels.recurrent.entries import Entries
from cula_kernels.recurrent.journal import Journal, JournalCursor, Update
from cula_kernels.recurrent.share import Fetched, Share
from cula_kernels.recurrent.step import Prepared
from cula_kernels.recurrent.variant import DECODE_ENTRIES


class JournalledStep:
    """Making it starts the copy of the entries. All threads of the block call each method, in their order here."""

    def __init__(self, journal: Journal, share: Share) -> None:
        self._journal, self._share, form = journal, share, journal.form
        self._thread, self._pitch = cute.arch.thread_idx()[0], pitch_of(form.key_size, share.sharing)
        self._entries = Entries(journal, share, journal.cursor.entries, LANES)
        sizes = 2 * self._pitch, form.key_size, form.key_size
        self._probes, *vectors = (cute.arch.alloc_smem(Float32, size, alignment=16) for size in sizes)
        self._update = Update(self._entries.spare(), *vectors)

    def settle(self, channels: Share, token: Prepared) -> None:
        """Publish the token, which every group of `channels` holds, and wait for the entries."""

        def publish() -> None:
            for i, vector in enumerate((token.k, token.q)):
                channels.write_channels(self._probes + i * self._pitch, times(vector, token.decay))
            channels.write_channels(self._update.k, token.k)
            channels.write_channels(self._update.decay, token.decay)

        when(self._thread < channels.sharing.lanes, publish)
        self._overlap = channels.dot(token.q, token.k)
        self._entries.settle()

    def answer(self, token: Prepared, v: Float32, state: Fetched) -> Float32:
        """The unscaled output of the thread's own row."""
        # The two probes stand for all four tokens of a result, so every lane gets the answers.
        probe = self._probes + mod(self._thread // LANES, 2) * self._pitch
        (recalled,), (answer,) = self._entries.answers(state, lambda _: probe)
        u = token.beta[0] * (v - self._own(tuple(recalled))) if token.beta else v
        self._share.store_own(
            cute.make_tensor(self._update.u, cute.make_layout(self._journal.form.value_size)), u
        )
        return self._own(tuple(answer)) + u * self._overlap

    def keep(self, stored: cute.Tensor, state: Fetched, must_flush: Boolean | bool) -> None:
        """Add the token to the journal, or else store the state after it. A barrier has followed `answer`."""
        journal, update, cursor = self._journal, self._update, self._journal.cursor

        def append() -> None:
            journal.write(cursor.entries, cursor.bank, update)
            moved = cursor._replace(entries=cursor.entries + 1, drafts=Int32(0))
            when(self._thread == 0, lambda: journal.move_to(moved))

        def fold_in() -> None:
            self._entries.advance(state, stored, update)
            when(self._thread == 0, lambda: journal.move_to(JournalCursor(*[Int32(0)] * 4)))

        is_full = (cursor.entries >= DECODE_ENTRIES) | must_flush
        branch(is_full, fold_in, lambda: when(self._thread < WARP, append))

    def _own(self, by_row: Floats) -> Float32:
        own, index = by_row[0], self._share.own_row - self._share.first_row
        for i, x in enumerate(by_row[1:], 1):
            own = pick(index == i, x, own)
        return own
