"""Copies without a tensor map. Blocks that issue a bulk copy have one thread, so nothing needs electing."""

import re

import numpy as np
import pytest
from cutlass import BFloat16, Float16, Float32, Float64, Int16, Int32, Int64, Uint32, Uint64, cute

import cula_core
from cula_core import inline_ptx, ops
from cula_core.binary import sass
from cula_core.errors import ArgumentError
from tests.ops.async_copy_support import (
    REDUCTIONS,
    barrier,
    cluster_sync,
    deliver,
    finish_bulk,
    move,
    poisoned,
    policy_if,
    random_words,
    shared_words,
    staged,
)
from tests.support import served

INTEGER_OPS = ("add", "min", "max", "and", "or", "xor")


def run_alone(device, body, source, count):
    out = device.tensor(poisoned(count))
    device.launch(body, device.tensor(source), out, threads=1)
    return out.cpu().numpy()


def run_pair(device, body, source, count):
    """Run `body(rank, source, out)` in both blocks of a cluster; each has its own row of the result."""

    def kernel(source, out):
        rank = cute.arch.block_idx()[0]
        body(rank, source, out + rank * count)
        cluster_sync()

    out = device.tensor(poisoned(2, count))
    device.launch(kernel, device.tensor(source), out, threads=1, blocks=2, cluster=2)
    return out.cpu().numpy()


@pytest.mark.executes("cp_async", "cp_async_commit_group", "cp_async_wait_group")
@pytest.mark.parametrize(
    ("size", "cop", "src_size", "hinted"),
    [
        (4, "ca", None, False),
        (8, "ca", None, False),
        (16, "cg", None, False),
        (16, "ca", 5, False),
        (16, "cg", 0, True),
    ],
)
def test_cp_async(device, size, cop, src_size, hinted):
    def body(source, out):
        words = shared_words(16)
        hints = {"prefetch": "L2::128B" if hinted else None, "cache_policy": policy_if(hinted)}
        for start in (0, 8):
            ops.cp_async(words + start, source + start, size=size, cop=cop, src_size=src_size, **hints)
            ops.cp_async_commit_group()
        for start, pending in ((0, 1), (8, 0)):
            ops.cp_async_wait_group(pending)
            move(out + start, words + start, 8)

    source, expected = random_words(2, 8), poisoned(2, 8).view(np.uint8)
    read = size if src_size is None else src_size
    expected[:, :size] = 0
    expected[:, :read] = source.view(np.uint8)[:, :read]
    np.testing.assert_array_equal(run_alone(device, body, source, 16).view(np.uint8), expected.ravel())


@pytest.mark.executes("cp_async")
def test_cp_async_by_a_whole_warp_with_a_cache_policy(device):
    def body(source, out):
        words, own = shared_words(128), 4 * cute.arch.thread_idx()[0]
        cute.arch.sync_threads()
        ops.cp_async(words + own, source + own, cop="cg", cache_policy=policy_if(True))
        ops.cp_async_commit_group()
        ops.cp_async_wait_group(0)
        move(out + own, words + own, 4)

    source, out = random_words(128), device.tensor(poisoned(128))
    device.launch(body, device.tensor(source), out, threads=32)
    np.testing.assert_array_equal(out.cpu().numpy(), source)


@pytest.mark.executes("cp_async_mbarrier_arrive")
@pytest.mark.parametrize("noinc", [False, True])
def test_cp_async_mbarrier_arrive(device, noinc):
    def body(source, out):
        words, mbar = shared_words(4), barrier()
        ops.cp_async(words, source)
        ops.cp_async_mbarrier_arrive(mbar, noinc=noinc)
        if not noinc:
            ops.mbarrier_arrive(mbar)
        deliver(out, words, 4, mbar)

    source = random_words(4)
    np.testing.assert_array_equal(run_alone(device, body, source, 4), source)


@pytest.mark.executes("cp_async_bulk")
@pytest.mark.parametrize(("space", "hinted"), [("shared::cluster", False), ("shared", True)])
def test_bulk_load(device, space, hinted):
    def body(source, out):
        words, mbar = shared_words(64), barrier(208)
        ops.cp_async_bulk(words + 4, source, 208, mbar, space=space, cache_policy=policy_if(hinted))
        deliver(out, words, 64, mbar)

    source, expected = random_words(64), poisoned(64)
    expected[4:56] = source[:52]
    np.testing.assert_array_equal(run_alone(device, body, source, 64), expected)


@pytest.mark.executes("cp_async_bulk")
@pytest.mark.parametrize("hinted", [False, True])
def test_bulk_store(device, hinted):
    def body(source, out):
        ops.cp_async_bulk(out + 4, staged(source, 64), 208, cache_policy=policy_if(hinted))
        finish_bulk()

    source, expected = random_words(64), poisoned(64)
    expected[4:56] = source[:52]
    np.testing.assert_array_equal(run_alone(device, body, source, 64), expected)


@pytest.mark.executes("cp_async_bulk_commit_group", "cp_async_bulk_wait_group")
@pytest.mark.parametrize("read", [False, True])
def test_waiting_for_a_bulk_group_frees_its_source(device, read):
    count = 4096

    def body(source, out):
        words = staged(source, count)
        ops.cp_async_bulk(out, words, 4 * count)
        ops.cp_async_bulk_commit_group()
        ops.cp_async_bulk_wait_group(0, read=read)
        ops.st_shared(words + (count - 4), (0, 0, 0, 0))
        finish_bulk()

    source = random_words(count)
    np.testing.assert_array_equal(run_alone(device, body, source, count), source)


@pytest.mark.executes("cp_async_bulk")
def test_bulk_multicast(device):
    def body(rank, source, out):
        words, mbar = shared_words(32), barrier(128)
        cluster_sync()
        ops.cp_async_bulk(words + 16 * rank, source + 16 * rank, 64, mbar, multicast=0b11)
        deliver(out, words, 32, mbar)

    source = random_words(32)
    np.testing.assert_array_equal(run_pair(device, body, source, 32), [source, source])


@pytest.mark.executes("cp_async_bulk")
def test_bulk_copy_between_blocks(device):
    def body(rank, source, out):
        mine, theirs, mbar = staged(source + 16 * rank, 16), shared_words(16), barrier(64)
        cluster_sync()
        ops.cp_async_bulk(ops.mapa(theirs, 1 - rank), mine, 64, ops.mapa(mbar, 1 - rank))
        deliver(out, theirs, 16, mbar)

    source = random_words(2, 16)
    np.testing.assert_array_equal(run_pair(device, body, source, 16), source[::-1])


def reduce_into_global(device, dtype, reductions, old, new):
    """For each op, the words of `old` after `new` was reduced into them."""
    count = len(old)

    def body(source, out):
        words = staged(source, count)
        for i, op in enumerate(reductions):
            ops.cp_reduce_async_bulk(
                out + i * count, words, 4 * count, dtype=dtype, op=op, cache_policy=policy_if(i % 2)
            )
        finish_bulk()

    out = device.tensor(np.tile(old, (len(reductions), 1)))
    device.launch(body, device.tensor(new), out, threads=1)
    return zip(reductions, out.cpu(), strict=True)


@pytest.mark.executes("cp_reduce_async_bulk")
@pytest.mark.parametrize("dtype", [Int32, Uint32, Int64, Uint64], ids=lambda dtype: dtype.__name__)
def test_bulk_reduction_of_integers(device, dtype):
    element = np.dtype(dtype.__name__.lower())
    old, new = random_words(32, seed=1), random_words(32, seed=2)
    old[:4], new[:4] = (0, 7, -1, 8), (7, 7, 1, 7)
    reductions = (*INTEGER_OPS, "inc", "dec") if dtype is Uint32 else INTEGER_OPS
    for op, words in reduce_into_global(device, dtype, reductions, old, new):
        expected = REDUCTIONS[op](old.view(element), new.view(element))
        np.testing.assert_array_equal(words.numpy().view(element), expected, err_msg=op)


@pytest.mark.executes("cp_reduce_async_bulk")
@pytest.mark.parametrize("dtype", [Float16, BFloat16, Float32, Float64], ids=lambda dtype: dtype.__name__)
def test_bulk_reduction_of_floats(device, dtype):
    import torch

    element = getattr(torch, dtype.__name__.lower())
    info = torch.finfo(element)
    small = info.tiny / 4 if dtype.width == 16 else info.tiny
    pairs = [(1.5, -2.25), (1, info.eps / 2), (1 + info.eps, info.eps / 2), (info.max, info.max)]
    pairs += [(np.inf, -np.inf), (np.nan, 3), (3, np.nan), (small, small)]
    old, new = torch.tensor(pairs, dtype=element).T.contiguous()
    references = {"add": torch.add} | ({"min": torch.fmin, "max": torch.fmax} if dtype.width == 16 else {})
    as_words = [each.view(torch.int32).numpy() for each in (old, new)]
    for op, words in reduce_into_global(device, dtype, tuple(references), *as_words):
        torch.testing.assert_close(
            words.view(element), references[op](old, new), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.executes("cp_reduce_async_bulk")
def test_bulk_reduction_between_blocks(device):
    def body(rank, source, out):
        mine, sums, mbar = staged(source + 16 * rank, 16), staged(source + 32, 16), barrier(64)
        cluster_sync()
        ops.cp_reduce_async_bulk(ops.mapa(sums, 1 - rank), mine, 64, ops.mapa(mbar, 1 - rank), dtype=Int32)
        deliver(out, sums, 16, mbar)

    source = random_words(3, 16)
    np.testing.assert_array_equal(run_pair(device, body, source, 16), source[[1, 0]] + source[2])


@pytest.mark.executes("st_async")
@pytest.mark.parametrize("count", [1, 2, 4])
def test_st_async(device, count):
    def body(rank, source, out):
        words, mbar = shared_words(8), barrier(4 * count)
        cluster_sync()
        values = ops.ld_global(source + 4 * rank, num=count)
        ops.st_async(ops.mapa(words, 1 - rank), values, ops.mapa(mbar, 1 - rank))
        deliver(out, words, 8, mbar)

    source, expected = random_words(2, 4), poisoned(2, 8)
    expected[:, :count] = source[::-1, :count]
    np.testing.assert_array_equal(run_pair(device, body, source, 8), expected)


@pytest.mark.executes("mapa")
def test_mapa(device):
    def body(rank, source, out):
        words = staged(source + 4 * rank, 4)
        cluster_sync()
        theirs = ops.mapa(words + 3, 1 - rank)
        for i, where in enumerate((theirs, ops.mapa(words + 1, 1), ops.mapa(theirs, 0))):
            ops.st_global(out + i, inline_ptx("ld.shared::cluster.b32 $0, [$1];", where, outputs=(Int32,)))

    source = random_words(2, 4)
    expected = [[source[1 - rank, 3], source[1, 1], source[0, 3]] for rank in (0, 1)]
    np.testing.assert_array_equal(run_pair(device, body, source, 3), expected)


BULK_LOAD, BULK_STORE = (Int32, Int64, Int32, Int32), (Int64, Int32, Int32)


@pytest.mark.executes("cp_async_wait_all", "cp_async_bulk_prefetch")
def test_wait_all_needs_no_commit_and_a_prefetch_changes_nothing(device):
    def body(source, out):
        words = shared_words(8)
        ops.cp_async_bulk_prefetch(source, 32)
        ops.cp_async_bulk_prefetch(source + 4, 16, cache_policy=policy_if(True))
        ops.cp_async(words, source)
        ops.cp_async_commit_group()
        ops.cp_async(words + 4, source + 4)
        ops.cp_async_wait_all()
        move(out, words, 8)

    out = device.tensor(poisoned(8))
    device.launch(body, device.tensor(random_words(8)), out, threads=1)
    np.testing.assert_array_equal(out.cpu(), random_words(8))


@pytest.mark.executes("red_async")
def test_red_async(device):
    forms = [("add", Int32), ("min", Int32), ("min", Uint32), ("and", Int32), ("xor", Int32), ("dec", Uint32)]

    def body(rank, source, out):
        words, mbar = shared_words(8), barrier(32)
        cluster_sync()
        theirs, their_mbar = ops.mapa(words, 1 - rank), ops.mapa(mbar, 1 - rank)
        for i, (op, dtype) in enumerate(forms):
            ops.red_async(theirs + 4 * i, *ops.ld_global(source + 4 * rank, dtype=dtype), their_mbar, op=op)
        ops.red_async(theirs + 24, Int64(rank + 2), their_mbar)
        deliver(out, words, 8, mbar)

    # Every word starts as -1.
    expected = [[x - 1, min(x, -1), x, x, ~x, x, 1 + rank, 0] for rank, x in ((1, -9), (0, 7))]
    np.testing.assert_array_equal(run_pair(device, body, np.int32([[7] * 4, [-9] * 4]), 8), expected)


@pytest.mark.parametrize(
    ("op", "operands", "modifiers", "message"),
    [
        ("cp_async", (Int32, Int64), {"size": 8, "cop": "cg"}, "16 bytes only"),
        ("cp_async", (Int64, Int32), {}, "`dst` must be a shared address"),
        ("cp_async_wait_group", (-1,), {}, "counts groups"),
        ("cp_async_bulk_wait_group", (-1,), {}, "counts groups"),
        ("cp_async_bulk", BULK_LOAD[:3], {}, "pass `mbar`"),
        ("cp_async_bulk", BULK_STORE, {"multicast": Int16}, "`multicast` is not an operand"),
        ("cp_async_bulk", BULK_STORE, {"space": "shared"}, "from global to shared memory only"),
        ("cp_async_bulk", (Int32,) * 4, {"cache_policy": Int64}, "`cache_policy` is not an operand"),
        ("cp_async_bulk", BULK_LOAD, {"space": "shared", "multicast": Int16}, "reach other blocks"),
        ("cp_reduce_async_bulk", BULK_STORE, {"dtype": Float32, "op": "max"}, "no bulk max of Float32"),
        ("cp_reduce_async_bulk", (Int32,) * 4, {"dtype": Float32}, "shared memory has no bulk add"),
        ("tma_store", (Int64, (Int32,) * 6, Int32), {}, "1 to 5 dimensions"),
        ("st_async", (Int32, (Int32,) * 3, Int32), {}, "1, 2 or 4 registers"),
        ("tensormap_replace", (Int64, Int32), {"field": "box_dim"}, "`ord` goes with"),
        ("tensormap_replace", (Int64, Int32), {"field": "fill_mode"}, "pass `code=`"),
    ],
)
def test_bad_calls_say_why(op, operands, modifiers, message):
    with pytest.raises(ArgumentError, match=message):
        cula_core.explain(op, *operands, arch="sm_90a", **modifiers)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_a_cache_policy_survives_a_destination_that_a_warp_partly_shares(arch):
    """Given `[R+UR]` and a policy, ptxas encodes an odd register as the policy's descriptor, and the card traps."""

    @cute.kernel
    def kernel(source: Int64, stage: Int32):
        own, policy = 16 * cute.arch.thread_idx()[0], ops.createpolicy("L2::evict_first")
        ops.cp_async(stage + own, source + own, cop="cg", cache_policy=policy)
        ops.cp_async(stage, source + own, cop="cg", cache_policy=policy)

    @cute.jit
    def host(source: Int64, stage: Int32):
        kernel(source, stage).launch(grid=(1, 1, 1), block=(32, 1, 1))

    artifact = cula_core.compile(host, Int64(0), Int32(0), arch=arch)
    assert served(artifact) == {("createpolicy", "asm"), ("cp_async", "asm")}
    assert artifact.ptx.count("L2::cache_hint") == 2
    copies = re.findall(r"LDGSTS\S* (.*);", sass.disassemble(artifact.cubin))
    assert len(copies) == 2
    assert [each for each in copies if re.search(r"desc\[UR\d*[13579]\]", each)] == []
