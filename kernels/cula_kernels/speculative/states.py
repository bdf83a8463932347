"""Verifying for an engine that cannot commit: decode's step for each draft token, and a stored state after each.

The time goes into those stores, so the state stays in registers from one token to the next. In a tree, a token that
does not follow the one before it loads its parent's state again.
"""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.device.bounds import clamped, for_unclaimed, is_live, packed_span
from cula_kernels.device.fakes import strided
from cula_kernels.device.flow import either, fold, pick, repeat, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.share import Rows, Share
from cula_kernels.recurrent.step import Token, TokenTensors, read_out, take_token
from cula_kernels.recurrent.transit import Transit
from cula_kernels.recurrent.variant import PoolForm, Variant


class Tables(NamedTuple):
    """The optional tensors of integers, or their dtypes."""

    bounds: Any = None
    accepted: Any = None
    rows: Any = None
    """Of `kept`, for each sequence."""
    parents: Any = None


class VerifyStatesKernel(JitFunction):
    """With a `kept` form, the states go to a tensor `[rows, T, HV, V, K]`. Without, `indices` has a slot for each."""

    def __init__(self, variant: Variant, tables: Tables, kept: PoolForm | None = None) -> None:
        self.variant, self.tables, self.kept = variant, tables, kept
        self.sharing = variant.pool.sharing(variant.key_size)
        self.inward, self.outward = (
            Transit(form, self.sharing, variant.key_size) for form in (variant.pool, kept or variant.pool)
        )

    def fake_arguments(self) -> tuple[object, ...]:
        variant, tables, batch, room = self.variant, self.tables, cute.sym_int(), cute.sym_int()
        axes = (batch, room) if tables.bounds is None else (1, cute.sym_int())
        return (
            *variant.fake_tokens(*axes),
            *variant.fake_parameters(),
            variant.pool.fake(variant.state_shape),
            strided(variant.index_dtype, *((batch,) if self.kept else (batch, room))),
            self.kept and self.kept.fake(variant.state_shape, room),
            strided(tables.bounds, cute.sym_int()),
            strided(tables.accepted, batch),
            strided(tables.rows, batch),
            strided(tables.parents, batch, room),
            variant.fake_output(*axes),
            Float32(1),
            Float32(0),
            variant.pool.fake_null_slot(),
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
        kept: cute.Tensor | None,
        bounds: cute.Tensor | None,
        accepted: cute.Tensor | None,
        rows: cute.Tensor | None,
        parents: cute.Tensor | None,
        out: cute.Tensor,
        scale: Float32,
        constant: Float32,
        null_slot: Int64 | None,
        stream: CUstream,
    ) -> None:
        blocks = indices.shape[0] * self.sharing.blocks_per_state(self.variant.state_shape)
        self.verify_states(
            (q, k, v, g, beta, rates, dt_bias, constant),
            (bounds, accepted, rows, parents),
            (pool, indices, kept, out, scale, null_slot),
        ).launch(
            **self.sharing.launch_shape(blocks, resident=384 if self.sharing.threads < 256 else 512),
            smem=self._shared_bytes(),
            stream=stream,
        )

    def _shared_bytes(self) -> int:
        return max(self.inward.shared_bytes(), self.outward.shared_bytes())

    @cute.kernel
    def verify_states(self, inputs: Bundle, tables: Bundle, others: Bundle) -> None:
        self._run(TokenTensors(*inputs), Tables(*tables), *others)

    def _run(
        self,
        inputs: TokenTensors,
        tables: Tables,
        pool: cute.Tensor,
        indices: cute.Tensor,
        kept: Any,
        out: cute.Tensor,
        scale: Float32,
        null_slot: Int64 | None,
    ) -> None:
        variant, tokens = self.variant, out.shape[1]
        n, head, first_row = self.sharing.locate(cute.arch.block_idx()[0], variant.state_shape)
        share, room = (
            Share(self.sharing, first_row, aligned=variant.aligned),
            (indices if kept is None else kept).shape[1],
        )
        batch, start, stop = (
            (n, Int32(0), room) if tables.bounds is None else (0, *packed_span(tables.bounds, n, tokens))
        )
        if kept is None:
            latest = 0 if tables.accepted is None else clamped(Int64(tables.accepted[n]), 1, room) - 1
            slot = Int64(indices[n, latest])
            is_real = is_live(slot, pool, null_slot)
        else:
            slot, row = Int64(indices[n]), Int64(tables.rows[n])
            is_real = is_live(slot, pool, null_slot) & is_live(row, kept, None)
        count = pick(is_real, cutlass.min(stop - start, room), 0)

        def part_tiles() -> None:
            if self._shared_bytes():
                ops.barrier_sync(0)

        def fetch(transit: Transit, stored: cute.Tensor) -> Rows:
            state = transit.fetch(share, stored)()
            part_tiles()
            return state

        def initial() -> Rows:
            return fetch(self.inward, pool[slot, head, None, None])

        def of_parent(t: Int32, state: Rows) -> Rows:
            parent = clamped(Int64(tables.parents[n, t]), -1, room)
            parent = pick(parent < t, parent, -1)

            def earlier() -> Any:
                return either(
                    parent < 0,
                    initial,
                    lambda: fetch(self.outward, kept[row, parent, head, None, None]),
                    state,
                )

            found: Rows = either(parent == t - 1, lambda: state, earlier, state)
            return found

        def store(t: Int32, state: Rows) -> None:
            if kept is None:
                target = Int64(indices[n, t])
                when(
                    is_live(target, pool, null_slot),
                    lambda: self.outward.store(share, pool[target, head, None, None], state),
                )
            else:
                self.outward.store(share, kept[row, t, head, None, None], state)
            part_tiles()

        def load(t: Int32) -> tuple[Any, ...]:
            return tuple(inputs.token(share, batch, start + cutlass.min(t, count - 1), head))

        def run_token(t: Int32, carried: tuple[Rows, Any]) -> tuple[Rows, Any]:
            token, following = Token(*carried[1]), load(t + 1)
            issue_loads()
            prepared = transform(token)
            state = carried[0] if tables.parents is None else of_parent(t, carried[0])
            state = take_token(share, state, prepared, token.v)
            store(t, state)
            share.store_own(out[batch, start + t, head, None], read_out(share, state, prepared.q, scale))
            return state, following

        def write_zeros(t: Int32) -> None:
            share.store_own(out[batch, t, head, None], Float32(0))

        def run_tokens() -> None:
            first = load(Int32(0))
            fold(0, count, 1, run_token, (initial(), first))

        transform = variant.rule.transform(share, inputs, head)
        when(count > 0, run_tokens)
        repeat(start + count, stop, 1, write_zeros)
        if tables.bounds is not None:
            for_unclaimed(tables.bounds, n, (start, stop), tokens, write_zeros)
