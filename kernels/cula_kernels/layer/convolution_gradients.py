"""The convolution's gradients, in one pass over x and dy. With z the convolution before its activation:

    dz_t = dy_t activation'(z_t)
    dx_t = sum_i weight_i dz_{t+W-1-i}
    dweight_i = sum_t dz_t x_{t-W+1+i}            dbias = sum_t dz_t

So dx lags W - 1 tokens behind, and a run reads that far into the next. Each run leaves its own terms of the last two
sums, which `terms` adds up in a fixed order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from cula_kernels.device.fakes import aligned
from cula_kernels.device.flow import either, pick, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import QUAD, Floats, plus, times, widen
from cula_kernels.device.overlap import take_over
from cula_kernels.layer.convolution import EXAMPLE, ConvolutionVariant, Filter, Walk, Window
from cula_kernels.layer.definition import activation_slope, filtered
from cula_kernels.layer.pieces import address_in, store_piece
from cula_kernels.layer.runs import Track, each_step


class ConvolutionGradientKernel(JitFunction):
    """The variant's `final_dtype` is that of the final states' gradient."""

    resident = 384

    def __init__(self, variant: ConvolutionVariant) -> None:
        self.variant = variant

    def fake_arguments(self) -> tuple[object, ...]:
        variant, axes = self.variant, (cute.sym_int(), cute.sym_int())
        return (
            *(variant.fake_tokens(axes) for _ in range(3)),
            *variant.fake_filter(),
            variant.fake_states(variant.final_dtype),
            variant.fake_states(variant.form.state_dtype),
            aligned(Float32, cute.sym_int(), variant.form.parameters, variant.channels),
            Int32(0),
        )

    @cute.jit
    def __call__(
        self,
        inputs: Bundle,
        seeds: Bundle,
        results: Bundle,
        weight: cute.Tensor,
        bias: cute.Tensor | None,
        bounds: cute.Tensor | None,
        initial: cute.Tensor | None,
        d_final: cute.Tensor | None,
        d_initial: cute.Tensor | None,
        terms: cute.Tensor,
        span: Int32,
        stream: CUstream,
    ) -> None:
        """`terms` is `[runs, parameters, C]`: those of the weights, and then of any bias."""
        self.differentiate(
            inputs, (weight, bias, bounds, initial), (seeds, results, d_final, d_initial, terms), span
        ).launch(**self.variant.launch_shape(terms.shape[0], self.resident), stream=stream)

    @cute.kernel
    def differentiate(self, inputs: Bundle, given: Bundle, others: Bundle, span: Int32) -> None:
        """The last tokens go first. The kernels on either side go forwards, so each finds more in L2."""
        take_over()
        block = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
        self._run(Walk(self.variant, inputs, Filter(*given), span, block), *others)

    def _run(
        self, walk: Walk, seeds: Bundle, results: Bundle, d_final: Any, d_initial: Any, terms: cute.Tensor
    ) -> None:
        run, dx, history = walk.run, walk.track(results), walk.form.history
        zeros = (Float32(0),) * QUAD
        nothing = (zeros,) * walk.form.parameters

        def with_final(token: Int32, quad: Floats) -> Floats:
            """Add what reaches an input through the final state."""
            column = token - run.length + history

            def kept() -> Floats:
                return tuple(d_final[run.sequence, c, column].to(Float32) for c in walk.channels)

            if d_final is None:
                return quad
            return plus(quad, either((column >= 0) & (column < history), kept, lambda: zeros, zeros))

        def store_initial(token: Int32, quad: Floats) -> None:
            store = partial(walk.store_column, d_initial, run.sequence, token + history, quad)
            when((token < 0) & (token >= -history) & walk.has_quad, store)

        def store(token: Int32, write: Callable[[Floats], None], quad: Floats) -> None:
            quad = with_final(token, quad)
            when((token >= run.first) & (token < run.stop) & walk.has_quad, partial(write, quad))
            if d_initial is not None:
                store_initial(token, quad)

        def store_unread() -> None:
            """The columns of the initial state that reach no output."""
            for column in range(history):
                token = Int32(column - history)
                is_unread = (run.length == 0) | (column <= history - walk.form.width)
                when(is_unread, partial(store_initial, token, with_final(token, zeros)))

        def store_terms() -> None:
            for i, quad in enumerate(sums):
                store_piece(address_in(terms, run.index, i, walk.channel), Float32, quad)

        follow = partial(self._follow, walk, walk.track(seeds), dx, store, nothing)
        sums = either(run.is_sequence & (run.first < run.stop), follow, lambda: nothing, nothing)
        when(walk.has_quad, store_terms)
        when(~run.is_sequence, partial(walk.clear, dx))
        if d_initial is not None:
            when(run.is_sequence & (run.first == 0), store_unread)

    def _follow(self, walk: Walk, dy: Track, dx: Track, store: Any, sums: Window) -> Window:
        run, lag, activation = walk.run, walk.form.width - 1, self.variant.activation
        end = cutlass.min(run.stop + lag, run.length)

        def step(first: Int32, loaded: Any, carried: Any) -> Any:
            window, slopes, sums = carried
            for i, (behind, x, seed) in enumerate(zip(dx.step_from(first - lag), *loaded, strict=True)):
                window, dz = (*window, widen(x, dy.dtype)), widen(seed, dy.dtype)
                if activation:
                    dz = times(dz, tuple(activation_slope(activation, z) for z in walk.sums(window)))
                slopes = (dz, *slopes)
                own = tuple(pick(i < run.stop - first, each, 0.0) for each in dz)
                sums = tuple(map(plus, sums, (*(times(own, each) for each in window), own)))
                by_channel = zip(zip(*slopes, strict=True), walk.weights, strict=True)
                store(
                    first + i - lag,
                    partial(behind.store, 0),
                    tuple(filtered(*each, 0.0) for each in by_channel),
                )
                window, slopes = window[1:], slopes[:-1]
            return window, slopes, sums

        start = walk.before(run.first, lag), sums[:lag], sums
        total: Window = each_step((walk.x, dy), (run.first, run.stop + lag, end), step, start)[2]
        return total


def example() -> tuple[object, ...]:
    return ConvolutionGradientKernel(EXAMPLE).as_target()
