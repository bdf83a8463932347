"""Asynchronous copies, and the tensor maps that describe them."""

from typing import Literal

from cutlass import Int32, Int64

from cula_core.ops._common import space_of
from cula_core.spec import Form, Operand, Sample, address, mnemonic, operation, require, scalar, targets

__all__ = ["tensormap_replace"]

TensorMapField = Literal[
    "global_address", "rank", "box_dim", "global_dim", "global_stride", "element_stride",
    "elemtype", "interleave_layout", "swizzle_mode", "swizzle_atomicity", "fill_mode",
]  # fmt: skip

_PER_DIMENSION = ("box_dim", "global_dim", "global_stride", "element_stride")
# For each enumerated field: how many codes it has, and how many of them sm_90a has.
_CODES = {
    "elemtype": (16, 13),
    "interleave_layout": (3, 3),
    "swizzle_mode": (4, 4),
    "swizzle_atomicity": (4, 0),
    "fill_mode": (2, 2),
}


@operation(
    Sample(Int64, Int64, field="global_address"),
    Sample(Int32, Int32, field="global_dim", ord=1),
    Sample(Int64, Int64, field="global_stride", ord=0),
    Sample(Int32, Int32, field="box_dim", ord=4),
    Sample(Int64, Int32, field="element_stride", ord=2),
    Sample(Int64, Int32, field="rank"),
    Sample(Int64, field="elemtype", code=7),
    Sample(Int64, field="elemtype", code=13),
    Sample(Int32, field="interleave_layout", code=1),
    Sample(Int32, field="swizzle_mode", code=3),
    Sample(Int64, field="swizzle_atomicity", code=1),
    Sample(Int64, field="fill_mode", code=1),
)
def tensormap_replace(
    ptr: Operand,
    value: Operand | None = None,
    *,
    field: TensorMapField,
    ord: Literal[0, 1, 2, 3, 4] | None = None,
    code: int | None = None,
    space: Literal["global", "shared", "generic"] = "global",
) -> Form:
    """Replace one field of a tiled tensor map in global or shared memory.

    `ord` picks the dimension of a per-dimension field. The enumerated fields take PTX's number as `code`, and
    no `value`. `rank` is given less one. This is the bare instruction: a map that the driver encoded for a
    large tensor may fetch up to 128 KiB past its address, so keep that much mapped after shrinking it.
    """
    require(
        (ord is not None) == (field in _PER_DIMENSION), f"`ord` goes with {', '.join(_PER_DIMENSION)} only"
    )
    where = space_of(ptr, space)
    operands, available = {"ptr": address(where)}, targets.SM90A_UP_SPECIFIC
    dtype = Int64 if field in ("global_address", "global_stride") else Int32
    if field in _CODES:
        count, on_hopper = _CODES[field]
        require(code in range(count), f"{field} is enumerated: pass `code=`, from 0 to {count - 1}")
        if code not in range(on_hopper):
            available = targets.BLACKWELL_SPECIFIC
    else:
        require(code is None and value is not None, f"{field} takes a `value` and no `code`")
        operands["value"] = scalar(dtype, range(5) if field == "rank" else None)
    state_space = {"global": "global", "shared": "shared::cta", "generic": None}.get(where, where)
    name = mnemonic("tensormap.replace.tile", field, state_space, f"b1024.b{dtype.width}")
    return Form(
        f"{name} [$ptr], {'' if ord is None else f'{ord}, '}{'$value' if code is None else code};",
        operands,
        targets=available,
        effect="effectful",
        inferred={"space": where},
    )
