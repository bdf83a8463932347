"""Adds up the terms of parameters' gradients, in a fixed order, and rounds each sum once."""

from functools import partial, reduce
from operator import add
from typing import Any, Final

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
    """It has a job for each of the `dtypes`: fp32 `terms` of `[R, P, C]`, `sums` of `[P, C]`, and a `width`.

    A block takes that many neighbouring sums, a power of two.
    """

    def __init__(self, *dtypes: type[Numeric]) -> None:
        self.dtypes = dtypes

    def fake_arguments(self) -> tuple[object, ...]:
        def job(dtype: type[Numeric]) -> tuple[object, ...]:
            shape = cute.sym_int(), cute.sym_int()
            return strided(Float32, cute.sym_int(), *shape), strided(dtype, *shape), Int32(1)

        return (tuple(map(job, self.dtypes)),)

    @cute.jit
    def __call__(self, jobs: Bundle, stream: CUstream) -> None:
        self.add_up(jobs).launch(
            grid=(reduce(add, map(_count_blocks, jobs)), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def add_up(self, jobs: Bundle) -> None:
        take_over()
        self._share(jobs)

    def _share(self, jobs: Bundle) -> None:
        block, totals = cute.arch.block_idx()[0], cute.arch.alloc_smem(Float32, THREADS)
        for job in jobs:
            blocks = _count_blocks(job)
            when((block >= 0) & (block < blocks), partial(self._run, block, totals, *job))
            block -= blocks

    def _run(self, block: Int32, totals: Any, terms: cute.Tensor, sums: cute.Tensor, width: Int32) -> None:
        thread, part = cute.arch.thread_idx()[0], mod(block, sums.shape[0])
        column = block // sums.shape[0] * width + mod(thread, width)
        count, shares = terms.shape[0], THREADS // width
        own = terms[None, part, cutlass.min(column, sums.shape[1] - 1)]

        def step(turn: Int32, total: Float32) -> Float32:
            rows = [(turn * STEP + i) * shares + thread // width for i in range(STEP)]
            loaded = [own[cutlass.Int64(cutlass.min(row, count - 1))] for row in rows]
            issue_loads()
            return total + reduce(
                add, (pick(row < count, x, 0.0) for row, x in zip(rows, loaded, strict=True))
            )

        def halve(level: Int32, total: Float32) -> Float32:
            half = THREADS // 2 >> level
            when((thread >= half) & (thread < 2 * half), lambda: ops.st_shared(totals + thread, (total,)))
            ops.barrier_sync(0)
            return total + ops.ld_shared(totals + half + mod(thread, half), dtype=Float32)[0]

        total = fold(0, ceil_div(count, STEP * shares), 1, step, Float32(0))
        total = fold(0, ops.popc(shares - 1), 1, halve, total)

        def store() -> None:
            sums[part, column] = total.to(sums.element_type)

        when((thread < width) & (column < sums.shape[1]), store)


def _count_blocks(job: Bundle) -> Int32:
    _, sums, width = job
    return ceil_div(sums.shape[1], width) * sums.shape[0]


def example() -> tuple[object, ...]:
    return TermsKernel(BFloat16, Float32).as_target()
