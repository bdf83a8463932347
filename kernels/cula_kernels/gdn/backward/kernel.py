"""The launches of Gated DeltaNet's backward pass, and the task of the first. The equations head the package."""

from dataclasses import dataclass

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Numeric, cute

from cula_kernels.chunked.backward import BackwardProblem, BothWays, BothWaysKernel
from cula_kernels.chunked.exact import betas
from cula_kernels.chunked.kernel import ChunkedFunction, launch_blocks
from cula_kernels.chunked.problem import Problem, unflatten
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.rule import Job
from cula_kernels.chunked.state import PerToken, Place, State, scaled
from cula_kernels.chunked.sweep import zero_padding
from cula_kernels.device.flow import when
from cula_kernels.device.jit import Bundle
from cula_kernels.device.overlap import admit_next
from cula_kernels.gdn.backward.gradients import SpanBlock
from cula_kernels.gdn.backward.memory import SPAN_CHUNKS, WARPS, SpanBuffers
from cula_kernels.gdn.prefill import EXAMPLE, Chunk, GdnChunkRule, GdnPreparer


@dataclass(frozen=True)
class _Sweeps(BothWays):
    rule: GdnChunkRule
    state_chunks = parts = SPAN_CHUNKS

    @property
    def back_dtype(self) -> type[Numeric]:
        return self.rule.shape.dtype

    def preparer(self, job: Job) -> GdnPreparer:
        return GdnPreparer(self.rule, job, self.backward.factors)

    def step(self, place: Place, stage: Stage, state: State, exact: bool) -> tuple[State, PerToken]:
        if exact:
            return self.rule.exact.errors(place, stage, state)
        return Chunk.of(place, stage).correct(state, place.columns(stage.values))

    def step_back(self, place: Place, stage: Stage, state: State, exact: bool) -> tuple[State, PerToken]:
        if exact:
            state, x = self.rule.exact.step_back(place, stage, state)
            return state, scaled(x, betas(place, stage))
        return Chunk.of(place, stage).retreat(state, place.columns(stage.values))

    def zero_gradients(self, problem: Problem, thread: Int32, threads: Int32) -> None:
        shape, grouped = self.rule.shape, problem._replace(heads=Int32(problem.heads) // Int32(problem.group))
        zero_padding(problem, self.backward.dv, 2 * shape.value_size, thread, threads)
        for each in (self.backward.dq, self.backward.dk):
            zero_padding(grouped, each, 2 * shape.key_size, thread, threads)


class GdnSweepKernel(BothWaysKernel):
    rule: GdnChunkRule

    def task(self, integers: Bundle) -> _Sweeps:
        return _Sweeps(self.rule, unflatten(BackwardProblem(), integers))


class GdnGradientKernel(ChunkedFunction):
    crowded = True
    rule: GdnChunkRule

    def __init__(self, rule: GdnChunkRule) -> None:
        super().__init__(rule, BackwardProblem())

    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None:
        blocks, kernel = (
            Int32(unflatten(BackwardProblem(), integers).span_blocks),
            self.spans(integers, scale, constant),
        )
        size = SpanBuffers.fitting(self.rule.shape).layout.size
        when(blocks > 0, lambda: launch_blocks(kernel, stream, blocks, 32 * WARPS, size))

    @cute.kernel
    def spans(self, integers: Bundle, scale: Float32, lower_bound: Float32) -> None:
        admit_next()
        SpanBlock(self.rule, unflatten(BackwardProblem(), integers), scale, lower_bound).run()


def sweep_example() -> tuple[object, ...]:
    return GdnSweepKernel(EXAMPLE).as_target()


def gradient_example() -> tuple[object, ...]:
    return GdnGradientKernel(EXAMPLE).as_target()
