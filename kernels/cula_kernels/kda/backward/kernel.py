"""The launches of KDA's backward pass. It has two jit functions, because they are assembled at different levels."""

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_kernels.chunked.kernel import ChunkedFunction, chain, launch_blocks, launch_chain, launch_sweep
from cula_kernels.chunked.problem import NO_PROBLEM, Problem, flatten, unflatten
from cula_kernels.chunked.sweep import Sweep
from cula_kernels.device.flow import pick, repeat, when
from cula_kernels.device.jit import Bundle
from cula_kernels.kda.backward.gradients import run_span
from cula_kernels.kda.backward.memory import BackwardProblem, SpanMemory
from cula_kernels.kda.backward.sweeps import EitherWay
from cula_kernels.kda.prefill import EXAMPLE, KdaChunkRule


class SweepKernel(ChunkedFunction):
    def __init__(self, rule: KdaChunkRule) -> None:
        super().__init__(rule.shape, BackwardProblem(), crowded=True)
        self.rule = rule

    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None:
        backward = unflatten(BackwardProblem(), integers)
        problem = backward.problem

        def find_entry_states() -> None:
            launch_chain(self.chain_segments(integers, constant), stream, self.shape, problem, copies=2)

        def one_pass(outputs: Int32) -> None:
            kernel = self.sweep(integers, scale, constant, outputs)
            launch_sweep(kernel, stream, self._sweep(backward, outputs), problem, copies=2)
            when(outputs == 0, find_entry_states)

        # A loop, because each launch that is traced compiles its kernel anew.
        repeat(pick(problem.segments > 1, Int32(0), 1), 2, 1, one_pass)

    @cute.kernel
    def sweep(self, integers: Bundle, scale: Float32, constant: Float32, outputs: Int32) -> None:
        backward = unflatten(BackwardProblem(), integers)
        self._sweep(backward, outputs).run(*_direction(backward), scale, constant)

    @cute.kernel
    def chain_segments(self, integers: Bundle, constant: Float32) -> None:
        chain(self.rule, *_direction(unflatten(BackwardProblem(), integers)), constant)

    def _sweep(self, backward: BackwardProblem, outputs: Int32) -> Sweep:
        return Sweep(self.rule, EitherWay(self.rule, backward), self.shape.block_rows, outputs=outputs != 0)


class GradientKernel(ChunkedFunction):
    def __init__(self, rule: KdaChunkRule) -> None:
        super().__init__(rule.shape, BackwardProblem(), crowded=False)
        self.rule = rule

    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None:
        backward, threads = unflatten(BackwardProblem(), integers), 2 * self.shape.key_size
        blocks, shared = (
            Int32(backward.spans * backward.problem.heads),
            SpanMemory.fitting(self.rule).layout.size,
        )
        when(
            blocks > 0, lambda: launch_blocks(self.spans(integers, constant), stream, blocks, threads, shared)
        )

    @cute.kernel
    def spans(self, integers: Bundle, lower_bound: Float32) -> None:
        run_span(SpanMemory.fitting(self.rule), unflatten(BackwardProblem(), integers), lower_bound)


def _direction(backward: BackwardProblem) -> tuple[Problem, Int32]:
    """The problem of this block, and its index among that one's. The second half of the grid goes in reverse.

    Taking the directions in turn measured 15% slower on an H100.
    """
    block, half = cute.arch.block_idx()[0], cute.arch.grid_dim()[0] >> 1
    # The state needs no queries, so reading the keys twice saves their traffic.
    forward = backward.problem._replace(q=backward.problem.k, reverse=0)
    pairs = zip(flatten(forward), flatten(backward.reversed()), strict=True)
    integers = [a if a is b else pick(block < half, Int64(a), b) for a, b in pairs]
    return unflatten(NO_PROBLEM, integers), pick(block < half, block, block - half)


def sweep_example() -> tuple[object, ...]:
    return SweepKernel(EXAMPLE).as_target()


def gradient_example() -> tuple[object, ...]:
    return GradientKernel(EXAMPLE).as_target()
