import numpy as np
import pytest
from cutlass import Float32, Int32, Int64, Uint32, cute

import cula_core
from cula_core import ops
from cula_core.errors import ArgumentError

LANES = np.arange(32)


@pytest.mark.executes("shfl")
@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize("mode", ["idx", "bfly", "up", "down"])
def test_shfl(device, mode, width):
    def body(values, out):
        lane = cute.arch.thread_idx()[0]
        (value,) = ops.ld_global(values + lane)
        ops.st_global(out + lane, ops.shfl(value, 3, mode=mode, width=width))

    values = np.random.default_rng(0).integers(1 << 31, size=32, dtype=np.int32)
    out = device.tensor(np.full(32, -1, np.int32))
    device.launch(body, device.tensor(values), out)

    source = {"idx": LANES // width * width + 3, "bfly": LANES ^ 3, "up": LANES - 3, "down": LANES + 3}[mode]
    source = np.where(source // width == LANES // width, source, LANES)
    np.testing.assert_array_equal(out.cpu(), values[source])


def own_half(lane):
    return Int32(0xFFFF) << (lane & 16)


@pytest.mark.executes("redux")
@pytest.mark.parametrize("dtype", [Int32, Uint32])
@pytest.mark.parametrize("width", [32, 16])
def test_redux(device, dtype, width):
    references = {
        "add": np.add,
        "min": np.minimum,
        "max": np.maximum,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }

    def body(values, out):
        lane = cute.arch.thread_idx()[0]
        (value,) = ops.ld_global(values + lane, dtype=dtype)
        for row, op in enumerate(references):
            result = ops.redux(value, op=op, membermask=own_half(lane) if width == 16 else None)
            ops.st_global(out + 32 * row + lane, result)

    values = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, 32, dtype=np.int32) & ~0x0F00 | 0x00F0
    out = device.tensor(np.zeros((len(references), 32), np.int32))
    device.launch(body, device.tensor(values), out)

    groups = values.view(np.int32 if dtype is Int32 else np.uint32).reshape(-1, width)
    expected = [each.reduce(groups, axis=1, dtype=groups.dtype).repeat(width) for each in references.values()]
    np.testing.assert_array_equal(out.cpu().numpy().view(groups.dtype), expected)


@pytest.mark.executes("vote")
@pytest.mark.parametrize("mode", ["all", "any", "uni", "ballot"])
@pytest.mark.parametrize("width", [32, 16])
def test_vote(device, mode, width):
    def body(flags, out):
        thread = cute.arch.thread_idx()[0]
        (flag,) = ops.ld_global(flags + thread)
        result = ops.vote(flag != 0, mode=mode, membermask=own_half(thread) if width == 16 else None)
        ops.st_global(out + thread, Int32(result))

    flags = np.int32([LANES < 0, LANES >= 0, LANES < 16, LANES == 31, LANES % 3 > 0])
    out = device.tensor(np.full(flags.size, 7, np.int32))
    device.launch(body, device.tensor(flags), out, threads=flags.size)

    groups = flags.reshape(-1, width)
    expected = {
        "all": groups.all(axis=1),
        "any": groups.any(axis=1),
        "uni": groups.all(axis=1) | ~groups.any(axis=1),
        "ballot": (flags << LANES).reshape(-1, width).sum(axis=1),
    }[mode]
    np.testing.assert_array_equal(out.cpu().numpy().view(np.uint32), expected.repeat(width))


def read_registers(device, names, threads=32, blocks=1, **options):
    """Each thread's value of each special register."""

    def body(out):
        thread = cute.arch.block_idx()[0] * threads + cute.arch.thread_idx()[0]
        for row, name in enumerate(names):
            ops.st_global(out + row * blocks * threads + thread, ops.special_register(name))

    out = device.tensor(np.full((len(names), blocks * threads), -2, np.int32))
    device.launch(body, out, threads=threads, blocks=blocks, **options)
    return out.cpu().numpy().view(np.uint32)


@pytest.mark.executes("special_register")
def test_lane_masks(device):
    relations = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
    masks = read_registers(device, [f"lanemask_{name}" for name in relations])
    expected = [(relation(LANES, LANES[:, None]) << LANES).sum(axis=1) for relation in relations.values()]
    np.testing.assert_array_equal(masks, expected)


@pytest.mark.executes("special_register")
def test_place_in_the_cluster(device):
    names = ["laneid", "cluster_ctarank", "cluster_nctarank"]
    values = read_registers(device, names, threads=64, blocks=4, cluster=2)
    threads = np.arange(256)
    np.testing.assert_array_equal(values, [threads % 32, threads // 64 % 2, np.full(256, 2)])


@pytest.mark.executes("special_register")
def test_shared_memory_sizes(device):
    dynamic, total = read_registers(device, ["dynamic_smem_size", "total_smem_size"], smem=3072)
    np.testing.assert_array_equal(dynamic, 3072)
    assert (total >= dynamic).all()
    assert (total <= 3072 + 1024).all()


@pytest.mark.executes("special_register")
def test_place_on_the_chip(device):
    names = ["smid", "nsmid", "warpid", "nwarpid"]
    smid, nsmid, warpid, nwarpid = read_registers(device, names, threads=128, blocks=8)
    assert (smid < nsmid).all()
    assert len(set(smid)) > 1
    assert (warpid < nwarpid).all()
    assert len(set(warpid[:128])) == 4


def elapsed(device, name, nanoseconds):
    """How far a clock advances across eight sleeps."""

    def body(out):
        times = cute.make_tensor(out, cute.make_layout(2))
        times[0] = Int64(ops.special_register(name))
        for _ in range(8):
            ops.nanosleep(nanoseconds)
        times[1] = Int64(ops.special_register(name))

    out = device.tensor(np.zeros(2, np.int64))
    device.launch(body, out, threads=1)
    start, end = out.tolist()
    return (end - start) % (1 << 32)


@pytest.mark.executes("special_register")
@pytest.mark.parametrize("name", ["clock", "clock64", "globaltimer", "globaltimer_lo"])
def test_clocks_advance(device, name):
    assert 50_000 < elapsed(device, name, 100_000) < 1 << 31


@pytest.mark.executes("nanosleep")
def test_nanosleep(device):
    assert 500_000 < elapsed(device, "globaltimer", 500_000) < 1 << 31


@pytest.mark.executes("match_sync")
def test_match_sync(device):
    def body(out):
        lane = cute.arch.thread_idx()[0]
        masks = [ops.match_sync(lane % 3), ops.match_sync(Int64(lane // 16) << 40)]
        masks += [ops.match_sync(lane // 31, mode="all"), ops.match_sync(lane // 32, mode="all")]
        ops.st_global(out + 4 * lane, masks)

    out = device.tensor(np.zeros((32, 4), np.int32))
    device.launch(body, out)
    thirds = [sum(1 << lane for lane in range(first, 32, 3)) for first in range(3)]
    expected = [[thirds[lane % 3], 0xFFFF << lane // 16 * 16, 0, 0xFFFFFFFF] for lane in range(32)]
    assert out.cpu().numpy().view(np.uint32).tolist() == expected


@pytest.mark.executes("activemask")
def test_activemask_holds_the_caller_and_no_absent_lane(device):
    out = device.tensor(np.zeros(5, np.int32))
    device.launch(
        lambda out: ops.st_global(out + cute.arch.thread_idx()[0], ops.activemask()), out, threads=5
    )
    assert [(mask >> lane & 1, mask >> 5) for lane, mask in enumerate(out.tolist())] == [(1, 0)] * 5


@pytest.mark.executes("bar_warp_sync")
def test_bar_warp_sync(device):
    def body(out):
        lane, words = cute.arch.thread_idx()[0], cute.arch.alloc_smem(Int32, 64)
        ops.st_shared(words + lane, lane)
        ops.bar_warp_sync()
        ops.st_shared(words + 32 + lane, ops.ld_shared(words + (31 - lane)))
        ops.bar_warp_sync(Int32(0xFFFF) << (lane & 16))
        ops.st_global(out + lane, ops.ld_shared(words + 32 + (lane ^ 1)))

    out = device.tensor(np.zeros(32, np.int32))
    device.launch(body, out)
    assert out.tolist() == [31 - (lane ^ 1) for lane in range(32)]


@pytest.mark.parametrize(
    ("op", "operands", "modifiers", "message"),
    [
        ("redux", (Float32,), {"op": "add"}, "only op='min' or 'max'"),
        ("redux", (Int32,), {"op": "max", "abs": True}, "need a Float32"),
        ("redux", (Int64,), {}, "must be Int32, Uint32 or Float32"),
        ("vote", (Int32,), {"mode": "any"}, "must be one Boolean"),
        ("shfl", (Int64, Int32), {}, "must be 32 bits wide"),
    ],
)
def test_bad_calls_are_explained(op, operands, modifiers, message):
    with pytest.raises(ArgumentError, match=message):
        cula_core.explain(op, *operands, arch="sm_100a", **modifiers)
