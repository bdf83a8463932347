"""Warp matrix instructions through CuTe's MMA atoms."""

from typing import Any

import cutlass
from cutlass import Float16, Float32, Int8, Int16, Int32, cute
from cutlass.cute.nvgpu import warp

from cula_backends import _mma
from cula_backends._costs import COSTLY, SLOW_TO_COMPILE
from cula_backends.cute._common import backend, fragment, lacks, nested, registers
from cula_core.plugin import Call, here, raw

_ATOMS = {
    "f16": ("MmaF16BF16Op", cutlass.Float16),
    "bf16": ("MmaF16BF16Op", cutlass.BFloat16),
    "tf32": ("MmaTF32Op", cutlass.TFloat32),
    "e4m3": ("MmaFP8Op", cutlass.Float8E4M3FN),
    "e5m2": ("MmaFP8Op", cutlass.Float8E5M2),
}
_LOADS = {"m8n8": "LdMatrix8x8x16bOp", "m8n16": "LdMatrix8x16x8bOp", "m16n16": "LdMatrix16x16x8bOp"}
_STORES = {"m8n8": "StMatrix8x8x16bOp", "m16n8": "StMatrix16x8x8bOp"}
_SOURCE_BITS = {None: None, "b6x16_p32": 6, "b4x16_p64": 4}

backend.declines(
    "movmatrix", because="CuTe's call, where it exists, stays in the PTX when its result is unused"
)
backend.declines("mma_sync_block_scale", because="CuTe's atom stays in the PTX when its result is unused")


def _no_atom(call: Call) -> str | None:
    atype = call.modifiers["atype"]
    if atype not in _ATOMS:
        return f"this backend has no CuTe atom for {atype}"
    if call.modifiers["btype"] not in (None, atype):
        return "CuTe's atom has one type for both A and B"
    if atype in ("e4m3", "e5m2") and call.build.before("4.6") and call.build.flavour == "cu12":
        return "before 4.6, CuTe's fp8 atom needs the cu13 flavour"
    return lacks(warp, _ATOMS[atype][0])


@backend.implements(refuse=_no_atom, priority=COSTLY, because=SLOW_TO_COMPILE)
def mma_sync(a: Any, b: Any, c: Any, *, shape: str, atype: str, btype: Any, ctype: str) -> tuple[Any, ...]:
    name, dtype = _ATOMS[atype]
    accumulator = Float32 if ctype == "f32" else Float16
    extents = _mma.extents(shape)
    op = getattr(warp, name)(extents) if atype == "tf32" else getattr(warp, name)(dtype, accumulator, extents)
    d = fragment(c, accumulator)
    cute.mma_atom_call(cute.make_mma_atom(op), d, fragment(a, dtype), fragment(b, dtype), d, loc=here())
    return registers(d, Float32 if ctype == "f32" else Int32)


@backend.implements(priority=COSTLY, because=SLOW_TO_COMPILE)
def ldmatrix(ptr: Any, *, num: int, trans: bool, shape: str, src_format: Any, dtype: Any) -> tuple[Any, ...]:
    op = getattr(warp, _LOADS[shape])(trans, num, _SOURCE_BITS[src_format])
    element = Int16 if shape == "m8n8" else Int8
    count = (2 * num if shape == "m16n16" else num) * 32 // element.width
    destination = cute.make_rmem_tensor(((count, 1),), element)
    cute.copy_atom_call(cute.make_copy_atom(op, element), _row(ptr, element), destination, loc=here())
    return registers(destination, dtype)


def _generic_address(call: Call) -> str | None:
    if call.build.before("4.6") and call.build.flavour == "cu12":
        return "before 4.6, the cu12 flavour of CuTe's atom stores through a generic address"
    return None


@backend.implements(refuse=_generic_address, priority=COSTLY, because=SLOW_TO_COMPILE)
def stmatrix(ptr: Any, values: Any, *, trans: bool, shape: str) -> None:
    op = getattr(warp, _STORES[shape])(trans, len(values))
    element = Int16 if shape == "m8n8" else Int8
    cute.copy_atom_call(
        cute.make_copy_atom(op, element), nested(fragment(values, element)), _row(ptr, element), loc=here()
    )


def _row(ptr: Any, element: Any) -> Any:
    """The 16 bytes of shared memory whose address this thread gives."""
    layout = cute.make_layout(((128 // element.width, 1),))
    return cute.make_tensor(raw.cute_pointer(ptr, "shared", element, 16), layout)
