"""How verify leaves its drafts in a journal: past the cursor, where they count for nothing until their commit."""

from cutlass import Int32, cute

from cula_core import ops
from cula_kernels.device.flow import pick, repeat, when
from cula_kernels.device.math import WARP
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.answers import LANES, Answers
from cula_kernels.recurrent.entries import Entries
from cula_kernels.recurrent.journal import Journal, JournalCursor, Update
from cula_kernels.recurrent.share import Share
from cula_kernels.speculative.board import Board


def keep_drafts(
    journal: Journal,
    entries: Entries,
    rows: Share,
    board: Board,
    writes: Answers,
    count: Int32,
    stored: cute.Tensor,
) -> None:
    """All threads call it, with the u of their rows. Where `count` drafts do not fit, the entries go into the state."""
    thread, cursor, form, values = cute.arch.thread_idx()[0], journal.cursor, journal.form, entries.spare()
    for result, u in enumerate(writes):
        ops.st_shared(values + ((LANES * result + rows.lane) * form.value_size + rows.first_row), u)
    ops.barrier_sync(0)
    is_full = cursor.entries + count > form.capacity
    start = pick(is_full, Int32(0), cursor.entries)
    bank = pick(is_full, cursor.bank ^ form.banks - 1, cursor.bank)

    def write(t: Int32) -> None:
        journal.write(start + t, bank, Update(values + t * form.value_size, board.key(t), board.decay(t)))

    def fold_in() -> None:
        """The state comes again from L2, since the registers could not keep it."""
        state = rows.fetch_state(stored)
        issue_loads()
        entries.advance(state, stored)

    repeat(thread // WARP, count, rows.sharing.threads // WARP, write)
    when(thread == 0, lambda: journal.move_to(JournalCursor(start, start, count, bank)))
    when(is_full, fold_in)
