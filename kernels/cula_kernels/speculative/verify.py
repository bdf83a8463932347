"""The verify kernel: the outputs of up to 8 draft tokens a sequence, from a state that is read once.

In the notation of `chunked`, with S the state before the first token:

    u_t = beta_t (v_t - S G(-1, t) k_t - sum_{j<t} (k_t . G(j, t) k_j) u_j)       or just v_t, with no beta
    o_t = scale * (S G(-1, t) q_t + sum_{j<=t} (q_t . G(j, t) k_j) u_j)

A block takes one head. While its state is on the way to registers, groups of K / 4 lanes prepare a token each and
put it on the `Board`. The products with S are then one matrix product, and the sums a small triangular system.

For that product a warp holds 16 rows of the state as the A operand of `mma.sync`: four lanes share two rows, in
quads. A product sums over channels in any order, so each quad serves as it was loaded. A result has four tokens, and
lane c of the four gets both answers to the c-th.
"""

from functools import partial
from typing import Any, Final

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.device.flow import branch, pick, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import Channels, mod, times
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.share import QUAD, PerRow, Rows, Share, Sharing
from cula_kernels.recurrent.step import Prepared, TokenTensors
from cula_kernels.recurrent.variant import Variant, fake_pool, strided
from cula_kernels.speculative.commit import MAX_DRAFTS, Draft, fake_drafts

_LANES: Final = 4
_ROWS: Final = 2

Answers = list[list[Float32]]
"""For each of this lane's tokens, one number a row."""


class VerifyKernel(JitFunction):
    """The jit function for one variant. It holds a kernel for up to four tokens, and one for more."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.sharing = Sharing(_LANES, _ROWS, variant.value_size // _ROWS * _LANES)

    def fake_arguments(self) -> tuple[object, ...]:
        variant, batch, length = self.variant, cute.sym_int(), cute.sym_int()
        return (
            *variant.fake_tokens(batch, length),
            *variant.fake_parameters(),
            fake_pool(variant.state_shape, variant.aligned),
            strided(variant.index_dtype, batch),
            variant.fake_output(batch, length),
            fake_drafts(batch, length, variant.state_shape),
            Float32(1),
            Float32(0),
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
        drafts: cute.Tensor,
        scale: Float32,
        constant: Float32,
        stream: CUstream,
    ) -> None:
        self._launch(
            (q, k, v, g, beta, rates, dt_bias, constant), (pool, indices, out, drafts), scale, stream
        )

    def _launch(self, inputs: Bundle, others: Bundle, scale: Float32, stream: CUstream) -> None:
        batch, length, _, _ = inputs[0].shape

        def launch(kernel: Any) -> None:
            shape = self.sharing.launch_shape(batch * self.variant.value_heads)
            kernel(inputs, others, scale).launch(**shape, stream=stream)

        branch(length <= _LANES, lambda: launch(self.verify_few), lambda: launch(self.verify_many))

    @cute.kernel
    def verify_few(self, inputs: Bundle, others: Bundle, scale: Float32) -> None:
        _Verifier(self.variant, self.sharing, _LANES, TokenTensors(*inputs), *others).run(scale)

    @cute.kernel
    def verify_many(self, inputs: Bundle, others: Bundle, scale: Float32) -> None:
        _Verifier(self.variant, self.sharing, MAX_DRAFTS, TokenTensors(*inputs), *others).run(scale)


class _Verifier:
    """One thread's view of its block. Tokens from T up to `capacity` repeat the last one, and are not stored."""

    def __init__(
        self,
        variant: Variant,
        sharing: Sharing,
        capacity: int,
        inputs: TokenTensors,
        pool: cute.Tensor,
        indices: cute.Tensor,
        out: cute.Tensor,
        drafts: cute.Tensor,
    ) -> None:
        self.variant, self.capacity, self.inputs = variant, capacity, inputs
        self.pool, self.out, self.drafts, self.length = pool, out, drafts, out.shape[1]
        self.n, self.head, _ = sharing.locate(cute.arch.block_idx()[0], variant.state_shape)
        self.slot = Int64(indices[self.n])
        self.board = Board(capacity, variant.key_size)
        self.thread = cute.arch.thread_idx()[0]
        self.rows = Share(sharing, Int32(0), aligned=variant.aligned)
        self.answered = [first + self.rows.lane for first in range(0, capacity, _LANES)]
        lanes = variant.key_size // QUAD
        self.channels, self.draft_channels = (
            Share(Sharing(lanes, 1, sharing.threads), Int32(0), aligned=each)
            for each in (variant.aligned, True)
        )
        self.prepared = [
            first + self.thread // lanes for first in range(0, capacity, sharing.threads // lanes)
        ]

    def run(self, scale: Float32) -> None:
        inputs, n, head = self.inputs, self.n, self.head
        tokens = [inputs.token(self.channels, n, self._within(t), head) for t in self.prepared]
        values = [self.rows.load_per_row(inputs.v[n, self._within(t), head, None]) for t in self.answered]
        transform = self.variant.rule.transform(self.channels, inputs, head)
        issue_loads()

        def verify() -> None:
            state = self.rows.load_state(self.pool[self.slot, head, None, None])
            issue_loads()
            self._prepare([transform(token) for token in tokens])
            recalled, outputs = _answers(self.board, state, mod(self.thread, 32), len(values))
            corrects = inputs.beta is not None
            u, o = _substitute(self.board, self.rows.lane, values, recalled if corrects else None, outputs)
            self._store_rows(u, [[scale * x for x in each] for each in o])

        branch((self.slot >= 0) & (self.slot < self.pool.shape[0]), verify, self._pad)

    def _prepare(self, tokens: list[Prepared]) -> None:
        self._store_channels(tokens)
        for action in (_publish, partial(_relate, capacity=self.capacity)):
            for t, token in zip(self.prepared, tokens, strict=True):
                when(t < self.capacity, partial(action, self.board, self.channels, t, token))
            ops.barrier_sync(0)

    def _pad(self) -> None:
        zeros = (Float32(0),) * QUAD
        self._store_channels([Prepared(zeros, zeros, zeros, ())] * len(self.prepared))
        rows = [list(zeros[:_ROWS])] * len(self.answered)
        self._store_rows(rows, rows)

    def _store_channels(self, tokens: list[Prepared]) -> None:
        def store(t: Int32, token: Prepared) -> None:
            draft = self._draft(t)
            self.draft_channels.store_channels(draft.k, token.k)
            self.draft_channels.store_channels(draft.decay, token.decay)

        for t, token in zip(self.prepared, tokens, strict=True):
            when(t < self.length, partial(store, t, token))

    def _store_rows(self, writes: Answers, outputs: Answers) -> None:
        def store(t: Int32, u: list[Float32], o: list[Float32]) -> None:
            rows = self.rows.rows()
            ops.st_global(self._draft(t).u.iterator + rows[0], u)
            for row, x in zip(rows, o, strict=True):
                self.out[self.n, t, self.head, row] = x.to(self.out.element_type)

        for t, u, o in zip(self.answered, writes, outputs, strict=True):
            when(t < self.length, partial(store, t, u, o))

    def _draft(self, t: Int32) -> Draft:
        return Draft.of(self.drafts, self.n, t, self.head, self.variant.key_size)

    def _within(self, t: Int32) -> Int32:
        return cutlass.min(t, self.length - 1)


class Board:
    """The shared memory through which a block's warps pass tokens to each other.

    For each of `capacity` tokens it has the key, decay and beta, the products with the others, and the probes.
    """

    def __init__(self, capacity: int, key_size: int) -> None:
        # With this pitch, the two probes that a quarter of a warp reads lie in different banks.
        self._pitch = key_size + 4 * QUAD
        self._capacity = capacity
        self._vectors, self._pairs, self._betas = (
            cute.arch.alloc_smem(Float32, size, alignment=16)
            for size in (4 * capacity * self._pitch, 2 * capacity * capacity, capacity)
        )

    def probe(self, index: Any) -> cute.Pointer:
        """Probe 2 t is token t's key, and 2 t + 1 its query, times all of the decay up to that token."""
        return self._vectors + index * self._pitch

    def key(self, t: Any) -> cute.Pointer:
        return self.probe(2 * self._capacity + t)

    def decay(self, t: Any) -> cute.Pointer:
        return self.probe(3 * self._capacity + t)

    def pair(self, t: Any, j: int) -> cute.Pointer:
        """Two numbers: the products of token t's key and of its query with token j's decayed key."""
        return self._pairs + 2 * (j * self._capacity + t)

    def beta(self, t: Any) -> cute.Pointer:
        return self._betas + t


def _read_quad(vector: cute.Pointer, quad: Int32) -> Channels:
    return tuple(ops.ld_shared(vector + QUAD * quad, num=QUAD, dtype=Float32))


def _write_quad(vector: cute.Pointer, quad: Int32, values: Channels) -> None:
    ops.st_shared(vector + QUAD * quad, values)


def _publish(board: Board, share: Share, t: Int32, token: Prepared) -> None:
    _write_quad(board.key(t), share.lane, token.k)
    _write_quad(board.decay(t), share.lane, token.decay)
    if token.beta:
        when(share.lane == 0, lambda: ops.st_shared(board.beta(t), token.beta))


def _relate(board: Board, share: Share, t: Int32, token: Prepared, capacity: int) -> None:
    """Carry token t's key and query back to the start, past each earlier token, and publish them as probes.

    They only ever shrink on the way, so any gate is safe. The pairs with later tokens are never used.
    """
    k, q = token.k, token.q
    for j in reversed(range(capacity)):
        key = _read_quad(board.key(j), share.lane)
        pair = (share.dot(k, key) if token.beta else Float32(0), share.dot(q, key))
        when(share.lane == 0, partial(ops.st_shared, board.pair(t, j), pair))
        decay = tuple(pick(j <= t, x, 1.0) for x in _read_quad(board.decay(j), share.lane))
        k, q = times(k, decay), times(q, decay)
    _write_quad(board.probe(2 * t), share.lane, k)
    _write_quad(board.probe(2 * t + 1), share.lane, q)


def _answers(board: Board, state: Rows, thread_lane: Int32, groups: int) -> tuple[Answers, Answers]:
    """The state times the key probes and times the query probes, for `groups` groups of four tokens."""
    zero = (Float32(0),) * 4
    sums: list[list[Any]] = [[zero, zero, zero] for _ in range(groups)]
    for start in range(0, len(state[0]), QUAD):
        quad = start // QUAD * _LANES + (thread_lane & 3)
        probes = [_read_quad(board.probe(8 * group + (thread_lane >> 2)), quad) for group in range(groups)]
        for i in (0, 2):
            a_high, a_low = _split([row[start + i + half] for half in (0, 1) for row in state])
            for terms, channels in zip(sums, probes, strict=True):
                b_high, b_low = _split(channels[i : i + 2])
                for term, (a, b) in enumerate(((a_low, b_high), (a_high, b_low), (a_high, b_high))):
                    terms[term] = ops.mma_sync(a, b, terms[term], shape="m16n8k8", atype="tf32")
    totals = [[x + y + z for x, y, z in zip(*terms, strict=True)] for terms in sums]
    return [each[0::2] for each in totals], [each[1::2] for each in totals]


def _split(values: Any) -> tuple[list[Int32], list[Int32]]:
    """Each value as the sum of two tf32, which keeps a committed state as accurate as decode's."""
    high = [ops.bitcast(x, Int32) & -(1 << 13) for x in values]
    low = [ops.bitcast(x - ops.bitcast(top, Float32), Int32) for x, top in zip(values, high, strict=True)]
    return high, low


def _substitute(
    board: Board, lane: Int32, values: list[PerRow], recalled: Answers | None, outputs: Answers
) -> tuple[Answers, Answers]:
    """Forward substitution among the four lanes. Gives what each token writes, and its unscaled output.

    With nothing `recalled`, a token writes its value. No token's numbers, finite or not, reach an earlier one.
    """
    tokens = [_LANES * group + lane for group in range(len(values))]
    errors, outputs = [list(each) for each in values], [list(each) for each in outputs]
    betas = []
    if recalled is not None:
        betas = [ops.ld_shared(board.beta(t), dtype=Float32)[0] for t in tokens]
        errors = [[x - y for x, y in zip(*pair, strict=True)] for pair in zip(values, recalled, strict=True)]

    def writes(group: int) -> list[Float32]:
        return [betas[group] * x for x in errors[group]] if betas else errors[group]

    for j in range(_LANES * len(values)):
        u = [ops.shfl(x, j % _LANES, width=_LANES) for x in writes(j // _LANES)]
        for group in range(j // _LANES, len(values)):
            t = tokens[group]
            of_key, of_query = ops.ld_shared(board.pair(t, j), num=2, dtype=Float32)
            for row, x in enumerate(u):
                output, error = outputs[group][row], errors[group][row]
                outputs[group][row] = pick(j <= t, output + of_query * x, output)
                if betas:
                    errors[group][row] = pick(j < t, error - of_key * x, error)
    return [writes(group) for group in range(len(values))], outputs
