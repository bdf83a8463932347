"""Warp matrix instructions through Primitives."""

from functools import partial
from typing import Any

from cutlass import Float32, Int16

from cula_backends import _mma
from cula_backends._costs import COSTLY, SLOW_TO_COMPILE
from cula_backends.primitives._common import backend, member, prims
from cula_core.plugin import Call, here, raw

backend.declines(
    "movmatrix", because="the primitive, where it exists, stays in the PTX when its result is unused"
)


def _all_in_halves(call: Call) -> str | None:
    """Each f16 word must be turned into a vector."""
    return SLOW_TO_COMPILE if call.modifiers["atype"] == "f16" else None


@backend.implements(priority=COSTLY, because=_all_in_halves)
def mma_sync(a: Any, b: Any, c: Any, *, shape: str, atype: str, btype: Any, ctype: str) -> tuple[Any, ...]:
    return _mma.mma_sync(partial(_mma_sync, shape, atype, btype or atype), a, b, c, atype, ctype)


@backend.implements()
def mma_sync_block_scale(
    a: Any,
    b: Any,
    c: Any,
    scale_a: Any,
    scale_b: Any,
    *,
    kind: str,
    shape: str,
    stype: str,
    byte_id_a: int,
    thread_id_a: int,
    byte_id_b: int,
    thread_id_b: int,
) -> tuple[Any, ...]:
    scales = (scale_a, Int16(byte_id_a), Int16(thread_id_a), scale_b, Int16(byte_id_b), Int16(thread_id_b))
    result = prims.mma_block_scale(
        raw.struct_type([Float32] * 4),
        _mma.shape_attribute(shape),
        member("ScaleVecSize", 4 if stype == "ue4m3" else 2, "x"),
        member("BlockScaleFormat", stype),
        member("MMABlockScaleKind", kind),
        *([register.ir_value() for register in matrix] for matrix in (a, b, c)),
        *(value.ir_value() for value in scales),
        multiplicand_a_ptx_type=raw.attribute("#nvvm.mma_type<e2m1>"),
        multiplicand_b_ptx_type=raw.attribute("#nvvm.mma_type<e2m1>"),
        loc=here(),
    )
    return raw.from_struct(result, Float32)


def _one_register_each(call: Call) -> str | None:
    if call.modifiers["shape"] == "m16n16":
        return "Primitives' ldmatrix returns one register for each matrix, and m16n16 fills two"
    return None


@backend.implements(
    refuse=_one_register_each,
    priority=COSTLY,
    because="in a large kernel it can add a third to the compile, for practically the code of asm",
)
def ldmatrix(ptr: Any, *, num: int, trans: bool, shape: str, src_format: Any, dtype: Any) -> tuple[Any, ...]:
    loaded = prims.ldmatrix(
        raw.pointer(ptr, "shared"),
        num,
        _layout(trans),
        shape=member("LoadShape", shape),
        src_format=member("LoadSrcFormat", src_format),
        loc=here(),
    )
    return raw.from_vector(loaded.ir_value(), dtype) if num > 1 else (raw.reinterpret(loaded, dtype),)


@backend.implements()
def stmatrix(ptr: Any, values: Any, *, trans: bool, shape: str) -> None:
    prims.stmatrix(
        raw.pointer(ptr, "shared"), values, _layout(trans), shape=member("StoreShape", shape), loc=here()
    )


def _layout(trans: bool) -> Any:
    return member("MMALayout", "col" if trans else "row")


def _mma_sync(shape: str, atype: str, btype: str, result_type: Any, *fragments: Any) -> Any:
    return prims.mma_sync(
        result_type,
        _mma.extents(shape),
        prims.MMALayout.ROW,
        prims.MMALayout.COL,
        *fragments,
        multiplicand_a_ptx_type=member("MMAType", atype),
        multiplicand_b_ptx_type=member("MMAType", btype),
        loc=here(),
    )
