"""Small, whole GEMMs on SM100's tensor cores: `D += A B^T`, with row-major matrices and an fp32 D.

A block of 128 threads keeps tiles of D, 128 by 64, in tensor memory, with a thread to each row. K goes by in
slabs of 128 bytes a row, of four MMAs each. Nothing overlaps: these show the protocol, and are not tuned.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Literal

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.device.flow import await_phase, fold, when
from cula_kernels.device.jit import JitFunction
from cula_kernels.device.ptxas import launch_bounds
from cula_kernels.device.shared import swizzled

ROWS: Final = 128
COLUMNS, SLAB, STEPS = 64, 128, 4
_TMEM_COLUMNS = 128


def slab_descriptors(slab: Any) -> list[Any]:
    """The descriptor of each 32 bytes along K."""
    first = ops.tcgen05_matrix_descriptor(
        slab, leading_byte_offset=16, stride_byte_offset=8 * SLAB, swizzle="128B"
    )
    return [first + 2 * step for step in range(STEPS)]


@dataclass(frozen=True)
class Masked:
    """One tile in tf32. The rows whose bit is set in the 128-bit mask keep the value that D had."""

    a_from: Literal["smem", "tmem"]
    kind = "tf32"
    tiles = 1

    def issue(self, d: Int32, a_slabs: list[Int32], b: list[Int64], mask: tuple[Int32, ...]) -> None:
        idesc = ops.tcgen05_instruction_descriptor(m=ROWS, n=COLUMNS, atype="tf32")
        for step, a in enumerate(slab_descriptors(a_slabs[0])):
            if self.a_from == "tmem":
                # The ISA orders an MMA after the thread's earlier copy, but no copy after an earlier MMA. So each
                # step has columns of its own, which the next slab reuses only after it has awaited the commit.
                source, a = a, d + COLUMNS + 8 * step
                ops.tcgen05_cp(a, source, shape="128x256b")
            ops.tcgen05_mma(
                d, a, b[step], idesc, True, kind="tf32", a_from=self.a_from, disable_output_lane=mask
            )


@dataclass(frozen=True)
class WeightStationary:
    """Two tiles, which share B through the four collector buffers. It takes no notice of the mask."""

    kind: Literal["tf32", "f16"]
    tiles = 2

    def issue(self, d: Int32, a_slabs: list[Int32], b: list[Int64], mask: tuple[Int32, ...]) -> None:
        idesc = ops.tcgen05_instruction_descriptor(m=ROWS, n=COLUMNS, atype=self.kind, ws=True)
        for tile, action in enumerate(("fill", "lastuse")):
            for step, a in enumerate(slab_descriptors(a_slabs[tile])):
                collector: Any = f"b{step}::{action}"
                ops.tcgen05_mma_ws(
                    d + COLUMNS * tile, a, b[step], idesc, True, kind=self.kind, collector=collector
                )


class TileKernel(JitFunction):
    """Takes the addresses of packed A, B and D, aligned to 32 bytes, then M, N, K and the mask's four words.

    M is a multiple of `128 * product.tiles`, N of 64, and a row of K elements of 128 bytes.
    """

    def __init__(self, product: Masked | WeightStationary) -> None:
        self.product = product

    def fake_arguments(self) -> tuple[object, ...]:
        return (*[Int64(0)] * 3, *[Int32(0)] * 3, (Int32(0),) * 4)

    @cute.jit
    def __call__(
        self, a: Int64, b: Int64, d: Int64, m: Int32, n: Int32, k: Int32, mask: Any, stream: CUstream
    ) -> None:
        slabs = k // (32 if self.product.kind == "tf32" else 64)
        self.gemm(a, b, d, n, slabs, mask).launch(
            grid=(m // (ROWS * self.product.tiles), n // COLUMNS, 1),
            block=(ROWS, 1, 1),
            stream=stream,
            **launch_bounds(),
        )

    @cute.kernel
    def gemm(self, a: Int64, b: Int64, d: Int64, n: Int32, slabs: Int32, mask: Any) -> None:
        _gemm(self.product, a, b, d, n, slabs, mask)


def _gemm(
    product: Masked | WeightStationary, a: Int64, b: Int64, d: Int64, n: Int32, slabs: Int32, mask: Any
) -> None:
    thread, (block_m, block_n, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
    first_rows = [(block_m * product.tiles + tile) * ROWS for tile in range(product.tiles)]
    *a_slabs, b_slab = (_shared(rows * SLAB, 1024) for rows in (*[ROWS] * product.tiles, COLUMNS))
    done, slot = _shared(8, 8), _shared(4, 4)

    when(thread == 0, lambda: ops.mbarrier_init(done, 1))
    ops.fence_mbarrier_init()
    when(thread < 32, lambda: _allocate(slot))
    _synchronise()
    (tmem,) = ops.ld_shared(slot)
    lanes = tmem + ((thread & ~31) << 16)
    d_rows = [d + 4 * (Int64(first + thread) * Int64(n) + Int64(block_n * COLUMNS)) for first in first_rows]
    for tile, row in enumerate(d_rows):
        _load_accumulator(lanes + COLUMNS * tile, row)

    def issue() -> None:
        product.issue(tmem, a_slabs, slab_descriptors(b_slab), mask)
        ops.tcgen05_commit(done)

    def advance(slab: Int32, phase: Int32) -> Int32:
        copy = partial(_copy_slab, thread=thread, slab=slab, slabs=slabs)
        for target, first in zip(a_slabs, first_rows, strict=True):
            copy(target, a, first, ROWS)
        copy(b_slab, b, block_n * COLUMNS, COLUMNS)
        ops.cp_async_commit_group()
        ops.cp_async_wait_group()
        ops.fence_proxy("async")
        _synchronise()
        when(thread < 32, lambda: when(ops.elect_sync(), issue))
        await_phase(done, phase)
        return phase ^ 1

    fold(0, slabs, 1, advance, Int32(0))
    _synchronise()
    for tile, row in enumerate(d_rows):
        _store_accumulator(lanes + COLUMNS * tile, row)
    _synchronise()
    when(thread < 32, lambda: ops.tcgen05_dealloc(tmem, _TMEM_COLUMNS))


def _shared(size: int, alignment: int) -> Int32:
    return Int32(cute.arch.alloc_smem(Int32, size // 4, alignment=alignment).toint())


def _allocate(slot: Int32) -> None:
    cute.arch.sync_warp()
    ops.tcgen05_alloc(slot, _TMEM_COLUMNS)
    ops.tcgen05_relinquish()


def _synchronise() -> None:
    ops.tcgen05_fence("before_thread_sync")
    ops.barrier_sync(0)
    ops.tcgen05_fence("after_thread_sync")


def _copy_slab(
    target: Int32, matrix: Int64, first: Int32, rows: int, thread: Int32, slab: Int32, slabs: Int32
) -> None:
    piece = thread & 7
    for start in range(0, rows, ROWS // 8):
        row = start + (thread >> 3)
        source = matrix + (Int64(first + row) * Int64(slabs) + Int64(slab)) * SLAB + Int64(16 * piece)
        ops.cp_async(target + swizzled(row, piece, SLAB), source)


def _load_accumulator(taddr: Int32, row: Int64) -> None:
    ops.tcgen05_st(
        taddr, [x for column in range(0, COLUMNS, 8) for x in ops.ld_global(row + 4 * column, num=8)]
    )
    ops.tcgen05_wait("st")


def _store_accumulator(taddr: Int32, row: Int64) -> None:
    values = ops.tcgen05_ld(taddr, num=64, dtype=Float32)
    ops.tcgen05_wait("ld")
    for column in range(0, COLUMNS, 8):
        ops.st_global(row + 4 * column, values[column : column + 8])


def masked_smem() -> tuple[object, ...]:
    return TileKernel(Masked("smem")).as_target()


def masked_tmem() -> tuple[object, ...]:
    return TileKernel(Masked("tmem")).as_target()


def stationary_tf32() -> tuple[object, ...]:
    return TileKernel(WeightStationary("tf32")).as_target()


def stationary_f16() -> tuple[object, ...]:
    return TileKernel(WeightStationary("f16")).as_target()
