"""The launches of a chunked prefill.

One block runs through one head's tokens with the state in registers, and q, k, v and g are read once. Where
there are too few heads to fill the card, each sequence is cut into segments: a first pass summarises them side
by side, `chain` turns the summaries into entry states, and the main pass runs them side by side.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_compact_tensor

from cula_kernels.chunked import chain
from cula_kernels.chunked.problem import NO_PROBLEM, Problem, Shape, flatten, unflatten
from cula_kernels.chunked.recurrence import Recurrence
from cula_kernels.chunked.ring import WARPS, Ring
from cula_kernels.chunked.scan import Scan
from cula_kernels.flow import when

Words: Any = tuple


def shared_capacity(arch: str) -> int:
    """The bytes of shared memory that a block may have."""
    return (227 if arch.startswith(("sm_9", "sm_10", "sm_11")) else 163 if arch == "sm_80" else 99) << 10


def fake_arguments(shape: Shape, fields: Any) -> tuple[Any, ...]:
    """The arguments up to the stream, of a launch whose words are like `fields`."""
    anchor = make_fake_compact_tensor(shape.dtype, (cute.sym_int64(),))
    return anchor, (Int64(0),) * len(flatten(fields)), Float32(0), Float32(0)


def launch(kernel: Any, stream: CUstream, blocks: Int32, threads: int, shared: int) -> None:
    kernel.launch(grid=(blocks, 1, 1), block=(threads, 1, 1), smem=shared, stream=stream, min_blocks_per_mp=1)


class PrefillKernel:
    """The jit function for one recurrence, with a ring that fits in `capacity` bytes of shared memory."""

    def __init__(self, recurrence: Recurrence, capacity: int = 99 << 10) -> None:
        self.recurrence = recurrence
        self.options = recurrence.options
        self.ring = Ring.fitting(recurrence.shape.key_size, capacity)
        rows = recurrence.shape.block_rows
        self.summaries, self.main = (
            Scan(recurrence, self.ring, rows, outputs=outputs) for outputs in (False, True)
        )
        self.halves = (
            Scan(recurrence, self.ring, rows // 2, outputs=True)
            if recurrence.splits and rows == 128
            else None
        )

    def fake_arguments(self) -> tuple[Any, ...]:
        return fake_arguments(self.recurrence.shape, NO_PROBLEM)

    @cute.jit
    def __call__(
        self, anchor: cute.Tensor, words: Words, scale: Float32, gate: Float32, stream: CUstream
    ) -> None:
        """`anchor` is the flat output. It tells TVM-FFI the device, and so the stream."""
        self._launch(words, scale, gate, stream)

    def _launch(self, words: Words, scale: Float32, gate: Float32, stream: CUstream) -> None:
        problem, shape = self._problem(words), self.recurrence.shape

        def start(kernel: Any, scan: Scan) -> None:
            launch(kernel(words, scale, gate), stream, scan.blocks(problem), 64 * WARPS, self.ring.size)

        def find_entry_states() -> None:
            start(self.summarise, self.summaries)
            blocks, threads = chain.blocks(shape, problem), shape.key_size
            launch(self.chain_segments(words, gate), stream, blocks, threads, 4 * chain.ROWS * threads)

        when(problem.segments > 1, find_entry_states)
        if (halves := self.halves) is None:
            start(self.prefill, self.main)
        else:
            when(problem.split == 0, lambda: start(self.prefill, self.main))
            when(problem.split != 0, lambda: start(self.split_prefill, halves))

    @cute.kernel
    def summarise(self, words: Words, scale: Float32, gate: Float32) -> None:
        self._run(self.summaries, words, scale, gate)

    @cute.kernel
    def chain_segments(self, words: Words, gate: Float32) -> None:
        chain.chain(self.recurrence, self._problem(words), cute.arch.block_idx()[0], gate)

    @cute.kernel
    def prefill(self, words: Words, scale: Float32, gate: Float32) -> None:
        self._run(self.main, words, scale, gate)

    @cute.kernel
    def split_prefill(self, words: Words, scale: Float32, gate: Float32) -> None:
        self._run(self.halves, words, scale, gate)

    def _run(self, scan: Any, words: Words, scale: Float32, gate: Float32) -> None:
        scan.run(self._problem(words), cute.arch.block_idx()[0], scale, gate)

    def _problem(self, words: Words) -> Problem:
        problem = unflatten(NO_PROBLEM, words)
        return problem if self.recurrence.reverses else problem._replace(reverse=0)
