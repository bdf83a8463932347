"""The launches of KDA's backward pass."""

from abc import ABC, abstractmethod
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_kernels.chunked import chain
from cula_kernels.chunked.assembler import assembler_options
from cula_kernels.chunked.kernel import Words, fake_arguments, launch
from cula_kernels.chunked.problem import NO_PROBLEM, Problem, flatten, unflatten
from cula_kernels.chunked.ring import WARPS, Ring
from cula_kernels.compiled import as_target
from cula_kernels.flow import pick, repeat, when
from cula_kernels.kda.backward import gradients
from cula_kernels.kda.backward.problem import Backward
from cula_kernels.kda.backward.stages import Memory
from cula_kernels.kda.backward.sweeps import Sweeps
from cula_kernels.kda.prefill import EXAMPLE, Kda


class _Kernel(ABC):
    """A jit function for one form of KDA. The two are apart because they assemble at different levels."""

    def __init__(self, kda: Kda, *, crowded: bool) -> None:
        self.kda, self.options = kda, assembler_options(crowded=crowded)

    def fake_arguments(self) -> tuple[Any, ...]:
        return fake_arguments(self.kda.shape, Backward())

    @cute.jit
    def __call__(
        self, anchor: cute.Tensor, words: Words, scale: Float32, gate: Float32, stream: CUstream
    ) -> None:
        self._launch(words, scale, gate, stream)

    @abstractmethod
    def _launch(self, words: Words, scale: Float32, gate: Float32, stream: CUstream) -> None: ...


class SweepKernel(_Kernel):
    def __init__(self, kda: Kda, capacity: int = 99 << 10) -> None:
        super().__init__(kda, crowded=True)
        self.ring = Ring.fitting(kda.shape.key_size, capacity)

    def _launch(self, words: Words, scale: Float32, gate: Float32, stream: CUstream) -> None:
        backward, keys = unflatten(Backward(), words), self.kda.shape.key_size
        problem = backward.problem

        def one_pass(outputs: Int32) -> None:
            blocks = 2 * Sweeps(self.kda, self.ring, backward, outputs != 0).blocks(problem)
            launch(self.sweep(words, scale, gate, outputs), stream, blocks, 64 * WARPS, self.ring.size)
            blocks = 2 * chain.blocks(self.kda.shape, problem)
            when(
                outputs == 0,
                lambda: launch(self.chain_segments(words, gate), stream, blocks, keys, 4 * chain.ROWS * keys),
            )

        # A loop, because each launch that is traced compiles its kernel anew.
        repeat(pick(problem.segments > 1, Int32(0), 1), 2, 1, one_pass)

    @cute.kernel
    def sweep(self, words: Words, scale: Float32, gate: Float32, outputs: Int32) -> None:
        backward = unflatten(Backward(), words)
        Sweeps(self.kda, self.ring, backward, outputs != 0).run(*_direction(backward), scale, gate)

    @cute.kernel
    def chain_segments(self, words: Words, gate: Float32) -> None:
        chain.chain(self.kda, *_direction(unflatten(Backward(), words)), gate)


class GradientKernel(_Kernel):
    def __init__(self, kda: Kda, capacity: int = 99 << 10) -> None:
        super().__init__(kda, crowded=False)
        self.memory = Memory.fitting(kda, capacity)

    def _launch(self, words: Words, scale: Float32, gate: Float32, stream: CUstream) -> None:
        backward, threads = unflatten(Backward(), words), 2 * self.kda.shape.key_size
        blocks = Int32(backward.spans * backward.problem.heads)
        when(blocks > 0, lambda: launch(self.spans(words, gate), stream, blocks, threads, self.memory.size))

    @cute.kernel
    def spans(self, words: Words, gate: Float32) -> None:
        gradients.run(self.memory, unflatten(Backward(), words), gate)


def _direction(backward: Backward) -> tuple[Problem, Int32]:
    """The problem of this block, and its index among that one's. The second half of the grid goes in reverse.

    Taking the directions in turn measured 15% slower on an H100.
    """
    block, half = cute.arch.block_idx()[0], cute.arch.grid_dim()[0] >> 1
    # The state needs no queries, so reading the keys twice saves their traffic.
    forward = backward.problem._replace(q=backward.problem.k, reverse=0)
    pairs = zip(flatten(forward), flatten(backward.adjoint()), strict=True)
    words = [a if a is b else pick(block < half, Int64(a), b) for a, b in pairs]
    return unflatten(NO_PROBLEM, words), pick(block < half, block, block - half)


def sweep_example() -> tuple[object, ...]:
    """With `gradient_example`, the backward pass of `kda.prefill.example`, as targets for `cula compare`."""
    return as_target(SweepKernel(EXAMPLE))


def gradient_example() -> tuple[object, ...]:
    return as_target(GradientKernel(EXAMPLE))
