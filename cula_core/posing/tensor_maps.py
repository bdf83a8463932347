"""The driver's encoding of a tiled tensor map. The simulator reads it as `TensorMap` of tensor_copy.c."""

import struct
from collections.abc import Sequence

from cuda.bindings import driver

# In the order of the map's own codes, with the bits that one takes in shared memory.
_ELEMENTS = {
    "UINT8": 8,
    "UINT16": 16,
    "UINT32": 32,
    "INT32": 32,
    "UINT64": 64,
    "INT64": 64,
    "FLOAT16": 16,
    "FLOAT32": 32,
    "FLOAT32_FTZ": 32,
    "FLOAT64": 64,
    "BFLOAT16": 16,
    "16U4_ALIGN8B": 4,
    "16U4_ALIGN16B": 8,
    "16U6_ALIGN16B": 8,
}
_MARK, _WIDEST_SWIZZLE = 1, 3


def encode_tiled(
    element: int,
    address: int,
    extents: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int],
    interleave: int,
    swizzle: int,
    promotion: int,
    fill: int,
) -> bytes:
    """The 128 bytes. The arguments are the driver's, and `ValueError` names a rule of its that they break."""
    name = driver.CUtensorMapDataType(element).name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_")
    rounds, name = name.startswith("T"), name.removeprefix("T")  # TFLOAT32 is a FLOAT32 that is rounded
    width, atom = min(swizzle, _WIDEST_SWIZZLE), max(swizzle - _WIDEST_SWIZZLE, 0)
    _check(address, extents, strides, box, steps)
    if fill and "FLOAT" not in name:
        raise ValueError(f"NaN cannot fill a tensor of {name}")
    if not interleave:
        _check_row(box[0] * _ELEMENTS[name], width)
    flags = _MARK << 1 | len(extents) - 1 << 4 | list(_ELEMENTS).index(name) << 7 | interleave << 11
    flags |= width << 13 | fill << 15 | rounds << 16 | promotion << 17 | atom << 19
    return struct.pack(
        "<QI4II5I3s5B68x",
        address,
        flags,
        *_padded([each >> 4 & 0xFFFFFFFF for each in strides], 4),
        sum(each >> 36 << 4 * axis for axis, each in enumerate(strides)),
        *_padded([each - 1 for each in extents], 5),
        sum(each - 1 << 3 * axis for axis, each in enumerate(steps)).to_bytes(3, "little"),
        *_padded([each - 1 for each in box], 5),
    )


def _check(
    address: int, extents: Sequence[int], strides: Sequence[int], box: Sequence[int], steps: Sequence[int]
) -> None:
    rules = {
        f"the rank {len(extents)} must be from 1 to 5": 1 <= len(extents) <= 5,
        f"the address {address:#x} must be aligned to 16 bytes": address % 16 == 0,
        f"the extents {extents} must be from 1 to 2^32": all(0 < each <= 1 << 32 for each in extents),
        f"the strides {strides} must be multiples of 16 bytes below 2^40": all(
            each % 16 == 0 and each < 1 << 40 for each in strides
        ),
        f"the box's extents {box} must be from 1 to 256": all(0 < each <= 256 for each in box),
        f"the steps {steps} must be from 1 to 8": all(0 < each <= 8 for each in steps),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(rule)


def _check_row(bits: int, swizzle: int) -> None:
    if bits % 128 or (swizzle and bits > 128 << swizzle):
        raise ValueError(
            f"the box's rows of {bits / 8:g} bytes must be a multiple of 16, and fit the swizzle"
        )


def _padded(values: list[int], length: int) -> list[int]:
    return values + [0] * (length - len(values))
