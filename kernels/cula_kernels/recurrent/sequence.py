"""The sequence kernel: decode's step in a loop over a sequence, with the state held in registers."""

from typing import Any, NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from cula_kernels.device.bounds import clamped, for_unclaimed, packed_span
from cula_kernels.device.fakes import aligned, strided
from cula_kernels.device.flow import fold
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.share import Rows, Share, Sharing
from cula_kernels.recurrent.step import Token, TokenTensors, read_out, take_token
from cula_kernels.recurrent.transit import Transit
from cula_kernels.recurrent.variant import PoolForm, Variant


class Ends(NamedTuple):
    """How the kernel begins and ends."""

    initial: bool
    final: bool
    v_first: bool
    """Whether the states lie in memory as `[V, K]`. The kernel sees that shape either way."""
    reverse: bool = False


class SequenceKernel(JitFunction):
    def __init__(self, variant: Variant, ends: Ends) -> None:
        self.variant, self.ends = variant, ends
        self.sharing = Sharing.light(variant.key_size, 32)
        form = PoolForm(layout="rows" if ends.v_first else "channels")
        self.transit = Transit(form, self.sharing, variant.key_size)

    def fake_arguments(self) -> tuple[object, ...]:
        variant, ends = self.variant, self.ends
        batch, length, sequences = cute.sym_int(), cute.sym_int(), cute.sym_int()
        packed = (variant.key_size, 1) if ends.v_first else (1, variant.value_size)
        return (
            *variant.fake_tokens(batch, length),
            *variant.fake_parameters(),
            strided(variant.index_dtype, cute.sym_int()),
            *(
                aligned(Float32 if wanted else None, sequences, *variant.state_shape, packed=packed)
                for wanted in (ends.initial, ends.final)
            ),
            variant.fake_output(batch, length),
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
        bounds: cute.Tensor | None,
        initial: cute.Tensor | None,
        final: cute.Tensor | None,
        out: cute.Tensor,
        scale: Float32,
        constant: Float32,
        stream: CUstream,
    ) -> None:
        blocks = _sequences(q, bounds) * self.sharing.blocks_per_state(self.variant.state_shape)
        self.sequence(
            (q, k, v, g, beta, rates, dt_bias, constant), (bounds, initial, final, out), scale
        ).launch(
            **self.sharing.launch_shape(blocks, resident=384), smem=self.transit.shared_bytes(), stream=stream
        )

    @cute.kernel
    def sequence(self, inputs: Bundle, others: Bundle, scale: Float32) -> None:
        self._run(TokenTensors(*inputs), scale, *others)

    def _run(
        self, inputs: TokenTensors, scale: Float32, bounds: Any, initial: Any, final: Any, out: cute.Tensor
    ) -> None:
        variant, sharing, length = self.variant, self.sharing, out.shape[1]
        n, head, first_row = sharing.locate(cute.arch.block_idx()[0], variant.state_shape)
        share = Share(sharing, first_row, aligned=True)
        batch, start, stop = (n, Int32(0), length) if bounds is None else (0, *packed_span(bounds, n, length))

        def token_index(i: Int32) -> Int32:
            return stop - 1 - i if self.ends.reverse else start + i

        def load(i: Int32) -> tuple[Any, ...]:
            """A load past the end of the sequence stays inside the tensors, and is not used."""
            return tuple(inputs.token(share, batch, clamped(token_index(i), 0, length - 1), head))

        def run_token(i: Int32, carried: tuple[Rows, Any]) -> tuple[Rows, Any]:
            token, following = Token(*carried[1]), load(i + 1)
            issue_loads()
            prepared = transform(token)
            state = take_token(share, carried[0], prepared, token.v)
            share.store_own(out[batch, token_index(i), head, None], read_out(share, state, prepared.q, scale))
            return state, following

        def write_zeros(t: Int32) -> None:
            share.store_own(out[0, t, head, None], Float32(0))

        first, transform = load(Int32(0)), variant.rule.transform(share, inputs, head)
        empty = ((Float32(0),) * (variant.key_size // sharing.lanes),) * sharing.rows
        state = empty if initial is None else self.transit.fetch(share, initial[n, head, None, None])()
        state, _ = fold(0, stop - start, 1, run_token, (state, first))
        if final is not None:
            self.transit.store(share, final[n, head, None, None], state)
        if bounds is not None:
            for_unclaimed(bounds, n, (start, stop), length, write_zeros)


def _sequences(q: cute.Tensor, bounds: cute.Tensor | None) -> Int32:
    return q.shape[0] if bounds is None else bounds.shape[0] - 1
