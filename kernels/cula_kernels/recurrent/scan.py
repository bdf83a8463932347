"""The recurrent kernel: decode's step in a loop over a sequence, with the state held in registers."""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_kernels.flow import fold, pick, repeat
from cula_kernels.recurrent.form import Form, aligned, strided
from cula_kernels.recurrent.rule import Inputs, Token, advance, read_out
from cula_kernels.recurrent.tile import RUN, Rows, Tile, Tiling, issue_loads

Tensors: Any = tuple


class Ends(NamedTuple):
    """How a scan begins and ends."""

    initial: bool
    final: bool
    v_first: bool
    """Whether the states lie in memory as ``[V, K]``. The kernel sees that shape either way."""
    reverse: bool = False


class ScanKernel:
    options = ""

    def __init__(self, form: Form, ends: Ends) -> None:
        self.form, self.ends = form, ends
        self.tiling = Tiling.streaming(form.key_size, threads=128)

    def fake_arguments(self) -> tuple[object, ...]:
        form, ends = self.form, self.ends
        batch, length, sequences = cute.sym_int(), cute.sym_int(), cute.sym_int()
        packed = (form.key_size, 1) if ends.v_first else (1, form.value_size)
        return (
            *form.fake_tokens(batch, length),
            *form.fake_parameters(),
            strided(form.index_dtype, cute.sym_int()),
            *(
                aligned(Float32 if wanted else None, sequences, *form.state_shape, packed=packed)
                for wanted in (ends.initial, ends.final)
            ),
            form.fake_output(batch, length),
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
        gate: Float32,
        stream: CUstream,
    ) -> None:
        blocks = _sequences(q, bounds) * self.tiling.blocks_per_state(self.form.state_shape)
        self.scan((q, k, v, g, beta, rates, dt_bias, gate), (bounds, initial, final, out), scale).launch(
            **self.tiling.launch_shape(blocks, resident=384), stream=stream
        )

    @cute.kernel
    def scan(self, inputs: Tensors, others: Tensors, scale: Float32) -> None:
        self._run(Inputs(*inputs), scale, *others)

    def _run(
        self, inputs: Inputs, scale: Float32, bounds: Any, initial: Any, final: Any, out: cute.Tensor
    ) -> None:
        form, tiling, length = self.form, self.tiling, out.shape[1]
        n, head, first_row = tiling.locate(cute.arch.block_idx()[0], form.state_shape)
        tile = Tile(tiling, first_row, aligned=True)
        batch, start, stop = (n, Int32(0), length) if bounds is None else (0, *_span(bounds, n, length))

        def position(i: Int32) -> Int32:
            return stop - 1 - i if self.ends.reverse else start + i

        def load(i: Int32) -> tuple[Any, ...]:
            """A load past the end of the sequence stays inside the tensors, and is not used."""
            return tuple(inputs.token(tile, batch, _clamped(position(i), 0, length - 1), head))

        def run_token(i: Int32, carried: tuple[Rows, Any]) -> tuple[Rows, Any]:
            token, following = Token(*carried[1]), load(i + 1)
            issue_loads()
            step = transform(token)
            state = advance(tile, carried[0], step, token.v)
            tile.store_per_row(out[batch, position(i), head, None], read_out(tile, state, step.q, scale))
            return state, following

        def write_zeros(t: Int32) -> None:
            tile.store_per_row(out[0, t, head, None], zeros)

        zeros = (Float32(0),) * tiling.rows
        first, transform = load(Int32(0)), form.rule.transform(tile, inputs, head)
        empty = ((Float32(0),) * RUN,) * tiling.rows
        state = empty if initial is None else tile.load_state(initial[n, head, None, None])
        state, _ = fold(0, stop - start, 1, run_token, (state, first))
        if final is not None:
            tile.store_state(final[n, head, None, None], state)
        if bounds is not None:
            repeat(0, pick(n == 0, start, 0), 1, write_zeros)
            repeat(pick(n == bounds.shape[0] - 2, stop, length), length, 1, write_zeros)


def _sequences(q: cute.Tensor, bounds: cute.Tensor | None) -> Int32:
    return q.shape[0] if bounds is None else bounds.shape[0] - 1


def _span(bounds: cute.Tensor, n: Int64, length: Int32) -> tuple[Int32, Int32]:
    """A packed sequence's tokens. Bounds that are out of order or out of range are clamped."""
    start = _clamped(Int64(bounds[n]), 0, length)
    return start, _clamped(Int64(bounds[n + 1]), start, length)


def _clamped(x: Any, least: Any, most: Any) -> Int32:
    return Int32(cutlass.min(cutlass.max(x, type(x)(least)), type(x)(most)))
