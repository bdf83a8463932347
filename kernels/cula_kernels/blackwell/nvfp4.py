"""The NVFP4 GEMM for SM120: `C = alpha A B^T` in bf16, from e2m1 operands with an e4m3 scale for each 16.

A block makes 128 x 128 of C. One warp streams 128-deep tiles of A, B and their scales through four stages by
TMA. Eight more each accumulate 64 x 32 in fp32. C leaves by TMA too, from the memory of the stages.
"""

from typing import Any, NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_compact_tensor

from cula_core import ops
from cula_kernels.device.flow import await_phase, branch, fold, repeat, when
from cula_kernels.device.jit import JitFunction
from cula_kernels.device.math import Floats
from cula_kernels.device.shared import Array, Struct, dynamic_shared, swizzled

TILE, _STAGES, _WARPS = 128, 4, 8
_ROW_BYTES = TILE // 2
C_COLUMNS = 64
"""Of one box of C: 128 bytes, the widest swizzle."""

_SCALES = Array(TILE // 64, Array(32, Array(4, 4)))
"""For each 64 along K: the row modulo 32, its quotient, and the row's four scales."""
_STAGE = Struct(a=TILE * _ROW_BYTES, b=TILE * _ROW_BYTES, a_scales=_SCALES.size, b_scales=_SCALES.size)
_SHARED = Struct(stages=Array(_STAGES, _STAGE), barriers=Array(_STAGES, Struct(full=8, empty=8)))
_OUTPUT = Array(TILE // C_COLUMNS, TILE * 2 * C_COLUMNS)
"""The boxes of C, which take the place of the stages at the end."""

Accumulators = tuple[tuple[Floats, ...], ...]
"""Four fragments of 16 rows by four of 8 columns."""


class Maps(NamedTuple):
    """The tensor maps, in their order in memory."""

    a: Any
    b: Any
    a_scales: Any
    b_scales: Any
    c: Any


MAP_WORDS = 16 * len(Maps._fields)


class Nvfp4Kernel(JitFunction):
    """The maps come as numbers, and a first launch writes them to `maps`. A CUDA graph can capture that.

    The GPU is thus their writer, and fences of `gpu` scope suffice. A map that the host writes needs `sys`.
    """

    def fake_arguments(self) -> tuple[object, ...]:
        maps = make_fake_compact_tensor(Int64, (MAP_WORDS,), assumed_align=64)
        return ((Int64(0),) * MAP_WORDS, maps, make_fake_compact_tensor(Float32, (1,)), *[Int32(0)] * 4)

    @cute.jit
    def __call__(
        self,
        words: tuple[(Int64,) * MAP_WORDS],  # type: ignore[valid-type]
        maps: cute.Tensor,
        alpha: cute.Tensor,
        batch: Int32,
        m: Int32,
        n: Int32,
        k: Int32,
        stream: CUstream,
    ) -> None:
        self.publish(words, maps).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)
        self.gemm(maps, alpha, k // TILE).launch(
            grid=(m // TILE, n // TILE, batch),
            block=(32 * (_WARPS + 1), 1, 1),
            smem=_SHARED.size,
            stream=stream,
        )

    @cute.kernel
    def publish(self, words: Any, maps: cute.Tensor) -> None:
        _publish(words, maps.iterator)

    @cute.kernel
    def gemm(self, maps: cute.Tensor, alpha: cute.Tensor, tiles: Int32) -> None:
        _gemm(Int64(maps.iterator.toint()), alpha[0], tiles)


def _publish(words: tuple[Int64, ...], maps: cute.Pointer) -> None:
    for first in range(0, MAP_WORDS, 2):
        ops.st_global(maps + first, ops.bitcast(words[first : first + 2], Int32))
    ops.fence_tensormap("release")


def _gemm(first_map: Int64, alpha: Float32, tiles: Int32) -> None:
    maps = Maps(*(first_map + 128 * index for index in range(len(Maps._fields))))
    shared = dynamic_shared(1024)
    thread = cute.arch.thread_idx()[0]
    warp, lane = cute.arch.make_warp_uniform(thread >> 5), thread & 31
    when(thread == 0, lambda: _make_barriers(shared))
    ops.barrier_sync(0)

    def consume() -> None:
        corner = (64 * (warp & 1), 32 * (warp >> 1))
        zeros = (((Float32(0),) * 4,) * 4,) * 4
        sums = fold(0, tiles, 1, lambda tile, sums: _multiply(shared, tile, corner, lane, sums), zeros)
        ops.barrier_sync(1, 32 * _WARPS)
        _share_output(shared, corner, lane, sums, alpha)
        ops.fence_proxy("async")
        ops.barrier_sync(1, 32 * _WARPS)
        when(warp == 0, lambda: when(ops.elect_sync(), lambda: _store_output(maps.c, shared)))

    branch(warp < _WARPS, consume, lambda: when(ops.elect_sync(), lambda: _produce(maps, shared, tiles)))


def _stage_of(shared: Int32, tile: Any) -> tuple[Any, Any, Int32]:
    """The stage that a tile along K uses, its barriers, and the parity of its round."""
    fields, index = _SHARED.at(shared), tile & _STAGES - 1
    return fields.stages[index], fields.barriers[index], tile // _STAGES & 1


def _make_barriers(shared: Int32) -> None:
    for index in range(_STAGES):
        barriers = _SHARED.at(shared).barriers[index]
        ops.mbarrier_init(barriers.full, 1)
        ops.mbarrier_init(barriers.empty, _WARPS)
    ops.fence_proxy("async")


def _produce(maps: Maps, shared: Int32, tiles: Int32) -> None:
    block_m, block_n, matrix = cute.arch.block_idx()
    for each in maps[:4]:
        ops.fence_tensormap("acquire", each)

    def load(tile: Int32) -> None:
        stage, barriers, parity = _stage_of(shared, tile)
        await_phase(barriers.empty, parity ^ 1)
        ops.mbarrier_arrive(barriers.full, expect_tx=_STAGE.size)
        for block, (values, values_map), (scales, scales_map) in (
            (block_m, (stage.a, maps.a), (stage.a_scales, maps.a_scales)),
            (block_n, (stage.b, maps.b), (stage.b_scales, maps.b_scales)),
        ):
            ops.tma_load(
                values, values_map, (_ROW_BYTES * tile, TILE * block, matrix), barriers.full, space="shared"
            )
            ops.tma_load(scales, scales_map, (0, 2 * tile, block, matrix), barriers.full, space="shared")

    repeat(0, tiles, 1, load)


def _multiply(
    shared: Int32, tile: Int32, corner: tuple[Int32, Int32], lane: Int32, sums: Accumulators
) -> Accumulators:
    stage, barriers, parity = _stage_of(shared, tile)
    rows, columns = [corner[0] + 16 * i for i in range(4)], [corner[1] + 8 * j for j in range(4)]
    await_phase(barriers.full, parity)
    b = [
        ops.ldmatrix(stage.b + swizzled(each + (lane & 7), lane >> 3, _ROW_BYTES), num=4) for each in columns
    ]
    for step in range(2):
        piece = 2 * step + (lane >> 4)
        a = [ops.ldmatrix(stage.a + swizzled(each + (lane & 15), piece, _ROW_BYTES), num=4) for each in rows]
        a_scales = [_scales(stage.a_scales, step, each + 8 * (lane & 1) + (lane >> 2)) for each in rows]
        b_scales = [_scales(stage.b_scales, step, each + (lane >> 2)) for each in columns]
        sums = tuple(
            tuple(
                ops.mma_sync_block_scale(
                    a[i], b[j][2 * step : 2 * step + 2], sums[i][j], a_scales[i], b_scales[j], kind="mxf4nvf4"
                )
                for j in range(4)
            )
            for i in range(4)
        )
    # TMA writes through the async proxy, which an mbarrier alone does not order after these loads.
    ops.fence_proxy("async", space="shared")
    cute.arch.sync_warp()
    when(lane == 0, lambda: ops.mbarrier_arrive(barriers.empty))
    return sums


def _scales(address: Int32, step: int, row: Int32) -> Int32:
    return ops.ld_shared(_SCALES.at(address)[step][row & 31][row >> 5])[0]


def _share_output(
    shared: Int32, corner: tuple[Int32, Int32], lane: Int32, sums: Accumulators, alpha: Float32
) -> None:
    box = _OUTPUT.at(shared)[corner[1] // C_COLUMNS]
    piece = (corner[1] & C_COLUMNS - 1) // 8 + (lane >> 3)
    for i, fragments in enumerate(sums):
        for lower in range(2):
            words = [
                ops.pack(alpha * c[2 * lower], alpha * c[2 * lower + 1], fmt="bf16x2") for c in fragments
            ]
            ops.stmatrix(
                box + swizzled(corner[0] + 16 * i + 8 * lower + (lane & 7), piece, 2 * C_COLUMNS), words
            )


def _store_output(c_map: Int64, shared: Int32) -> None:
    block_m, block_n, matrix = cute.arch.block_idx()
    ops.fence_tensormap("acquire", c_map)
    for column in range(0, TILE, C_COLUMNS):
        ops.tma_store(
            c_map, (TILE * block_n + column, TILE * block_m, matrix), _OUTPUT.at(shared)[column // C_COLUMNS]
        )
    ops.cp_async_bulk_commit_group()
    ops.cp_async_bulk_wait_group(read=True)


def example() -> tuple[object, ...]:
    return Nvfp4Kernel().as_target()
