"""Warp matrix instructions through CuTe's MMA atoms."""

import re
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, cute
from cutlass.cute.nvgpu import warp

from cula_backends.cute._common import backend, fragment, lacks, registers
from cula_core.plugin import Call, here

_ATOMS = {
    "f16": ("MmaF16BF16Op", cutlass.Float16),
    "bf16": ("MmaF16BF16Op", cutlass.BFloat16),
    "tf32": ("MmaTF32Op", cutlass.TFloat32),
    "e4m3": ("MmaFP8Op", cutlass.Float8E4M3FN),
    "e5m2": ("MmaFP8Op", cutlass.Float8E5M2),
}

backend.declines(
    "movmatrix", because="CuTe's call, where it exists, stays in the PTX when its result is unused"
)


def _no_atom(call: Call) -> str | None:
    atype = call.modifiers["atype"]
    if call.modifiers["btype"] not in (None, atype):
        return "CuTe's atom has one type for both A and B"
    if atype in ("e4m3", "e5m2") and call.build.before("4.6") and call.build.flavour == "cu12":
        return "before 4.6, CuTe's fp8 atom needs the cu13 flavour"
    return lacks(warp, _ATOMS[atype][0])


@backend.implements(refuse=_no_atom)
def mma_sync(a: Any, b: Any, c: Any, *, shape: str, atype: str, btype: Any, ctype: str) -> tuple[Any, ...]:
    name, dtype = _ATOMS[atype]
    accumulator = Float32 if ctype == "f32" else Float16
    extents = tuple(map(int, re.findall(r"\d+", shape)))
    op = getattr(warp, name)(extents) if atype == "tf32" else getattr(warp, name)(dtype, accumulator, extents)
    d = fragment(c, accumulator)
    cute.mma_atom_call(cute.make_mma_atom(op), d, fragment(a, dtype), fragment(b, dtype), d, loc=here())
    return registers(d, Float32 if ctype == "f32" else Int32)
