"""Tensor memory through the NVVM bindings."""

from typing import Any

from cutlass import Int32, Int64

from cula_backends.nvvm._common import backend, build, member, takes
from cula_core.plugin import raw

_REGISTERS_PER_REPEAT = {"16x128b": 2, "16x256b": 4}


@backend.implements()
def tcgen05_ld(
    taddr: Any, *, num: int, shape: str, dtype: Any, pack: bool, half_split_offset: Any
) -> tuple[Any, ...]:
    count = num * _REGISTERS_PER_REPEAT.get(shape, 1)
    result_type = Int32.mlir_type if count == 1 else raw.vector_type(Int32, count)
    loaded = build(
        "tcgen05_ld", res=result_type, pack=pack or None, **_access(taddr, shape, num, half_split_offset)
    )
    return (raw.reinterpret(Int32(loaded), dtype),) if count == 1 else raw.from_vector(loaded, dtype)


@backend.implements()
def tcgen05_st(taddr: Any, values: Any, *, shape: str, unpack: bool, half_split_offset: Any) -> None:
    num = len(values) // _REGISTERS_PER_REPEAT.get(shape, 1)
    value = values[0] if len(values) == 1 else raw.to_vector(values)
    build("tcgen05_st", r__val=value, unpack=unpack or None, **_access(taddr, shape, num, half_split_offset))


@backend.implements()
def tcgen05_cp(
    taddr: Any, smem_desc: Any, *, shape: str, cta_group: int, multicast: Any, src_format: Any
) -> None:
    build(
        "tcgen05_cp",
        shape=member("Tcgen05CpShape", shape, "shape_"),
        taddr=raw.pointer(taddr, "tmem"),
        smem_desc=smem_desc,
        cta_group__group=_group(cta_group),
        multicast=member("Tcgen05CpMulticast", multicast),
        src_format=member("Tcgen05CpSrcFormat", src_format),
    )


@backend.implements()
def tcgen05_fence(kind: str) -> None:
    build("tcgen05_fence", kind=member("Tcgen05FenceKind", kind))


@backend.implements()
def tcgen05_mma(
    d: Any,
    a: Any,
    b: Any,
    idesc: Any,
    accumulate: Any,
    *,
    kind: str,
    a_from: str,
    cta_group: int,
    disable_output_lane: Any,
    collector: Any,
) -> None:
    build(
        "tcgen05_mma",
        **_mma(d, a, b, idesc, accumulate, kind, a_from),
        cta_group=_group(cta_group),
        collector_op=member("Tcgen05MMACollectorOp", collector and collector.removeprefix("a::")),
        write_disable_mask=disable_output_lane and raw.to_vector(disable_output_lane),
    )


@backend.implements()
def tcgen05_mma_ws(
    d: Any,
    a: Any,
    b: Any,
    idesc: Any,
    accumulate: Any,
    *,
    kind: str,
    a_from: str,
    collector: Any,
    zero_column_mask: Any,
) -> None:
    buffer, usage = collector.split("::") if collector else (None, None)
    build(
        "tcgen05_mma_ws",
        **_mma(d, a, b, idesc, accumulate, kind, a_from),
        collector_b_buffer=member("Tcgen05MMACollectorBBuffer", buffer),
        collector_op=member("Tcgen05MMACollectorOp", usage),
        col_b_zero_mask=zero_column_mask,
    )


def _access(taddr: Any, shape: str, num: int, offset: Any) -> dict[str, Any]:
    """Only the cu12 builds up to 4.5.3 take `num`, and a 32-bit offset."""
    offset_type = Int32 if takes("tcgen05_ld", "half_split_offset") else Int64
    return {
        "shape": member("Tcgen05LdStShape", shape, "shape_"),
        "num": num,
        "tmem_addr": raw.pointer(taddr, "tmem"),
        "half_split_offset__offset": None if offset is None else offset_type(offset),
    }


def _group(cta_group: int) -> Any:
    return member(("Tcgen05GroupKind", "CTAGroupKind"), cta_group, "cta_")


def _mma(d: Any, a: Any, b: Any, idesc: Any, accumulate: Any, kind: str, a_from: str) -> dict[str, Any]:
    return {
        "mma_kind": member("Tcgen05MMAKind", "int8" if kind == "i8" else kind),
        "d": raw.pointer(d, "tmem"),
        "a": raw.pointer(a, "tmem") if a_from == "tmem" else a,
        "b": b,
        "idesc": idesc,
        "enable_input_d": accumulate,
    }
