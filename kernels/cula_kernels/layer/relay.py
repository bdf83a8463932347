"""The convolution and the norm of a relay, on the multiprocessors that its sweep leaves idle. See `chunked.relay`.

Both take the tokens in order, and the rows of the batch side by side.
"""

from typing import Any, Final

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_kernels.device.flow import either, fold, repeat, when
from cula_kernels.device.jit import Bundle
from cula_kernels.device.marks import DONE, Marks
from cula_kernels.device.math import WARP, ceil_div, mod
from cula_kernels.device.overlap import admit_next, await_previous, skip_wait
from cula_kernels.device.ptxas import launch_bounds
from cula_kernels.layer import convolution, norm
from cula_kernels.layer.convolution import ConvolutionKernel, Filter, Slots, Walk
from cula_kernels.layer.norm import NormKernel
from cula_kernels.layer.rows import RowGroup
from cula_kernels.layer.runs import blocks_per_run

_THREADS: Final = ConvolutionKernel.resident


class LeadingConvolution(ConvolutionKernel):
    """Each block fills a multiprocessor. They come in clusters of two, so that the sweep's find the others in twos."""

    def fake_arguments(self) -> tuple[object, ...]:
        return *super().fake_arguments(), Int64(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        inputs: Bundle,
        given: Bundle,
        others: Bundle,
        runs: Int32,
        span: Int32,
        marks: Int64,
        blocks: Int32,
        stream: CUstream,
    ) -> None:
        self.lead(inputs, given, others, (runs, span, marks)).launch(
            grid=(blocks, 1, 1), block=(_THREADS, 1, 1), cluster=(2, 1, 1), stream=stream, **launch_bounds()
        )

    @cute.kernel
    def lead(self, inputs: Bundle, given: Bundle, others: Bundle, numbers: Bundle) -> None:
        self._lead(inputs, Filter(*given[:4]), Slots(*given[4:]), others, *numbers)

    def _lead(
        self,
        inputs: Bundle,
        given: Filter,
        slots: Slots,
        others: Bundle,
        runs: Int32,
        span: Int32,
        address: Int64,
    ) -> None:
        admit_next()
        block, marks = cute.arch.block_idx()[0], Marks(address, cute.arch.grid_dim()[0])

        def report(token: Int32 | int) -> None:
            cute.arch.sync_threads()
            when(cute.arch.thread_idx()[0] == 0, lambda: marks.advance(block, token))

        def take(share: Int32) -> None:
            walk = Walk(self.variant, inputs, given, span, share, _THREADS)
            report(walk.run.start + cutlass.min(walk.run.first, walk.run.length))
            self._run(walk, slots, *others)

        repeat(block, runs * blocks_per_run(self.variant.channels, _THREADS), marks.blocks, take)
        report(DONE)


class _Abreast(RowGroup):
    def __init__(self, variant: Any, x: cute.Tensor, slices: Int32) -> None:
        super().__init__(variant, x, slices)
        self.rows = x.shape[0]

    def locate(self, token: Int32) -> tuple[Int32, Int32]:
        return mod(token, self.rows), token // self.rows


class TrailingNorm(NormKernel):
    """One wave of blocks takes all the rounds. A block's first warp watches the sweep's marks."""

    def fake_arguments(self) -> tuple[object, ...]:
        return *super().fake_arguments(), Int64(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        gate: cute.Tensor | None,
        y: cute.Tensor,
        weight: cute.Tensor | None,
        bias: cute.Tensor | None,
        eps: Float32,
        slices: Int32,
        marks: Int64,
        blocks: Int32,
        stream: CUstream,
    ) -> None:
        self.trail((x, gate, y, weight, bias, eps), slices, (marks, blocks)).launch(
            **self.variant.launch_shape(x, slices), stream=stream
        )

    @cute.kernel
    def trail(self, arguments: Bundle, slices: Int32, marks: Bundle) -> None:
        self._trail(arguments, slices, Marks(*marks))

    def _trail(self, arguments: Bundle, slices: Int32, marks: Marks) -> None:
        skip_wait()
        group, thread = _Abreast(self.variant, arguments[0], slices), cute.arch.thread_idx()[0]
        take = self._rounds(group, *arguments)

        def follow(turn: Int32, known: Int32) -> Int32:
            needed = ceil_div((turn + 1) * slices * self.variant.step, group.rows)
            known = either(thread < WARP, lambda: marks.reach(needed, thread, known), lambda: known, known)
            cute.arch.sync_threads()
            take(turn)
            return known

        fold(0, group.rounds, 1, follow, Int32(0))
        await_previous()


def convolution_example() -> tuple[object, ...]:
    return LeadingConvolution(convolution.EXAMPLE, Slots()).as_target()


def norm_example() -> tuple[object, ...]:
    return TrailingNorm(norm.EXAMPLE).as_target()
