"""The emulator's results. The MMA's fragments come from CuTe's layouts, which share nothing with the emulator."""

import itertools
from fractions import Fraction

import cutlass
import numpy as np
import pytest
from cutlass import Float32, Int32, cute

from cula_core import ops
from tests.ops.conftest import Device
from tests.support import inputs_of

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_100a")]

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
UE4M3 = np.array([(8 * (code > 7) + code % 8) * 2.0 ** (max(code >> 3, 1) - 10) for code in range(127)])
RANDOM = np.random.default_rng(0)


def run(op, body, *arrays, results):
    """`results` words for each row of the `arrays`, from `body(*rows)` in one thread a row."""

    def each_thread(out, *inputs):
        thread = cute.arch.block_idx()[0] * 32 + cute.arch.thread_idx()[0]
        rows = [
            [ops.ld_global(pointer + (thread * array.shape[1] + i))[0] for i in range(array.shape[1])]
            for pointer, array in zip(inputs, arrays, strict=True)
        ]
        for i, value in enumerate(body(*rows)):
            ops.st_global(out + (thread * results + i), value)

    device = Device("emulate", [op])
    out = device.tensor(np.zeros((len(arrays[0]), results), np.int32))
    inputs = (device.tensor(np.ascontiguousarray(each).view(np.int32)) for each in arrays)
    device.launch(each_thread, out, *inputs, blocks=len(out) // 32)
    return out.cpu().numpy()


def floats(words):
    return ops.bitcast(tuple(words), Float32)


@pytest.fixture
def layouts():
    """For A, B, C and the two scales: the column-major index of each thread's each value."""
    helpers = pytest.importorskip("cutlass.utils.blackwell_helpers")
    if not hasattr(helpers, "get_layoutSFA_TV"):
        pytest.skip("CuTe has the layouts of the scales from 4.6")
    found = []

    def body(_):
        op = cute.nvgpu.warp.MmaMXF4NVF4Op(cutlass.Float4E2M1FN, Float32, cutlass.Float8E4M3FN)
        mma = cute.make_tiled_mma(op, permutation_mnk=(16, 8, 64))
        scales = helpers.get_layoutSFA_TV(mma), helpers.get_layoutSFB_TV(mma)
        for layout in (mma.tv_layout_A, mma.tv_layout_B, mma.tv_layout_C, *scales):
            found.append([[layout((t, v)) for v in range(cute.size(layout, [1]))] for t in range(32)])

    inputs_of("", body, arch="sm_120a")
    return [np.array(each) for each in found]


def words(values, bits):
    """The first value in the lowest bits."""
    grouped = values.reshape(32, -1, 32 // bits).astype(np.uint32)
    return (grouped << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)


@pytest.mark.parametrize(
    "form",
    [
        {"kind": "mxf4nvf4"},
        {"kind": "mxf4nvf4", "thread_id_a": 1, "thread_id_b": 2},
        {"kind": "mxf4nvf4", "stype": "ue8m0", "byte_id_b": 2},
        {"kind": "mxf4", "byte_id_a": 2, "thread_id_a": 1, "thread_id_b": 3},
    ],
    ids=str,
)
def test_the_block_scaled_mma(form, layouts, emulator):
    """The threads and bytes that the PTX ISA does not select hold NaN."""
    nvfp4 = form["kind"] == "mxf4nvf4" and "stype" not in form
    blocks, member = 4 if nvfp4 else 2, np.arange(32) % 4
    fragments, scales, matrices = [], [], []
    for side, rows, layout, of_scales in zip("ab", (16, 8), layouts[:2], layouts[3:], strict=True):
        codes = RANDOM.integers(16, size=(rows, 64))
        # The two sides' ue8m0 factors lie at opposite ends of the range.
        factors = RANDOM.integers(
            *(0, 127) if nvfp4 else (0, 4) if side == "a" else (251, 255), (rows, blocks)
        )
        matrices.append(
            E2M1[codes] * np.repeat(UE4M3[factors] if nvfp4 else 2.0 ** (factors - 127), 64 // blocks, 1)
        )
        fragments.append(words(codes.T.ravel()[layout], 4))
        held, first = np.full((32, 4), 255), form.get(f"byte_id_{side}", 0)
        held[:, first : first + blocks] = np.repeat(factors, 64 // blocks, 1).T.ravel()[
            of_scales[:, :: 64 // blocks]
        ]
        held[member // (rows // 8) != form.get(f"thread_id_{side}", 0)] = 255
        scales.append(words(held, 8))
    c = RANDOM.standard_normal((16, 8), np.float32)

    def body(a, b, c, scale_a, scale_b):
        return ops.mma_sync_block_scale(a, b, floats(c), *scale_a, *scale_b, **form)

    d = run("mma_sync_block_scale", body, *fragments, c.T.ravel()[layouts[2]], *scales, results=4).view(
        np.float32
    )
    a, b = matrices
    exact, size = ((x.T.ravel()[layouts[2]]) for x in (c + a @ b.T, abs(c) + abs(a) @ abs(b).T))
    assert (abs(d - exact) <= 2**-20 * size).all()


def pairs(values):
    values = np.resize(np.array(values, np.float32), -(-len(values) // 32) * 32)
    return np.stack([values, values[::-1]], 1)


def neighbours(points):
    points = np.array(points, np.float32)
    return [*points, *np.nextafter(points, np.float32(0)), *np.nextafter(points, np.float32(np.inf))]


@pytest.mark.parametrize("relu", [False, True])
def test_rounding_to_e2m1(relu, emulator):
    def code(x):
        nearest = min(range(8), key=lambda i: (abs(E2M1[i] - min(abs(x), 6)), i % 2))
        return 7 if np.isnan(x) else nearest if not np.signbit(x) else 0 if relu else 8 | nearest

    x = pairs([*neighbours(np.arange(-28, 29) / 4), np.inf, -np.inf, np.nan, -np.nan, -0.0])
    got = run("pack", lambda x: [ops.pack(*floats(x), fmt="e2m1x2", relu=relu)], x, results=1)
    assert got[:, 0].tolist() == [code(lo) | code(hi) << 4 for lo, hi in x]


@pytest.mark.parametrize(("rnd", "satfinite"), list(itertools.product(["rz", "rp"], [False, True])))
def test_rounding_to_ue8m0(rnd, satfinite, emulator):
    def code(x):
        if np.isnan(x):
            return 255
        if rnd == "rz" and np.isfinite(x):
            return max((i for i in range(255) if 2.0 ** (i - 127) <= x), default=0)
        return min((i for i in range(255) if 2.0 ** (i - 127) >= x), default=254 if satfinite else 255)

    x = pairs([*neighbours(2.0 ** np.array([-140, -127, -126, -1, 0, 9, 127])), 0, 3, np.inf, np.nan])
    got = run(
        "pack", lambda x: [ops.pack(*floats(x), fmt="ue8m0x2", rnd=rnd, satfinite=satfinite)], x, results=1
    )
    assert got[:, 0].tolist() == [code(float(lo)) | code(float(hi)) << 8 for lo, hi in x]


def test_widening_every_code(emulator):
    def body(word):
        return [
            *ops.unpack(*word, fmt="e2m1x2"),
            *ops.unpack(*word, fmt="ue8m0x2"),
            ops.unpack(*word, fmt="e2m1x2", to="f16x2", relu=True),
            ops.unpack(*word, fmt="ue8m0x2", to="bf16x2"),
        ]

    low = np.arange(256, dtype=np.int32)
    got = run("unpack", body, (low | (255 - low) << 8 | -1 << 16)[:, None], results=6)
    e2m1, codes = E2M1[np.stack([low % 16, low // 16], 1)], np.stack([low, 255 - low], 1)
    powers = np.where(codes == 255, np.nan, 2.0 ** (codes - 127))
    np.testing.assert_array_equal(got[:, :2], e2m1.astype(np.float32).view(np.int32))
    np.testing.assert_array_equal(got[:, 2:4].view(np.float32), powers)
    np.testing.assert_array_equal(got[:, 4:5].view(np.float16), e2m1.clip(0))
    np.testing.assert_array_equal(
        (got[:, 5:].view(np.uint16).astype(np.uint32) << 16).view(np.float32), powers
    )


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        ("packed_add", lambda a, b: a + b),
        ("packed_sub", lambda a, b: a - b),
        ("packed_mul", lambda a, b: a * b),
        ("packed_fma", lambda a, b, c: a * b + c),
    ],
)
def test_f32x2_rounds_each_half_down_and_up(op, exact, emulator):
    operands = RANDOM.standard_normal((exact.__code__.co_argcount, 32, 2), np.float32)

    def body(*rows):
        return [x for rnd in ("rm", "rp") for x in getattr(ops, op)(*map(floats, rows), fmt="f32x2", rnd=rnd)]

    down, up = np.split(run(op, body, *operands, results=4).view(np.float32), 2, axis=1)
    true = exact(*np.vectorize(lambda x: Fraction(float(x)))(operands))
    assert ((down.astype(object) <= true) & (true <= up.astype(object))).all()
    assert (up <= np.nextafter(down, np.float32(np.inf))).all()


@pytest.mark.parametrize("hints", [{}, {"sem": "relaxed", "l2_eviction": "L2::evict_last"}])
def test_256_bit_accesses(hints, emulator):
    def body(source, out):
        ops.st_global(out + 8, ops.ld_global(source, num=8, dtype=Int32, **hints)[::-1], **hints)

    device = Device("emulate", ["ld_global", "st_global"])
    out = device.tensor(np.zeros(24, np.int32))
    device.launch(body, device.tensor(np.arange(1, 9, dtype=np.int32)), out, threads=1)
    assert out.tolist() == [0] * 8 + [8, 7, 6, 5, 4, 3, 2, 1] + [0] * 8
