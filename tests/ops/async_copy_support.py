"""What the tests of asynchronous copies share: device helpers, tensor maps and reference reductions."""

import ctypes

import cutlass
import numpy as np
from cutlass import Boolean, Int32, Int64, cute

from cula_core import inline_ptx, ops
from cula_core.dsl.target import has_gpu

POISON = -1
PATIENCE_NS = 200_000_000


def random_words(*shape, seed=0):
    return np.random.default_rng(seed).integers(-(1 << 31), 1 << 31, size=shape, dtype=np.int32)


def poisoned(*shape):
    return np.full(shape, POISON, np.int32)


def shared_words(count):
    """Shared memory, aligned for any swizzle, in which stale data cannot pass for a copy's."""
    words = cute.arch.alloc_smem(Int32, count, alignment=1024)
    _poison(words, count)
    ops.fence_proxy("async")
    return words


@cute.jit
def _poison(words, count: cutlass.Constexpr):
    for i in range(count):
        ops.st_shared(words + i, POISON)


@cute.jit
def move(dst, src, count: cutlass.Constexpr):
    """Copy words with ordinary loads and stores."""
    target, source = (
        cute.make_tensor(dst, cute.make_layout(count)),
        cute.make_tensor(src, cute.make_layout(count)),
    )
    for i in range(count):
        target[i] = source[i]


def staged(src, count):
    """A copy of global words in shared memory, ready for a bulk copy to read."""
    words = shared_words(count)
    move(words, src, count)
    ops.fence_proxy("async")
    return words


def barrier(expect_tx=None):
    """An mbarrier that waits for one arrival, or else for `expect_tx` bytes."""
    mbar = cute.arch.alloc_smem(Int64, 1, alignment=8)
    ops.mbarrier_init(mbar, 1)
    ops.fence_mbarrier_init()
    ops.fence_proxy("async")
    if expect_tx is not None:
        ops.mbarrier_arrive(mbar, expect_tx=expect_tx)
    return mbar


def _now():
    return inline_ptx("mov.u64 $0, %globaltimer;", outputs=(Int64,))[0]


@cute.jit
def deliver(out, words, count: cutlass.Constexpr, mbar, scope: cutlass.Constexpr = "cta"):
    """Copy `words` to `out` once `mbar` completes. If it does not in time, `out` stays as it was."""
    deadline = _now() + PATIENCE_NS
    done, waiting = Boolean(False), Boolean(True)
    while waiting:
        done = ops.mbarrier_try_wait(mbar, 0, scope=scope)
        waiting = (not done) and _now() < deadline
    if done:
        move(out, words, count)


def finish_bulk():
    ops.cp_async_bulk_commit_group()
    ops.cp_async_bulk_wait_group(0)


def cluster_sync():
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def policy_if(hinted):
    return ops.createpolicy("L2::evict_first") if hinted else None


def tensor_map(device, tensor, box):
    """The driver's tiled map of a float32 or int32 tensor, on the device. `box` is outermost first."""
    if not has_gpu():
        return device.tensor(np.zeros(32, np.int32))
    from cuda.bindings import driver

    types = driver.CUtensorMapDataType
    status, encoded = driver.cuTensorMapEncodeTiled(
        types.CU_TENSOR_MAP_DATA_TYPE_FLOAT32
        if tensor.is_floating_point()
        else types.CU_TENSOR_MAP_DATA_TYPE_INT32,
        len(box),
        tensor.data_ptr(),
        [driver.cuuint64_t(extent) for extent in tensor.shape[::-1]],
        # The driver reads one stride fewer than the rank. The spare keeps the list from being empty.
        [driver.cuuint64_t(4 * stride) for stride in (*tensor.stride()[-2::-1], tensor.numel())],
        [driver.cuuint32_t(extent) for extent in box[::-1]],
        [driver.cuuint32_t(1) for _ in box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert status == driver.CUresult.CUDA_SUCCESS
    return device.tensor(np.frombuffer(ctypes.string_at(encoded.getPtr(), 128), np.int32).copy())


REDUCTIONS = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
