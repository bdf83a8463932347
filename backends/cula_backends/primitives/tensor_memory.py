"""Tensor memory through Primitives."""

from typing import Any

from cutlass import Int32

from cula_backends.primitives._common import backend, member, prims, vector
from cula_core.plugin import Call, here, raw


@backend.implements()
def tcgen05_alloc(ptr: Any, columns: Any, *, cta_group: int) -> None:
    prims.tcgen05_alloc(raw.pointer(ptr, "shared"), columns, group=_group(cta_group), loc=here())


@backend.implements()
def tcgen05_dealloc(taddr: Any, columns: Any, *, cta_group: int) -> None:
    prims.tcgen05_dealloc(_pointer(taddr), columns, group=_group(cta_group), loc=here())


@backend.implements()
def tcgen05_relinquish(*, cta_group: int) -> None:
    prims.tcgen05_relinquish_alloc_permit(group=_group(cta_group), loc=here())


@backend.implements()
def tcgen05_commit(mbar: Any, *, cta_group: int, multicast: Any) -> None:
    prims.tcgen05_commit(
        raw.pointer(mbar, "shared"), multicast_mask=multicast, group=_group(cta_group), loc=here()
    )


@backend.implements()
def tcgen05_ld(
    taddr: Any, *, num: int, shape: str, dtype: Any, pack: bool, half_split_offset: Any
) -> tuple[Any, ...]:
    loaded = prims.tcgen05_ld(
        _shape(shape), _pointer(taddr), num=num, pack=pack or None, offset=half_split_offset, loc=here()
    )
    return raw.from_vector(loaded.ir_value(), dtype)


@backend.implements()
def tcgen05_st(taddr: Any, values: Any, *, shape: str, unpack: bool, half_split_offset: Any) -> None:
    prims.tcgen05_st(
        _shape(shape),
        _pointer(taddr),
        vector(values),
        unpack=unpack or None,
        offset=half_split_offset,
        loc=here(),
    )


@backend.implements()
def tcgen05_cp(
    taddr: Any, smem_desc: Any, *, shape: str, cta_group: int, multicast: Any, src_format: Any
) -> None:
    prims.tcgen05_cp(
        member("Tcgen05CpShape", shape, "shape_"),
        _pointer(taddr),
        smem_desc,
        group=_group(cta_group),
        multicast=member("Tcgen05CpMulticast", multicast),
        src_format=member("Tcgen05CpSrcFormat", src_format),
        loc=here(),
    )


@backend.implements()
def tcgen05_fence(kind: str) -> None:
    prims.tcgen05_fence(member("Tcgen05Fence", kind), loc=here())


@backend.implements()
def tcgen05_wait(kind: str) -> None:
    prims.tcgen05_wait(member("Tcgen05Wait", "load" if kind == "ld" else "store"), loc=here())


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
    prims.tcgen05_mma(
        member("Tcgen05MMAKind", kind),
        _group(cta_group),
        *_matrices(d, a, b, a_from),
        idesc,
        accumulate,
        collector_op=member("Tcgen05MMACollectorOp", collector and collector.removeprefix("a::")),
        write_disable_mask=disable_output_lane and vector(disable_output_lane),
        loc=here(),
    )


def _broken_wrapper(call: Call) -> str | None:
    if call.build.before("4.8"):
        return "in 4.7, Primitives' tcgen05_mma_ws raises TypeError: its binding has no `zero_col_mask` yet"
    return None


@backend.implements(refuse=_broken_wrapper)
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
    prims.tcgen05_mma_ws(
        member("Tcgen05MMAKind", kind),
        *_matrices(d, a, b, a_from),
        idesc,
        accumulate,
        collector_b_buffer=member("Tcgen05MMACollectorBBuffer", buffer),
        collector_op=member("Tcgen05MMACollectorOp", usage),
        col_b_zero_mask=zero_column_mask,
        loc=here(),
    )


@backend.implements()
def tcgen05_mma_block_scale(
    d: Any,
    a: Any,
    b: Any,
    idesc: Any,
    scale_a: Any,
    scale_b: Any,
    accumulate: Any,
    *,
    kind: str,
    block: int,
    a_from: str,
    cta_group: int,
    collector: Any,
) -> None:
    prims.tcgen05_mma_block_scale(
        member("Tcgen05MMAKind", kind),
        _group(cta_group),
        *_matrices(d, a, b, a_from),
        idesc,
        accumulate,
        _pointer(scale_a),
        _pointer(scale_b),
        scale_vec_size=member("Tcgen05MMABlockScale", block, "block"),
        collector_op=member("Tcgen05MMACollectorOp", collector and collector.removeprefix("a::")),
        loc=here(),
    )


def _pointer(taddr: Any) -> Any:
    return prims.make_tmem_ptr(taddr, Int32)


def _shape(shape: str) -> Any:
    return member("Tcgen05LdStShape", shape, "shape_")


def _group(cta_group: int) -> Any:
    return member("CTAGroup", cta_group, "cta_")


def _matrices(d: Any, a: Any, b: Any, a_from: str) -> tuple[Any, Any, Any]:
    return _pointer(d), _pointer(a) if a_from == "tmem" else a, b
