"""The decode kernel: one token a sequence, on a pool of states updated in place.

The time goes into reading and writing each state once, so it passes through registers and nowhere else.
One shape of block serves every batch size.
"""

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute

import cula_core
from cula_core import inline_ptx, ops
from cula_kernels.device.jit import JitFunction
from cula_kernels.device.ptxas import issue_loads, launch_bounds
from cula_kernels.recurrent.share import Share, Sharing
from cula_kernels.recurrent.step import Token, TokenTensors, Transform, read_out, take_token
from cula_kernels.recurrent.variant import Variant, fake_pool, strided

_WAVE = 256
"""About how many blocks an H100 holds at once, at two a multiprocessor."""


class DecodeKernel(JitFunction):
    """The jit function for one variant.

    With `overlap`, where the card has programmatic dependent launch, blocks may start while the stream's previous
    kernel drains. Until it has finished they only prefetch, which keeps DRAM busy between the two.
    """

    def __init__(self, variant: Variant, overlap: bool = True) -> None:
        self.variant = variant
        self.overlap = overlap
        self.sharing = Sharing.streaming(variant.key_size)

    def fake_arguments(self) -> tuple[object, ...]:
        variant, batch = self.variant, cute.sym_int()
        return (
            *variant.fake_tokens(batch, 1),
            fake_pool(variant.state_shape, variant.aligned),
            strided(variant.index_dtype, batch),
            *variant.fake_parameters(),
            variant.fake_output(batch, 1),
            Float32(1),
            Float32(0),
        )

    def _overlaps(self) -> bool:
        return self.overlap and cula_core.supports("griddepcontrol")

    # These names and their order are those of the C header that `cula export` writes.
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
        constant: Float32,
        stream: CUstream,
    ) -> None:
        self.decode(q, k, v, g, beta, pool, indices, rates, dt_bias, out, scale, constant).launch(
            grid=(q.shape[0] * self.sharing.blocks_per_state(self.variant.state_shape), 1, 1),
            block=(self.sharing.threads, 1, 1),
            stream=stream,
            smem=_reserved_bytes() if self._overlaps() else 0,
            use_pdl=self._overlaps(),
            **launch_bounds(),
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
        constant: Float32,
    ) -> None:
        variant, sharing = self.variant, self.sharing
        inputs = TokenTensors(q, k, v, g, beta, rates, dt_bias, constant)
        block, _, _ = cute.arch.block_idx()
        n, head, first_row = sharing.locate(block, variant.state_shape)
        share = Share(sharing, first_row, aligned=variant.aligned)
        o = out[n, 0, head, None]

        if const_expr(self._overlaps()):
            _await_previous_kernel(sharing, pool, indices, prefetch=variant.aligned)

        # The token's loads do not depend on the slot, so they are in flight while it arrives.
        slot = Int64(indices[n])
        token = inputs.token(share, n, 0, head)
        transform = variant.rule.transform(share, inputs, head)
        issue_loads()
        if (slot >= 0) & (slot < pool.shape[0]):
            _advance(share, pool[slot, head, None, None], token, transform, scale, o)
        else:
            _write_zeros(share, o)


def _advance(
    share: Share, stored: cute.Tensor, token: Token, transform: Transform, scale: Float32, o: cute.Tensor
) -> None:
    state = share.load_state(stored)
    issue_loads()
    prepared = transform(token)
    state = take_token(share, state, prepared, token.v)
    share.store_state(stored, state)
    share.store_per_row(o, read_out(share, state, prepared.q, scale))


def _write_zeros(share: Share, o: cute.Tensor) -> None:
    share.store_per_row(o, (Float32(0),) * share.sharing.rows)


def _reserved_bytes() -> int:
    """Unused shared memory that holds Hopper to two blocks a multiprocessor, whatever registers a backend takes."""
    return 76 << 10 if cula_core.current_arch().startswith("sm_90") else 0


@cute.jit
def _await_previous_kernel(
    sharing: Sharing, pool: cute.Tensor, indices: cute.Tensor, *, prefetch: bool
) -> None:
    """Wait until the previous kernel's writes are visible, then let the next kernel's blocks start.

    In that order no kernel overlaps any but its neighbour. `prefetch` needs contiguous, aligned heads.
    """
    block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    if const_expr(prefetch):
        _prefetch_rows(sharing, pool, indices, block)
    ops.griddepcontrol("wait")
    ops.griddepcontrol("launch_dependents")
    if const_expr(prefetch):
        # The first wave finds its rows in L2 already, so DRAM would idle until the second wave starts.
        if (thread == 0) & (block < _WAVE // 2) & (block + _WAVE < cute.arch.grid_dim()[0]):
            _prefetch_rows(sharing, pool, indices, block + _WAVE)


def _prefetch_rows(sharing: Sharing, pool: cute.Tensor, indices: cute.Tensor, block: Int32) -> None:
    """Ask L2 for the state rows of `block`, in the slot that its index holds at the moment.

    The previous kernel may yet write the index or the state. Neither does harm: the slot is only a
    guess, read past L1 and never used again, and L2 stays coherent with every later write. For an
    int64 index the low half is guess enough.
    """
    n, head, first_row = sharing.locate(block, pool.shape[1:])
    guess = Int64(ops.ld_global(indices.iterator + n * indices.stride[0], sem="relaxed")[0])
    inline_ptx(
        "cp.async.bulk.prefetch.L2.global [$0], $1;",
        pool[guess, head, first_row, None].iterator,
        sharing.block_rows * pool.shape[3] * pool.element_type.width // 8,
        predicate=(cute.arch.thread_idx()[0] == 0) & (guess >= 0) & (guess < pool.shape[0]),
    )
