"""The verify kernel: the outputs of up to 16 draft tokens a sequence, from a state that is read once.

In the notation of `chunked`, with S the state before the first token, and j running over the tokens that t follows:

    u_t = beta_t (v_t - S G(-1, t) k_t - sum_{j<t} (k_t . G(j, t) k_j) u_j)       or just v_t, with no beta
    o_t = scale * (S G(-1, t) q_t + sum_{j<=t} (q_t . G(j, t) k_j) u_j)

A block takes one head. While its state is on the way, groups of lanes prepare a token each and put it on the `Board`.
The products with S are then one matrix product (`answers`), and the sums a small triangular system.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.device.bounds import clamped, for_unclaimed, is_live, packed_span
from cula_kernels.device.fakes import Dtype, strided
from cula_kernels.device.flow import branch, pick, repeat, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import QUAD, WARP, Floats, mod
from cula_kernels.device.overlap import can_overlap
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.answers import LANES, Answers, answers, pitch_of
from cula_kernels.recurrent.entries import Entries, shared_bytes
from cula_kernels.recurrent.journal import Journal, Update
from cula_kernels.recurrent.lookahead import Lookahead
from cula_kernels.recurrent.pool import can_prefetch, prefetch_rows
from cula_kernels.recurrent.share import Fetched, PerRow, Share, Sharing, fewest_lanes, most_lanes, read_quad
from cula_kernels.recurrent.step import Prepared, TokenTensors
from cula_kernels.recurrent.variant import MAX_DRAFTS, Variant
from cula_kernels.speculative.board import Board
from cula_kernels.speculative.commit import draft_of, fake_drafts
from cula_kernels.speculative.journal_drafts import keep_drafts


class _Tensors(NamedTuple):
    """What a launch has besides its `TokenTensors`."""

    pool: cute.Tensor
    indices: cute.Tensor
    out: cute.Tensor
    drafts: Any
    """With a journal, only their T."""
    bounds: cute.Tensor | None
    parents: cute.Tensor | None
    null_slot: Int64 | None
    journal: cute.Tensor | None
    scale: Float32

    def room(self) -> Int32:
        return self.drafts.shape[1] if self.journal is None else self.drafts


class VerifyKernel(JitFunction):
    """The jit function for one variant. It holds kernels for up to 4, 8 and 16 tokens.

    With a `bounds_dtype` the tokens are packed, and with a `parents_dtype` they form trees.
    """

    def __init__(self, variant: Variant, bounds_dtype: Dtype = None, parents_dtype: Dtype = None) -> None:
        self.variant, self.bounds_dtype, self.parents_dtype = variant, bounds_dtype, parents_dtype
        self.sharing = (
            variant.pool.journal_sharing() if variant.pool.journal else Sharing(LANES, 2, variant.value_size)
        )

    def fake_arguments(self) -> tuple[object, ...]:
        variant, batch, length = self.variant, cute.sym_int(), cute.sym_int()
        axes = (batch, length) if self.bounds_dtype is None else (1, cute.sym_int())
        pool = variant.pool.fake(variant.state_shape)
        return (
            *variant.fake_tokens(*axes),
            *variant.fake_parameters(),
            pool,
            strided(variant.index_dtype, batch),
            variant.fake_output(*axes),
            Int32(1) if variant.pool.journal else fake_drafts(batch, length, variant.state_shape),
            Float32(1),
            Float32(0),
            strided(self.bounds_dtype, cute.sym_int()),
            strided(self.parents_dtype, batch, length),
            variant.pool.fake_null_slot(),
            variant.pool.fake_journal(pool),
        )

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        g: cute.Tensor | None,
        beta: cute.Tensor | None,
        rates: cute.Tensor | None,
        dt_bias: cute.Tensor | None,
        pool: cute.Tensor,
        indices: cute.Tensor,
        out: cute.Tensor,
        drafts: Any,
        scale: Float32,
        constant: Float32,
        bounds: cute.Tensor | None,
        parents: cute.Tensor | None,
        null_slot: Int64 | None,
        journal: cute.Tensor | None,
        stream: CUstream,
    ) -> None:
        others = (pool, indices, out, drafts, bounds, parents, null_slot, journal, scale)
        self._launch((q, k, v, g, beta, rates, dt_bias, constant), others, stream)

    def _launch(self, inputs: Bundle, others: Bundle, stream: CUstream) -> None:
        tensors = _Tensors(*others)

        def launch(kernel: Any, capacity: int) -> None:
            shape = self.sharing.launch_shape(tensors.indices.shape[0] * self.variant.value_heads)
            if (journal := self.variant.pool.journal) is not None:
                shape |= {
                    "smem": shared_bytes(journal, self.sharing, capacity),
                    "use_pdl": can_overlap(),
                }
            kernel(inputs, others).launch(**shape, stream=stream)

        def launch_larger() -> None:
            branch(
                tensors.room() <= 8,
                partial(launch, self.verify_8, 8),
                partial(launch, self.verify_16, MAX_DRAFTS),
            )

        branch(tensors.room() <= 4, partial(launch, self.verify_4, 4), launch_larger)

    @cute.kernel
    def verify_4(self, inputs: Bundle, others: Bundle) -> None:
        _Verifier(self.variant, self.sharing, 4, TokenTensors(*inputs), _Tensors(*others)).run()

    @cute.kernel
    def verify_8(self, inputs: Bundle, others: Bundle) -> None:
        _Verifier(self.variant, self.sharing, 8, TokenTensors(*inputs), _Tensors(*others)).run()

    @cute.kernel
    def verify_16(self, inputs: Bundle, others: Bundle) -> None:
        _Verifier(self.variant, self.sharing, MAX_DRAFTS, TokenTensors(*inputs), _Tensors(*others)).run()


class _Verifier:
    """One thread's view of its block.

    Tokens from the sequence's `count` up to `capacity` repeat its last one. They have no output, and where `drafts` has
    room for one, its draft changes nothing.
    """

    def __init__(
        self, variant: Variant, sharing: Sharing, capacity: int, inputs: TokenTensors, tensors: _Tensors
    ) -> None:
        self.variant, self.inputs, self.tensors = variant, inputs, tensors
        self.n, self.head, _ = sharing.locate(cute.arch.block_idx()[0], variant.state_shape)
        self.ahead = Lookahead(
            variant.pool, sharing, tensors.pool, tensors.indices, 0.4 if variant.pool.journal else 0
        )
        self.slot, self.room = Int64(tensors.indices[self.n]), tensors.room()
        self.batch, self.start, self.count = self.n, 0, self.room
        if tensors.bounds is not None:
            self.batch, (self.start, self.stop) = 0, packed_span(tensors.bounds, self.n, tensors.out.shape[1])
            self.count = cutlass.min(self.stop - self.start, self.room)
        self.board = Board(
            capacity,
            variant.key_size,
            pitch_of(variant.key_size, sharing),
            is_tree=tensors.parents is not None,
        )
        self.thread = cute.arch.thread_idx()[0]
        self.rows = Share(sharing, Int32(0), aligned=True)
        self.answered = [first + self.rows.lane for first in range(0, capacity, LANES)]
        lanes = most_lanes(variant.key_size)
        lanes = lanes if lanes * capacity <= sharing.threads else fewest_lanes(variant.key_size)
        groups = sharing.threads // lanes
        self.channels = Share(Sharing(lanes, 1, groups), Int32(0), aligned=variant.aligned)
        self.prepared = [first + self.thread // lanes for first in range(0, capacity, groups)]
        self.loads_early = len(self.prepared) * variant.key_size <= QUAD * lanes and capacity < MAX_DRAFTS
        """Whether the registers can hold the state beside the tokens. If not, it and the values wait in L2."""

    def run(self) -> None:
        inputs, tensors, head = self.inputs, self.tensors, self.head
        tokens = [inputs.token(self.channels, self.batch, self._within(t), head) for t in self.prepared]
        parents = [self._parent(t) for t in self.prepared]
        early_values = self._values() if self.loads_early else None
        if early_values is None:
            self._prefetch_values()
        transform = self.variant.rule.transform(self.channels, inputs, head)
        issue_loads()

        def verify() -> None:
            stored, form = tensors.pool[self.slot, head, None, None], self.variant.pool.journal
            journal = Journal(form, tensors.journal, self.slot, head) if form else None
            fetched = self.rows.fetch_state(stored) if self.loads_early else None
            if fetched is None and can_prefetch(self.variant.pool):
                prefetch_rows(tensors.pool, self.slot, head, 0, self.variant.value_size)
            self.ahead.guess_cursor(tensors.journal)
            issue_loads()
            entries = (
                Entries(journal, self.rows, journal.cursor.entries, self.board.capacity) if journal else None
            )
            self._prepare([transform(token) for token in tokens], parents)
            if entries:
                entries.settle()
            else:
                ops.barrier_sync(0)
            self.ahead.prefetch()
            fetched = fetched or self.rows.fetch_state(stored)
            issue_loads()
            recalled, outputs = self._answers(fetched, entries)
            values, corrects = early_values or self._values(), inputs.beta is not None
            u, o = _substitute(self.board, self.rows.lane, values, recalled if corrects else None, outputs)
            self._store_rows(u, [[tensors.scale * x for x in each] for each in o])
            if journal and entries:
                keep_drafts(journal, entries, self.rows, self.board, u, self.count, stored)

        branch(is_live(self.slot, tensors.pool, tensors.null_slot), verify, self._pad)
        if tensors.bounds is not None:
            zeros = partial(self._store_output, values=[Float32(0)] * self.rows.sharing.rows)
            repeat(self.start + self.count + self.rows.lane, self.stop, LANES, zeros)
            for_unclaimed(tensors.bounds, self.n, (self.start, self.stop), tensors.out.shape[1], zeros)

    def _values(self) -> list[PerRow]:
        vectors = map(self._value, self.answered)
        return [tuple(vector[row].to(Float32) for row in self.rows.rows()) for vector in vectors]

    def _prefetch_values(self) -> None:
        row = self.channels.lane * (self.variant.value_size // self.channels.sharing.lanes)
        for vector in map(self._value, self.prepared):
            ops.prefetch(vector.iterator + row * vector.stride[0])

    def _value(self, t: Int32) -> cute.Tensor:
        return self.inputs.v[self.batch, self._within(t), self.head, None]

    def _parent(self, t: Int32) -> Int32 | None:
        if (parents := self.tensors.parents) is None:
            return None
        return clamped(Int64(parents[self.n, cutlass.min(t, self.room - 1)]), -1, MAX_DRAFTS)

    def _prepare(self, tokens: list[Prepared], parents: list[Int32 | None]) -> None:
        board = self.board
        self._store_channels(tokens)
        for t, token, parent in zip(self.prepared, tokens, parents, strict=True):
            when(t < board.capacity, partial(board.publish, self.channels, t, token, parent))
        ops.barrier_sync(0)
        for t, token in zip(self.prepared, tokens, strict=True):
            when(t < board.capacity, partial(board.relate, self.channels, t, token))

    def _answers(self, state: Fetched, entries: Entries | None) -> tuple[Answers, Answers]:
        is_exact, offsets = (
            self.variant.pool.dtype is not Float32,
            self.rows.quad_offsets(self.variant.key_size),
        )

        def probe(result: int) -> cute.Pointer:
            return self.board.probe(8 * result + mod(self.thread, WARP) // LANES)

        def quad(result: int, i: int) -> Floats:
            return read_quad(probe(result) + (self.rows.first_channel + offsets[i]))

        if entries:
            return entries.answers(state, probe)
        return answers(state, quad, len(self.answered), is_exact=is_exact)

    def _pad(self) -> None:
        zeros = (Float32(0),) * (self.variant.key_size // self.channels.sharing.lanes)
        self._store_channels([Prepared(zeros, zeros, zeros, ())] * len(self.prepared))
        rows = [list(zeros[: self.rows.sharing.rows])] * len(self.answered)
        self._store_rows(rows, rows)

    def _store_channels(self, tokens: list[Prepared]) -> None:
        def store(t: Int32, token: Prepared) -> None:
            draft = self._draft(t)
            self.channels.store_channels(draft.k, self._if_token(t, token.k, 0.0))
            self.channels.store_channels(draft.decay, self._if_token(t, token.decay, 1.0))

        for t, token in zip(self.prepared, tokens, strict=True):
            when(self.tensors.journal is None and t < self.room, partial(store, t, token))

    def _store_rows(self, writes: Answers, outputs: Answers) -> None:
        def store(t: Int32, u: Floats, o: list[Float32]) -> None:
            if self.tensors.journal is None:
                ops.st_global(self._draft(t).u.iterator + self.rows.rows()[0], self._if_token(t, u, 0.0))
            when(t < self.count, partial(self._store_output, self.start + t, o))

        for t, u, o in zip(self.answered, writes, outputs, strict=True):
            when(t < self.room, partial(store, t, tuple(u), o))

    def _store_output(self, token: Int32, values: list[Float32]) -> None:
        o = self.tensors.out[self.batch, token, self.head, None]
        for row, x in zip(self.rows.rows(), values, strict=True):
            o[row] = x.to(o.element_type)

    def _if_token(self, t: Int32, values: Floats, otherwise: float) -> Floats:
        if self.tensors.bounds is None:
            return values
        return tuple(pick(t < self.count, x, otherwise) for x in values)

    def _draft(self, t: Int32) -> Update:
        return draft_of(self.tensors.drafts, self.n, t, self.head, self.variant.key_size)

    def _within(self, t: Int32) -> Int32:
        """Where token t is read. An empty sequence reads a neighbour's."""
        token = self.start + cutlass.min(t, self.count - 1)
        return token if self.tensors.bounds is None else cutlass.max(token, Int32(0))


def _substitute(
    board: Board, lane: Int32, values: list[PerRow], recalled: Answers | None, outputs: Answers
) -> tuple[Answers, Answers]:
    """Forward substitution among the four lanes. Gives what each token writes, and its unscaled output.

    With nothing `recalled`, a token writes its value. A token's numbers, finite or not, reach only its followers.
    """
    tokens = [LANES * group + lane for group in range(len(values))]
    lineages = list(map(board.lineage, tokens))
    errors, outputs = [list(each) for each in values], [list(each) for each in outputs]
    betas = []
    if recalled is not None:
        betas = [ops.ld_shared(board.beta(t), dtype=Float32)[0] for t in tokens]
        errors = [[x - y for x, y in zip(*pair, strict=True)] for pair in zip(values, recalled, strict=True)]

    def writes(group: int) -> list[Float32]:
        return [betas[group] * x for x in errors[group]] if betas else errors[group]

    for j in range(LANES * len(values)):
        u = [ops.shfl(x, j % LANES, width=LANES) for x in writes(j // LANES)]
        for group in range(j // LANES, len(values)):
            t = tokens[group]
            of_key, of_query = ops.ld_shared(board.pair(t, j), num=2, dtype=Float32)
            sees = (lineages[group] & 1 << j) != 0
            follows = sees & (t != j) if group == j // LANES else sees
            for row, x in enumerate(u):
                output, error = outputs[group][row], errors[group][row]
                outputs[group][row] = pick(sees, output + of_query * x, output)
                if betas:
                    errors[group][row] = pick(follows, error - of_key * x, error)
    return [writes(group) for group in range(len(values))], outputs
