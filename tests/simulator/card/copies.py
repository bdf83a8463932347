"""The forms of TMA that an H100 has run: seeded boxes, and some that break a rule."""

import ctypes
from math import prod
from random import Random
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver

from tests.simulator.card.machines import HEADER, call, on_card
from tests.simulator.card.operands import operands

SHARED, GLOBAL = 8192, 32768
_ELEMENTS = {
    "UINT8": ("i16", 1),
    "UINT16": ("i16", 2),
    "UINT32": ("i32", 4),
    "INT32": ("i32", 4),
    "UINT64": ("i64", 8),
    "INT64": ("i64", 8),
    "FLOAT16": ("f16", 2),
    "BFLOAT16": ("bf16", 2),
    "FLOAT32": ("f32", 4),
    "FLOAT32_FTZ": ("f32", 4),
    "TFLOAT32": ("f32", 4),
    "TFLOAT32_FTZ": ("f32", 4),
    "FLOAT64": ("f64", 8),
}
"""The kind of the operands that fill a tensor, and the bytes of an element."""
_REDUCED = {
    "add": ("UINT32", "INT32", "UINT64", "FLOAT16", "BFLOAT16", "FLOAT32"),
    **dict.fromkeys(("min", "max"), ("UINT32", "INT32", "UINT64", "INT64", "FLOAT16", "BFLOAT16")),
    **dict.fromkeys(("inc", "dec"), ("UINT32",)),
    **dict.fromkeys(("and", "or", "xor"), ("UINT32", "UINT64")),
}

_KERNEL = """.visible .entry form(.param .align 64 .b8 map[128], .param .u64 image, .param .align 4 .b8 numbers[28]) {{
.shared .align 1024 .b8 tile[{size}];
.shared .align 8 .b64 barrier;
.reg .b64 bytes, word, descriptor;
.reg .b32 at, end, box, count, tries, c<5>;
.reg .pred p;
ld.param.u64 bytes, [image];
mov.b64 descriptor, map;
cvta.param.u64 descriptor, descriptor;
mov.u32 at, tile;
add.u32 end, at, {size};
ld.param.u32 box, [numbers];
add.u32 box, box, at;
ld.param.u32 count, [numbers+4];
{corner}
fill:
ld.global.b64 word, [bytes];
st.shared.b64 [at], word;
add.u64 bytes, bytes, 8;
add.u32 at, at, 8;
setp.lt.u32 p, at, end;
@p bra fill;
mbarrier.init.shared.b64 [barrier], 1;
fence.proxy.async;
{copy}
ld.param.u64 bytes, [image];
mov.u32 at, tile;
show:
ld.shared.b64 word, [at];
st.global.b64 [bytes], word;
add.u64 bytes, bytes, 8;
add.u32 at, at, 8;
setp.lt.u32 p, at, end;
@p bra show;
ret;
}}
"""
# The wait gives up, so a wrong count of bytes hangs nothing. The image's last word says whether they all came.
_LOAD = """mbarrier.arrive.expect_tx.shared.b64 _, [barrier], count;
cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes [box], {tensor}, [barrier];
mov.u32 tries, 0;
wait:
nanosleep.u32 20000;
mbarrier.test_wait.parity.shared.b64 p, [barrier], 0;
selp.b32 count, 1, 0, p;
add.u32 tries, tries, 1;
setp.lt.and.u32 p, tries, 200, !p;
@p bra wait;
st.shared.b32 [end+-4], count;"""
_STORE = """{instruction}.bulk_group {tensor}, [box];
cp.async.bulk.commit_group;
cp.async.bulk.wait_group 0;"""


class Copy(NamedTuple):
    """`operation` is load, store or a reduction. `swizzle`, `strides` and `offset`, the box's place, count bytes."""

    operation: str
    element: str
    extents: tuple[int, ...] = (64, 16)
    strides: tuple[int, ...] = (512,)
    box: tuple[int, ...] = (16, 4)
    steps: tuple[int, ...] = (1, 1)
    corner: tuple[int, ...] = (0, 0)
    swizzle: int = 0
    fills_nan: bool = False
    offset: int = 0

    def __str__(self):
        return " ".join(str(each).replace(" ", "") for each in self)


def kernel(operation, rank):
    tensor = f"[descriptor, {{{', '.join(f'c{axis}' for axis in range(rank))}}}]"
    instruction = f"cp.async.bulk.tensor.{rank}d.global.shared::cta"
    if operation in _REDUCED:
        instruction = f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.{operation}"
    copy = (_LOAD if operation == "load" else _STORE).format(
        rank=rank, tensor=tensor, instruction=instruction
    )
    corner = "\n".join(f"ld.param.u32 c{axis}, [numbers+{8 + 4 * axis}];" for axis in range(rank))
    return HEADER + _KERNEL.format(size=SHARED, corner=corner, copy=copy)


def contents(copy):
    """What the tensor and shared memory hold at first."""
    kind, size = _ELEMENTS[copy.element]
    order = np.arange(GLOBAL // size) * 611 % 1531
    tensor, image = (operands(kind, position)[order].astype(f"u{size}").view(np.uint8) for position in (0, 1))
    return tensor, image[:SHARED].copy()


def run(copy, launch):
    """The bytes of shared memory after a load, and else of the tensor."""
    tensor, image = contents(copy)
    taken = prod(-(-extent // step) for extent, step in zip(copy.box, copy.steps, strict=True))
    numbers = np.array([copy.offset, taken * _ELEMENTS[copy.element][1], *copy.corner, 0, 0, 0, 0], np.int32)
    with on_card(tensor) as address, on_card(image) as shown:
        arguments = [encoded(copy, address), np.array([shown], np.uint64), numbers]
        launch(kernel(copy.operation, len(copy.box)), 1, 1, arguments)
    return image if copy.operation == "load" else tensor


def encoded(copy, address):
    tensor_map = call(
        "cuTensorMapEncodeTiled",
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{copy.element}"),
        len(copy.box),
        address,
        [driver.cuuint64_t(each) for each in copy.extents],
        [driver.cuuint64_t(each) for each in copy.strides or (16,)],
        [driver.cuuint32_t(each) for each in copy.box],
        [driver.cuuint32_t(each) for each in copy.steps],
        driver.CUtensorMapInterleave(0),
        driver.CUtensorMapSwizzle((0, 32, 64, 128).index(copy.swizzle)),
        driver.CUtensorMapL2promotion(0),
        driver.CUtensorMapFloatOOBfill(int(copy.fills_nan)),
    )
    return np.frombuffer(ctypes.string_at(tensor_map.getPtr(), 128), np.uint8)


def _seeded(operation, element, seed, first_step=1):
    random = Random(f"{operation} {element} {seed}")

    def below(limit):
        return random.getrandbits(24) % limit

    size, loads = _ELEMENTS[element][1], operation == "load"
    while True:
        rank, swizzle, piece = 1 + (seed + below(2)) % 5, (0, 32, 64, 128)[below(4)], 16 // size
        row = swizzle // 16 if swizzle and below(2) else 1 + below((swizzle or 192) // 16)
        box = (row * piece, *(1 + below(24 // rank) for _ in range(rank - 1)))
        extents = tuple(max(each + below(each + 3) - below(each), 1) for each in box)
        steps = (first_step, *(1 + below(2) * below(3) for _ in range(rank - 1)))
        strides = [-(-extents[0] // piece) * 16 + 16 * below(3)]
        for extent in extents[1:]:
            strides.append(strides[-1] * extent + 16 * below(3))
        corner = [below(2) * (below(each // 2 + 2) - loads * below(3)) for each in extents]
        corner[0] = corner[0] // piece * piece
        if strides[-1] <= GLOBAL and prod(box[1:]) * (swizzle or 16 * row) <= SHARED - 2048:
            shape = (extents, tuple(strides[:-1]), box, steps, tuple(corner))
            fills_nan = "FLOAT" in element and bool(below(2))
            return Copy(operation, element, *shape, swizzle, fills_nan, 128 * below(2) * below(8))


SEEDED = [
    *(_seeded("load", element, seed) for element in _ELEMENTS for seed in range(20)),
    *(_seeded("store", element, seed) for element in _ELEMENTS for seed in range(10)),
    *(_seeded(name, each, seed) for name, types in _REDUCED.items() for each in types for seed in (1, 6, 11)),
    *(Copy(name, each, (32, 32), (256,), (32, 24)) for name, types in _REDUCED.items() for each in types),
    *(Copy(name, each, (32, 32), (256,), (32, 24)) for name in ("load", "store") for each in _ELEMENTS),
    Copy("load", "INT32", strides=(0,)),
    Copy("load", "INT32", strides=(32,)),
    Copy("load", "INT32", corner=(-64, -100)),
    Copy("store", "INT32", corner=(64, 100)),
    # The driver may refuse these.
    Copy("load", "INT32", fills_nan=True),
    Copy("load", "INT32", swizzle=32),
    Copy("load", "INT32", box=(3, 4)),
    Copy("load", "INT32", strides=(264,)),
    Copy("load", "INT32", steps=(1, 9)),
    Copy("load", "INT32", steps=(9, 1)),
]
STEPPED = [
    _seeded(name, element, seed, first_step=2 + seed % 3)
    for name in ("load", "store")
    for element in ("UINT16", "FLOAT32")
    for seed in range(4)
]
DOUBTFUL = [
    Copy("store", "INT32", corner=(0, -1)),
    Copy("store", "INT32", corner=(-4, 0)),
    Copy("add", "INT32", corner=(0, -1)),
    Copy("load", "INT32", corner=(1, 0)),
    Copy("store", "INT32", corner=(1, 0)),
    Copy("load", "INT32", offset=64),
    *(
        Copy(name, element, (32, 32), (256,), (32, 24))
        for name, elements in {
            "add": ("UINT8", "UINT16", "INT64", "FLOAT64", "FLOAT32_FTZ", "TFLOAT32", "TFLOAT32_FTZ"),
            "min": ("FLOAT32", "FLOAT64"),
            "inc": ("INT32", "UINT64"),
            "xor": ("INT32", "INT64", "FLOAT32"),
        }.items()
        for element in elements
    ),
]
"""The ISA forbids these or leaves them open, so the card may trap."""
