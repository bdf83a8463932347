import itertools

import numpy as np
import pytest
from cutlass import Float32, Int32, cute

import cula_core
from cula_core import ops
from cula_core.errors import ArgumentError

torch = pytest.importorskip("torch", exc_type=ImportError)

THREADS = 64
HALVES = {"f16x2": torch.float16, "bf16x2": torch.bfloat16}


def elementwise(device, function, *columns, dtype=Int32):
    """`function` of one 32-bit word from each column, as the bits of a tensor like the first."""

    def body(out, *pointers):
        i = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        ops.st_global(
            out + i, function(*(ops.ld_global(pointer + i, dtype=dtype)[0] for pointer in pointers))
        )

    words = [device.tensor(column.contiguous().view(torch.int32)) for column in columns]
    out = torch.full_like(words[0], 0x12345678)
    device.launch(body, out, *words, threads=THREADS, blocks=len(out) // THREADS)
    return out.cpu().view(columns[0].dtype)


def operands(dtype, count):
    """Every combination of the format's special values, then random ones."""
    info = torch.finfo(dtype)
    edges = [0.0, 1.0, 1 + info.eps, info.eps / 2, info.tiny, info.tiny / 4, info.max, np.inf]
    values = [*edges, *(-edge for edge in edges), np.nan]
    special = torch.tensor(list(itertools.product(values, repeat=count)))
    random = torch.randn(512 - len(special) % 128, count, generator=torch.Generator().manual_seed(0))
    return torch.cat([special, random]).to(dtype).unbind(1)


def flushed(x, dtype, ftz):
    return torch.where(x.abs() < torch.finfo(dtype).tiny, x * 0, x) if ftz else x


def rounded(x, dtype):
    """A double rounded once to `dtype`. A plain cast would round to float32 on the way."""
    info = torch.finfo(dtype)
    step = torch.ldexp(torch.full_like(x, info.eps / 2), x.abs().clamp(min=info.tiny).frexp().exponent)
    return ((x / step).round() * step).to(dtype)


def assert_same(actual, expected):
    actual, expected = actual.double().numpy(), expected.double().numpy()
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def each(**references):
    """One case for each op, which alone is forced to the backend."""
    return [
        pytest.param(op, reference, id=op, marks=pytest.mark.executes(op))
        for op, reference in references.items()
    ]


@pytest.mark.parametrize(
    ("op", "reference"), each(packed_add=torch.add, packed_sub=torch.sub, packed_mul=torch.mul)
)
@pytest.mark.parametrize(("fmt", "ftz"), [("f16x2", False), ("f16x2", True), ("bf16x2", False)])
def test_packed_arithmetic(device, op, reference, fmt, ftz):
    dtype = HALVES[fmt]
    columns = operands(dtype, 2)
    actual = elementwise(device, lambda a, b: getattr(ops, op)(a, b, fmt=fmt, ftz=ftz), *columns)

    exact = reference(*(flushed(column.double(), dtype, ftz) for column in columns))
    assert_same(actual, flushed(rounded(exact, dtype), dtype, ftz))


@pytest.mark.executes("packed_fma")
@pytest.mark.parametrize("fmt", HALVES)
@pytest.mark.parametrize("relu", [False, True])
def test_packed_fma(device, fmt, relu):
    columns = operands(HALVES[fmt], 3)
    actual = elementwise(device, lambda a, b, c: ops.packed_fma(a, b, c, fmt=fmt, relu=relu), *columns)

    a, b, c = (column.double() for column in columns)
    expected = rounded(a * b + c, HALVES[fmt])
    assert_same(actual, torch.where(expected <= 0, 0, expected) if relu else expected)


@pytest.mark.executes("packed_fma")
def test_packed_fma_rounds_once(device):
    """The product lies halfway between two bf16, so an addend that a double would lose decides."""
    a = torch.full((1024,), 1 + 2**-4, dtype=torch.bfloat16)
    c = torch.tensor([2.0**-100, -(2.0**-100)] * 512, dtype=torch.bfloat16)
    actual = elementwise(device, lambda a, b, c: ops.packed_fma(a, b, c, fmt="bf16x2"), a, a, c)

    assert actual.tolist() == [1.125 + 2**-7, 1.125] * 512


@pytest.mark.parametrize(("op", "choose"), each(fmin=min, fmax=max, packed_min=min, packed_max=max))
@pytest.mark.parametrize("modifier", [None, "ftz", "nan", "xorsign_abs"])
def test_extrema(device, op, choose, modifier):
    def reference(a, b):
        numbers = [abs(x) if modifier == "xorsign_abs" else x for x in (a, b) if not np.isnan(x)]
        if len(numbers) < (2 if modifier == "nan" else 1):
            return np.nan
        result = choose(numbers, key=lambda x: (x, not np.signbit(x)))
        return -result if modifier == "xorsign_abs" and np.signbit(a) != np.signbit(b) else result

    modifiers, dtype, register = {modifier: True} if modifier else {}, torch.float32, Float32
    if op.startswith("packed"):
        modifiers["fmt"] = "bf16x2" if modifier == "nan" else "f16x2"
        dtype, register = HALVES[modifiers["fmt"]], Int32
    columns = operands(dtype, 2)
    actual = elementwise(device, lambda a, b: getattr(ops, op)(a, b, **modifiers), *columns, dtype=register)

    a, b = (flushed(column, dtype, modifier == "ftz").tolist() for column in columns)
    assert_same(actual, torch.tensor(list(map(reference, a, b))))


@pytest.mark.parametrize(
    ("op", "reference"), each(ex2=torch.exp2, lg2=torch.log2, rcp=torch.reciprocal, rsqrt=torch.rsqrt)
)
@pytest.mark.parametrize("ftz", [False, True])
def test_approximations(device, op, reference, ftz):
    (x,) = operands(torch.float32, 1)
    x[-4:] = torch.tensor([-130, 127.5, 129, 2.0**127])
    actual = elementwise(device, lambda x: getattr(ops, op)(x, ftz=ftz), x, dtype=Float32)

    expected = flushed(reference(flushed(x.double(), torch.float32, ftz)), torch.float32, ftz).float()
    # The error of lg2 is absolute near 1.
    np.testing.assert_allclose(actual, expected, rtol=2**-20, atol=2**-21 if op == "lg2" else 0)


@pytest.mark.parametrize(
    ("op", "case"), each(ex2=(-140.0, 0), lg2=(1e-40, -np.inf), rcp=(1e-38, np.inf), rsqrt=(1e-40, np.inf))
)
def test_ftz_flushes_constants(device, op, case):
    constant, expected = case
    actual = elementwise(device, lambda _: getattr(ops, op)(constant, ftz=True), torch.zeros(THREADS))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.executes("tanh")
def test_tanh(device):
    (x,) = operands(torch.float32, 1)
    np.testing.assert_allclose(
        elementwise(device, ops.tanh, x, dtype=Float32), x.double().tanh(), rtol=2**-11
    )


def random_words(count):
    return torch.as_tensor(
        np.random.default_rng(0).integers(-(1 << 31), 1 << 31, (count, 256), dtype=np.int32)
    )


def permuted(a, b, picks):
    source = np.stack([a, b], axis=1).view(np.int8)
    picked = np.take_along_axis(source, picks & 7, axis=1)
    return np.where(picks & 8, picked >> 7, picked).view(np.int32).ravel()


# For each mode of prmt, the byte that a selector puts in a place.
PICKS = {
    None: lambda selector, place: selector >> 4 * place & 15,
    "f4e": lambda selector, place: selector + place,
    "b4e": lambda selector, place: (selector - place) % 8,
    "rc8": lambda selector, place: selector + 0 * place,
    "ecl": np.maximum,
    "ecr": np.minimum,
    "rc16": lambda selector, place: selector % 2 * 2 + place % 2,
}


@pytest.mark.executes("prmt")
@pytest.mark.parametrize("mode", PICKS)
def test_prmt(device, mode):
    a, b, selector = random_words(3)
    selector &= 3 if mode else 0xFFFF
    actual = elementwise(device, lambda *words: ops.prmt(*words, mode=mode), a, b, selector)
    np.testing.assert_array_equal(
        actual, permuted(a, b, PICKS[mode](selector.numpy()[:, None], np.arange(4)))
    )


@pytest.mark.executes("prmt")
def test_prmt_with_a_constant_selector(device):
    a, b = random_words(2)
    actual = elementwise(device, lambda a, b: ops.prmt(a, b, 0xD591), a, b)
    np.testing.assert_array_equal(actual, permuted(a, b, np.tile([1, 9, 5, 13], (len(a), 1))))


@pytest.mark.executes("lop3")
@pytest.mark.parametrize("function", [lambda a, b, c: a & b | c, lambda a, b, c: ~a & (b ^ c) | a & ~b])
def test_lop3(device, function):
    words, lut = random_words(3), function(0xF0, 0xCC, 0xAA) & 0xFF
    actual = elementwise(device, lambda a, b, c: ops.lop3(a, b, c, lut=lut), *words)
    np.testing.assert_array_equal(actual, function(*words))


@pytest.mark.parametrize(("op", "reference"), each(packed_ex2=torch.exp2, packed_tanh=torch.tanh))
@pytest.mark.parametrize("fmt", HALVES)
def test_packed_approximations(device, op, reference, fmt):
    dtype = HALVES[fmt]
    (x,) = operands(dtype, 1)
    actual = elementwise(device, lambda word: getattr(ops, op)(word, fmt=fmt), x)
    info = torch.finfo(dtype)
    np.testing.assert_allclose(
        actual.double(), reference(x.double()).to(dtype).double(), rtol=2 * info.eps, atol=info.eps
    )


@pytest.mark.executes("packed_mul")
def test_a_packed_product_that_may_fuse_rounds_to_nearest(device):
    columns = operands(torch.bfloat16, 2)
    actual = elementwise(device, lambda a, b: ops.packed_mul(a, b, fmt="bf16x2", fuse=True), *columns)
    assert_same(actual, rounded(columns[0].double() * columns[1].double(), torch.bfloat16))


@pytest.mark.parametrize(
    ("op", "operands", "modifiers", "message"),
    [
        ("packed_mul", (Int32, Int32), {"fmt": "f16x2", "rnd": "rz"}, "only rounds to nearest"),
        ("packed_sub", (Int32, Int32), {"fmt": "bf16x2", "ftz": True}, "bf16x2 has no `ftz`"),
        ("packed_max", (Int32, Int32), {"fmt": "bf16x2", "ftz": True}, "bf16x2 has no `ftz`"),
        ("packed_fma", ((Float32, Float32),) * 3, {"fmt": "f32x2", "relu": True}, "f32x2 has no `relu`"),
        ("fmax", (Float32, Float32, None), {"abs": True}, "`abs` needs three operands"),
        ("fmin", (Float32,) * 3, {"xorsign_abs": True}, "`xorsign_abs` needs two operands"),
        ("lop3", (Int32,) * 3, {"lut": ~0xF0}, "mask it with 0xFF"),
    ],
)
def test_bad_calls_are_explained(op, operands, modifiers, message):
    with pytest.raises(ArgumentError, match=message):
        cula_core.explain(op, *operands, arch="sm_100a", **modifiers)
