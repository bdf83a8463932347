"""The KDA decode kernel: one token a sequence, on a pool of states updated in place.

For each value head, with its state S of shape ``[V, K]``:

    S <- S Diag(exp(g))
    S <- S + beta (v - S k) k^T
    o  = scale * S q

The time goes into reading and writing S once, so S passes through registers and nowhere else.
K / 4 lanes share K / 16 whole rows, and a block of 256 threads holds 64 rows. One shape serves
every batch size.
"""

from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, Int64, const_expr, cute
from cutlass.cute.runtime import make_fake_stream

import cula_core
from cula_kernels.kda.decode_form import DecodeForm
from cula_kernels.kda.stages import Gate, Token, decay, delta_rule, l2norm, log_decay, read_out
from cula_kernels.recurrent.functions import sigmoid
from cula_kernels.recurrent.overlap import await_previous_kernel, reserved_bytes
from cula_kernels.recurrent.tile import RUN, Tile, Tiling, issue_loads


class DecodeKernel:
    """The jit function for one form.

    With ``overlap``, where the target has programmatic dependent launch, blocks may start while
    the stream's previous kernel drains. Until it has finished they only prefetch.
    """

    def __init__(self, form: DecodeForm, *, overlap: bool = True) -> None:
        self.form = form
        self.overlap = overlap
        self.tiling = Tiling(lanes=form.key_size // RUN, rows=form.key_size // 16, threads=256)

    def _overlaps(self) -> bool:
        return self.overlap and cula_core.supports("griddepcontrol")

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        g: cute.Tensor,
        beta: cute.Tensor,
        pool: cute.Tensor,
        indices: cute.Tensor,
        a_log: cute.Tensor | None,
        dt_bias: cute.Tensor | None,
        out: cute.Tensor,
        scale: Float32,
        lower_bound: Float32,
        stream: CUstream,
    ) -> None:
        self.kda_decode(q, k, v, g, beta, pool, indices, a_log, dt_bias, out, scale, lower_bound).launch(
            grid=(q.shape[0] * self.tiling.blocks_per_state(pool), 1, 1),
            block=(self.tiling.threads, 1, 1),
            stream=stream,
            min_blocks_per_mp=1,  # without it ptxas saves registers by delaying the loads of the state
            smem=reserved_bytes() if self._overlaps() else 0,
            use_pdl=self._overlaps(),
        )

    @cute.kernel
    def kda_decode(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        g: cute.Tensor,
        beta: cute.Tensor,
        pool: cute.Tensor,
        indices: cute.Tensor,
        a_log: cute.Tensor | None,
        dt_bias: cute.Tensor | None,
        out: cute.Tensor,
        scale: Float32,
        lower_bound: Float32,
    ) -> None:
        form, tiling = self.form, self.tiling
        block, _, _ = cute.arch.block_idx()
        n, head, first_row = tiling.locate(block, pool)
        key_head = head // (form.value_heads // form.heads)
        tile = Tile(tiling, first_row, aligned=form.aligned)
        o = out[n, 0, head, None]

        if const_expr(self._overlaps()):
            await_previous_kernel(tiling, pool, indices, prefetch=form.aligned)

        # The token's loads do not depend on the slot, so they are in flight while it arrives.
        slot = Int64(indices[n])
        token = Token(
            q=tile.load_channels(q[n, 0, key_head, None]),
            k=tile.load_channels(k[n, 0, key_head, None]),
            v=tile.load_per_row(v[n, 0, head, None]),
            g=tile.load_channels(g[n, 0, head, None]),
            beta=beta[n, 0, head].to(Float32),
        )
        gate = _load_gate(form, tile, head, a_log, dt_bias, lower_bound)
        issue_loads()
        if (slot >= 0) & (slot < pool.shape[0]):
            _advance(form, tile, pool[slot, head, None, None], token, gate, scale, o)
        else:
            _write_zeros(tile, o)


def _load_gate(
    form: DecodeForm,
    tile: Tile,
    head: Int32,
    a_log: cute.Tensor | None,
    dt_bias: cute.Tensor | None,
    lower_bound: Float32,
) -> Gate:
    bias = None if dt_bias is None else cute.local_tile(dt_bias, (form.key_size,), (head,))
    return Gate(
        kind=form.gate,
        a_log=None if a_log is None else a_log[head].to(Float32),
        dt_bias=None if bias is None else tile.load_channels(bias),
        lower_bound=lower_bound,
    )


def _advance(
    form: DecodeForm,
    tile: Tile,
    stored: cute.Tensor,
    token: Token,
    gate: Gate,
    scale: Float32,
    o: cute.Tensor,
) -> None:
    state = tile.load_state(stored)
    issue_loads()
    q, k = (l2norm(tile, x) if form.l2norm else x for x in (token.q, token.k))
    beta = sigmoid(token.beta) if form.beta_sigmoid else token.beta
    state = decay(state, log_decay(gate, token.g))
    state = delta_rule(tile, state, k, token.v, beta)
    tile.store_state(stored, state)
    tile.store_per_row(o, read_out(tile, state, q, scale))


def _write_zeros(tile: Tile, o: cute.Tensor) -> None:
    tile.store_per_row(o, (Float32(0),) * tile.tiling.rows)


def example() -> tuple[object, ...]:
    """A target for ``cula compare``: 64 heads of 128 in bf16, with every input transform."""
    form = DecodeForm(
        heads=64,
        value_heads=64,
        key_size=128,
        value_size=128,
        dtype=BFloat16,
        g_dtype=BFloat16,
        beta_dtype=BFloat16,
        index_dtype=Int32,
        a_log_dtype=Float32,
        dt_bias_dtype=Float32,
        gate="softplus",
        l2norm=True,
        beta_sigmoid=True,
        aligned=True,
    )
    return (DecodeKernel(form), *form.fake_arguments(), make_fake_stream())
