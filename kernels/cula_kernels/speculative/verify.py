"""The verify kernel: the outputs of up to 8 draft tokens a sequence, from a state that is read once.

Write `D(j, t)` for each channel's decay from after token j to after token t, and S for the `[V, K]` state:

    u_t = beta_t (v_t - S (D(-1, t) k_t) - sum_{j<t} (k_t . D(j, t) k_j) u_j)       or just v_t, with no beta
    o_t = scale * (S (D(-1, t) q_t) + sum_{j<=t} (q_t . D(j, t) k_j) u_j)

A block takes one head. While its state is on the way to registers it prepares the tokens. The products with S
are then one matrix product, and the sums a small triangular system.
"""

from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.flow import branch, when
from cula_kernels.indexing import mod
from cula_kernels.recurrent.form import Form, fake_pool, strided
from cula_kernels.recurrent.rule import Inputs, Step
from cula_kernels.recurrent.tile import RUN, Tile, Tiling, issue_loads
from cula_kernels.speculative import answers
from cula_kernels.speculative.board import Board
from cula_kernels.speculative.record import MAX_DRAFTS, Record, fake_drafts
from cula_kernels.speculative.tokens import publish, relate

Tensors: Any = tuple


class VerifyKernel:
    """The jit function for one form. It holds a kernel for up to four tokens, and one for more."""

    options = ""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.tiling = Tiling(answers.LANES, answers.ROWS, form.value_size // answers.ROWS * answers.LANES)

    def fake_arguments(self) -> tuple[object, ...]:
        form, batch, length = self.form, cute.sym_int(), cute.sym_int()
        return (
            *form.fake_tokens(batch, length),
            *form.fake_parameters(),
            fake_pool(form.state_shape, form.aligned),
            strided(form.index_dtype, batch),
            form.fake_output(batch, length),
            fake_drafts(batch, length, form.state_shape),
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
        gate: Float32,
        stream: CUstream,
    ) -> None:
        self._launch((q, k, v, g, beta, rates, dt_bias, gate), (pool, indices, out, drafts), scale, stream)

    def _launch(self, inputs: Tensors, others: Tensors, scale: Float32, stream: CUstream) -> None:
        batch, length, _, _ = inputs[0].shape

        def launch(kernel: Any) -> None:
            shape = self.tiling.launch_shape(batch * self.form.value_heads)
            kernel(inputs, others, scale).launch(**shape, stream=stream)

        branch(length <= answers.LANES, lambda: launch(self.verify_few), lambda: launch(self.verify_many))

    @cute.kernel
    def verify_few(self, inputs: Tensors, others: Tensors, scale: Float32) -> None:
        _Block(self.form, self.tiling, answers.LANES, Inputs(*inputs), *others).run(scale)

    @cute.kernel
    def verify_many(self, inputs: Tensors, others: Tensors, scale: Float32) -> None:
        _Block(self.form, self.tiling, MAX_DRAFTS, Inputs(*inputs), *others).run(scale)


class _Block:
    """One thread's view of its block. Tokens from T up to `capacity` repeat the last one, and are not stored."""

    def __init__(
        self,
        form: Form,
        tiling: Tiling,
        capacity: int,
        inputs: Inputs,
        pool: cute.Tensor,
        indices: cute.Tensor,
        out: cute.Tensor,
        drafts: cute.Tensor,
    ) -> None:
        self.form, self.capacity, self.inputs = form, capacity, inputs
        self.pool, self.out, self.drafts, self.length = pool, out, drafts, out.shape[1]
        self.n, self.head, _ = tiling.locate(cute.arch.block_idx()[0], form.state_shape)
        self.slot = Int64(indices[self.n])
        self.board = Board(capacity, form.key_size)
        self.thread = cute.arch.thread_idx()[0]
        self.rows = Tile(tiling, Int32(0), aligned=form.aligned)
        self.answered = [first + self.rows.lane for first in range(0, capacity, answers.LANES)]
        lanes = form.key_size // RUN
        self.channels, self.record_channels = (
            Tile(Tiling(lanes, 1, tiling.threads), Int32(0), aligned=each) for each in (form.aligned, True)
        )
        self.prepared = [
            first + self.thread // lanes for first in range(0, capacity, tiling.threads // lanes)
        ]

    def run(self, scale: Float32) -> None:
        inputs, n, head = self.inputs, self.n, self.head
        tokens = [inputs.token(self.channels, n, self._within(t), head) for t in self.prepared]
        values = [self.rows.load_per_row(inputs.v[n, self._within(t), head, None]) for t in self.answered]
        transform = self.form.rule.transform(self.channels, inputs, head)
        issue_loads()

        def verify() -> None:
            state = self.rows.load_state(self.pool[self.slot, head, None, None])
            issue_loads()
            self._prepare([transform(token) for token in tokens])
            recalled, outputs = answers.probe(self.board, state, mod(self.thread, 32), len(values))
            corrects = inputs.beta is not None
            u, o = answers.solve(self.board, self.rows.lane, values, recalled if corrects else None, outputs)
            self._store_rows(u, [[scale * x for x in each] for each in o])

        branch((self.slot >= 0) & (self.slot < self.pool.shape[0]), verify, self._pad)

    def _prepare(self, steps: list[Step]) -> None:
        self._store_channels(steps)
        for stage in (publish, partial(relate, capacity=self.capacity)):
            for t, step in zip(self.prepared, steps, strict=True):
                when(t < self.capacity, partial(stage, self.board, self.channels, t, step))
            ops.barrier_sync(0)

    def _pad(self) -> None:
        zeros = (Float32(0),) * RUN
        self._store_channels([Step(zeros, zeros, zeros, ())] * len(self.prepared))
        rows = [list(zeros[: answers.ROWS])] * len(self.answered)
        self._store_rows(rows, rows)

    def _store_channels(self, steps: list[Step]) -> None:
        def store(t: Int32, step: Step) -> None:
            record = self._record(t)
            self.record_channels.store_channels(record.k, step.k)
            self.record_channels.store_channels(record.decay, step.decay)

        for t, step in zip(self.prepared, steps, strict=True):
            when(t < self.length, partial(store, t, step))

    def _store_rows(self, writes: answers.Answers, outputs: answers.Answers) -> None:
        def store(t: Int32, u: list[Float32], o: list[Float32]) -> None:
            rows = self.rows.rows()
            ops.st_global(self._record(t).u.iterator + rows[0], u)
            for row, x in zip(rows, o, strict=True):
                self.out[self.n, t, self.head, row] = x.to(self.out.element_type)

        for t, u, o in zip(self.answered, writes, outputs, strict=True):
            when(t < self.length, partial(store, t, u, o))

    def _record(self, t: Int32) -> Record:
        return Record.of(self.drafts, self.n, t, self.head, self.form.key_size)

    def _within(self, t: Int32) -> Int32:
        return cutlass.min(t, self.length - 1)
