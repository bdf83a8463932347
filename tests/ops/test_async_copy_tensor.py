"""Copies through tensor maps that the driver encoded. Shapes and positions are outermost first, as in NumPy."""

import math

import numpy as np
import pytest
from cutlass import cute

from cula_core import ops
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
    tensor_map,
)

SHAPE, BOX = (3, 4, 5, 6, 16), (2, 2, 3, 4, 8)
MARGIN = 8


def window(corner, box):
    """The index of a box in a tensor that was padded by `MARGIN`."""
    return tuple(
        slice(MARGIN + start, MARGIN + start + extent) for start, extent in zip(corner, box, strict=True)
    )


@pytest.mark.executes("tma_load")
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_tma_load_fills_what_lies_outside(device, rank):
    shape, box, corner = SHAPE[-rank:], BOX[-rank:], (1, 2, -1, 3, 12)[-rank:]
    count, space = math.prod(box), "shared" if rank % 2 else "shared::cluster"

    def body(descriptor, out):
        words, mbar = shared_words(count), barrier(4 * count)
        ops.fence_tensormap("acquire", descriptor, scope="sys")
        ops.tma_load(words, descriptor, corner[::-1], mbar, space=space, cache_policy=policy_if(rank > 3))
        deliver(out, words, count, mbar)

    values = random_words(*shape)
    source, out = device.tensor(values), device.tensor(poisoned(*box))
    device.launch(body, tensor_map(device, source, box), out, threads=1)
    np.testing.assert_array_equal(out.cpu(), np.pad(values, MARGIN)[window(corner, box)])


@pytest.mark.executes("tma_load")
def test_tma_multicast(device):
    def body(descriptor, out):
        rank = cute.arch.block_idx()[0]
        words, mbar = shared_words(64), barrier(256)
        ops.fence_tensormap("acquire", descriptor, scope="sys")
        cluster_sync()
        ops.tma_load(words + 32 * rank, descriptor, (0, 4 * rank), mbar, multicast=0b11)
        deliver(out + 64 * rank, words, 64, mbar)
        cluster_sync()

    values = random_words(8, 8)
    source, out = device.tensor(values), device.tensor(poisoned(2, 8, 8))
    device.launch(body, tensor_map(device, source, (4, 8)), out, threads=1, blocks=2, cluster=2)
    np.testing.assert_array_equal(out.cpu(), [values, values])


@pytest.mark.executes("tma_store")
@pytest.mark.parametrize(
    ("rank", "op"),
    [(1, None), (2, None), (5, None), (1, "xor"), (2, "add"), (3, "min"), (4, "max"), (5, "and")],
)
def test_tma_store_drops_what_lies_outside(device, rank, op):
    shape, box, corner = SHAPE[-rank:], BOX[-rank:], (1, 2, 0, 3, 12)[-rank:]

    def body(descriptor, source):
        words = staged(source, math.prod(box))
        ops.fence_tensormap("acquire", descriptor, scope="sys")
        ops.tma_store(descriptor, corner[::-1], words, op=op, cache_policy=policy_if(rank > 3))
        finish_bulk()

    old, new = random_words(*shape, seed=1), random_words(*box, seed=2)
    out = device.tensor(old)
    device.launch(body, tensor_map(device, out, box), device.tensor(new), threads=1)

    expected, inside = np.pad(old, MARGIN), window(corner, box)
    expected[inside] = REDUCTIONS[op](expected[inside], new) if op else new
    np.testing.assert_array_equal(out.cpu(), expected[window((0,) * rank, shape)])


FIRST, SECOND = np.random.default_rng(0).standard_normal((2, 32, 64), np.float32)


def swizzled(tile):
    """In the 128-byte swizzle, row r holds its 16-byte chunks in the order c ^ r."""
    rows, chunks = np.ogrid[:8, :8]
    return tile.reshape(8, 8, 4)[rows, chunks ^ rows]


# For a map of 8 x 32 boxes of FIRST: the edits, and the box that then lies at row 2, column 8.
EDITS = {
    "address": ([("global_address", {})], SECOND[2:10, 8:40]),
    "extent_and_fill": (
        [("global_dim", {"ord": 1, "value": 7}), ("fill_mode", {"code": 1})],
        np.pad(FIRST[2:7, 8:40], ((0, 3), (0, 0)), constant_values=np.nan),
    ),
    "stride": ([("global_stride", {"ord": 0, "value": 512})], FIRST[4:20:2, 8:40]),
    "box": ([("box_dim", {"ord": 1, "value": 3})], FIRST[2:5, 8:40]),
    "element_stride": ([("element_stride", {"ord": 1, "value": 2})], FIRST[2:10:2, 8:40]),
    "rank": ([("rank", {"value": 0})], FIRST[0, 8:40]),
    "element_type": ([("elemtype", {"code": 1})], FIRST[2:10, 4:20]),
    "swizzle": ([("swizzle_mode", {"code": 3})], swizzled(FIRST[2:10, 8:40])),
}


@pytest.mark.executes("tensormap_replace")
@pytest.mark.parametrize(
    ("case", "in_shared"), [*((case, False) for case in EDITS), ("extent_and_fill", True)]
)
def test_tensormap_replace(device, case, in_shared):
    edits, expected = EDITS[case]

    def body(descriptor, second, out):
        words, mbar = shared_words(expected.size), barrier(expected.nbytes)
        edited = staged(descriptor, 32) if in_shared else descriptor
        for field, setting in edits:
            ops.tensormap_replace(edited, field=field, **(setting or {"value": second.toint()}))
        if in_shared:
            move(descriptor, edited, 32)
        ops.fence_tensormap("release")
        ops.fence_tensormap("acquire", descriptor, scope="sys")
        ops.tma_load(words, descriptor, (8, 2)[: expected.ndim], mbar)
        deliver(out, words, expected.size, mbar)

    first, out = device.tensor(FIRST), device.tensor(np.zeros(expected.size, np.int32))
    device.launch(body, tensor_map(device, first, (8, 32)), device.tensor(SECOND), out, threads=1)
    np.testing.assert_array_equal(out.cpu().numpy().view(np.float32), expected.ravel())


@pytest.mark.executes("tma_prefetch")
def test_a_prefetch_changes_nothing_even_outside_the_tensor(device):
    def body(descriptor, out):
        words, mbar = shared_words(32), barrier(128)
        ops.fence_tensormap("acquire", descriptor, scope="sys")
        ops.tma_prefetch(descriptor, (8, 1))
        ops.tma_prefetch(descriptor, (64, -9), cache_policy=policy_if(True))
        ops.tma_load(words, descriptor, (8, 1), mbar)
        deliver(out, words, 32, mbar)

    values = random_words(6, 16)
    source, out = device.tensor(values), device.tensor(poisoned(4, 8))
    device.launch(body, tensor_map(device, source, (4, 8)), out, threads=1)
    np.testing.assert_array_equal(out.cpu(), values[1:5, 8:])


@pytest.mark.executes("tma_load", "tma_store")
@pytest.mark.simulated("sm_100a", device="asm")
def test_gather4_and_scatter4(device):
    """Needs sm_100a: `--cula-simulate=sm_100a` runs it."""

    def body(source, target, out):
        words, mbar = shared_words(32), barrier(128)
        for descriptor in (source, target):
            ops.fence_tensormap("acquire", descriptor, scope="sys")
        ops.tma_load(words, source, (8, 5, 0, 9, 2), mbar, mode="gather4")
        deliver(out, words, 32, mbar)
        ops.tma_store(target, (0, 1, 3, 0, 4), words, mode="scatter4")
        finish_bulk()

    values, expected = random_words(6, 16), poisoned(6, 8)
    source, target, out = (device.tensor(each) for each in (values, expected, poisoned(4, 8)))
    device.launch(body, *(tensor_map(device, each, (1, 8)) for each in (source, target)), out, threads=1)
    expected[[1, 3, 0, 4]] = rows = np.pad(values, ((0, 4), (0, 0)))[[5, 0, 9, 2], 8:]
    np.testing.assert_array_equal(out.cpu(), rows)
    np.testing.assert_array_equal(target.cpu(), expected)
