"""The commit kernel: replay each sequence's accepted drafts on its state, which is read and written once.

Drafts for which a journal has room are only copied there.
"""

from functools import partial
from typing import Any, Final, Literal, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.device.bounds import clamped, is_live
from cula_kernels.device.fakes import Dtype, Size, aligned, strided
from cula_kernels.device.flow import branch, fold, pick, repeat, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import WARP, mod
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.entries import shared_bytes, slot_state
from cula_kernels.recurrent.journal import Journal, Update, move_cursor
from cula_kernels.recurrent.share import Rows, Share, Sharing
from cula_kernels.recurrent.step import decayed, written
from cula_kernels.recurrent.transit import Transit
from cula_kernels.recurrent.variant import MAX_DRAFTS, JournalForm, PoolForm

_LINE: Final = 32
"""The fp32 in a line of the cache."""
_MOST_LINES: Final = 16
"""Those of a draft with the largest heads."""


def draft_of(drafts: cute.Tensor, n: Any, t: Any, head: Any, key_size: int) -> Update:
    """What verifying keeps of one token and head. `drafts` is fp32 `[N, T, HV, V + 2 K]`."""
    value_size = drafts.shape[3] - 2 * key_size
    parts = ((0, value_size), (value_size, key_size), (value_size + key_size, key_size))
    return Update.at(drafts[n, t, head, None].iterator, *parts)


def fake_drafts(batch: Size, length: Size, state_shape: tuple[int, int, int]) -> cute.Tensor:
    heads, value_size, key_size = state_shape
    return aligned(Float32, batch, length, heads, value_size + 2 * key_size)


class Choice(NamedTuple):
    """A tensor that says which of a tree's tokens are accepted."""

    kind: Literal["path", "parents"]
    """A path lists them, and its first `count` entries hold. With parents they are the lineage of token `count - 1`."""
    dtype: type[Numeric]


class CommitKernel(JitFunction):
    def __init__(
        self,
        state_shape: tuple[int, int, int],
        form: PoolForm,
        integers: tuple[type[Numeric], ...],
        choice: Choice | None = None,
        checkpoints: tuple[Dtype, ...] = (None, None),
    ) -> None:
        """`integers` are the dtypes of the indices and the counts, and `checkpoints` of the offsets and their slots."""
        self.state_shape, self.form, self.integers, self.choice = state_shape, form, integers, choice
        self.checkpoints, (_, value_size, key_size) = checkpoints, state_shape
        self.sharing = Sharing.dense(key_size, value_size) if form.journal else form.sharing(key_size)
        self.transit = Transit(form, self.sharing, state_shape[2])

    def fake_arguments(self) -> tuple[object, ...]:
        batch, columns, pool = cute.sym_int(), cute.sym_int(), self.form.fake(self.state_shape)
        return (
            fake_drafts(batch, cute.sym_int(), self.state_shape),
            pool,
            *(strided(dtype, batch) for dtype in self.integers),
            self.choice and strided(self.choice.dtype, batch, cute.sym_int()),
            self.form.fake_null_slot(),
            self.form.fake_journal(pool),
            *(strided(dtype, batch, columns) for dtype in self.checkpoints),
        )

    @cute.jit
    def __call__(
        self,
        drafts: cute.Tensor,
        pool: cute.Tensor,
        indices: cute.Tensor,
        counts: cute.Tensor,
        tree: cute.Tensor | None,
        null_slot: Int64 | None,
        journal: cute.Tensor | None,
        offsets: cute.Tensor | None,
        kept_indices: cute.Tensor | None,
        stream: CUstream,
    ) -> None:
        blocks = drafts.shape[0] * self.sharing.blocks_per_state(self.state_shape)
        self.commit((drafts, pool, indices, counts, tree, null_slot, journal, offsets, kept_indices)).launch(
            **self.sharing.launch_shape(blocks, resident=self._resident()),
            smem=self.transit.shared_bytes() + shared_bytes(self.form.journal),
            stream=stream,
        )

    def _resident(self) -> int:
        """Small blocks hold many rows a thread, and two drafts beside them."""
        return 384 if self.sharing.threads < 256 else 512

    @cute.kernel
    def commit(self, tensors: Bundle) -> None:
        self._run(*tensors)

    def _run(
        self,
        drafts: cute.Tensor,
        pool: cute.Tensor,
        indices: cute.Tensor,
        counts: cute.Tensor,
        tree: cute.Tensor | None,
        null_slot: Int64 | None,
        rows: Any,
        offsets: Any,
        kept_indices: Any,
    ) -> None:
        n, head, first_row = self.sharing.locate(cute.arch.block_idx()[0], self.state_shape)
        share, slot = Share(self.sharing, first_row, aligned=True), Int64(indices[n])
        count, accepted = clamped(Int64(counts[n]), 0, drafts.shape[1]), None
        if self.choice is not None and tree is not None:
            follow = _on_path if self.choice.kind == "path" else _lineage
            accepted = follow(tree[n, None], count, drafts.shape[1])
            count = ops.popc(accepted)

        def draft(i: Any) -> Update:
            """The i-th accepted draft. A parent comes before its children, so they go in the order of the tokens."""
            t = i if accepted is None else _nth_token(accepted, i)
            return draft_of(drafts, n, t, head, self.state_shape[2])

        def load(i: Any) -> tuple[Any, ...]:
            u, k, decay = draft(i)
            return share.load_per_row(u), share.load_channels(k), share.load_channels(decay)

        def replay(state: Rows, loaded: Any) -> Rows:
            u, k, decay = loaded
            return written(decayed(state, decay), k, u)

        def load_and_replay(i: Int32, carried: Any) -> Any:
            following = load(i)
            issue_loads()
            return replay(*carried), following

        def update() -> None:
            stored = pool[slot, head, None, None]
            carried = fold(1, count, 1, load_and_replay, (self.transit.fetch(share, stored)(), first))
            self.transit.store(share, stored, replay(*carried))

        def advanced(journal: Journal | None, tokens: Int32) -> Rows:
            """The slot's state after so many of the accepted drafts."""
            stored = pool[slot, head, None, None]
            if journal is None:
                state = self.transit.fetch(share, stored)()
            else:
                state = slot_state(journal, self.transit, share, stored)
            found: Rows = fold(0, tokens, 1, lambda i, x: replay(x, load(i)), state)
            return found

        def leave(journal: Journal | None, target: Int64, tokens: Int32) -> None:
            self.transit.store(share, pool[target, head, None, None], advanced(journal, tokens))
            if journal:
                move_cursor(rows[target, None].iterator, head, Int32(0))

        def leave_checkpoint(column: Int32) -> None:
            offset, target = Int64(offsets[n, column]), Int64(kept_indices[n, column])
            form = self.form.journal
            is_kept = (offset >= 0) & (offset <= count) & is_live(target, pool, null_slot)
            when(
                is_kept,
                lambda: leave(Journal(form, rows, slot, head) if form else None, target, Int32(offset)),
            )
            ops.barrier_sync(0)

        def append(journal: Journal) -> None:
            warp, warps = cute.arch.thread_idx()[0] // WARP, self.sharing.threads // WARP
            repeat(warp, count, warps, lambda i: journal.copy_in(i, draft(i)))
            ops.barrier_sync(0)
            journal.move_to(journal.count + count)

        def update_with(form: JournalForm) -> None:
            journal = Journal(form, rows, slot, head)
            branch(journal.has_room(count), partial(append, journal), partial(leave, journal, slot, count))

        if offsets is not None:
            when(is_live(slot, pool, null_slot), lambda: repeat(0, offsets.shape[1], 1, leave_checkpoint))
        first = None if self.form.journal else load(0)
        _prefetch_drafts(drafts, n, head, self.sharing.threads)
        issue_loads()
        when(
            (count > 0) & is_live(slot, pool, null_slot),
            partial(update_with, self.form.journal) if self.form.journal else update,
        )


def _own_entry(tokens: cute.Tensor) -> tuple[Int32, Int32]:
    """This lane, and its entry of `tokens`. One that can name no token is negative or `MAX_DRAFTS`."""
    lane = mod(cute.arch.thread_idx()[0], WARP)
    entry = clamped(Int64(tokens[cutlass.min(lane, tokens.shape[0] - 1)]), -1, MAX_DRAFTS)
    return lane, pick(lane < tokens.shape[0], entry, -1)


def _on_path(path: cute.Tensor, count: Int32, length: Int32) -> Int32:
    lane, t = _own_entry(path)
    return ops.redux(pick((lane < count) & (t >= 0) & (t < length), Int32(1) << (t & 31), 0), op="or")


def _lineage(parents: cute.Tensor, count: Int32, _length: Int32) -> Int32:
    _, parent = _own_entry(parents)
    tokens, cursor = Int32(0), count - 1
    for t in reversed(range(MAX_DRAFTS)):
        is_reached = cursor == t
        tokens, cursor = (
            pick(is_reached, tokens | 1 << t, tokens),
            pick(is_reached, ops.shfl(parent, t), cursor),
        )
    return tokens


def _nth_token(tokens: Int32, i: Any) -> Int32:
    """The i-th of a set of tokens, or 0 if it has no such. Lane t counts the members up to token t."""
    lane = mod(cute.arch.thread_idx()[0], WARP)
    return ops.popc(ops.vote(ops.popc(tokens << (31 - lane)) <= i, mode="ballot")) & 31


def _prefetch_drafts(drafts: cute.Tensor, n: Int64, head: Int32, threads: int) -> None:
    """Ask for a line a thread, so that the loop over the drafts never waits for DRAM."""

    def prefetch(line: Int32) -> None:
        t, offset = line // _MOST_LINES, mod(line, _MOST_LINES) * _LINE
        wanted = (t < drafts.shape[1]) & (offset < drafts.shape[3])
        when(wanted, lambda: ops.prefetch(drafts[n, t, head, None].iterator + offset))

    for first in range(0, MAX_DRAFTS * _MOST_LINES, threads):
        prefetch(first + cute.arch.thread_idx()[0])
