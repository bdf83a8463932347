"""The values of the tcgen05 ops. They need sm_100a, which `--cula-simulate=sm_100a` gives."""

import numpy as np
import pytest
from cutlass import Float32, Int16, Int32, cute
from cutlass.cute.nvgpu import tcgen05

import cula_core
from cula_core import ops
from cula_kernels.device.flow import await_phase, when

pytestmark = pytest.mark.simulated("sm_100a", device="asm")

COLUMNS, N = 64, 32
A_COLUMN, A_SCALES, B_SCALES = 32, 40, 44
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GENERATOR = np.random.default_rng(0)


def synchronise(blocks):
    ops.tcgen05_fence("before_thread_sync")
    ops.barrier_cluster_arrive() if blocks == 2 else ops.barrier_sync(0)
    when(blocks == 2, ops.barrier_cluster_wait)
    ops.tcgen05_fence("after_thread_sync")


def run(device, before, image=None, *, issue=None, each=None, blocks=1):
    """Tensor memory, as `[blocks * 128, COLUMNS]` words, once it has held `before` and some work is over.

    One thread calls `issue(taddr, shared)`, where its block's part of `image` lies. Or all call `each(own lanes)`.
    """
    if not cula_core.supports("tcgen05_alloc", arch=device.arch):
        pytest.skip(f"{device.arch} has no tensor memory")
    image = np.zeros(2048, np.uint8) if image is None else image
    size = image.size // blocks

    def body(cells, words):
        thread, rank = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        shared = Int32(cute.arch.alloc_smem(Int32, size // 4 + 4, alignment=1024).toint())
        done, slot, own = shared + size, shared + size + 8, cells + COLUMNS * (128 * rank + thread)
        for first in range(0, size, 512):
            ops.st_shared(
                shared + first + 4 * thread, ops.ld_global(words + (rank * size + first) // 4 + thread)
            )
        ops.fence_proxy("async")
        when(thread < 32, lambda: ops.tcgen05_alloc(slot, COLUMNS, cta_group=blocks))
        when(thread < 32, lambda: ops.tcgen05_relinquish(cta_group=blocks))
        when(thread == 0, lambda: ops.mbarrier_init(done, 1))
        synchronise(blocks)
        (taddr,) = ops.ld_shared(slot)
        lanes = taddr + (thread // 32 << 21)
        ops.tcgen05_st(lanes, [x for at in range(0, COLUMNS, 4) for x in ops.ld_global(own + at, num=4)])
        ops.tcgen05_wait("st")
        synchronise(blocks)
        if issue:
            both = {"cta_group": 2, "multicast": Int16(3)} if blocks == 2 else {}
            elected = (rank == 0) & (thread < 32)
            work = lambda: [issue(taddr, shared), ops.tcgen05_commit(done, **both)]  # noqa: E731
            when(elected, lambda: when(ops.elect_sync(), work))
            await_phase(done, 0)
        if each:
            each(lanes)
            ops.tcgen05_wait("st")
        synchronise(blocks)
        values = ops.tcgen05_ld(lanes, num=COLUMNS)
        ops.tcgen05_wait("ld")
        for at in range(0, COLUMNS, 4):
            ops.st_global(own + at, values[at : at + 4])
        synchronise(blocks)
        when(thread < 32, lambda: ops.tcgen05_dealloc(taddr, COLUMNS, cta_group=blocks))

    cells, words = device.tensor(before.view(np.int32)), device.tensor(image.view(np.int32))
    device.launch(body, cells, words, threads=128, blocks=blocks, cluster=blocks if blocks == 2 else None)
    return cells.cpu().numpy()


def numbered():
    return np.arange(128 * COLUMNS, dtype=np.int32).reshape(128, COLUMNS)


def laid_out(*matrices):
    """Matrices of 32 bytes a row, 4 KiB apart, as core matrices of 8 rows by 16 bytes."""
    cores = (each.view(np.uint8).reshape(-1, 8, 2, 16).swapaxes(1, 2).ravel() for each in matrices)
    return np.concatenate([np.pad(each, (0, 4096 - each.size)) for each in cores])


def descriptor(shared, index=0):
    return ops.tcgen05_matrix_descriptor(
        shared + 4096 * index, leading_byte_offset=128, stride_byte_offset=256
    )


def integers(rows, dtype):
    return GENERATOR.integers(-8, 9, (rows, 32 // np.dtype(dtype).itemsize)).astype(dtype)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.executes(f"tcgen05_{name}"))
        for name in ("alloc", "dealloc", "relinquish", "fence", "wait")
    ],
)
def test_what_is_stored_between_allocation_and_release_is_loaded(device, name):
    assert (run(device, numbered()) == numbered()).all()


def places(shape, count):
    """The lane and the column of each thread's registers, as CuTe's atom has them."""
    operation = getattr(tcgen05, f"Ld{shape}Op")(tcgen05.Repetition(2))
    layout = cute.make_copy_atom(operation, Float32).layout_dst_tv
    width = 32 * count // int(shape[:2])
    return [[divmod(layout((lane, index)), width) for index in range(count)] for lane in range(32)]


@pytest.mark.parametrize(("shape", "count"), [("32x32b", 2), ("16x64b", 2), ("16x128b", 4), ("16x256b", 8)])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.executes(f"tcgen05_{x}")) for x in ("ld", "st")]
)
def test_each_shape_has_cutes_layout(device, name, shape, count):
    """One side has the shape. The other has a lane for each thread, from column 32 on."""
    found, plain, shaped = [], {"shape": "32x32b"}, {"shape": shape}

    def each(lanes):
        found[:] = places(shape, count)
        source, target = (lanes, lanes + 32) if name == "ld" else (lanes + 32, lanes)
        values = ops.tcgen05_ld(source, **shaped | {"num": 2} if name == "ld" else plain | {"num": count})
        ops.tcgen05_wait("ld")
        ops.tcgen05_st(target, values, **plain if name == "ld" else shaped)

    after = run(device, numbered(), each=each).reshape(4, 32, COLUMNS)
    lane, column = np.array(found).transpose(2, 0, 1)
    assert (after[:, lane, column] == after[:, :, 32 : 32 + count]).all()
    assert len(np.unique(after[:, lane, column])) == 128 * count


@pytest.mark.executes("tcgen05_cp")
@pytest.mark.parametrize(
    ("shape", "multicast", "quarters"),
    [
        ("128x256b", None, (0, 1, 2, 3)),
        ("64x128b", "warpx2::02_13", (0, 1, 0, 1)),
        ("32x128b", "warpx4", (0, 0, 0, 0)),
    ],
)
def test_a_copy(device, shape, multicast, quarters):
    matrix, expected, width = (
        GENERATOR.integers(1 << 30, size=(128, 8), dtype=np.int32),
        numbered(),
        int(shape[-4:-1]) // 32,
    )
    expected[:, 8 : 8 + width] = matrix.reshape(4, 32, 8)[list(quarters)].reshape(128, 8)[:, :width]

    def issue(taddr, shared):
        ops.tcgen05_cp(taddr + 8, descriptor(shared), shape=shape, multicast=multicast)

    assert (run(device, numbered(), laid_out(matrix), issue=issue) == expected).all()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.executes(f"tcgen05_{x}")) for x in ("mma", "commit")]
)
@pytest.mark.parametrize(
    ("kind", "dtype", "a_from", "blocks"),
    [
        ("f16", np.float16, "smem", 1),
        ("tf32", np.float32, "tmem", 1),
        ("i8", np.int8, "smem", 1),
        ("f16", np.float16, "smem", 2),
    ],
)
def test_a_product_is_added_to_the_enabled_lanes(device, name, kind, dtype, a_from, blocks):
    """Each block of a pair holds its own rows of A and D, and half of B."""
    a, b, total = integers(128 * blocks, dtype), integers(N, dtype), np.int32 if kind == "i8" else np.float32
    before = GENERATOR.integers(-99, 99, (128 * blocks, COLUMNS)).astype(total)
    before.view(np.int32)[:, A_COLUMN : A_COLUMN + 8] = a.view(np.int32)
    expected = before.copy()
    expected[:, :N] += (a.astype(np.float64) @ b.astype(np.float64).T).astype(total)
    expected[33::128] = before[33::128]

    def issue(taddr, shared):
        shape = ops.tcgen05_instruction_descriptor(
            m=128 * blocks, n=N, atype=kind.replace("i", "s"), cta_group=blocks
        )
        left, mask = (
            taddr + A_COLUMN if a_from == "tmem" else descriptor(shared),
            [Int32(x) for x in (0, 2, 0, 0) * blocks],
        )
        options = {"kind": kind, "a_from": a_from, "cta_group": blocks, "disable_output_lane": mask}
        ops.tcgen05_mma(taddr, left, descriptor(shared, 1), shape, True, **options)

    image = np.concatenate(list(map(laid_out, np.split(a, blocks), np.split(b, blocks))))
    assert (run(device, before, image, issue=issue, blocks=blocks) == expected.view(np.int32)).all()


@pytest.mark.executes("tcgen05_mma_ws")
@pytest.mark.parametrize("m", [128, 64, 32])
def test_a_weight_stationary_product(device, m):
    """Fewer rows than 128 repeat down the lanes, each time for the next part of N."""
    a, b = integers(m, np.float16), integers(64, np.float16)

    def issue(taddr, shared):
        shape = ops.tcgen05_instruction_descriptor(m=m, n=64, atype="f16", ws=True)
        for accumulates, use in enumerate(("b1::fill", "b1::lastuse")):
            matrices = descriptor(shared), descriptor(shared, 1)
            ops.tcgen05_mma_ws(taddr, *matrices, shape, bool(accumulates), kind="f16", collector=use)

    after = run(device, numbered(), laid_out(a, b), issue=issue).view(np.float32)
    product = 2 * a.astype(np.float64) @ b.astype(np.float64).T
    assert (after[:, : m // 2] == np.concatenate(np.split(product, 128 // m, axis=1))).all()


@pytest.mark.executes("tcgen05_mma_block_scale")
@pytest.mark.parametrize(("kind", "block", "first"), [("mxf4nvf4", 16, 0), ("mxf4", 32, 2)])
def test_a_block_scaled_product(device, kind, block, first):
    """Each quarter of the lanes has all the factors: those of row r in lane r % 32 of column r // 32."""
    codes = [GENERATOR.integers(16, size=(rows, 64), dtype=np.uint8) for rows in (128, N)]
    powers, before = [GENERATOR.integers(-2, 3, (rows, 4)) for rows in (128, N)], numbered()
    for column, each in zip((A_SCALES, B_SCALES), powers, strict=True):
        words = (
            (each + 7 << 3 if block == 16 else each + 127).astype(np.uint8).view(np.int32).reshape(-1, 32).T
        )
        before[:, column : column + words.shape[1]] = np.tile(words, (4, 1))
    a, b = (E2M1[x] * 2.0 ** p[:, first:].repeat(block, 1) for x, p in zip(codes, powers, strict=True))

    def issue(taddr, shared):
        shape = ops.tcgen05_block_scale_descriptor(kind=kind, m=128, n=N, scale_id_a=first, scale_id_b=first)
        operands = descriptor(shared), descriptor(shared, 1), shape, taddr + A_SCALES, taddr + B_SCALES
        ops.tcgen05_mma_block_scale(taddr, *operands, False, kind=kind, block=block)

    image = laid_out(*(each[:, ::2] | each[:, 1::2] << 4 for each in codes))
    assert (run(device, before, image, issue=issue).view(np.float32)[:, :N] == a @ b.T).all()
