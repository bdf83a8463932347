"""Adds up the terms of a parameter's gradient, in a fixed order, and rounds each sum once."""

from functools import reduce
from operator import add
from typing import Final

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, Numeric, cute

from cula_core import ops
from cula_kernels.device.fakes import strided
from cula_kernels.device.flow import fold, pick, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import ceil_div, mod
from cula_kernels.device.overlap import can_overlap, take_over
from cula_kernels.device.ptxas import issue_loads

THREADS: Final = 1024
STEP: Final = 16
"""The terms of a thread whose loads are in flight together."""


class TermsKernel(JitFunction):
    """`terms` is fp32 `[R, P, C]`, and `sums` `[P, C]`. A block takes `width` neighbouring sums, a power of two."""

    def __init__(self, dtype: type[Numeric]) -> None:
        self.dtype = dtype

    def fake_arguments(self) -> tuple[object, ...]:
        shape = cute.sym_int(), cute.sym_int()
        return strided(Float32, cute.sym_int(), *shape), strided(self.dtype, *shape), Int32(1)

    @cute.jit
    def __call__(self, terms: cute.Tensor, sums: cute.Tensor, width: Int32, stream: CUstream) -> None:
        grid = ceil_div(sums.shape[1], width), sums.shape[0], 1
        self.add_up((terms, sums, width)).launch(
            grid=grid, block=(THREADS, 1, 1), stream=stream, use_pdl=can_overlap()
        )

    @cute.kernel
    def add_up(self, arguments: Bundle) -> None:
        take_over()
        self._run(*arguments)

    def _run(self, terms: cute.Tensor, sums: cute.Tensor, width: Int32) -> None:
        thread, (block, part, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
        column, count, shares = block * width + mod(thread, width), terms.shape[0], THREADS // width
        own = terms[None, part, cutlass.min(column, sums.shape[1] - 1)]

        def step(turn: Int32, total: Float32) -> Float32:
            rows = [(turn * STEP + i) * shares + thread // width for i in range(STEP)]
            loaded = [own[cutlass.Int64(cutlass.min(row, count - 1))] for row in rows]
            issue_loads()
            return total + reduce(
                add, (pick(row < count, x, 0.0) for row, x in zip(rows, loaded, strict=True))
            )

        totals = cute.arch.alloc_smem(Float32, THREADS)

        def halve(level: Int32, total: Float32) -> Float32:
            half = THREADS // 2 >> level
            when((thread >= half) & (thread < 2 * half), lambda: ops.st_shared(totals + thread, (total,)))
            ops.barrier_sync(0)
            return total + ops.ld_shared(totals + half + mod(thread, half), dtype=Float32)[0]

        total = fold(0, ceil_div(count, STEP * shares), 1, step, Float32(0))
        total = fold(0, ops.popc(shares - 1), 1, halve, total)

        def store() -> None:
            sums[part, column] = total.to(self.dtype)

        when((thread < width) & (column < sums.shape[1]), store)


def example() -> tuple[object, ...]:
    return TermsKernel(BFloat16).as_target()
