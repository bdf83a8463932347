"""The decode kernel: one token a sequence, on a pool of states updated in place.

The time goes into reading and writing each state once, so it passes through registers and nowhere else.
One shape of block serves every batch size.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int64, cute

import cula_core
from cula_kernels.device.bounds import is_live
from cula_kernels.device.fakes import strided
from cula_kernels.device.flow import branch, pick
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.overlap import can_overlap
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.pool import Overlap
from cula_kernels.recurrent.share import Share
from cula_kernels.recurrent.step import TokenTensors, read_out, take_token
from cula_kernels.recurrent.transit import Transit
from cula_kernels.recurrent.variant import Variant


class DecodeKernel(JitFunction):
    """The jit function for one variant.

    With `either_axis` it takes tokens as `[N, 1, ...]` or as `[1, N, ...]`, and the caller sees to it that they are one
    or the other. Without, it takes only the first, which makes a plainer C interface. The device code is the same.
    """

    def __init__(self, variant: Variant, overlap: bool = True, either_axis: bool = True) -> None:
        self.variant, self.either_axis = variant, either_axis
        self.sharing = variant.pool.sharing(variant.key_size)
        self.transit = Transit(variant.pool, self.sharing, variant.key_size)
        wave = 128 * (512 // self.sharing.threads)
        self.overlap = Overlap(variant.pool, self.sharing, wave, wave // 2) if overlap else None

    def fake_arguments(self) -> tuple[object, ...]:
        batch = cute.sym_int()
        axes = (cute.sym_int(), cute.sym_int()) if self.either_axis else (batch, 1)
        return fake_decode_arguments(self.variant, batch, axes)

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
        null_slot: Int64 | None,
        stream: CUstream,
    ) -> None:
        inputs = (*down_first_axis(q, k, v, g, beta), rates, dt_bias, constant)
        blocks = indices.shape[0] * self.sharing.blocks_per_state(self.variant.state_shape)
        self.decode(inputs, (pool, indices, null_slot, *down_first_axis(out)), scale).launch(
            **self._launch_options(blocks), stream=stream
        )

    def _overlaps(self) -> bool:
        return self.overlap is not None and can_overlap()

    def _launch_options(self, blocks: Any) -> dict[str, object]:
        """Unused shared memory holds Hopper to two large blocks a multiprocessor, whatever their registers."""
        reserves = (
            self._overlaps() and self.sharing.threads == 256 and cula_core.current_arch().startswith("sm_90")
        )
        return self.sharing.launch_shape(blocks) | {
            "smem": 76 << 10 if reserves else self.transit.shared_bytes(),
            "use_pdl": self._overlaps(),
        }

    @cute.kernel
    def decode(self, inputs: Bundle, others: Bundle, scale: Float32) -> None:
        self._run(TokenTensors(*inputs), scale, *others)

    def _run(
        self,
        inputs: TokenTensors,
        scale: Float32,
        pool: cute.Tensor,
        indices: cute.Tensor,
        null_slot: Int64 | None,
        out: cute.Tensor,
    ) -> None:
        variant = self.variant
        n, head, first_row = self.sharing.locate(cute.arch.block_idx()[0], variant.state_shape)
        share = Share(self.sharing, first_row, aligned=variant.aligned)
        o = out[n, 0, head, None]
        if self.overlap is not None and self._overlaps():
            self.overlap.await_previous_kernel(pool, indices)

        # The token's loads do not depend on the slot, so they are in flight while it arrives.
        slot = Int64(indices[n])
        token = inputs.token(share, n, 0, head)
        transform = variant.rule.transform(share, inputs, head)
        issue_loads()

        def advance() -> None:
            stored = pool[slot, head, None, None]
            fetched = self.transit.fetch(share, stored)
            issue_loads()
            prepared = transform(token)
            state = take_token(share, fetched(), prepared, token.v)
            self.transit.store(share, stored, state)
            share.store_own(o, read_out(share, state, prepared.q, scale))

        branch(is_live(slot, pool, null_slot), advance, lambda: share.store_own(o, Float32(0)))


def fake_decode_arguments(variant: Variant, batch: Any, axes: tuple[Any, Any]) -> tuple[object, ...]:
    """`axes` are the first two of the tokens."""
    return (
        *variant.fake_tokens(*axes),
        variant.pool.fake(variant.state_shape),
        strided(variant.index_dtype, batch),
        *variant.fake_parameters(),
        variant.fake_output(*axes),
        Float32(1),
        Float32(0),
        variant.pool.fake_null_slot(),
    )


def down_first_axis(*tensors: cute.Tensor | None) -> tuple[cute.Tensor | None, ...]:
    """On the host, views of `[N, 1, ...]` or `[1, N, ...]` tensors as the former."""

    def view(tensor: cute.Tensor | None) -> cute.Tensor | None:
        if tensor is None or isinstance(tensor.shape[1], int):
            return tensor
        (a, b, *sizes), (down, across, *strides) = tensor.shape, tensor.stride
        layout = cute.make_layout((a * b, 1, *sizes), stride=(pick(a == 1, across, down), 0, *strides))
        return cute.make_tensor(tensor.iterator, layout)

    return tuple(map(view, tensors))
