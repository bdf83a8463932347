"""The decode kernel: one token a sequence, on a pool of states updated in place.

The time goes into reading and writing each state once, so it passes through registers and nowhere else.
One shape of block serves every batch size.
"""

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int64, const_expr, cute

import cula_core
from cula_kernels.recurrent.form import Form, fake_pool, strided
from cula_kernels.recurrent.overlap import await_previous_kernel, reserved_bytes
from cula_kernels.recurrent.rule import Inputs, Token, Transform, advance, read_out
from cula_kernels.recurrent.tile import Tile, Tiling, issue_loads


class DecodeKernel:
    """The jit function for one form.

    With ``overlap``, where the target has programmatic dependent launch, blocks may start while
    the stream's previous kernel drains. Until it has finished they only prefetch.
    """

    options = ""

    def __init__(self, form: Form, overlap: bool = True) -> None:
        self.form = form
        self.overlap = overlap
        self.tiling = Tiling.streaming(form.key_size)

    def fake_arguments(self) -> tuple[object, ...]:
        form, batch = self.form, cute.sym_int()
        return (
            *form.fake_tokens(batch, 1),
            fake_pool(form.state_shape, form.aligned),
            strided(form.index_dtype, batch),
            *form.fake_parameters(),
            form.fake_output(batch, 1),
            Float32(1),
            Float32(0),
        )

    def _overlaps(self) -> bool:
        return self.overlap and cula_core.supports("griddepcontrol")

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        g: cute.Tensor | None,
        beta: cute.Tensor | None,
        pool: cute.Tensor,
        indices: cute.Tensor,
        rates: cute.Tensor | None,
        dt_bias: cute.Tensor | None,
        out: cute.Tensor,
        scale: Float32,
        gate: Float32,
        stream: CUstream,
    ) -> None:
        self.decode(q, k, v, g, beta, pool, indices, rates, dt_bias, out, scale, gate).launch(
            grid=(q.shape[0] * self.tiling.blocks_per_state(self.form.state_shape), 1, 1),
            block=(self.tiling.threads, 1, 1),
            stream=stream,
            min_blocks_per_mp=1,  # without it ptxas saves registers by delaying the loads of the state
            smem=reserved_bytes() if self._overlaps() else 0,
            use_pdl=self._overlaps(),
        )

    @cute.kernel
    def decode(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        g: cute.Tensor | None,
        beta: cute.Tensor | None,
        pool: cute.Tensor,
        indices: cute.Tensor,
        rates: cute.Tensor | None,
        dt_bias: cute.Tensor | None,
        out: cute.Tensor,
        scale: Float32,
        gate: Float32,
    ) -> None:
        form, tiling = self.form, self.tiling
        inputs = Inputs(q, k, v, g, beta, rates, dt_bias, gate)
        block, _, _ = cute.arch.block_idx()
        n, head, first_row = tiling.locate(block, form.state_shape)
        tile = Tile(tiling, first_row, aligned=form.aligned)
        o = out[n, 0, head, None]

        if const_expr(self._overlaps()):
            await_previous_kernel(tiling, pool, indices, prefetch=form.aligned)

        # The token's loads do not depend on the slot, so they are in flight while it arrives.
        slot = Int64(indices[n])
        token = inputs.token(tile, n, 0, head)
        transform = form.rule.transform(tile, inputs, head)
        issue_loads()
        if (slot >= 0) & (slot < pool.shape[0]):
            _advance(tile, pool[slot, head, None, None], token, transform, scale, o)
        else:
            _write_zeros(tile, o)


def _advance(
    tile: Tile, stored: cute.Tensor, token: Token, transform: Transform, scale: Float32, o: cute.Tensor
) -> None:
    state = tile.load_state(stored)
    issue_loads()
    step = transform(token)
    state = advance(tile, state, step, token.v)
    tile.store_state(stored, state)
    tile.store_per_row(o, read_out(tile, state, step.q, scale))


def _write_zeros(tile: Tile, o: cute.Tensor) -> None:
    tile.store_per_row(o, (Float32(0),) * tile.tiling.rows)
