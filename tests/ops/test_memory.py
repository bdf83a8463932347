import re

import cutlass
import numpy as np
import pytest
from cutlass import Float16, Float32, Int32, Int64, Uint32, cute

import cula_core
from cula_core import ops
from cula_core.dsl import raw
from cula_core.dsl.build import current_build
from cula_core.errors import ArgumentError
from tests.ops.async_copy_support import REDUCTIONS, cluster_sync, poisoned, random_words

LANES = np.arange(32)


def lane():
    return cute.arch.thread_idx()[0]


def cell(pointer):
    """One element, through CuTe alone."""
    return cute.make_tensor(pointer, cute.make_layout(1))


def with_policy(options):
    """`options`, with the priority under `cache_policy` made into a policy."""
    return {key: ops.createpolicy(each) if key == "cache_policy" else each for key, each in options.items()}


def read(pointer, count):
    return tuple(cell(pointer + i)[0] for i in range(count))


def write(pointer, values):
    for i, value in enumerate(values):
        cell(pointer + i)[0] = value


@pytest.mark.executes("ld_global")
@pytest.mark.parametrize(
    ("num", "options"),
    [
        (4, {}),
        (2, {"cop": "cg", "prefetch": "L2::128B"}),
        (2, {"eviction": "L1::no_allocate", "cache_policy": "L2::evict_first"}),
        (4, {"nc": True}),
        (1, {"sem": "acquire"}),
    ],
)
def test_ld_global(device, num, options):
    def body(values, out):
        loaded = ops.ld_global(values + num * lane(), num=num, **with_policy(options))
        write(out + num * lane(), loaded[::-1])

    values, out = random_words(32, num), device.tensor(poisoned(32, num))
    device.launch(body, device.tensor(values), out)
    np.testing.assert_array_equal(out.cpu(), values[:, ::-1])


@pytest.mark.executes("st_global")
@pytest.mark.parametrize(
    ("num", "options"),
    [(4, {}), (2, {"cop": "cs", "cache_policy": "L2::evict_last"}), (1, {"sem": "release", "scope": "sys"})],
)
def test_st_global(device, num, options):
    def body(values, out):
        ops.st_global(out + 8 * lane(), read(values + num * lane(), num)[::-1], **with_policy(options))

    values, out = random_words(32, num), device.tensor(poisoned(32, 8))
    device.launch(body, device.tensor(values), out)
    np.testing.assert_array_equal(out.cpu(), np.hstack([values[:, ::-1], poisoned(32, 8 - num)]))


@pytest.mark.executes("ld_shared", "st_shared")
@pytest.mark.parametrize(("stored", "loaded", "sem"), [(4, 1, "weak"), (1, 4, "weak"), (2, 4, "volatile")])
def test_shared_memory_carries_values_between_threads(device, stored, loaded, sem):
    def body(values, out):
        words = cute.arch.alloc_smem(Float32, 128, alignment=16)
        for i in range(0, 4, stored):
            ops.st_shared(words + 4 * lane() + i, read(values + 4 * lane() + i, stored), sem=sem)
        cute.arch.sync_threads()
        for i in range(0, 4, loaded):
            row = ops.ld_shared(words + 4 * (31 - lane()) + i, num=loaded, dtype=Float32, sem=sem)
            write(out + 4 * lane() + i, row)

    values, out = random_words(32, 4), device.tensor(np.zeros((32, 4), np.float32))
    device.launch(body, device.tensor(values.view(np.float32)), out)
    np.testing.assert_array_equal(out.cpu().numpy().view(np.int32), values[::-1])


@pytest.mark.executes("ld_shared", "st_shared")
def test_shared_memory_carries_values_between_blocks(device):
    def body(values, out):
        rank = cute.arch.block_idx()[0]
        mine = cute.arch.alloc_smem(Int32, 64, alignment=8) + 2 * lane()
        following, offset = ops.mapa(mine, (rank + 1) % 4), 64 * rank + 2 * lane()
        cluster_sync()
        ops.st_shared(following, read(values + offset, 2), space="shared::cluster")
        cluster_sync()
        write(out + offset, ops.ld_shared(ops.mapa(mine, (rank + 2) % 4), num=2, space="shared::cluster"))
        cluster_sync()

    values, out = random_words(4, 64), device.tensor(poisoned(4, 64))
    device.launch(body, device.tensor(values), out, blocks=4, cluster=4)
    np.testing.assert_array_equal(out.cpu(), np.roll(values, -1, axis=0))


def operands(dtype, *shape):
    """Values whose sums are exact in any order. Integers use every bit."""
    generator = np.random.default_rng(0)
    if np.issubdtype(dtype, np.floating):
        return generator.integers(-4, 5, size=shape).astype(dtype)
    return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size=shape, dtype=dtype)


INTEGER_OPS = ["add", "min", "max", "and", "or", "xor"]
CONTENDED = [
    (np.int32, INTEGER_OPS),
    (np.uint32, ["min", "max"]),
    (np.int64, INTEGER_OPS),
    (np.float32, ["add"]),
    (np.float64, ["add"]),
    (np.float16, ["add"]),
]


def check_contention(device, update, dtype, names):
    """Four blocks apply each op to the same 32 cells."""

    def body(values, cells):
        value = cell(values + 32 * cute.arch.block_idx()[0] + lane())[0]
        for i, name in enumerate(names):
            update(cells + 32 * i + lane(), Uint32(value) if dtype is np.uint32 else value, op=name)

    values = operands(dtype, 5, 32)
    cells = device.tensor(np.tile(values[4], (len(names), 1)))
    device.launch(body, device.tensor(values), cells, blocks=4)
    expected = [REDUCTIONS[name].reduce(values, dtype=dtype) for name in names]
    np.testing.assert_array_equal(cells.cpu(), expected)


@pytest.mark.executes("atom")
@pytest.mark.parametrize(("dtype", "names"), CONTENDED)
def test_atom_under_contention(device, dtype, names):
    check_contention(device, ops.atom, dtype, names)


@pytest.mark.executes("red")
@pytest.mark.parametrize(("dtype", "names"), CONTENDED)
def test_red_under_contention(device, dtype, names):
    check_contention(device, ops.red, dtype, names)


@pytest.mark.executes("atom")
def test_atom_returns_the_old_value(device):
    def body(cells, out):
        ticket = ops.atom(cells + 64, 1)
        swapped = ops.atom(cells + lane(), lane() + 100, op="exch")
        compared = ops.atom(cells + 32 + lane(), lane() + 200, op="cas", compare=lane() & ~1)
        write(out + 3 * lane(), (ticket, swapped, compared))

    cells, out = device.tensor(np.r_[LANES, LANES, 7].astype(np.int32)), device.tensor(poisoned(32, 3))
    device.launch(body, cells, out)
    tickets, swapped, compared = out.cpu().numpy().T
    np.testing.assert_array_equal([np.sort(tickets), swapped, compared], [LANES + 7, LANES, LANES])
    np.testing.assert_array_equal(
        cells.cpu(), np.r_[LANES + 100, np.where(LANES % 2, LANES, LANES + 200), 39]
    )


def check_wrapping(device, update):
    def body(cells):
        update(cells + lane(), 9, op="inc")
        update(cells + 32 + lane(), 9, op="dec")

    cells = device.tensor(np.array([LANES, LANES], np.uint32))
    device.launch(body, cells)
    np.testing.assert_array_equal(cells.cpu(), [REDUCTIONS["inc"](LANES, 9), REDUCTIONS["dec"](LANES, 9)])


@pytest.mark.executes("atom")
def test_atom_wraps_at_the_limit(device):
    check_wrapping(device, ops.atom)


@pytest.mark.executes("red")
def test_red_wraps_at_the_limit(device):
    check_wrapping(device, ops.red)


def check_vector(device, update, fmt):
    """Every thread adds its 16 bytes to the same 16 bytes."""

    def body(values, total):
        row = ops.ld_global(values.toint() + 16 * Int64(lane()), num=4, dtype=Int32 if fmt else Float32)
        update(total.toint(), row, fmt=fmt)

    values = operands(np.float16, 32, 8) if fmt else operands(np.float32, 32, 4)
    total = device.tensor(np.ones_like(values[0]))
    device.launch(body, device.tensor(values), total)
    np.testing.assert_array_equal(total.cpu(), 1 + values.sum(axis=0))


@pytest.mark.executes("atom")
def test_atom_adds_a_vector(device):
    check_vector(device, ops.atom, None)


@pytest.mark.executes("red")
@pytest.mark.parametrize("fmt", [None, "f16x2"])
def test_red_adds_a_vector(device, fmt):
    check_vector(device, ops.red, fmt)


@pytest.mark.executes("red")
@pytest.mark.parametrize("space", ["shared", "shared::cluster"])
def test_red_in_shared_memory(device, space):
    def body(values, out):
        rank, total = cute.arch.block_idx()[0], cute.arch.alloc_smem(Int32, 1)
        write(total, [0])
        cluster_sync()
        target = total if space == "shared" else ops.mapa(total, 1 - rank)
        ops.red(target, cell(values + 32 * rank + lane())[0], scope="cluster", space=space)
        cluster_sync()
        write(out + rank, read(total, 1))

    values, out = random_words(2, 32), device.tensor(poisoned(2))
    device.launch(body, device.tensor(values), out, blocks=2, cluster=2)
    sums = values.sum(axis=1, dtype=np.int32)
    np.testing.assert_array_equal(out.cpu(), sums if space == "shared" else sums[::-1])


@pytest.mark.executes("prefetch")
@pytest.mark.parametrize("kinds", [("L1", "L2"), ("L2::evict_last",)])
def test_prefetch_leaves_no_stale_line(device, kinds):
    def body(values, out):
        for kind in kinds:
            ops.prefetch(values + 32 * lane(), kind=kind)
        ops.red(values + 32 * lane(), 1)
        write(out + lane(), ops.ld_global(values + 32 * lane()))

    values, out = random_words(32, 32), device.tensor(poisoned(32))
    device.launch(body, device.tensor(values), out)
    np.testing.assert_array_equal(out.cpu(), values[:, 0] + 1)


@pytest.mark.hardware
@pytest.mark.executes("createpolicy")
def test_createpolicy(device):
    def body(out):
        whole = [ops.createpolicy(f"L2::evict_{priority}") for priority in ("first", "last")]
        write(out, [*whole, ops.createpolicy("L2::evict_last", fraction=0.5, secondary="L2::evict_first")])

    out = device.tensor(np.zeros(3, np.int64))
    device.launch(body, out, threads=1)
    first, last, half = out.tolist()
    # The constants that CUTLASS passes to TMA for these two priorities.
    assert (first, last) == (0x12F0000000000000, 0x14F0000000000000)
    assert half not in (0, first, last)


@pytest.mark.skipif(not hasattr(cute.nvgpu, "CopyG2ROp"), reason="this build's atoms take no cache policy")
def test_the_builds_that_lose_a_cache_policy_are_the_ones_refused():
    @cute.kernel
    def kernel(address: Int64, policy: Int64):
        layout = cute.make_layout(((1, 1),))
        source = cute.make_tensor(raw.cute_pointer(address, "global", Int32, 4), layout)
        loaded = cute.make_rmem_tensor(layout, Int32)
        atom = cute.make_copy_atom(cute.nvgpu.CopyG2ROp(), Int32, num_bits_per_copy=32)
        cute.copy_atom_call(atom, source, loaded, cache_policy=policy)
        source[0] = loaded[0] + 1

    @cute.jit
    def host(address: Int64, policy: Int64):
        kernel(address, policy).launch(grid=(1, 1, 1), block=(1, 1, 1))

    ptx = cula_core.compile(host, Int64(0), Int64(0), arch="sm_90a").ptx
    (passed,) = re.findall(r"ld\.global\.L2::cache_hint[^;]*\],\s*(%\w+);", ptx)
    lost = passed not in re.findall(r"ld\.param\S*\s+(%\w+),\s*\[\w+_param_1\]", ptx)
    assert lost == current_build().before("4.6")
    assert (cula_core.explain("ld_global", cache_policy=Int64, arch="sm_90a").backend == "asm") == lost


@pytest.mark.parametrize(
    ("op", "types", "modifiers", "message"),
    [
        ("ld_global", (Int64,), {"num": 4, "l2_eviction": "L2::evict_last"}, "needs 8 registers, not 4"),
        ("ld_global", (Int64,), {"nc": True, "sem": "acquire"}, "`nc` excludes `sem`"),
        (
            "st_global",
            (Int64, (Int32,) * 8),
            {"cop": "cs", "l2_eviction": "L2::evict_last"},
            "`cop` excludes",
        ),
        ("ld_shared", (Int64,), {}, "must be a shared address"),
        ("ld_shared", (Int32,), {"dtype": Float16}, "must be 32 bits wide"),
        ("ld_shared", (Int32,), {"sem": "weak", "scope": "cta"}, "a weak access has no `scope`"),
        ("st_shared", (Int32, (Int32,) * 8), {}, "1, 2 or 4 registers, not 8"),
        ("red", (Int64, Float32), {"op": "max"}, "max takes Int32, .* not Float32"),
        ("red", (Int32, (Float32,) * 2), {}, "a vector must add .* to global memory"),
        ("red", (Int32, Int32), {"cache_policy": Int64}, "only to global memory"),
        ("createpolicy", ("L2::evict_last",), {"fraction": 0.0}, "above 0 and at most 1"),
    ],
)
def test_a_bad_call_says_what_is_wrong(op, types, modifiers, message):
    with pytest.raises(ArgumentError, match=message):
        cula_core.explain(op, *types, arch="sm_100a", **modifiers)


ELEMENTS = {
    "u8": np.uint8,
    "s8": np.int8,
    "u16": np.uint16,
    "s16": np.int16,
    "b32": np.int32,
    "b64": np.int64,
}


def sized_accesses(*names):
    return [pytest.param(name, marks=pytest.mark.executes(f"ld_{name}", f"st_{name}")) for name in names]


@pytest.mark.parametrize("space", sized_accesses("global", "shared", "generic"))
def test_elements_of_every_size(device, space):
    """Each form copies from the start of 16 bytes into 16 others, and what it loaded is recorded as 64 bits."""
    load, store = getattr(ops, f"ld_{space}"), getattr(ops, f"st_{space}")
    forms = [(name, num, {}) for name in ELEMENTS for num in (1, 2, 4) if (name, num) != ("b64", 4)]
    forms += [
        ("u8", 2, {"dtype": cutlass.Uint8}),
        ("s16", 4, {"dtype": cutlass.Int16}),
        ("s8", 1, {"dtype": Int64}),
    ]
    forms += [("u16", 2, {"dtype": cutlass.BFloat16}), ("b64", 2, {"dtype": cutlass.Float64})]

    def body(memory, seen):
        place = cute.arch.alloc_smem(Int32, 4 + 4 * len(forms), 16) if space == "shared" else memory
        write(place, read(memory, 4 + 4 * len(forms)))
        for i, (element, num, modifiers) in enumerate(forms):
            values = load(place, element=element, num=num, **modifiers)
            store(place + 4 + 4 * i, values, element=f"b{element[1:]}")
            write(
                seen + 4 * i, [Int64(x) if issubclass(type(x), cutlass.Integer) else Int64(0) for x in values]
            )
        write(memory, read(place, 4 + 4 * len(forms)))

    expected = np.full((1 + len(forms), 16), 0x55, np.uint8)
    expected[0] = [0x80, 0xFF, 0x7F, 0x01, 0x00, 0x80, 0xFF, 0x7F, *range(248, 256)]
    memory, seen = device.tensor(expected.view(np.int32)), device.tensor(np.zeros((len(forms), 4), np.int64))
    device.launch(body, memory, seen, threads=1)

    for row, loaded, (element, num, modifiers) in zip(expected[1:], seen.tolist(), forms, strict=True):
        values = expected[0].view(ELEMENTS[element])[:num]
        row.view(ELEMENTS[element])[:num] = values
        assert loaded[:num] == values.tolist() or issubclass(modifiers.get("dtype", Int32), cutlass.Float)
    np.testing.assert_array_equal(memory.cpu().numpy().view(np.uint8), expected)


@pytest.mark.parametrize(
    ("op", "operands", "modifiers", "message"),
    [
        ("ld_global", (Int64,), {"element": "u16", "dtype": Float32}, "Float32 does not hold u16"),
        ("ld_shared", (Int32,), {"element": "b64", "num": 4}, "1 or 2 registers, not 4"),
        ("st_global", (Int64, Int32), {"element": "b64"}, "Int32 does not hold b64"),
        ("multimem_red", (Int64, Float32), {"op": "max"}, "f32 has no max"),
        ("multimem_st", (Int64, (Int32,) * 2), {}, "a vector holds Float32 or packed words"),
    ],
)
def test_bad_sizes_are_explained(op, operands, modifiers, message):
    with pytest.raises(ArgumentError, match=message):
        cula_core.explain(op, *operands, arch="sm_90a", **modifiers)
