"""The launches of a chunked prefill.

One block runs through one head's tokens with the state in registers, and each input is read once. Where there are
too few heads to fill the card, each sequence is cut into segments: a first sweep summarises them side by side,
`chain` turns the summaries into entry states, and the main sweep runs them side by side.
"""

from abc import abstractmethod
from typing import Any, Final

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_compact_tensor

from cula_core import ops
from cula_kernels.chunked.problem import NO_PROBLEM, Problem, Shape, Work, flatten, unflatten
from cula_kernels.chunked.ring import WARPS
from cula_kernels.chunked.sweep import ChunkRule, Forward, Sweep, summary_rows
from cula_kernels.device.flow import either, fold, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import Floats, mod
from cula_kernels.device.ptxas import assembler_options, launch_bounds
from cula_kernels.device.shared import Array, dynamic_shared

_CHAINED_ROWS: Final = 8
"""The rows of the state that a block of `chain` holds. Each of its K threads has one column of them."""


class ChunkedFunction(JitFunction):
    """A jit function whose `integers` are the flattened fields of a named tuple like `problem`."""

    def __init__(self, shape: Shape, problem: Any, *, crowded: bool) -> None:
        self.shape, self.count = shape, len(flatten(problem))
        self.compile_options = assembler_options(crowded=crowded)

    def fake_arguments(self) -> tuple[Any, ...]:
        anchor = make_fake_compact_tensor(self.shape.dtype, (cute.sym_int64(),))
        return anchor, (Int64(0),) * self.count, Float32(0), Float32(0)

    @cute.jit
    def __call__(
        self, anchor: cute.Tensor, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream
    ) -> None:
        """`anchor` is the flat output. It tells TVM-FFI the device, and so the stream."""
        self.launch(integers, scale, constant, stream)

    @abstractmethod
    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None: ...


class PrefillKernel(ChunkedFunction):
    def __init__(self, rule: ChunkRule) -> None:
        super().__init__(rule.shape, NO_PROBLEM, crowded=rule.crowded)
        self.rule = rule

    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None:
        problem, arguments = self._problem(integers), (integers, scale, constant)

        def find_entry_states() -> None:
            launch_sweep(self.summarise(*arguments), stream, self._sweep(outputs=False), problem)
            launch_chain(self.chain_segments(integers, constant), stream, self.shape, problem)

        def whole_heads() -> None:
            launch_sweep(self.prefill(*arguments), stream, self._sweep(), problem)

        def half_heads() -> None:
            launch_sweep(self.split_prefill(*arguments), stream, self._sweep(blocks=2), problem)

        when(problem.segments > 1, find_entry_states)
        if self.rule.splits and self.shape.block_rows == 128:
            when(problem.split == 0, whole_heads)
            when(problem.split != 0, half_heads)
        else:
            whole_heads()

    @cute.kernel
    def summarise(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        self._sweep(outputs=False).run(self._problem(integers), cute.arch.block_idx()[0], scale, constant)

    @cute.kernel
    def chain_segments(self, integers: Bundle, constant: Float32) -> None:
        chain(self.rule, self._problem(integers), cute.arch.block_idx()[0], constant)

    @cute.kernel
    def prefill(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        self._sweep().run(self._problem(integers), cute.arch.block_idx()[0], scale, constant)

    @cute.kernel
    def split_prefill(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        self._sweep(blocks=2).run(self._problem(integers), cute.arch.block_idx()[0], scale, constant)

    def _sweep(self, *, blocks: int = 1, outputs: bool = True) -> Sweep:
        return Sweep(self.rule, Forward(self.rule), self.shape.block_rows // blocks, outputs=outputs)

    def _problem(self, integers: Bundle) -> Problem:
        problem = unflatten(NO_PROBLEM, integers)
        return problem if self.rule.reverses else problem._replace(reverse=0)


def launch_blocks(kernel: Any, stream: CUstream, blocks: Int32, threads: int, shared: int) -> None:
    kernel.launch(grid=(blocks, 1, 1), block=(threads, 1, 1), smem=shared, stream=stream, **launch_bounds())


def launch_sweep(kernel: Any, stream: CUstream, sweep: Sweep, problem: Problem, copies: int = 1) -> None:
    """Launch a kernel that runs `sweep` on `copies` such problems side by side."""
    launch_blocks(kernel, stream, copies * sweep.blocks(problem), 64 * WARPS, sweep.ring.layout.size)


def launch_chain(kernel: Any, stream: CUstream, shape: Shape, problem: Problem, copies: int = 1) -> None:
    """The same for a kernel that runs `chain`."""
    blocks = Int32(problem.sequences * problem.heads) * (copies * shape.value_size // _CHAINED_ROWS)
    launch_blocks(kernel, stream, blocks, shape.key_size, _chain_layout(shape.key_size).size)


def chain(rule: ChunkRule, problem: Problem, block: Int32, constant: Float32) -> None:
    """Turn the summaries of a sequence's segments into the state at which each segment starts.

    A segment takes the state S before it to `S M + E`. Its summary holds E, and below it M unless that is a number.
    The state after the segment replaces E. All of it is fp32, and no history is dropped.
    """
    shape, column = rule.shape, cute.arch.thread_idx()[0]
    parts, pitch = shape.value_size // _CHAINED_ROWS, 4 * shape.key_size
    first, heads = mod(block, parts) * _CHAINED_ROWS, Int32(problem.heads)
    sequence, head = block // parts // heads, mod(block // parts, heads)
    work, initial = Work.of(problem, sequence, Int32(0), head), problem.initial

    def load(address: Int64, stride: Int64 | int) -> Floats:
        rows = range(_CHAINED_ROWS)
        return tuple(ops.ld_global(address + (first + row) * stride, dtype=Float32)[0] for row in rows)

    def cross(segment: Int32, before: Floats) -> Floats:
        summary = work.summary(segment, summary_rows(rule) * pitch) + 4 * column
        after = load(summary, pitch)
        if rule.segment_decay is None:
            after = _add_product(after, before, summary + shape.value_size * pitch, shape.key_size, column)
        else:
            decay = rule.segment_decay(Work.of(problem, sequence, segment, head), constant)
            after = tuple(own + decay * earlier for own, earlier in zip(after, before, strict=True))
        for row, value in enumerate(after):
            ops.st_global(summary + (first + row) * pitch, value)
        return after

    nothing = (Float32(0),) * _CHAINED_ROWS
    start = either(
        initial.address != 0,
        lambda: load(work.state(initial) + column * initial.column, initial.row),
        lambda: nothing,
        nothing,
    )
    fold(0, Int32(problem.segments) - 1, 1, cross, start)


def _chain_layout(key_size: int) -> Array:
    """The block's rows of S in fp32, column by column."""
    return Array(key_size, Array(_CHAINED_ROWS, 4))


def _add_product(total: Floats, rows: Floats, matrix: Int64, size: int, column: Int32) -> Floats:
    """`total + rows M` in this thread's column. `matrix` is the address of the top of that column of M."""
    columns, starts = _chain_layout(size).at(dynamic_shared()), range(0, _CHAINED_ROWS, 4)
    entries = [ops.ld_global(matrix + 4 * size * i, dtype=Float32)[0] for i in range(size)]
    cute.arch.sync_threads()
    for row in starts:
        ops.st_shared(columns[column][row], rows[row : row + 4])
    cute.arch.sync_threads()
    for i, entry in enumerate(entries):
        values = [x for row in starts for x in ops.ld_shared(columns[i][row], num=4, dtype=Float32)]
        total = tuple(sum_ + value * entry for sum_, value in zip(total, values, strict=True))
    return total
