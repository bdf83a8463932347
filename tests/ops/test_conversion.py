import math

import numpy as np
import pytest
from cutlass import BFloat16, Float16, Float32, Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_core.dsl.build import current_build
from cula_core.errors import ArgumentError
from tests.ops import scalar_support as exact

torch = pytest.importorskip("torch", exc_type=ImportError)

THREADS = 256
FORMATS = {
    "f16x2": torch.float16,
    "bf16x2": torch.bfloat16,
    "e4m3x2": torch.float8_e4m3fn,
    "e5m2x2": torch.float8_e5m2,
}


def index():
    return cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]


def decode(words, fmt):
    """The lowest two elements of each word, as floats."""
    return torch.as_tensor(words).cpu().reshape(-1, 1).view(FORMATS[fmt])[:, :2].float().numpy()


def rounded(x, digits, tiny, largest, rnd="rn", satfinite=False, relu=False):
    """`x` in a format with `digits` significant bits, whose normal numbers run from `tiny` to `largest`."""
    magnitude = np.abs(x.astype(np.float64))
    step = np.ldexp(1.0, np.frexp(np.maximum(magnitude, tiny))[1] - digits)
    to_integer = {"rn": np.rint, "rz": np.floor, "rna": lambda steps: np.floor(steps + 0.5)}[rnd]
    result = to_integer(magnitude / step) * step
    overflow = np.where(satfinite | ((rnd == "rz") & np.isfinite(x)), largest, np.inf)
    result = np.copysign(np.where(result > largest, overflow, result), x).astype(np.float32)
    return rectified(result) if relu else result


def rectified(x):
    return np.where(np.signbit(x) & ~np.isnan(x), 0, x)


def hard_cases(digits, tiny, largest):
    """Ties and their neighbours, among normal and subnormal numbers and at overflow; extremes; random values."""
    ulp = 2.0 ** (1 - digits)
    top = largest + 2.0 ** np.floor(np.log2(largest)) * ulp / 2
    ties = np.float32([1 + ulp / 2, 1 + 3 * ulp / 2, 2 - ulp / 2, tiny * ulp / 2, tiny * 3 * ulp / 2, top])
    near = [np.nextafter(ties, np.float32(end)) for end in (0, np.inf)]
    edges = np.concatenate([ties, *near, [0, tiny, largest, np.finfo(np.float32).max, np.inf, np.nan]])
    generator = np.random.default_rng(0)
    count = 2 * THREADS - 2 * len(edges)
    spread = generator.normal(size=count) * 2.0 ** generator.integers(-20, 20, count)
    return np.concatenate([edges, -edges, spread]).astype(np.float32)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.executes("pack")
@pytest.mark.parametrize(
    ("fmt", "modifiers"),
    [
        ("f16x2", {}),
        ("f16x2", {"rnd": "rz", "relu": True}),
        ("f16x2", {"satfinite": True}),
        ("bf16x2", {}),
        ("bf16x2", {"rnd": "rz"}),
        ("bf16x2", {"satfinite": True, "relu": True}),
        ("e4m3x2", {}),
        ("e4m3x2", {"relu": True}),
        ("e5m2x2", {}),
    ],
)
def test_pack(device, fmt, modifiers):
    def body(values, out, constant):
        pair = ops.ld_global(values + 2 * index(), num=2, dtype=Float32)
        ops.st_global(out + index(), ops.pack(*pair, fmt=fmt, **modifiers))
        ops.st_global(constant, ops.pack(-1e6, float("inf"), fmt=fmt, **modifiers))

    info = torch.finfo(FORMATS[fmt])
    digits = {"f16x2": 11, "bf16x2": 8, "e4m3x2": 4, "e5m2x2": 3}[fmt]
    values = hard_cases(digits, info.tiny, info.max)
    out, constant = device.tensor(np.full(THREADS, -1, np.int32)), device.tensor(np.int32([-1]))
    device.launch(body, device.tensor(values), out, constant, threads=THREADS)

    words = torch.cat([out, constant])
    values = np.append(values, np.float32([-1e6, np.inf]))
    expected = rounded(values, digits, info.tiny, info.max, **{"satfinite": info.bits == 8, **modifiers})
    assert_same(decode(words, fmt).ravel(), expected)
    if info.bits == 8:
        assert not (words >> 16).any()


@pytest.mark.executes("unpack")
@pytest.mark.parametrize(
    ("fmt", "to", "relu"),
    [
        *((fmt, "f32", False) for fmt in FORMATS),
        ("e4m3x2", "f16x2", False),
        ("e5m2x2", "f16x2", True),
        ("e4m3x2", "f32", True),
    ],
)
def test_unpack_every_value(device, fmt, to, relu):
    count = 2 if to == "f32" else 1

    def body(words, out):
        (word,) = ops.ld_global(words + index())
        ops.st_global(out + count * index(), ops.unpack(word, fmt=fmt, to=to, relu=relu))

    low = np.arange(1 << 16, dtype=np.uint32)
    words = (np.random.default_rng(0).permutation(low) << 16 | low).view(np.int32)
    out = device.tensor(np.full((len(words), count), -1, np.int32))
    device.launch(body, device.tensor(words), out, threads=THREADS, blocks=len(words) // THREADS)

    actual = out.cpu().numpy().view(np.float32) if to == "f32" else decode(out, to)
    assert_same(actual, rectified(decode(words, fmt)) if relu else decode(words, fmt))


@pytest.mark.executes("cvt_tf32")
@pytest.mark.parametrize("modifiers", [{}, {"satfinite": True}, {"rnd": "rn"}, {"rnd": "rz", "relu": True}])
def test_cvt_tf32(device, modifiers):
    def body(values, out):
        (value,) = ops.ld_global(values + index(), dtype=Float32)
        ops.st_global(out + index(), ops.cvt_tf32(value, **modifiers))

    tf32 = (11, 2.0**-126, (2 - 2.0**-10) * 2.0**127)
    values = hard_cases(*tf32)
    out = device.tensor(np.full(len(values), -1, np.int32))
    device.launch(body, device.tensor(values), out, threads=THREADS, blocks=2)

    significant = (out.cpu().numpy() & -(1 << 13)).view(np.float32)
    assert_same(significant, rounded(values, *tf32, **{"rnd": "rna", **modifiers}))


@pytest.mark.executes("bitcast")
def test_bitcast(device):
    def body(words, scalars, wide, halves, joined):
        pair = ops.ld_global(words + 2 * index(), num=2)
        ops.st_global(scalars + index(), ops.bitcast(ops.bitcast(pair[0], Float32) * 2, Int32))
        cute.make_tensor(wide, cute.make_layout(THREADS))[index()] = ops.bitcast(pair, Int64)[0]
        ops.st_global(halves + 4 * index(), [half.to(Float32) for half in ops.bitcast(pair, Float16)])
        ops.st_global(joined + 2 * index(), ops.bitcast(ops.bitcast(pair, BFloat16)[::-1], Int32))

    words = np.random.default_rng(0).normal(size=(THREADS, 4)).astype(np.float16).view(np.int32)
    expected = [
        words[:, 0].view(np.float32) * 2,
        words.view(np.int64),
        words.view(np.float16).astype(np.float32),
        words.view(np.int16)[:, ::-1].copy().view(np.int32),
    ]
    outs = [device.tensor(np.zeros_like(each)) for each in expected]
    device.launch(body, device.tensor(words), *outs, threads=THREADS)

    for out, each in zip(outs, expected, strict=True):
        np.testing.assert_array_equal(out.cpu(), each)


@pytest.mark.executes("cvt")
@pytest.mark.parametrize("towards", ["integers", "floats"])
def test_cvt(device, towards):
    def reference(source, x, dtype, rnd, ftz=False, sat=False, relu=False, satfinite=False):
        if ftz and source is Float16 and abs(x) < exact.tiny(source):
            return exact.UNSPECIFIED
        x = exact.flushed(x, Float32) if ftz and source is Float32 else x
        if rnd and rnd.endswith("i") and math.isfinite(x):
            x = math.copysign(exact.whole(x, rnd), x)
        if dtype not in exact.FLOATS:
            if math.isnan(x):
                return 0 if source.width < 64 and dtype.width < 64 else exact.UNSPECIFIED
            return int((exact.clamped if sat or source in exact.FLOATS else exact.wrapped)(x, dtype))
        y = exact.rounded(x, dtype, (rnd or "rn")[:2])
        if ftz and dtype is Float32:
            y = exact.UNSPECIFIED if abs(x) < abs(y) == exact.tiny(dtype) else exact.flushed(y, dtype)
        if y is exact.UNSPECIFIED or math.isnan(y):
            return 0.0 if sat else y
        most = 1.0 if sat else exact.largest(dtype) if satfinite else math.inf
        return min(max(y, 0.0 if sat or relu else -most), most)

    integers = (*exact.BYTES, *exact.INTEGERS)
    roundings = (None, "rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi")
    dtypes = integers if towards == "integers" else exact.FLOATS
    modifiers = exact.combinations(dtype=dtypes, rnd=roundings)
    for flag in ("ftz", "sat", "relu", "satfinite"):
        modifiers += exact.combinations(dtype=dtypes, rnd=(None, "rn", "rpi"), **{flag: [True]})
    exact.check_forms(
        device, "cvt", [(each,) for each in (*integers, *exact.FLOATS)], modifiers, reference, count=64
    )


@pytest.mark.executes("packed_cvt")
@pytest.mark.parametrize("fmt", ["e4m3x2", "e5m2x2"])
def test_packed_cvt_of_every_value(device, fmt):
    def body(words, out):
        (word,) = ops.ld_global(words + index())
        ways = ({"fmt": "f16x2", "to": fmt}, {"fmt": fmt, "to": "f16x2"})
        ops.st_global(
            out + 4 * index(),
            [ops.packed_cvt(word, **way, relu=relu) for way in ways for relu in (False, True)],
        )

    halves = torch.arange(1 << 16).to(torch.int16)
    pairs = torch.stack([halves, halves.flip(0)], 1)
    out = device.tensor(torch.zeros(len(pairs), 4, dtype=torch.int32))
    device.launch(
        body, device.tensor(pairs.view(torch.int32)), out, threads=THREADS, blocks=len(pairs) // THREADS
    )

    narrow = torch.float8_e4m3fn if fmt == "e4m3x2" else torch.float8_e5m2
    most, out = torch.finfo(narrow).max, out.cpu()
    narrowed, widened = pairs.view(torch.float16).clamp(-most, most).to(narrow), halves[:, None].view(narrow)
    assert not (out[:, :2] >> 16).any()
    for column, relu in enumerate((False, True)):
        results = (
            out[:, column, None].to(torch.int16).view(narrow),
            out[:, 2 + column, None].contiguous().view(torch.float16),
        )
        for actual, expected in zip(results, (narrowed.float(), widened.float()), strict=True):
            np.testing.assert_array_equal(
                actual.float(), torch.where(expected < 0, 0, expected) if relu else expected
            )


@pytest.mark.parametrize(("fmt", "to", "isa"), [("e4m3x2", "bf16x2", (9, 2)), ("bf16x2", "e2m1x2", (9, 1))])
def test_a_form_of_a_newer_ptx_is_refused_where_the_build_lacks_it(fmt, to, isa):
    decision = cula_core.explain("packed_cvt", Int32, fmt=fmt, to=to, arch="sm_100a")
    assert (decision.backend is None) == (current_build().isa < isa)
    assert decision.backend or f"needs PTX {isa[0]}.{isa[1]}" in decision.reason


@pytest.mark.parametrize(
    ("op", "operands", "modifiers", "message"),
    [
        ("pack", (Float32, Float32), {"fmt": "ue8m0x2", "rnd": "rn"}, "ue8m0x2 needs rnd='rz' or 'rp'"),
        ("pack", (Float32, Float32), {"fmt": "e4m3x2", "rnd": "rz"}, "e4m3x2 needs rnd='rn'"),
        ("pack", (Float32, Float32), {"fmt": "e2m1x2", "satfinite": False}, "always saturates"),
        ("pack", (Float32, Float32), {"fmt": "ue8m0x2", "rnd": "rp", "relu": True}, "no `relu`"),
        ("unpack", (Int32,), {"fmt": "e4m3x2", "to": "bf16x2"}, "only to='f32' or 'f16x2'"),
        ("unpack", (Int32,), {"fmt": "f16x2", "to": "f16x2"}, "only to='f32'"),
        ("unpack", (Int32,), {"fmt": "bf16x2", "relu": True}, "no `relu`"),
        ("cvt_tf32", (Float32,), {"rnd": "rna", "relu": True}, "`relu` needs rnd"),
        ("bitcast", (Int32, Float16), {}, "holds 2 Float16"),
    ],
)
def test_bad_calls_are_explained(op, operands, modifiers, message):
    with pytest.raises(ArgumentError, match=message):
        cula_core.explain(op, *operands, arch="sm_100a", **modifiers)


@pytest.mark.executes("pack")
@pytest.mark.parametrize(("fmt", "lost"), [("bf16x2", 16), ("f16x2", 13)])
@pytest.mark.simulated("sm_100a", device="asm")
def test_stochastic_rounding_adds_its_bits_to_those_that_are_lost(device, fmt, lost):
    """Needs sm_100a: `--cula-simulate=sm_100a` runs it."""

    def body(x, noise, out):
        lo, hi = ops.ld_global(x + 2 * index(), num=2, dtype=Float32)
        ops.st_global(out + index(), ops.pack(lo, hi, fmt=fmt, rbits=ops.ld_global(noise + index())[0]))

    generator = np.random.default_rng(0)
    x = (generator.uniform(0.1, 99, (THREADS, 2)) * generator.choice([-1, 1], (THREADS, 2))).astype(
        np.float32
    )
    noise = generator.integers(1 << lost, size=(THREADS, 2), dtype=np.uint16)
    out = device.tensor(np.zeros(THREADS, np.int32))
    device.launch(body, device.tensor(x), device.tensor(noise.view(np.int32)), out, threads=THREADS)

    np.testing.assert_array_equal(
        decode(out, fmt), (x.view(np.uint32) + noise >> lost << lost).view(np.float32)
    )
