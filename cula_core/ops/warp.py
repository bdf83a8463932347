"""Exchanges among the threads of a warp."""

from typing import Literal

from cutlass import Float32, Int32

from cula_core.spec import Form, Operand, Sample, dtype_of, operation, require, scalar, targets
from cula_core.spec.operands import spell

__all__ = ["shfl"]


@operation(
    Sample(Float32, Int32, mode="bfly"),
    Sample(Int32, Int32),
    Sample(Int32, Int32, mode="up", width=8),
    Sample(Float32, Int32, mode="down", width=16, membermask=Int32),
)
def shfl(
    value: Operand,
    lane: Operand,
    *,
    mode: Literal["idx", "bfly", "up", "down"] = "idx",
    width: Literal[2, 4, 8, 16, 32] = 32,
    membermask: Operand | None = None,
) -> Form:
    """Return the 32-bit `value` of another lane, within segments of `width` lanes.

    `lane` is that lane's index, an xor mask or a distance, as `mode` says. `membermask` defaults to all lanes.
    """
    dtype = dtype_of(value)
    require(dtype.width == 32, f"`value` must be 32 bits wide, not {spell(dtype)}; ops.bitcast makes words")
    operands = {"value": scalar(dtype), "lane": scalar(Int32, range(32))}
    if membermask is not None:
        operands["membermask"] = scalar(Int32)
    clamp = (32 - width) << 8 | (0 if mode == "up" else 31)
    return Form(
        f"shfl.sync.{mode}.b32 $result, $value, $lane, {clamp}, {-1 if membermask is None else '$membermask'};",
        operands,
        scalar(dtype),
        targets=targets.ALL,
        effect="effectful",
    )
