"""Working kernels, a body for `support.run` each. `keep(name)` says whether one step of synchronisation stays."""

from cutlass import Float32, Int32, Int64, cute

from cula_core import inline_ptx, ops
from cula_kernels.device.flow import await_phase, when

ONES = 0x3F803F80
"""Two ones in bf16."""


def exchange(keep, thread, shared, data):
    """Each of 64 threads gets the word of its mirror image, then of its neighbour, and adds a copied one."""
    ops.st_shared(shared + 4 * thread, thread)
    when(keep("barrier after the write"), lambda: ops.barrier_sync(0))
    (word,) = ops.ld_shared(shared + 4 * (63 - thread))
    when(keep("barrier after the read"), lambda: ops.barrier_sync(0))
    ops.st_shared(shared + 4 * thread, word)
    when(keep("warp's barrier"), ops.bar_warp_sync)
    (word,) = ops.ld_shared(shared + 4 * (thread ^ 1))
    ops.cp_async(shared + 256 + 4 * thread, data + 4 * thread, size=4)
    ops.cp_async_commit_group()
    when(keep("wait for the copy"), ops.cp_async_wait_group)
    when(keep("barrier after the copy"), lambda: ops.barrier_sync(0))
    return 100 * word + ops.ld_shared(shared + 256 + 4 * (thread ^ 32))[0]


def pipeline(keep, thread, shared, data):
    """Warp 1 loads two rows of 32 words through one stage. Warp 0 sums them, and stores each back in bulk."""
    full, empty, stage, staging, total = shared, shared + 8, shared + 128, shared + 256, shared + 512

    def load():
        for row in range(2):
            when(row > 0 and keep("wait for the empty stage"), lambda: await_phase(empty, 0))
            ops.mbarrier_arrive(full, expect_tx=128)
            ops.cp_async_bulk(stage, data + 128 * row, 128, full)

    def store(row):
        ops.cp_async_bulk(data + 1024 + 128 * row, staging, 128)
        ops.cp_async_bulk_commit_group()
        waits = keep(
            ("wait for the store before its buffer's reuse", "wait for the store before the exit")[row]
        )
        when(waits, lambda: ops.cp_async_bulk_wait_group(read=True))

    def consume():
        words = []
        for row in range(2):
            when(keep("wait for the full stage"), lambda row=row: await_phase(full, row))
            words += ops.ld_shared(stage + 4 * thread)
            when(keep("proxy fence after the read"), lambda: ops.fence_proxy("async"))
            when(keep("warp's barrier before the release"), ops.bar_warp_sync)
            when(keep("release of the stage") and thread == 0, lambda: ops.mbarrier_arrive(empty))
            ops.st_shared(staging + 4 * thread, words[row])
            when(keep("proxy fence after the write"), lambda: ops.fence_proxy("async"))
            when(keep("barrier before the store"), lambda: ops.barrier_sync(1, 32))
            when(thread == 0, lambda row=row: store(row))
            ops.bar_warp_sync()
        ops.st_shared(total + 4 * thread, sum(words))

    when(thread == 0, lambda: [ops.mbarrier_init(each, 1) for each in (full, empty)])
    when(keep("barrier after the initialisation"), lambda: ops.barrier_sync(0))
    when(thread == 32, load)
    when(thread < 32, consume)
    ops.barrier_sync(0)
    return ops.ld_shared(total + 4 * (thread % 32))[0]


def neighbours(keep, thread, shared, data):
    """Each thread of a cluster of two blocks reads its twin's word."""

    def meet():
        ops.barrier_cluster_arrive()
        ops.barrier_cluster_wait()

    rank = cute.arch.block_idx()[0]
    ops.st_shared(shared + 4 * thread, 100 * rank + thread)
    when(keep("cluster's barrier after the write"), meet)
    (word,) = ops.ld_shared(ops.mapa(shared + 4 * thread, 1 - rank), space="shared::cluster")
    when(keep("cluster's barrier before the exit"), meet)
    return word


def warpgroup(keep, thread, shared, data):
    """64 by 16 ones times 16 by 8 ones, from one buffer."""
    ops.st_shared(shared + 16 * thread, [Int32(ONES)] * 4)
    when(keep("proxy fence before the wgmma"), lambda: ops.fence_proxy("async"))
    when(keep("barrier before the wgmma"), lambda: ops.barrier_sync(0))
    matrix = Int64(shared >> 4) | 8 << 16 | 16 << 32
    when(keep("wgmma.fence"), lambda: inline_ptx("wgmma.fence.sync.aligned;"))
    product = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 $0, $1, $1, 0, 1, 1, 0, 0;"
    (sums,) = inline_ptx(product, matrix, outputs=([Float32] * 4,))
    when(keep("commit of the wgmma"), lambda: inline_ptx("wgmma.commit_group.sync.aligned;"))
    when(keep("wait for the wgmma"), lambda: inline_ptx("wgmma.wait_group.sync.aligned 0;"))
    return Int32(sum(ops.reg_fence(sums)))


def tensor_core(keep, thread, shared, data):
    """128 by 16 ones from tensor memory, times 16 by 8 ones."""
    slot, done, b = shared, shared + 8, shared + 1024

    def multiply():
        matrix = ops.tcgen05_matrix_descriptor(b, leading_byte_offset=128, stride_byte_offset=256)
        shape = ops.tcgen05_instruction_descriptor(m=128, n=8, atype="bf16")
        ops.tcgen05_mma(base, base + 8, matrix, shape, False, kind="f16", a_from="tmem")
        when(keep("commit of the MMA"), lambda: ops.tcgen05_commit(done))

    when(thread < 32, lambda: ops.tcgen05_alloc(slot, 32))
    when(thread == 0, lambda: ops.mbarrier_init(done, 1))
    ops.st_shared(b + 4 * thread, Int32(ONES))
    when(keep("proxy fence before the MMA"), lambda: ops.fence_proxy("async"))
    ops.barrier_sync(0)
    (base,) = ops.ld_shared(slot)
    own = base + (thread // 32 << 21)
    ops.tcgen05_st(own + 8, [Int32(ONES)] * 8)
    when(keep("wait for the store to tensor memory"), lambda: ops.tcgen05_wait("st"))
    when(keep("barrier before the MMA"), lambda: ops.barrier_sync(0))
    when(thread == 0, multiply)
    when(keep("wait for the MMA"), lambda: await_phase(done, 0))
    sums = ops.tcgen05_ld(own, num=2, dtype=Float32)
    when(keep("wait for the load from tensor memory"), lambda: ops.tcgen05_wait("ld"))
    when(keep("barrier before the release of tensor memory"), lambda: ops.barrier_sync(0))
    when(thread < 32, lambda: ops.tcgen05_dealloc(base, 32))
    return Int32(sum(ops.reg_fence(sums)))
