import itertools

import numpy as np
import pytest
from cutlass import Float32, Int32, Uint8, cute

import cula_core
from cula_core import ops
from cula_core.errors import ArgumentError

LANES = np.arange(32)
# The width, exponent bits and fraction bits of each element type.
FORMATS = {
    "f32": (32, 8, 23),
    "tf32": (32, 8, 23),
    "f16": (16, 5, 10),
    "bf16": (16, 8, 7),
    "e4m3": (8, 4, 3),
    "e5m2": (8, 5, 2),
}
MMA_FORMS = [
    *((k, "tf32", "tf32", "f32") for k in (4, 8)),
    *((k, "bf16", "bf16", "f32") for k in (8, 16)),
    *((k, "f16", "f16", ctype) for k in (8, 16) for ctype in ("f32", "f16")),
    *(
        (k, atype, btype, ctype)
        for k in (16, 32)
        for atype in ("e4m3", "e5m2")
        for btype in ("e4m3", "e5m2")
        for ctype in ("f32", "f16")
    ),
]


def encode(values, element):
    """The bits of values that `element` holds exactly, as zeros or normal numbers."""
    width, exponent_bits, fraction_bits = FORMATS[element]
    significand, exponent = np.frexp(np.abs(values))
    biased = exponent.astype(np.int64) + (1 << exponent_bits - 1) - 2
    fraction = ((2 * significand - 1) * (1 << fraction_bits)).astype(np.int64)
    bits = (values < 0).astype(np.int64) << width - 1 | biased << fraction_bits | fraction
    return np.where(values == 0, 0, bits).astype(f"uint{width}")


def fragments(matrix, per_tile):
    """Each thread's words of a matrix that is cut into tiles of 8 rows, going down before going across.

    Four threads share a row of a tile, and each has `per_tile` adjacent elements of it.
    """
    rows, columns = LANES[:, None] // 4, LANES[:, None] % 4 * per_tile + np.arange(per_tile)
    tiles = [
        matrix[top + rows, left + columns]
        for left in range(0, matrix.shape[1], 4 * per_tile)
        for top in range(0, matrix.shape[0], 8)
    ]
    return np.ascontiguousarray(np.hstack(tiles)).view(np.int32)


def read(pointer, count, dtype=Int32):
    return ops.ld_global(pointer + count * cute.arch.thread_idx()[0], num=count, dtype=dtype)


def write(pointer, values):
    ops.st_global(pointer + len(values) * cute.arch.thread_idx()[0], values)


@pytest.mark.executes("mma_sync")
@pytest.mark.parametrize(("k", "atype", "btype", "ctype"), MMA_FORMS)
def test_mma_sync(device, k, atype, btype, ctype):
    # Small integers, so that every product and sum is exact in every type.
    generator = np.random.default_rng(k)
    a, b = (generator.integers(-7, 8, shape).astype(float) for shape in ((16, k), (k, 8)))
    c = generator.integers(-99, 100, (16, 8)).astype(float)
    per_word = 32 // FORMATS[atype][0]
    inputs = [
        fragments(encode(a, atype), per_word),
        fragments(encode(b.T, btype), per_word),
        fragments(encode(c, ctype), 2),
    ]

    def body(a, b, c, out):
        a, b = read(a, inputs[0].shape[1]), read(b, inputs[1].shape[1])
        c = read(c, 4, Float32) if ctype == "f32" else read(c, 2)
        write(out, ops.mma_sync(a, b, c, shape=f"m16n8k{k}", atype=atype, btype=btype, ctype=ctype))

    out = device.tensor(np.full_like(inputs[2], -1))
    device.launch(body, *map(device.tensor, inputs), out)

    np.testing.assert_array_equal(out.cpu(), fragments(encode(a @ b + c, ctype), 2))


@pytest.mark.executes("mma_sync")
def test_mma_sync_carries_nan_and_infinity(device):
    a, b = np.ones((16, 8), np.float16), np.ones((8, 8), np.float16)
    a[0, 0], a[1, 0], a[2, :2], a[3] = np.nan, np.inf, (np.inf, -np.inf), 65504
    b[0, :2] = 0, -1

    def body(a, b, out):
        write(out, ops.mma_sync(read(a, 2), read(b, 1), (0.0,) * 4, shape="m16n8k8", atype="f16"))

    out = device.tensor(np.zeros((32, 4), np.float32))
    device.launch(body, device.tensor(fragments(a, 2)), device.tensor(fragments(b.T, 2)), out)

    with np.errstate(invalid="ignore"):
        product = (a.astype(np.float32)[:, :, None] * b).sum(axis=1)
    np.testing.assert_array_equal(out.cpu(), fragments(product, 2).view(np.float32))


@pytest.mark.executes("movmatrix")
def test_movmatrix(device):
    def body(values, out):
        write(out, (ops.movmatrix(*read(values, 1)),))

    matrix = np.random.default_rng(0).integers(1 << 16, size=(8, 8), dtype=np.uint16)
    out = device.tensor(np.zeros((32, 1), np.int32))
    device.launch(body, device.tensor(fragments(matrix, 2)), out)

    np.testing.assert_array_equal(out.cpu(), fragments(matrix.T, 2))


def scattered_matrices(num, trans):
    """32 rows of memory, the row that each thread points at, and the fragments of the first `num` matrices."""
    generator = np.random.default_rng(num)
    memory = generator.integers(1 << 16, size=(32, 8), dtype=np.uint16)
    rows = generator.permutation(32).astype(np.int32)
    matrices = memory[rows].reshape(4, 8, 8)[:num]
    return memory.view(np.int32), rows, np.hstack([fragments(m.T if trans else m, 2) for m in matrices])


@pytest.mark.executes("ldmatrix")
@pytest.mark.parametrize("trans", [False, True])
@pytest.mark.parametrize("num", [1, 2, 4])
def test_ldmatrix(device, num, trans):
    def body(memory, rows, out):
        shared = cute.arch.alloc_smem(Int32, 128, 16)
        ops.st_shared(shared + 4 * cute.arch.thread_idx()[0], read(memory, 4))
        cute.arch.sync_threads()
        write(out, ops.ldmatrix(shared + 4 * read(rows, 1)[0], num=num, trans=trans))

    memory, rows, expected = scattered_matrices(num, trans)
    out = device.tensor(np.zeros_like(expected))
    device.launch(body, device.tensor(memory), device.tensor(rows), out)

    np.testing.assert_array_equal(out.cpu(), expected)


@pytest.mark.executes("ldmatrix")
@pytest.mark.parametrize(
    ("shape", "src_format"), [("m16n16", None), ("m16n16", "b6x16_p32"), ("m8n16", "b4x16_p64")]
)
@pytest.mark.simulated("sm_100a", device="asm")
def test_ldmatrix_of_bytes(device, shape, src_format):
    """Needs Blackwell: `--cula-simulate=sm_100a` runs it."""
    bits, square = int((src_format or "b8")[1]), shape == "m16n16"

    def body(memory, out):
        own = cute.arch.alloc_smem(Int32, 128, 16) + 4 * cute.arch.thread_idx()[0]
        ops.st_shared(own, read(memory, 4))
        cute.arch.sync_threads()
        write(
            out, ops.ldmatrix(own, num=2 if square else 4, trans=square, shape=shape, src_format=src_format)
        )

    memory = np.random.default_rng(0).integers(256, size=(32, 16), dtype=np.uint8)
    stream = np.unpackbits(memory, axis=1, bitorder="little")[:, : 16 * bits].reshape(32, 16, bits)
    elements = np.packbits(stream, axis=2, bitorder="little")[..., 0]
    matrices = elements.reshape(2, 16, 16).swapaxes(1, 2) if square else elements
    out = device.tensor(np.zeros((32, 4), np.int32))
    device.launch(body, device.tensor(memory.view(np.int32)), out)

    np.testing.assert_array_equal(out.cpu(), matrices.reshape(4, 32, 4).copy().view(np.int32)[..., 0].T)


@pytest.mark.executes("stmatrix")
@pytest.mark.simulated("sm_100a", device="asm")
def test_stmatrix_of_bytes_has_cutes_layout(device):
    """Needs Blackwell: `--cula-simulate=sm_100a` runs it."""
    places = []

    def body(values, out):
        own = cute.arch.alloc_smem(Int32, 128, 16) + 4 * cute.arch.thread_idx()[0]
        ops.stmatrix(own, read(values, 4), trans=True, shape="m16n8")
        cute.arch.sync_threads()
        write(out, ops.ld_shared(own, num=4))
        atom = cute.make_copy_atom(cute.nvgpu.warp.StMatrix16x8x8bOp(transpose=True, num_matrices=4), Uint8)
        for layout in (atom.layout_src_tv, atom.layout_dst_tv):
            places.append([layout((lane, byte)) for lane in range(32) for byte in range(16)])

    elements = np.random.default_rng(0).integers(256, size=512, dtype=np.uint8)
    values, out = device.tensor(elements.view(np.int32)), device.tensor(np.zeros(128, np.int32))
    device.launch(body, values, out)

    stored = out.cpu().numpy().view(np.uint8)
    np.testing.assert_array_equal(stored[np.argsort(places[1])], elements[np.argsort(places[0])])


@pytest.mark.executes("stmatrix")
@pytest.mark.parametrize("trans", [False, True])
@pytest.mark.parametrize("num", [1, 2, 4])
def test_stmatrix(device, num, trans):
    def body(values, rows, out):
        shared = cute.arch.alloc_smem(Int32, 128, 16)
        own_row = shared + 4 * cute.arch.thread_idx()[0]
        ops.st_shared(own_row, (-1,) * 4)
        cute.arch.sync_threads()
        ops.stmatrix(shared + 4 * read(rows, 1)[0], read(values, num), trans=trans)
        cute.arch.sync_threads()
        write(out, ops.ld_shared(own_row, num=4))

    expected, rows, values = scattered_matrices(num, trans)
    expected[rows[8 * num :]] = -1
    out = device.tensor(np.zeros_like(expected))
    device.launch(body, device.tensor(values), device.tensor(rows), out)

    np.testing.assert_array_equal(out.cpu(), expected)


MMA = ((Int32,) * 4, (Int32,) * 2, (Float32,) * 4)
SCALED = (*MMA, Int32, Int32)


@pytest.mark.executes("mma_sync")
def test_mma_sync_of_bytes(device):
    forms = list(itertools.product((16, 32), ("s8", "u8"), ("s8", "u8"), (False, True)))
    generator, numpy_type = np.random.default_rng(0), {"s8": np.int8, "u8": np.uint8}
    a, b = (generator.integers(256, size=(rows, 32), dtype=np.uint8) for rows in (16, 8))
    c = generator.integers(-99, 100, (16, 8), dtype=np.int32)
    a[0], a[1], b[0], b[1], c[0], c[1] = 0x7F, 0x80, 0x7F, 0x80, (1 << 31) - 1, -(1 << 31)

    def body(a, b, c, out):
        a, b, c = read(a, 4), read(b, 2), read(c, 4)
        for i, (k, atype, btype, satfinite) in enumerate(forms):
            types = {"atype": atype, "btype": btype, "ctype": "s32", "satfinite": satfinite}
            write(out + 128 * i, ops.mma_sync(a[: k // 8], b[: k // 16], c, shape=f"m16n8k{k}", **types))

    out = device.tensor(np.zeros((len(forms), 32, 4), np.int32))
    device.launch(body, *map(device.tensor, (fragments(a, 4), fragments(b, 4), fragments(c, 2))), out)

    for actual, (k, atype, btype, satfinite) in zip(out.cpu(), forms, strict=True):
        exact = a.view(numpy_type[atype])[:, :k].astype(np.int64) @ b.view(numpy_type[btype])[:, :k].T + c
        exact = exact.clip(-(1 << 31), (1 << 31) - 1) if satfinite else exact
        np.testing.assert_array_equal(actual, fragments(exact.astype(np.int32), 2))


@pytest.mark.executes("mma_sync_block_scale")
@pytest.mark.parametrize(("kind", "k", "blocks"), [("mxf8f6f4", 32, 1), ("mxf4", 64, 2), ("mxf4nvf4", 64, 4)])
@pytest.mark.simulated("sm_120a", device="asm")
def test_mma_sync_block_scale(device, kind, k, blocks):
    """Needs sm_120a: `--cula-simulate=sm_120a` runs it."""
    generator, first = np.random.default_rng(k), {1: 3, 2: 2, 4: 0}[blocks]
    codes = [generator.integers(16, size=(rows, k), dtype=np.uint8) for rows in (16, 8)]
    a, b = (np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[each & 7] * (1 - 2.0 * (each >> 3)) for each in codes)
    packed = (
        [each[:, ::2] | each[:, 1::2] << 4 for each in codes]
        if k == 64
        else [codes[0] << 2, encode(b, "e4m3")]
    )
    powers = generator.integers(-2, 3, (2, 32, 4))
    scales = (encode(2.0**powers, "e4m3") if blocks == 4 else (powers + 127).astype(np.uint8)).view(np.int32)
    modifiers = {"byte_id_a": first, "thread_id_a": 1, "thread_id_b": 2}
    modifiers |= {"shape": "m16n8k32", "atype": "e2m1", "btype": "e4m3"} if k == 32 else {}

    def body(a, b, scales, out):
        factors = read(scales, 1) + read(scales + 32, 1)
        write(
            out,
            ops.mma_sync_block_scale(read(a, 4), read(b, 2), (1.0,) * 4, *factors, kind=kind, **modifiers),
        )

    out = device.tensor(np.zeros((32, 4), np.float32))
    device.launch(body, *(device.tensor(fragments(each, 4)) for each in packed), device.tensor(scales), out)

    of_rows = np.vstack([powers[0, 2::4], powers[0, 3::4]])[:, first : first + blocks]
    of_columns = powers[1, 2::4, :blocks]
    a, b = (x * 2.0 ** each.repeat(k // blocks, axis=1) for x, each in ((a, of_rows), (b, of_columns)))
    np.testing.assert_array_equal(out.cpu(), fragments((a @ b.T + 1).astype(np.float32), 2).view(np.float32))


@pytest.mark.parametrize(
    ("op", "operands", "modifiers", "message"),
    [
        ("mma_sync", MMA, {"shape": "m16n8k16", "atype": "f16", "btype": "bf16"}, "does not multiply with"),
        ("mma_sync", MMA, {"shape": "m16n8k16", "atype": "tf32"}, "shapes m16n8k4 and m16n8k8"),
        ("mma_sync", MMA, {"shape": "m16n8k16", "atype": "bf16", "ctype": "f16"}, "only in f32"),
        ("mma_sync", MMA, {"shape": "m16n8k8", "atype": "bf16"}, "`a` must hold 2 registers"),
        ("mma_sync_block_scale", SCALED, {"kind": "mxf4", "stype": "ue4m3"}, "mxf4 has ue8m0"),
        ("mma_sync_block_scale", SCALED, {"kind": "mxf4nvf4", "byte_id_b": 2}, "fill their word"),
        ("ldmatrix", (Int32,), {"num": 1, "src_format": "b4x16_p64"}, "not m8n8"),
        ("ldmatrix", (Int32,), {"num": 1, "shape": "m8n16"}, "needs a `src_format`"),
        ("ldmatrix", (Int32,), {"num": 1, "shape": "m16n16"}, "needs trans=True"),
        ("ldmatrix", (Int32,), {"num": 4, "shape": "m16n16", "trans": True}, "num=1 or num=2"),
        ("stmatrix", (Int32, (Int32,) * 3), {}, "1, 2 or 4 registers, not 3"),
        ("stmatrix", (Int32, (Int32,)), {"shape": "m16n8"}, "needs trans=True"),
    ],
)
def test_a_bad_call_is_explained(op, operands, modifiers, message):
    with pytest.raises(ArgumentError, match=message):
        cula_core.explain(op, *operands, arch="sm_120a", **modifiers)
