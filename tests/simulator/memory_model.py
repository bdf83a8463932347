"""More working kernels for `support.run`, about the memory model. Each takes the forms of its synchronisation."""

from cutlass import Float32, Int32, Int64, cute

from cula_core import inline_ptx, ops
from cula_kernels.device.flow import await_phase, either, spin, when
from tests.simulator.protocols import ONES

PAYLOAD = 4096
"""The offset in `data` of words that are there to be overwritten. Its first word, a 0, serves as a flag."""


def block():
    return cute.arch.block_idx()[0]


def blocks():
    return cute.arch.grid_dim()[0]


def only(condition, value):
    return either(condition, value, lambda: Int32(0), Int32(0))


def step(text, *operands):
    """Inline PTX, if there is any."""
    if text:
        inline_ptx(text, *operands)


def await_word(load, address, value=1):
    spin(lambda: inline_ptx(f"{load}.b32 $0, [$1];", address, outputs=(Int32,))[0] == value)


def message(thread, _, data, *, signal="st.release.gpu.b32 [$0], 1;", load="ld.acquire.gpu", then=""):
    """The last block writes a word for each thread, and raises a flag. The first waits for that."""
    word = data + PAYLOAD + 4 * thread
    when(block() == blocks() - 1, lambda: ops.st_global(word, Int32(7)))
    ops.barrier_sync(0)
    when((block() == blocks() - 1) & (thread == 0), lambda: step(signal, data))
    when((block() == 0) & (thread == 0), lambda: [await_word(load, data), step(then)])
    ops.barrier_sync(0)
    return only(block() == 0, lambda: ops.ld_global(word)[0])


def relay(thread, _, data, *, middle="red.relaxed.gpu.add.u32 [$0], 1;"):
    """Block 0 releases a flag, block 1 counts it up, and block 2 acquires it."""

    def first():
        ops.st_global(data + PAYLOAD, Int32(7))
        ops.st_global(data, Int32(1), sem="release")

    def second():
        await_word("ld.relaxed.gpu", data)
        step(middle, data)
        ops.st_global(data + 4, Int32(2), sem="relaxed")  # so that block 2 sees only the later value

    when(block() == 0, first)
    when(block() == 1, second)
    when(
        block() == 2,
        lambda: [await_word("ld.relaxed.gpu", data + 4, 2), await_word("ld.acquire.gpu", data, 2)],
    )
    return only(block() == 2, lambda: ops.ld_global(data + PAYLOAD)[0])


def last_block(thread, _, data, *, before="membar.gl;", after="membar.gl;", scope="gpu"):
    """Each block leaves a word and counts itself. The last sums them, and resets the counter by a plain store."""

    def finish():
        step(after)
        ops.st_global(data, Int32(0))
        return sum(ops.ld_global(data + PAYLOAD + 4 * each)[0] for each in range(20))

    ops.st_global(data + PAYLOAD + 4 * block(), block())
    step(before)
    return only(ops.atom(data, Int32(1), scope=scope) == blocks() - 1, finish)


def overwrite_weights(thread, _, data, *, late=-1):
    """All blocks read one word and then count themselves, but the `late` one reads after. The last overwrites it."""

    def read():
        return ops.ld_global(data + PAYLOAD)[0]

    seen = only(block() != late, read)
    is_last = ops.atom(data, Int32(1), sem="acq_rel") == blocks() - 1
    when(is_last, lambda: ops.st_global(data + PAYLOAD, Int32(0)))
    return seen + only(block() == late, read)


def grid_barrier(thread, shared, data, *, waits=True):
    """Each block keeps a word in shared memory across a barrier of the whole grid, and adds the next block's."""
    ops.st_shared(shared + 4 * thread, 100 * block())
    when(thread == 1, lambda: ops.st_global(data + PAYLOAD + 4 * block(), block()))
    ops.barrier_sync(0)
    when(thread == 0, lambda: ops.red(data, Int32(1), sem="release"))
    when(waits and thread == 0, lambda: await_word("ld.acquire.gpu", data, blocks()))
    ops.barrier_sync(0)
    return ops.ld_shared(shared)[0] + ops.ld_global(data + PAYLOAD + 4 * ((block() + 1) % blocks()))[0]


def shared_flag(
    thread, shared, _, *, zeroes=True, signal="st.release.cta.shared", load="ld.acquire.cta.shared"
):
    when(zeroes and thread == 0, lambda: ops.st_shared(shared, Int32(0), sem="volatile"))
    ops.barrier_sync(0)
    when(thread == 0, lambda: [ops.st_shared(shared + 64, Int32(7)), step(f"{signal}.b32 [$0], 1;", shared)])
    await_word(load, shared)
    return ops.ld_shared(shared + 64)[0]


def histogram(thread, shared, _, *, zeroes=True):
    when(zeroes and thread == 0, lambda: ops.st_shared(shared, Int32(0)))
    ops.barrier_sync(0)
    ops.red(shared, thread, op="max", space="shared")
    ops.barrier_sync(0)
    return ops.ld_shared(shared)[0]


def lanes(thread, shared, _, *, between="bar.warp.sync -1;", is_matrix=False):
    ops.st_shared(shared + 4 * thread, thread)
    step(between and f"{{ .reg .b32 v; .reg .pred p; {between} }}")
    if is_matrix:
        load = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {$0}, [$1];"
        return inline_ptx(load, shared + 16 * (thread % 8), outputs=(Int32,))[0]
    return ops.ld_shared(shared + 4 * (thread ^ 1))[0] ^ 1


def through_mbarrier(thread, shared, _, *, before="", sem="release", waits="acquire", then=""):
    when(thread == 0, lambda: ops.mbarrier_init(shared, 64))
    ops.barrier_sync(0)
    ops.st_shared(shared + 64 + 4 * thread, thread)
    step(before)
    ops.mbarrier_arrive(shared, sem=sem)
    spin(lambda: ops.mbarrier_try_wait(shared, 0, sem=waits))
    step(then)
    return ops.ld_shared(shared + 64 + 4 * (thread ^ 32))[0] ^ 32


def remote_arrival(thread, shared, _, *, fences=True, arrives="cluster", waits="cluster"):
    """Two blocks initialise a barrier, write a word, and read the other's."""
    word, other = shared + 64 + 4 * thread, 1 - block()
    when(thread == 0, lambda: ops.mbarrier_init(shared, 32))
    when(fences, ops.fence_mbarrier_init)
    ops.barrier_cluster_arrive(sem="relaxed")
    ops.barrier_cluster_wait()
    ops.st_shared(word, Int32(7))
    ops.mbarrier_arrive(ops.mapa(shared, other), scope=arrives, space="shared::cluster")
    spin(lambda: ops.mbarrier_try_wait(shared, 0, scope=waits))
    (result,) = ops.ld_shared(ops.mapa(word, other), space="shared::cluster")
    ops.barrier_cluster_arrive(sem="relaxed")
    ops.barrier_cluster_wait()
    return result


def store_and_load(thread, shared, data, *, fence="fence.proxy.async.global;", waits="", reuses=False):
    """A word goes through global memory to a bulk load, on to a bulk store, and back to the thread."""
    ops.mbarrier_init(shared, 1)
    ops.st_global(data, Int32(7))
    step(fence)
    ops.mbarrier_arrive(shared, expect_tx=16)
    ops.cp_async_bulk(shared + 128, data, 16, shared)
    when(reuses, lambda: ops.st_global(data, Int32(8)))
    await_phase(shared, 0)
    ops.cp_async_bulk(data + PAYLOAD, shared + 128, 16)
    step(f"cp.async.bulk.commit_group; cp.async.bulk.wait_group{waits} 0;")
    return ops.ld_global(data + PAYLOAD)[0]


def stored_in_bulk(thread, shared, data, *, waiter=0):
    """Lane 0 stores a buffer that all then overwrite. A bulk group is its own thread's."""
    when(thread < 4, lambda: ops.st_shared(shared + 4 * thread, thread))
    ops.fence_proxy("async")
    ops.bar_warp_sync()
    when(thread == 0, lambda: ops.cp_async_bulk(data, shared, 16))
    ops.bar_warp_sync()
    when(thread == waiter, lambda: step("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"))
    ops.bar_warp_sync()
    ops.st_shared(shared + 4 * thread, thread)
    return thread


def read_back(thread, _, data, *, nc=False):
    ops.st_global(data + 4 * thread, Int32(7))
    ops.barrier_sync(0)
    return ops.ld_global(data + 4 * (thread ^ 32), nc=nc)[0]


def copy_in_place(thread, shared, data, *, waits=True):
    """The copy reports to an mbarrier too, which nobody asks."""
    ops.mbarrier_init(shared, 1)
    ops.cp_async(shared + 128, data + 28, size=4)
    ops.cp_async_commit_group()
    ops.cp_async_mbarrier_arrive(shared, noinc=True)
    when(waits, ops.cp_async_wait_group)
    ops.st_global(data + 28, Int32(0))
    ops.cp_async_wait_group()
    return ops.ld_shared(shared + 128)[0]


def rewritten_map(thread, shared, data, *, releases=True, acquires=True, rewrites=False):
    """One thread makes a map of `data` from the word 4 on, and another loads through it."""
    tensor_map = data + PAYLOAD

    def write():
        for offset in range(0, 128, 16):
            ops.st_global(tensor_map + offset, [Int32(0), Int32(0), Int32(0 if offset else 2), Int32(0)])
        replace = "tensormap.replace.tile.{}.global.b1024.{} [$0], {};".format
        step(replace("global_address", "b64", "$1"), tensor_map, data + 16)
        for field, value in (("elemtype", "2"), ("global_dim", "0, 64"), ("box_dim", "0, 4")):
            step(replace(field, "b32", value), tensor_map)
        when(releases, lambda: ops.fence_tensormap("release"))

    def load():
        when(acquires, lambda: ops.fence_tensormap("acquire", tensor_map))
        ops.mbarrier_arrive(shared, expect_tx=16)
        ops.tma_load(shared + 128, tensor_map, (0,), shared)

    when(thread == 0, lambda: [ops.mbarrier_init(shared, 1), write()])
    ops.barrier_sync(0)
    when(thread == 32, load)
    when(not rewrites, lambda: await_phase(shared, 0))
    ops.barrier_sync(0)
    when(thread == 0, lambda: ops.st_global(tensor_map, Int32(0)))
    await_phase(shared, 0)
    return ops.ld_shared(shared + 140)[0]


def _tensor_memory(thread, shared):
    """Returns 32 columns, and a function that adds 16 to each of the first 8. Barriers at `shared` count 1 and 128."""
    when(thread < 32, lambda: ops.tcgen05_alloc(shared + 32, 32))
    when(thread == 0, lambda: [ops.mbarrier_init(shared, 1), ops.mbarrier_init(shared + 8, 128)])
    ops.st_shared(shared + 1024 + 32 * thread, [Int32(ONES)] * 4)
    ops.st_shared(shared + 1040 + 32 * thread, [Int32(ONES)] * 4)
    ops.fence_proxy("async")
    ops.barrier_sync(0)
    (base,) = ops.ld_shared(shared + 32)
    matrix = ops.tcgen05_matrix_descriptor(shared + 1024, leading_byte_offset=128, stride_byte_offset=256)
    shape = ops.tcgen05_instruction_descriptor(m=128, n=8, atype="bf16")
    return base, lambda adds: ops.tcgen05_mma(base, matrix, matrix, shape, adds, kind="f16")


def _freed(thread, base, sums):
    ops.tcgen05_wait("ld")
    ops.barrier_sync(0)
    when(thread < 64, lambda: ops.tcgen05_dealloc(base, 32))  # twice, as cuDNN does
    return Int32(ops.reg_fence(sums)[0])


def two_issuers(thread, shared, _, *, before=True, after=True, last=True):
    """Two warps each start an MMA on one accumulator, in turn. All wait for the second, with a relaxed wait."""
    base, multiply = _tensor_memory(thread, shared)
    when(thread == 0, lambda: multiply(False))
    when(before, lambda: ops.tcgen05_fence("before_thread_sync"))
    ops.barrier_sync(0)
    when(after, lambda: ops.tcgen05_fence("after_thread_sync"))
    when(thread == 32, lambda: [multiply(True), ops.tcgen05_commit(shared)])
    spin(lambda: ops.mbarrier_try_wait(shared, 0, sem="relaxed"))
    when(last, lambda: ops.tcgen05_fence("after_thread_sync"))
    return _freed(thread, base, ops.tcgen05_ld(base + (thread // 32 << 21), num=2, dtype=Float32))


def released_stage(thread, shared, _, *, waits=True, sem="release", fences=False):
    """All load an accumulator, pack the registers, and release it for the next MMA."""
    base, multiply = _tensor_memory(thread, shared)
    when(thread == 0, lambda: [multiply(False), ops.tcgen05_commit(shared)])
    await_phase(shared, 0)
    sums = ops.tcgen05_ld(base + (thread // 32 << 21), num=2, dtype=Float32)
    (both,) = inline_ptx("mov.b64 $0, {$1, $2};", *sums, outputs=(Int64,))
    when(waits, lambda: ops.tcgen05_wait("ld"))
    when(fences, lambda: ops.tcgen05_fence("before_thread_sync"))
    ops.mbarrier_arrive(shared + 8, sem=sem)
    await_phase(shared + 8, 0)
    when(fences, lambda: ops.tcgen05_fence("after_thread_sync"))
    when(thread == 0, lambda: [multiply(False), ops.tcgen05_commit(shared)])
    await_phase(shared, 1)
    return _freed(thread, base, inline_ptx("mov.b64 {$0, $1}, $2;", both, outputs=(Float32, Float32)))


def busy_registers(thread, shared, _, *, early=""):
    ops.st_shared(shared + 16 * thread, [Int32(ONES)] * 4)
    ops.fence_proxy("async")
    ops.barrier_sync(0)
    text = f"""{{ .reg .b32 a, same, other, d<4>; mov.b32 same, {ONES}; mov.b32 other, 0; mov.b32 a, same;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {{d0, d1, d2, d3}}, {{a, a, a, a}}, $1, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned; {early}
        wgmma.wait_group.sync.aligned 0; not.b32 a, a; cvt.rni.s32.f32 $0, d0; }}"""
    return inline_ptx(text, Int64(shared >> 4) | 8 << 16 | 16 << 32, outputs=(Int32,))[0]


def two_groups(thread, *_, ids=2):
    ops.barrier_sync(1 + thread // 64 % ids, 64)
    return thread


def two_arrivals(thread, *_, ids=2):
    for turn in range(2):
        when(thread < 32, lambda turn=turn: ops.barrier_arrive(1 + turn % ids, 64))
        when(thread >= 32, lambda turn=turn: ops.barrier_sync(1 + turn % ids, 64))
    return thread


def skipped_barrier(thread, shared, _, *, leaves=True):
    when(leaves and thread % 32 >= 16, ops.exit_thread)
    step("{ .reg .pred p; setp.lt.u32 p, $0, 16; @p bar.sync 0; }", thread % 32)
    return thread


def phases(thread, shared, _, *, answers=True):
    """Warp 1 ends two phases of a barrier. Warp 0 waits for each, and answers the first."""

    def produce():
        ops.mbarrier_arrive(shared)
        when(answers, lambda: await_phase(shared + 8, 0))
        when(not answers, lambda: [ops.nanosleep(1) for _ in range(16)])
        ops.mbarrier_arrive(shared)

    when(thread == 0, lambda: [ops.mbarrier_init(shared, 1), ops.mbarrier_init(shared + 8, 32)])
    ops.barrier_sync(0)
    when(thread == 32, produce)
    when(
        thread < 32, lambda: [await_phase(shared, 0), ops.mbarrier_arrive(shared + 8), await_phase(shared, 1)]
    )
    return thread


def two_arrivers(thread, shared, _, *, waits=True):
    when(thread == 0, lambda: ops.mbarrier_init(shared, 2))
    ops.barrier_sync(0)
    for parity in range(2):
        when(thread % 32 == 0, lambda: ops.mbarrier_arrive(shared))
        when(waits, lambda parity=parity: [await_phase(shared, parity), ops.bar_warp_sync()])
    return thread


def traded_registers(thread, *_, keeps=40, is_late=False):
    """384 threads start with 168 registers each."""
    when(not is_late and thread >= 256, lambda: ops.setmaxnreg("dec", keeps))
    when(thread < 256, lambda: ops.setmaxnreg("inc", 232))
    ops.barrier_sync(0)
    when(is_late and thread >= 256, lambda: ops.setmaxnreg("dec", keeps))
    return thread
