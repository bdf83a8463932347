"""The launches of KDA's backward pass."""

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from cula_kernels.chunked.backward import BackwardProblem, BothWaysKernel
from cula_kernels.chunked.kernel import ChunkedFunction, PrefillKernel, launch_blocks
from cula_kernels.chunked.problem import unflatten
from cula_kernels.device.flow import when
from cula_kernels.device.jit import Bundle
from cula_kernels.device.overlap import admit_next
from cula_kernels.kda.backward.gradients import run_spans
from cula_kernels.kda.backward.memory import STATE_CHUNKS, SpanMemory
from cula_kernels.kda.backward.sweeps import EitherSummary, EitherWay, Saving
from cula_kernels.kda.prefill import EXAMPLE, KdaChunkRule


class SweepKernel(BothWaysKernel):
    rule: KdaChunkRule

    def retracer(self) -> EitherSummary:
        return EitherSummary(self.rule)

    def task(self, integers: Bundle) -> EitherWay:
        return EitherWay(self.rule, unflatten(BackwardProblem(), integers))


class ReverseKernel(SweepKernel):
    """It follows a `SavingKernel`."""

    directions = 1


class SavingKernel(PrefillKernel):
    rule: KdaChunkRule
    saved_chunks = STATE_CHUNKS

    def task(self, integers: Bundle) -> Saving:
        problem = self.problem(integers)
        return Saving(self.rule, BackwardProblem(problem, states=problem.saved_states))


class GradientKernel(ChunkedFunction):
    rule: KdaChunkRule

    def __init__(self, rule: KdaChunkRule) -> None:
        super().__init__(rule, BackwardProblem())

    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None:
        backward, threads = unflatten(BackwardProblem(), integers), 2 * self.rule.shape.key_size
        blocks, memory = Int32(backward.span_blocks * backward.problem.heads), SpanMemory.fitting(self.rule)
        kernel = self.spans(integers, scale, constant)
        when(blocks > 0, lambda: launch_blocks(kernel, stream, blocks, threads, memory.layout.size))

    @cute.kernel
    def spans(self, integers: Bundle, scale: Float32, lower_bound: Float32) -> None:
        admit_next()
        run_spans(SpanMemory.fitting(self.rule), unflatten(BackwardProblem(), integers), scale, lower_bound)


def sweep_example() -> tuple[object, ...]:
    return SweepKernel(EXAMPLE).as_target()


def saving_example() -> tuple[object, ...]:
    return SavingKernel(EXAMPLE).as_target()


def reverse_example() -> tuple[object, ...]:
    return ReverseKernel(EXAMPLE).as_target()


def gradient_example() -> tuple[object, ...]:
    return GradientKernel(EXAMPLE).as_target()
