"""The launches of KDA's backward pass."""

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_kernels.chunked.kernel import ChunkedFunction, PrefillKernel, launch_blocks, without_pool
from cula_kernels.chunked.problem import NO_PROBLEM, Problem, flatten, unflatten
from cula_kernels.device.flow import pick, when
from cula_kernels.device.jit import Bundle
from cula_kernels.kda.backward.gradients import run_spans
from cula_kernels.kda.backward.memory import BackwardProblem, SpanMemory
from cula_kernels.kda.backward.sweeps import EitherSummary, EitherWay
from cula_kernels.kda.prefill import EXAMPLE, KdaChunkRule


class SweepKernel(PrefillKernel):
    """Both directions follow one plan, each on half of the card."""

    directions = 2
    rule: KdaChunkRule

    def __init__(self, rule: KdaChunkRule) -> None:
        super().__init__(rule, BackwardProblem())

    def problem(self, integers: Bundle) -> Problem:
        return without_pool(unflatten(BackwardProblem(), integers).problem)

    def own_problem(self, integers: Bundle) -> tuple[Problem, Int32]:
        """The second half of the grid goes in reverse. Taking the directions in turn measured 15% slower on an H100."""
        backward = unflatten(BackwardProblem(), integers)
        block, half = cute.arch.block_idx()[0], cute.arch.grid_dim()[0] >> 1
        # The state needs no queries, so reading the keys twice saves their traffic.
        forward = backward.problem._replace(q=backward.problem.k, reverse=0)
        pairs = zip(flatten(forward), flatten(backward.reversed()), strict=True)
        own = [a if a is b else pick(block < half, Int64(a), b) for a, b in pairs]
        return without_pool(unflatten(NO_PROBLEM, own)), pick(block < half, block, block - half)

    def retracer(self) -> EitherSummary:
        return EitherSummary(self.rule)

    def task(self, integers: Bundle) -> EitherWay:
        return EitherWay(self.rule, unflatten(BackwardProblem(), integers))


class GradientKernel(ChunkedFunction):
    crowded = True
    rule: KdaChunkRule

    def __init__(self, rule: KdaChunkRule) -> None:
        super().__init__(rule, BackwardProblem())

    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None:
        backward, threads = unflatten(BackwardProblem(), integers), 2 * self.rule.shape.key_size
        blocks, memory = Int32(backward.span_blocks * backward.problem.heads), SpanMemory.fitting(self.rule)
        kernel = self.spans(integers, constant)
        when(blocks > 0, lambda: launch_blocks(kernel, stream, blocks, threads, memory.layout.size))

    @cute.kernel
    def spans(self, integers: Bundle, lower_bound: Float32) -> None:
        run_spans(SpanMemory.fitting(self.rule), unflatten(BackwardProblem(), integers), lower_bound)


def sweep_example() -> tuple[object, ...]:
    return SweepKernel(EXAMPLE).as_target()


def gradient_example() -> tuple[object, ...]:
    return GradientKernel(EXAMPLE).as_target()
