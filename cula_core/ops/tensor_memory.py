"""Tensor memory and the fifth-generation tensor cores.

A tensor-memory address is an `Int32`, a matrix descriptor an `Int64` and an instruction descriptor an
`Int32`. The caller elects the issuing thread and places the waits.
"""

from typing import Any, Literal

from cutlass import Boolean, Float32, Int16, Int32, Int64

from cula_core.ops._common import register_dtype
from cula_core.ops._hooks import hooked_operation
from cula_core.ops.descriptors import check_scale_ids
from cula_core.spec import (
    Form,
    Operand,
    Registers,
    Sample,
    Slot,
    address,
    group,
    mnemonic,
    operation,
    require,
    scalar,
    targets,
    words,
)
from cula_core.spec.operands import PointerKind
from cula_core.spec.slots import packed_kinds

__all__ = [
    "tcgen05_alloc",
    "tcgen05_commit",
    "tcgen05_cp",
    "tcgen05_dealloc",
    "tcgen05_fence",
    "tcgen05_ld",
    "tcgen05_mma",
    "tcgen05_mma_block_scale",
    "tcgen05_mma_ws",
    "tcgen05_relinquish",
    "tcgen05_st",
    "tcgen05_wait",
]

Shape = Literal["32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"]
CtaGroup = Literal[1, 2]
Kind = Literal["f16", "tf32", "f8f6f4", "i8"]
Source = Literal["smem", "tmem"]
CollectorA = Literal["a::fill", "a::use", "a::lastuse", "a::discard"]
CollectorB = Literal[
    "b0::fill", "b0::use", "b0::lastuse", "b0::discard",
    "b1::fill", "b1::use", "b1::lastuse", "b1::discard",
    "b2::fill", "b2::use", "b2::lastuse", "b2::discard",
    "b3::fill", "b3::use", "b3::lastuse", "b3::discard",
]  # fmt: skip

_REGISTERS_PER_REPEAT = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}
_REGISTER_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
_MULTICASTS = {"64x128b": ("warpx2::02_13", "warpx2::01_23"), "32x128b": ("warpx4",)}
_I8_TARGETS = frozenset({"sm_100a", "sm_110a"})
_MMA = (Int32, Int64, Int64, Int32, Boolean)
_MMA_FROM_TMEM = (Int32, Int32, Int64, Int32, Boolean)
_SCALED = (Int32, Int64, Int64, Int32, Int32, Int32, Boolean)
_SCALED_FROM_TMEM = (Int32, Int32, Int64, Int32, Int32, Int32, Boolean)
_COLUMNS = scalar(Int32, (32, 64, 128, 256, 512))


@operation(Sample(Int32, Int32), Sample(Int32, Int32, cta_group=2))
def tcgen05_alloc(ptr: Operand, columns: Operand, *, cta_group: CtaGroup = 1) -> Form:
    """Allocate tensor memory, and write its address to the word of shared memory at `ptr`.

    `columns` is a power of two from 32 to 512. One whole warp calls this, or one in each CTA of a pair, and
    blocks until the columns are free. The kernel must `tcgen05_dealloc` them before it exits.
    """
    return Form(
        f"tcgen05.alloc.cta_group::{cta_group}.sync.aligned.shared::cta.b32 [$ptr], $columns;",
        {"ptr": address("shared"), "columns": _COLUMNS},
        targets=targets.TCGEN05,
        effect="effectful",
    )


@operation(Sample(Int32, Int32), Sample(Int32, Int32, cta_group=2))
def tcgen05_dealloc(taddr: Operand, columns: Operand, *, cta_group: CtaGroup = 1) -> Form:
    """Free the columns that `tcgen05_alloc` gave. One whole warp calls this, or one in each CTA of a pair."""
    return Form(
        f"tcgen05.dealloc.cta_group::{cta_group}.sync.aligned.b32 $taddr, $columns;",
        {"taddr": address("tmem"), "columns": _COLUMNS},
        targets=targets.TCGEN05,
        effect="effectful",
    )


@operation(Sample(), Sample(cta_group=2))
def tcgen05_relinquish(*, cta_group: CtaGroup = 1) -> Form:
    """Promise that this CTA will allocate no more tensor memory. One whole warp calls this."""
    return Form(
        f"tcgen05.relinquish_alloc_permit.cta_group::{cta_group}.sync.aligned;",
        targets=targets.TCGEN05,
        effect="effectful",
    )


@operation(
    Sample(Int32, num=4),
    Sample(Int32, num=1),
    Sample(Int32, num=64, dtype=Float32),
    Sample(Int32, num=2, pack=True),
    Sample(Int32, num=2, shape="16x64b"),
    Sample(Int32, num=2, shape="16x128b"),
    Sample(Int32, num=1, shape="16x256b", dtype=Float32),
    Sample(Int32, num=4, shape="16x32bx2", half_split_offset=16),
)
def tcgen05_ld(
    taddr: Operand,
    *,
    num: Literal[1, 2, 4, 8, 16, 32, 64, 128],
    shape: Shape = "32x32b",
    dtype: type = Int32,
    pack: bool = False,
    half_split_offset: int | None = None,
) -> Form:
    """Load tensor memory into a tuple of registers, ready after `tcgen05_wait("ld")`.

    `num` is PTX's `.xN`. Each repeat gives one register, or two for 16x128b and four for 16x256b.
    """
    count = num * _REGISTERS_PER_REPEAT[shape]
    require(count <= 128, f"{shape} with num={num} would fill {count} registers, and the limit is 128")
    name = mnemonic("tcgen05.ld.sync.aligned", shape, f"x{num}", pack and "pack::16b", "b32")
    return Form(
        f"{name} $result, [$taddr]{_half_split(shape, half_split_offset)};",
        {"taddr": address("tmem")},
        group(register_dtype(dtype), count),
        targets=targets.TCGEN05,
        effect="effectful",
    )


@operation(
    Sample(Int32, (Int32,) * 4),
    Sample(Int32, (Int32,)),
    Sample(Int32, (Float32,) * 64),
    Sample(Int32, (Int32,) * 2, unpack=True),
    Sample(Int32, (Int32,), unpack=True),
    Sample(Int32, (Int32,) * 2, shape="16x64b"),
    Sample(Int32, (Int32,) * 4, shape="16x128b"),
    Sample(Int32, (Float32,) * 4, shape="16x256b"),
    Sample(Int32, (Int32,) * 4, shape="16x32bx2", half_split_offset=16),
)
def tcgen05_st(
    taddr: Operand,
    values: Registers,
    *,
    shape: Shape = "32x32b",
    unpack: bool = False,
    half_split_offset: int | None = None,
) -> Form:
    """Store registers to tensor memory, complete after `tcgen05_wait("st")`. Their number gives `.xN`."""
    count, step = len(packed_kinds(values)), _REGISTERS_PER_REPEAT[shape]
    counts = [n for n in _REGISTER_COUNTS if n >= step]
    require(count in counts, f"{shape} stores {', '.join(map(str, counts))} registers, not {count}")
    name = mnemonic("tcgen05.st.sync.aligned", shape, f"x{count // step}", unpack and "unpack::16b", "b32")
    return Form(
        f"{name} [$taddr]{_half_split(shape, half_split_offset)}, $values;",
        {"taddr": address("tmem"), "values": words(count)},
        targets=targets.TCGEN05,
        effect="effectful",
    )


@operation(
    Sample(Int32, Int64, shape="128x256b"),
    Sample(Int32, Int64, shape="4x256b", cta_group=2),
    Sample(Int32, Int64, shape="128x128b", src_format="b6x16_p32"),
    Sample(Int32, Int64, shape="64x128b", multicast="warpx2::02_13", src_format="b4x16_p64"),
    Sample(Int32, Int64, shape="64x128b", multicast="warpx2::01_23"),
    Sample(Int32, Int64, shape="32x128b", multicast="warpx4"),
)
def tcgen05_cp(
    taddr: Operand,
    smem_desc: Operand,
    *,
    shape: Literal["128x256b", "4x256b", "128x128b", "64x128b", "32x128b"],
    cta_group: CtaGroup = 1,
    multicast: Literal["warpx2::02_13", "warpx2::01_23", "warpx4"] | None = None,
    src_format: Literal["b6x16_p32", "b4x16_p64"] | None = None,
) -> Form:
    """Start a copy of a shared-memory matrix to tensor memory. `src_format` widens its elements to 8 bits."""
    allowed: tuple[str | None, ...] = _MULTICASTS.get(shape, (None,))
    require(multicast in allowed, f"{shape} takes multicast={' or '.join(map(repr, allowed))}")
    name = mnemonic(
        f"tcgen05.cp.cta_group::{cta_group}", shape, multicast, src_format and "b8x16", src_format
    )
    return Form(
        f"{name} [$taddr], $smem_desc;",
        {"taddr": address("tmem"), "smem_desc": scalar(Int64)},
        targets=targets.TCGEN05,
        effect="effectful",
    )


@operation(Sample("before_thread_sync"), Sample("after_thread_sync"))
def tcgen05_fence(kind: Literal["before_thread_sync", "after_thread_sync"]) -> Form:
    """Order asynchronous tcgen05 operations against a synchronisation of threads."""
    return Form(f"tcgen05.fence::{kind};", targets=targets.TCGEN05, effect="effectful")


@operation(Sample("ld"), Sample("st"))
def tcgen05_wait(kind: Literal["ld", "st"]) -> Form:
    """Wait for this thread's earlier `tcgen05_ld` or `tcgen05_st` operations."""
    return Form(f"tcgen05.wait::{kind}.sync.aligned;", targets=targets.TCGEN05, effect="effectful")


@operation(Sample(Int32), Sample(Int32, cta_group=2, multicast=Int16))
def tcgen05_commit(mbar: Operand, *, cta_group: CtaGroup = 1, multicast: Operand | None = None) -> Form:
    """Arrive once on an mbarrier when this thread's earlier MMAs and `tcgen05_cp` copies are complete.

    `multicast` is a 16-bit mask of the cluster's CTAs, each of which gets the arrival at the same offset.
    """
    operands, mask = {"mbar": address("shared::cluster")}, ""
    if multicast is not None:
        operands["multicast"], mask = scalar(Int16), ", $multicast"
    name = mnemonic(
        f"tcgen05.commit.cta_group::{cta_group}.mbarrier::arrive::one.shared::cluster",
        mask and "multicast::cluster",
        "b64",
    )
    return Form(f"{name} [$mbar]{mask};", operands, targets=targets.TCGEN05, effect="effectful")


@operation(
    Sample(*_MMA, kind="tf32", disable_output_lane=(Int32,) * 4),
    Sample(*_MMA_FROM_TMEM, kind="tf32", a_from="tmem", disable_output_lane=(Int32,) * 4),
    Sample(*_MMA, kind="f16"),
    Sample(*_MMA_FROM_TMEM, kind="f8f6f4", a_from="tmem"),
    Sample(*_MMA, kind="i8"),
    Sample(*_MMA, kind="f16", cta_group=2, disable_output_lane=(Int32,) * 8),
    Sample(*_MMA, kind="f16", collector="a::fill"),
    Sample(*_MMA, kind="tf32", collector="a::lastuse"),
)
def tcgen05_mma(
    d: Operand,
    a: Operand,
    b: Operand,
    idesc: Operand,
    accumulate: Operand,
    *,
    kind: Kind,
    a_from: Source = "smem",
    cta_group: CtaGroup = 1,
    disable_output_lane: Registers | None = None,
    collector: CollectorA | None = None,
) -> Form:
    """Start `D = A B`, plus `D` if `accumulate`, with D in tensor memory.

    `a` is a matrix descriptor, a pointer into tensor memory, or an address there with `a_from="tmem"`.
    `disable_output_lane` has one bit per lane of D, in four words per CTA: a set bit leaves that lane as it is.
    """
    a_from = _source(a, a_from)
    operands, matrices = _mma_operands(a_from)
    if disable_output_lane is not None:
        operands["disable_output_lane"] = group(Int32, 4 * cta_group)
        matrices += ", $disable_output_lane"
    name = mnemonic(
        f"tcgen05.mma.cta_group::{cta_group}.kind::{kind}", collector and f"collector::{collector}"
    )
    return Form(
        f"{name} {matrices}, $accumulate;",
        operands,
        targets=_mma_targets(kind),
        effect="effectful",
        inferred={"a_from": a_from},
    )


@operation(
    Sample(*_MMA, kind="tf32"),
    Sample(*_MMA_FROM_TMEM, kind="tf32", a_from="tmem", collector="b1::fill"),
    Sample(*_MMA, kind="f16", collector="b0::use"),
    Sample(*_MMA_FROM_TMEM, kind="f16", a_from="tmem", collector="b2::lastuse"),
    Sample(*_MMA, kind="f8f6f4", collector="b3::discard", zero_column_mask=Int64),
    Sample(*_MMA, kind="i8"),
)
def tcgen05_mma_ws(
    d: Operand,
    a: Operand,
    b: Operand,
    idesc: Operand,
    accumulate: Operand,
    *,
    kind: Kind,
    a_from: Source = "smem",
    collector: CollectorB | None = None,
    zero_column_mask: Operand | None = None,
) -> Form:
    """Start a weight-stationary MMA. `collector` keeps B in a buffer from one MMA to the next."""
    a_from = _source(a, a_from)
    operands, matrices = _mma_operands(a_from)
    mask = ""
    if zero_column_mask is not None:
        operands["zero_column_mask"], mask = scalar(Int64), ", $zero_column_mask"
    name = mnemonic(f"tcgen05.mma.ws.cta_group::1.kind::{kind}", collector and f"collector::{collector}")
    return Form(
        f"{name} {matrices}, $accumulate{mask};",
        operands,
        targets=_mma_targets(kind),
        effect="effectful",
        inferred={"a_from": a_from},
    )


@hooked_operation(
    Sample(*_SCALED, kind="mxf4nvf4", block=16),
    Sample(*_SCALED_FROM_TMEM, kind="mxf4nvf4", block=32, a_from="tmem", collector="a::use"),
    Sample(*_SCALED, kind="mxf4", cta_group=2, collector="a::fill"),
    Sample(*_SCALED_FROM_TMEM, kind="mxf8f6f4", a_from="tmem"),
    settle=check_scale_ids,
)
def tcgen05_mma_block_scale(
    d: Operand,
    a: Operand,
    b: Operand,
    idesc: Operand,
    scale_a: Operand,
    scale_b: Operand,
    accumulate: Operand,
    *,
    kind: Literal["mxf8f6f4", "mxf4", "mxf4nvf4"],
    block: Literal[16, 32] | None = None,
    a_from: Source = "smem",
    cta_group: CtaGroup = 1,
    collector: CollectorA | None = None,
) -> Form:
    """Start an MMA in which each `block` elements along K share a scale factor.

    `scale_a` and `scale_b` are the factors' addresses in tensor memory, and `idesc` comes from
    `tcgen05_block_scale_descriptor`. `block` is 32, except that mxf4nvf4 must choose: NVFP4 has 16.
    """
    require(block or kind != "mxf4nvf4", "mxf4nvf4 needs block=16 (as in NVFP4) or block=32")
    require(block != 16 or kind == "mxf4nvf4", f"{kind} scales blocks of 32; only mxf4nvf4 has block=16")
    a_from = _source(a, a_from)
    operands, matrices = _mma_operands(a_from)
    operands |= {"scale_a": address("tmem"), "scale_b": address("tmem")}
    name = mnemonic(
        f"tcgen05.mma.cta_group::{cta_group}.kind::{kind}.block_scale.block{block or 32}",
        collector and f"collector::{collector}",
    )
    return Form(
        f"{name} {matrices}, [$scale_a], [$scale_b], $accumulate;",
        operands,
        targets=targets.TCGEN05,
        effect="effectful",
        inferred={"block": block or 32, "a_from": a_from},
    )


def _half_split(shape: str, offset: Any) -> str:
    require(
        (offset is not None) == (shape == "16x32bx2"), "`half_split_offset` goes with 16x32bx2, and only it"
    )
    require(offset is None or 0 <= offset < 1 << 31, f"`half_split_offset` cannot be {offset}")
    return "" if offset is None else f", {offset}"


def _source(a: Any, a_from: Source) -> Source:
    """A pointer into tensor memory brings its own `a_from`."""
    return "tmem" if isinstance(a, PointerKind) and a.space == "tmem" else a_from


def _mma_operands(a_from: str) -> tuple[dict[str, Slot], str]:
    """The operands that every MMA has, and the PTX for those up to the instruction descriptor."""
    in_tmem = a_from == "tmem"
    operands = {
        "d": address("tmem"),
        "a": address("tmem") if in_tmem else scalar(Int64),
        "b": scalar(Int64),
        "idesc": scalar(Int32),
        "accumulate": scalar(Boolean),
    }
    return operands, f"[$d], {'[$a]' if in_tmem else '$a'}, $b, $idesc"


def _mma_targets(kind: str) -> frozenset[str]:
    return _I8_TARGETS if kind == "i8" else targets.TCGEN05
