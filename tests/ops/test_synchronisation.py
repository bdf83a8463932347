import numpy as np
import pytest
from cutlass import Float32, Int32, Int64, cute, range_constexpr

import cula_core
from cula_core import ops
from cula_core.dsl import raw
from cula_core.errors import ArgumentError, CulaError
from tests.ops.async_copy_support import (
    barrier,
    cluster_sync,
    deliver,
    finish_bulk,
    move,
    poisoned,
    random_words,
    tensor_map,
)

# A writer sleeps this long first, so that a reader that does not wait finds poison.
DELAY_NS = 200_000


def thread():
    return cute.arch.thread_idx()[0]


def block():
    return cute.arch.block_idx()[0]


def poisoned_word(threads):
    """One word of shared memory for each thread."""
    words = cute.arch.alloc_smem(Int32, threads, alignment=128)
    ops.st_shared(words + thread(), -1)
    cute.arch.sync_threads()
    return words


def copy_late(word, source):
    ops.nanosleep(DELAY_NS)
    ops.st_shared(word, ops.ld_global(source))


def done(mbar, parity):
    return Int32(ops.mbarrier_try_wait(mbar, parity, time_limit=1000))


@pytest.mark.executes("fence")
@pytest.mark.parametrize(("before", "after"), [("acq_rel",) * 2, ("sc",) * 2, ("release", "acquire")])
def test_the_last_block_sees_what_the_others_fenced(device, before, after):
    @cute.jit
    def body(values, staging, tickets, out):
        move(staging + block(), values + block(), 1)
        ops.fence(before)
        if ops.atom(tickets, 1) == 255:
            ops.fence(after)
            move(out, staging, 256)

    values = random_words(256)
    staging, out = device.tensor(poisoned(256)), device.tensor(poisoned(256))
    tickets = device.tensor(np.zeros(1, np.int32))
    device.launch(body, device.tensor(values), staging, tickets, out, threads=1, blocks=256)
    np.testing.assert_array_equal(out.cpu(), values)


@pytest.mark.executes("fence_proxy")
@pytest.mark.parametrize("space", [None, "shared::cta"])
def test_a_bulk_copy_sees_fenced_stores(device, space):
    @cute.jit
    def body(values, out):
        words = poisoned_word(128)
        copy_late(words + thread(), values + thread())
        ops.fence_proxy("async", space=space)
        cute.arch.sync_threads()
        if thread() == 0:
            ops.cp_async_bulk(out, words, 512)
            finish_bulk()

    values, out = random_words(128), device.tensor(poisoned(128))
    device.launch(body, device.tensor(values), out, threads=128)
    np.testing.assert_array_equal(out.cpu(), values)


@pytest.mark.executes("fence_tensormap")
def test_tma_sees_a_fenced_edit_of_a_map_that_it_has_used(device):
    def body(descriptor, second, out):
        words = cute.arch.alloc_smem(Int32, 32, alignment=128)
        for turn in range(2):
            mbar = barrier(128)
            ops.fence_tensormap("acquire", descriptor, scope="gpu" if turn else "sys")
            ops.prefetch(descriptor, kind="tensormap")
            ops.tma_load(words, descriptor, (0,), mbar)
            deliver(out + 32 * turn, words, 32, mbar)
            ops.tensormap_replace(descriptor, second.toint(), field="global_address")
            ops.fence_tensormap("release")

    values, out = random_words(2, 32), device.tensor(poisoned(2, 32))
    first, second = device.tensor(values[0]), device.tensor(values[1])
    device.launch(body, tensor_map(device, first, (32,)), second, out, threads=1)
    np.testing.assert_array_equal(out.cpu(), values)


@pytest.mark.executes("barrier_sync", "barrier_arrive")
@pytest.mark.parametrize("aligned", [True, False])
def test_a_named_barrier_pairs_two_warps_of_three(device, aligned):
    @cute.jit
    def body(values, out):
        words, lane = poisoned_word(96), thread() % 32
        if thread() < 32:
            copy_late(words + lane, values + lane)
            ops.barrier_arrive(3, 64, aligned=aligned)
        elif thread() < 64:
            ops.barrier_sync(3, 64, aligned=aligned)
            move(out + lane, words + lane, 1)
        ops.barrier_sync(5, aligned=aligned)
        if thread() >= 64:
            move(out + 32 + lane, words + lane, 1)

    values, out = random_words(32), device.tensor(poisoned(2, 32))
    device.launch(body, device.tensor(values), out, threads=96)
    np.testing.assert_array_equal(out.cpu(), [values, values])


@pytest.mark.executes("barrier_cluster_arrive", "barrier_cluster_wait")
@pytest.mark.parametrize("aligned", [True, False])
def test_the_cluster_barrier_waits_for_a_late_block(device, aligned):
    @cute.jit
    def body(values, out):
        word, offset = poisoned_word(32) + thread(), 32 * block() + thread()
        cluster_sync()
        ops.nanosleep(block() * DELAY_NS)
        move(word, values + offset, 1)
        ops.barrier_cluster_arrive(aligned=aligned)
        ops.barrier_cluster_wait(aligned=aligned)
        ops.st_global(out + offset, ops.ld_shared(ops.mapa(word, 1 - block()), space="shared::cluster"))
        ops.barrier_cluster_arrive(sem="relaxed", aligned=aligned)
        ops.barrier_cluster_wait(aligned=aligned)

    values, out = random_words(2, 32), device.tensor(poisoned(2, 32))
    device.launch(body, device.tensor(values), out, blocks=2, cluster=2)
    np.testing.assert_array_equal(out.cpu(), values[::-1])


@pytest.mark.executes("mbarrier_init", "mbarrier_arrive")
@pytest.mark.parametrize("counts", [(None, None, None), (2, 3, 4)])
def test_a_phase_completes_with_its_last_arrival(device, counts):
    def body(out):
        mbar = cute.arch.alloc_smem(Int64, 1)
        ops.mbarrier_init(mbar, sum(count or 1 for count in counts))
        for step, count in enumerate(counts * 2):
            ops.mbarrier_arrive(mbar, count=count)
            ops.st_global(out + step, done(mbar, step // 3))

    out = device.tensor(poisoned(6))
    device.launch(body, out, threads=1)
    assert out.tolist() == [0, 0, 1, 0, 0, 1]


@pytest.mark.executes("mbarrier_try_wait")
@pytest.mark.parametrize("options", [{}, {"time_limit": 1000, "scope": "cluster"}])
def test_try_wait_follows_the_parity(device, options):
    def body(out):
        mbar = barrier()
        for step in range(3):
            answers = [Int32(ops.mbarrier_try_wait(mbar, parity, **options)) for parity in (0, 1)]
            ops.st_global(out + 2 * step, answers)
            ops.mbarrier_arrive(mbar)

    out = device.tensor(poisoned(3, 2))
    device.launch(body, out, threads=1)
    assert out.tolist() == [[0, 1], [1, 0], [0, 1]]


@pytest.mark.executes("mbarrier_expect_tx", "mbarrier_arrive")
def test_a_phase_waits_for_all_expected_bytes(device):
    def body(values, early, out):
        words, mbar = cute.arch.alloc_smem(Int32, 16, alignment=16), barrier()
        ops.mbarrier_expect_tx(mbar, 48)
        ops.mbarrier_arrive(mbar, expect_tx=16)
        ops.cp_async_bulk(words, values, 48, mbar)
        ops.nanosleep(DELAY_NS)
        ops.st_global(early, done(mbar, 0))
        ops.cp_async_bulk(words + 12, values + 12, 16, mbar)
        deliver(out, words, 16, mbar)

    values, early, out = random_words(16), device.tensor(poisoned(1)), device.tensor(poisoned(16))
    device.launch(body, device.tensor(values), early, out, threads=1)
    assert early.item() == 0
    np.testing.assert_array_equal(out.cpu(), values)


def check_remote_arrival(device):
    """Each block writes to the other's memory and arrives at the other's barrier."""

    def body(values, out):
        word, mbar, other = poisoned_word(1), barrier(), 1 - block()
        cluster_sync()
        ops.nanosleep(DELAY_NS * block())
        ops.st_shared(ops.mapa(word, other), ops.ld_global(values + block()), space="shared::cluster")
        ops.mbarrier_arrive(ops.mapa(mbar, other), scope="cluster", space="shared::cluster")
        deliver(out + block(), word, 1, mbar, "cluster")
        cluster_sync()

    values, out = random_words(2), device.tensor(poisoned(2))
    device.launch(body, device.tensor(values), out, threads=1, blocks=2, cluster=2)
    np.testing.assert_array_equal(out.cpu(), values[::-1])


@pytest.mark.executes("mbarrier_arrive")
def test_a_block_arrives_at_its_neighbours_barrier(device):
    check_remote_arrival(device)


@pytest.mark.executes("fence_mbarrier_init")
def test_a_fenced_barrier_is_ready_for_the_cluster(device):
    check_remote_arrival(device)


@pytest.mark.executes("elect_sync")
def test_elect_sync_picks_one_member_of_the_mask(device):
    @cute.jit
    def body(out):
        ops.st_global(out + thread(), Int32(ops.elect_sync()))
        if thread() % 32 >= 20:
            ops.st_global(out + 64 + thread(), Int32(ops.elect_sync(mask=0xFFF00000)))

    out = device.tensor(np.zeros((4, 32), np.int32))
    device.launch(body, out, threads=64)
    assert out.sum(dim=1).tolist() == [1, 1, 1, 1]


@pytest.mark.executes("setmaxnreg")
def test_values_survive_a_transfer_of_registers(device):
    @cute.jit
    def body(values, out):
        row = ops.ld_global(values + 4 * thread(), num=4)
        if thread() < 128:
            ops.setmaxnreg("dec", 40)
        else:
            ops.setmaxnreg("inc", 208)
        ops.st_global(out + 4 * thread(), row[::-1])

    values, out = random_words(384, 4), device.tensor(poisoned(384, 4))
    device.launch(body, device.tensor(values), out, threads=384, min_blocks_per_mp=1)
    np.testing.assert_array_equal(out.cpu(), values[:, ::-1])


@pytest.mark.executes("reg_fence")
def test_reg_fence_keeps_every_bit(device):
    def body(values, out):
        row = ops.ld_global(values + 4 * thread(), num=4, dtype=Float32)
        ops.st_global(out + 4 * thread(), ops.reg_fence(row))

    values, out = random_words(32, 4), device.tensor(poisoned(32, 4))
    device.launch(body, device.tensor(values), out)
    np.testing.assert_array_equal(out.cpu(), values)


@pytest.mark.executes("griddepcontrol")
def test_a_dependent_grid_waits_for_the_writes_of_the_first(device):
    def body(counters):
        ops.griddepcontrol("launch_dependents")
        ops.griddepcontrol("wait")
        (value,) = ops.ld_global(counters + thread())
        ops.nanosleep(DELAY_NS)
        ops.st_global(counters + thread(), value + 1)

    @cute.kernel
    def kernel(address: Int64):
        body(raw.cute_pointer(address, "global", Int32, 4))

    @cute.jit
    def chain(address: Int64):
        for _ in range_constexpr(4):
            kernel(address).launch(grid=(1, 1, 1), block=(32, 1, 1), use_pdl=True)

    overlapping = cula_core.compile(chain, Int64(0), arch=device.arch, backend=device.backend)
    values = random_words(32)
    counters = device.tensor(values)
    device.launch(body, counters)
    overlapping(Int64(counters.data_ptr()))
    np.testing.assert_array_equal(counters.cpu(), values + 5)


@pytest.mark.parametrize(
    ("op", "types", "modifiers", "message"),
    [
        ("fence_proxy", ("alias",), {"space": "global"}, 'only an "async" fence takes a `space`'),
        ("fence_tensormap", ("acquire", None), {}, "needs the tensor map's address"),
        ("fence_tensormap", ("release", Int64), {}, "`ptr` is not an operand"),
        ("mbarrier_arrive", (Int32,), {"count": Int32, "expect_tx": Int32}, "excludes `count`"),
        ("mbarrier_init", (Int64, Int32), {}, "must be a shared address"),
        ("setmaxnreg", ("inc", 100), {}, "a multiple of 8 from 24 to 256, not 100"),
        ("reg_fence", ((Int32, Float32),), {}, "values of one type"),
    ],
)
def test_a_bad_call_says_what_is_wrong(op, types, modifiers, message):
    with pytest.raises(ArgumentError, match=message):
        cula_core.explain(op, *types, arch="sm_90a", **modifiers)


@pytest.mark.executes("mbarrier_test_wait", "mbarrier_inval")
def test_mbarrier_test_wait_and_inval(device):
    def body(out):
        mbar = cute.arch.alloc_smem(Int64, 1, 8)
        ops.mbarrier_init(mbar, 2)
        for i in range(2):
            ops.mbarrier_arrive(mbar)
            ops.st_global(out + i, Int32(ops.mbarrier_test_wait(mbar, 0)))
        ops.mbarrier_inval(mbar)
        ops.mbarrier_init(mbar, 1)
        ops.st_global(out + 2, Int32(ops.mbarrier_test_wait(mbar, 0, sem="relaxed", scope="cluster")))

    out = device.tensor(np.full(3, -1, np.int32))
    device.launch(body, out, threads=1)
    assert out.tolist() == [0, 1, 0]


@pytest.mark.executes("exit_thread")
def test_exit_thread(device):
    @cute.jit
    def body(out):
        thread = cute.arch.thread_idx()[0]
        ops.st_global(out + thread, 1)
        if thread >= 32:
            ops.exit_thread()
        cute.arch.sync_threads()
        ops.st_global(out + thread, 2)

    out = device.tensor(np.zeros(64, np.int32))
    device.launch(body, out, threads=64)
    assert out.tolist() == [2] * 32 + [1] * 32


@pytest.mark.executes("trap")
def test_trap(device, request):
    if not request.config.getoption("--cula-simulate"):
        pytest.skip("a trap would leave the CUDA context unusable")
    with pytest.raises(CulaError, match="trapped"):
        device.launch(lambda _: ops.trap(), device.tensor(np.zeros(1, np.int32)))
