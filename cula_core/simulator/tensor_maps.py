"""Stands in for the driver's `cuTensorMapEncodeTiled`."""

import struct
from collections.abc import Sequence
from ctypes import memmove
from typing import Any

from cuda.bindings import driver

from cula_core.simulator.errors import NotModelledError

_LAYOUT = struct.Struct("<Q4Q5I5I5I5I")
"""`TensorMap` of simulator.h."""
_MARK = 0x70616D74
_ELEMENTS = (
    *("UINT8", "UINT16", "UINT32", "INT32", "UINT64", "INT64"),
    *("FLOAT16", "FLOAT32", "FLOAT32_FTZ", "FLOAT64", "BFLOAT16"),
)


def encode_tiled(
    element: Any,
    rank: int,
    address: int,
    extents: Sequence[Any],
    strides: Sequence[Any],
    box: Sequence[Any],
    steps: Sequence[Any],
    interleave: int,
    swizzle: int,
    _promotion: int,
    fill: int,
) -> tuple[Any, Any]:
    """It checks none of the driver's rules."""
    name = element.name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_")
    if name not in _ELEMENTS or interleave or swizzle > 3:
        raise NotModelledError(f"The simulator has no tensor map of {name} with this interleave and swizzle.")
    packed = _LAYOUT.pack(
        address,
        *_padded(strides, 4),
        *(value for each in (extents, box, steps) for value in _padded(each, 5)),
        *(_MARK, rank - 1, _ELEMENTS.index(name), swizzle, fill),
    )
    encoded = driver.CUtensorMap()
    memmove(encoded.getPtr(), packed, len(packed))
    return driver.CUresult.CUDA_SUCCESS, encoded


def _padded(values: Sequence[Any], count: int) -> list[int]:
    return [*map(int, values), *[0] * count][:count]
