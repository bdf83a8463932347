"""From the arguments of NVVM's calls to those of ops, where only the running program knows them."""

import re
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import cutlass
from cutlass import cute

from cula_core import ops
from cula_core.compat._values import as_raw, emitting, require
from cula_core.compat.operations import raw
from cula_core.compat.vectors import flat, from_elements, reshape
from cula_core.dispatch.query import supports
from cula_core.dsl import mlir, modifiers, origin
from cula_core.dsl import raw as handles

__all__ = ["CollectorBBuffer", "CollectorOp", "collector", "modifier", "packed_f32x2", "pointer"]

_SPACES = {number: space for space, number in handles.ADDRESS_SPACES.items()}


@emitting
def pointer(value: Any) -> Any:
    """An LLVM pointer as an operand that tells an op its state space. Any other value stays as it is."""
    bits = value if isinstance(value, cute.Pointer) else as_raw(value)
    found = re.fullmatch(r"!llvm\.ptr(?:<(\d+)>)?", str(getattr(bits, "type", "")))
    if not found:
        return value
    space = _SPACES.get(int(found[1] or 0))
    require(space, f"no op takes a pointer of the type {bits.type}")
    integer = cutlass.Int64 if space in ("generic", "global") else cutlass.Int32
    address = integer(mlir.llvm.ptrtoint(integer.mlir_type, bits))
    if space == "shared::cluster":  # CuTe has no such pointer in older releases
        origin.mark_remote(address)
        return address
    return handles.cute_pointer(address, str(space), cutlass.Int8, 1)


def modifier(member: Any, default: Any = None) -> Any:
    """What an op takes for a member of one of NVVM's enums: `2` for `CTA_2`, or `"32x32b"` for `SHAPE_32X32B`."""
    return default if member is None else modifiers.spelled(member.name)


def packed_f32x2(name: str) -> Callable[..., Any]:
    """`ops.packed_add`, `_sub`, `_mul` or `_fma` as a function of raw vectors, for a library that passes NVVM's on.

    Like that, it takes an optional result type, the operands, `rnd` and `ftz`. A target without the packed
    instruction gets the scalar one for each element.
    """

    def packed(*operands: Any, rnd: Any = None, ftz: Any = None, loc: Any = None, ip: Any = None) -> Any:
        vectors = [as_raw(each) for each in operands if not isinstance(each, mlir.ir.Type)]
        columns = list(
            zip(*([each[i] for i in range(each.shape[0])] for each in map(flat, vectors)), strict=True)
        )
        rounding = modifier(rnd)
        options: dict[str, Any] = {"rnd": rounding} if rounding else {} if name == "fma" else {"fuse": True}
        options |= {"ftz": bool(ftz), "loc": loc, "ip": ip}
        if supports(f"packed_{name}", *[(cutlass.Float32,) * 2] * len(vectors), fmt="f32x2"):
            pairs = (zip(*columns[i : i + 2], strict=True) for i in range(0, len(columns), 2))
            results = [
                x for pair in pairs for x in getattr(ops, f"packed_{name}")(*pair, fmt="f32x2", **options)
            ]
        else:
            results = [getattr(ops, name)(*column, **options) for column in columns]
        result, shape = from_elements(results), mlir.ir.VectorType(vectors[0].type).shape
        return raw(reshape(result, shape) if len(shape) > 1 else result)

    return packed


class _Word(IntEnum):
    """Has the numbers and the text of NVVM's enum, so a call that is not yet migrated takes it too."""

    def __str__(self) -> str:
        return self.name.lower()


class CollectorBBuffer(_Word):
    """The collector buffer of a weight-stationary MMA, for a library that offers NVVM's enum to its callers."""

    B0, B1, B2, B3 = range(4)


class CollectorOp(_Word):
    """What a weight-stationary MMA does with its collector buffer."""

    DISCARD, LASTUSE, FILL, USE = range(4)


def collector(buffer: Any, use: Any) -> str | None:
    """The `collector` of `ops.tcgen05_mma_ws`, from members of enums such as `B1` and `FILL`, or None."""
    if buffer is None and use is None:
        return None
    return f"{'b0' if buffer is None else buffer.name}::{'discard' if use is None else use.name}".lower()
