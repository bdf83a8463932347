"""Chain the summaries of a sequence's segments into the state at which each segment starts.

A segment takes the state S before it to `S M + E`. Its summary holds E, and below it M if the recurrence has a
matrix. The state after the segment replaces E. All of it is fp32, and no history is dropped.
"""

from typing import Final

from cutlass import Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.chunked.problem import Problem, Shape
from cula_kernels.chunked.recurrence import Recurrence
from cula_kernels.chunked.work import Work
from cula_kernels.flow import either, fold
from cula_kernels.indexing import mod

ROWS: Final = 8
"""The rows of the state that a block chains. Each of its K threads holds one column of them."""


def blocks(shape: Shape, problem: Problem) -> Int32:
    return Int32(problem.sequences * problem.heads) * (shape.value_size // ROWS)


def chain(recurrence: Recurrence, problem: Problem, block: Int32, gate: Float32) -> None:
    shape, column = recurrence.shape, cute.arch.thread_idx()[0]
    parts, pitch = shape.value_size // ROWS, 4 * shape.key_size
    first, heads = mod(block, parts) * ROWS, Int32(problem.heads)
    sequence, head = block // parts // heads, mod(block // parts, heads)
    work, initial = Work.of(problem, sequence, Int32(0), head), problem.initial

    def load(address: Int64, stride: Int64 | int) -> tuple[Float32, ...]:
        return tuple(ops.ld_global(address + (first + row) * stride, dtype=Float32)[0] for row in range(ROWS))

    def cross(segment: Int32, before: tuple[Float32, ...]) -> tuple[Float32, ...]:
        summary = work.summary(segment, (shape.value_size + recurrence.transition_rows) * pitch) + 4 * column
        after = load(summary, pitch)
        if recurrence.segment_decay is None:
            after = _add_product(after, before, summary + shape.value_size * pitch, shape.key_size, column)
        else:
            decay = recurrence.segment_decay(Work.of(problem, sequence, segment, head), gate)
            after = tuple(own + decay * earlier for own, earlier in zip(after, before, strict=True))
        for row, value in enumerate(after):
            ops.st_global(summary + (first + row) * pitch, value)
        return after

    nothing = (Float32(0),) * ROWS
    start = either(
        initial.address != 0,
        lambda: load(work.state(initial) + column * initial.column, initial.row),
        lambda: nothing,
        nothing,
    )
    fold(0, Int32(problem.segments) - 1, 1, cross, start)


def _add_product(
    total: tuple[Float32, ...], rows: tuple[Float32, ...], matrix: Int64, size: int, column: Int32
) -> tuple[Float32, ...]:
    """`total + rows M` in this thread's column. `matrix` is the address of the top of that column of M."""
    shared = cute.arch.get_dyn_smem(Float32, alignment=16).toint()
    entries = [ops.ld_global(matrix + 4 * size * i, dtype=Float32)[0] for i in range(size)]
    cute.arch.sync_threads()
    for i in range(0, ROWS, 4):
        ops.st_shared(shared + 4 * (ROWS * column + i), rows[i : i + 4])
    cute.arch.sync_threads()
    for i, entry in enumerate(entries):
        values = [
            x
            for j in range(0, ROWS, 4)
            for x in ops.ld_shared(shared + 4 * (ROWS * i + j), num=4, dtype=Float32)
        ]
        total = tuple(sum_ + value * entry for sum_, value in zip(total, values, strict=True))
    return total
