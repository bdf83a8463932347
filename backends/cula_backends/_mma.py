"""The operand types of NVVM's `mma.sync`, which Primitives passes through unwrapped."""

import re
from collections.abc import Callable
from typing import Any

from cutlass import Float16, Float32, Int32

from cula_core.plugin import raw


def extents(shape: str) -> tuple[int, ...]:
    """(16, 8, 16) for `m16n8k16`."""
    return tuple(map(int, re.findall(r"\d+", shape)))


def shape_attribute(shape: str) -> Any:
    """NVVM's attribute for a shape such as `m16n8k16`."""
    return raw.attribute("#nvvm.shape<m = {}, n = {}, k = {}>".format(*extents(shape)))


def mma_sync(build: Callable[..., Any], a: Any, b: Any, c: Any, atype: str, ctype: str) -> tuple[Any, ...]:
    """Call `build(result_type, a, b, c)` with f16 words as two-element vectors, and return the result's registers."""
    members = [Float32] * 4 if ctype == "f32" else [raw.vector_type(Float16, 2)] * 2
    result = build(raw.struct_type(members), _values(a, atype), _values(b, atype), _values(c, ctype))
    return raw.from_struct(result, Float32 if ctype == "f32" else Int32)


def _values(words: tuple[Any, ...], ptx_type: str) -> list[Any]:
    return [raw.split(word, Float16) if ptx_type == "f16" else word.ir_value() for word in words]
