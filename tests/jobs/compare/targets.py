"""Targets with known faults. VARIANT in the environment changes `varying`, as an edit would."""

import os
import resource

import cutlass
import cutlass.utils
from cutlass import Float32, Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_core.dsl import raw

Allocator = getattr(cutlass, "memory", cutlass.utils).SmemAllocator


def _target(*kernels, smem=lambda n: None):
    @cute.jit
    def launch(pointer: cute.Pointer, n: Int32):
        for i in cutlass.range_constexpr(len(kernels)):
            kernels[i](pointer, n).launch(grid=(1, 1, 1), block=(1024, 1, 1), smem=smem(n))

    return launch, cute.runtime.make_ptr(Float32, 0, raw.address_space("global"), assumed_align=16), Int32(0)


@cute.kernel
def _spilling(pointer: cute.Pointer, n: Int32):
    """A block of 1,024 threads has 64 registers for each, and 63 values are live."""
    data = cute.make_tensor(pointer + cute.arch.thread_idx()[0], cute.make_layout(63, stride=32))
    live = cute.make_rmem_tensor(63, Float32)
    for i in cutlass.range_constexpr(63):
        live[i] = data[i]
    for _ in range(n):
        for i in cutlass.range_constexpr(63):
            live[i] = live[i] * live[(i + 1) % 63] + 1.0
    for i in cutlass.range_constexpr(63):
        data[i] = live[i]


@cute.kernel
def _indexing(pointer: cute.Pointer, n: Int32):
    data = cute.make_tensor(pointer, cute.make_layout(64))
    array = cute.make_rmem_tensor(64, Float32)
    array.fill(0.0)
    for i in range(n):
        array[i] = data[i]
    data[0] = array[cute.arch.thread_idx()[0]]


@cute.kernel
def _unelected(pointer: cute.Pointer, n: Int32):
    barrier = cute.arch.alloc_smem(Int64, 1)
    ops.mbarrier_init(barrier, 1)
    ops.tcgen05_commit(barrier)


@cute.kernel
def _overrun(pointer: cute.Pointer, n: Int32):
    barrier = cute.arch.alloc_smem(Int64, 1)
    ops.mbarrier_init(barrier, 1)
    ops.mbarrier_arrive(barrier)


@cute.kernel
def _static(pointer: cute.Pointer, n: Int32):
    ops.st_shared(cute.arch.alloc_smem(Int32, 24) + n, (n,))


@cute.kernel
def _dynamic(pointer: cute.Pointer, n: Int32):
    ops.st_shared(Allocator().allocate_array(Int32, 200) + n, (n,))


@cute.kernel
def _aborting(pointer: cute.Pointer, n: Int32):
    if cutlass.const_expr(cula_core.explain("ex2").backend == "asm"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    ops.st_global(pointer, (ops.ex2(Float32(n)),))


@cute.kernel
def _varying(pointer: cute.Pointer, n: Int32):
    variant = os.environ.get("VARIANT")
    x = Float32(n)
    if cutlass.const_expr(variant == "split"):
        ops.st_global(pointer, (x, x))
        ops.st_global(pointer + 64, (x, x))
    else:
        ops.st_global(pointer, (x, x, x, x))
    if cutlass.const_expr(variant == "fenced"):
        cute.arch.fence_acq_rel_gpu()


@cute.kernel
def _trading(out: Int64):
    ops.setmaxnreg("dec", 40)
    ops.st_global(out, 1)


def trading_registers():
    blocks = int(os.environ.get("VARIANT") != "unbounded")

    @cute.jit
    def launch(out: Int64):
        _trading(out).launch(grid=(1, 1, 1), block=(384, 1, 1), min_blocks_per_mp=blocks)

    return launch, Int64(0)


def spilling():
    return _target(_spilling)


def indexing():
    return _target(_indexing)


def unelected():
    return _target(_unelected)


def overrun():
    return _target(_overrun)


def static():
    return _target(_static)


def two_kernels():
    return _target(_dynamic, _indexing)


def sized_at_run_time():
    return _target(_static, smem=lambda n: n * 4)


def aborting():
    return _target(_aborting)


def varying():
    others = {"spilling": _spilling, "unelected": _unelected, "broken": None}
    return _target(others.get(os.environ.get("VARIANT"), _varying))
