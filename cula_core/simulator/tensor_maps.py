"""Stands in for the driver's `cuTensorMapEncodeTiled`."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from cula_core.simulator import native

_MARK = 2
# In the order of `tensormap.replace`, as are the fields below.
_ELEMENTS = (
    *(
        "UINT8",
        "UINT16",
        "UINT32",
        "INT32",
        "UINT64",
        "INT64",
        "FLOAT16",
        "FLOAT32",
        "FLOAT32_FTZ",
        "FLOAT64",
    ),
    *("BFLOAT16", "TFLOAT32", "TFLOAT32_FTZ", "16U4_ALIGN8B", "16U4_ALIGN16B", "16U6_ALIGN16B"),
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
    code = _ELEMENTS.index(element.name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_"))
    scalars = (int(rank) - 1, code, interleave, min(swizzle, 3), max(swizzle - 3, 0), fill)
    encoded = driver.CUtensorMap()
    ctypes.memmove(encoded.getPtr(), bytes([0] * 8 + [_MARK] + [0] * 119), 128)
    for field, values in enumerate([[address], strides[: int(rank) - 1], extents, box, steps, *zip(scalars)]):
        for axis, value in enumerate(values):
            native.runtime().replace_field(
                ctypes.c_void_p(encoded.getPtr()), field, axis, ctypes.c_uint64(int(value))
            )
    return driver.CUresult.CUDA_SUCCESS, encoded
