"""Accesses through a multicast address, which stands for one location on each of several GPUs.

Values are 32- or 64-bit integers, `Float32` or `Float64`, or with `fmt` packed words. Two or four `Float32` or packed
words make a vector. Integers have every `op`, floats have `add`, and a load of packed words also has `min` and `max`.
"""

from typing import Any, Literal

from cutlass import Float32, Float64, Int32, Int64, Uint32, Uint64

from cula_core.ops._common import HalfFormat, MemoryScope, pointee
from cula_core.ops._hooks import hooked_operation
from cula_core.ops._types import WORDS_AND_LONGS, common_type, ordered_constant, ptx_type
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
    targets,
    words,
)
from cula_core.spec.operands import spell
from cula_core.spec.slots import packed_kinds

__all__ = ["multimem_ld_reduce", "multimem_red", "multimem_st"]

Reduction = Literal["add", "min", "max", "and", "or", "xor"]

_TYPES = (*WORDS_AND_LONGS, Float32, Float64)


@operation(
    Sample(Int64, num=4),
    Sample(Int64, num=4, fmt="bf16x2", acc="f32", sem="relaxed"),
    Sample(Int64, dtype=Uint32, op="max", sem="acquire", scope="gpu"),
)
def multimem_ld_reduce(
    ptr: Operand,
    *,
    num: Literal[1, 2, 4] = 1,
    dtype: type = Float32,
    fmt: HalfFormat | None = None,
    op: Reduction = "add",
    acc: Literal["f32"] | None = None,
    sem: Literal["weak", "relaxed", "acquire"] = "weak",
    scope: MemoryScope = "sys",
) -> Form:
    """Load `num` values of `dtype`, or words of `fmt`, from every GPU, and return their reductions as a tuple.

    With `acc="f32"`, packed values are added in that precision.
    """
    require(dtype is Float32 or not fmt, "`fmt` gives Int32 words, so it excludes `dtype`")
    require(not acc or (fmt and op == "add"), "`acc` goes with adding f16x2 or bf16x2")
    element = Int32 if fmt else common_type((dtype,), _TYPES)
    suffix = _suffix(element, num, fmt, op, packed_ops=("add", "min", "max"))
    name = mnemonic("multimem.ld_reduce", _ordering(sem, scope), "global", op, acc and f"acc::{acc}", suffix)
    return Form(
        f"{name} {'$result' if num > 1 else '$result[0]'}, [$ptr];",
        {"ptr": address("global")},
        group(element, num),
        targets=targets.SM90_UP,
        effect="effectful",
    )


@operation(
    Sample(Int64, (Float32,) * 4),
    Sample(Int64, (Int32,) * 2, fmt="bf16x2", sem="relaxed"),
    Sample(Int64, (Int32,), sem="release"),
)
def multimem_st(
    ptr: Operand,
    values: Registers,
    *,
    fmt: HalfFormat | None = None,
    sem: Literal["weak", "relaxed", "release"] = "weak",
    scope: MemoryScope = "sys",
) -> Form:
    """Store `values` on every GPU."""
    count = len(packed_kinds(values) if fmt else values)
    slot = words(count) if fmt else group(common_type(values, _TYPES), count)
    name = mnemonic("multimem.st", _ordering(sem, scope), "global", _suffix(slot.dtype, count, fmt, None))
    return Form(
        f"{name} [$ptr], {'$values' if count > 1 else '$values[0]'};",
        {"ptr": address("global"), "values": slot},
        targets=targets.SM90_UP,
        effect="effectful",
    )


@hooked_operation(
    Sample(Int64, Int32, sem="release"),
    Sample(Int64, Uint64, op="min"),
    Sample(Int64, (Float32,) * 4),
    Sample(Int64, Int32, fmt="f16x2", scope="gpu"),
    settle=ordered_constant,
)
def multimem_red(
    ptr: Operand,
    value: Operand,
    *,
    op: Reduction = "add",
    fmt: HalfFormat | None = None,
    sem: Literal["relaxed", "release"] = "relaxed",
    scope: MemoryScope = "sys",
) -> Form:
    """Apply `op` to the location on every GPU, atomically on each. The type is found as in `atom`."""
    count = len(value) if isinstance(value, tuple) else None
    require(count != 1, "give one value bare, not in a tuple")
    kinds = (*(value if count else (value,)), pointee(ptr) or int)
    slot = words(count) if fmt else Slot(common_type(kinds, _TYPES), count)
    name = mnemonic("multimem.red", sem, scope, "global", op, _suffix(slot.dtype, count or 1, fmt, op))
    return Form(
        f"{name} [$ptr], $value;",
        {"ptr": address("global"), "value": slot},
        targets=targets.SM90_UP,
        effect="effectful",
    )


def _suffix(dtype: Any, count: int, fmt: Any, op: Any, packed_ops: tuple[str, ...] = ("add",)) -> str:
    """The vector and type modifiers, for a reduction `op` or for a store."""
    require(count in (1, 2, 4), f"it moves 1, 2 or 4 values, not {count}")
    require(
        count == 1 or fmt or dtype is Float32, f"a vector holds Float32 or packed words, not {spell(dtype)}"
    )
    name = fmt or ptx_type(dtype)
    if fmt or dtype not in WORDS_AND_LONGS:
        require(op in (None, *(packed_ops if fmt else ("add",))), f"{name} has no {op}")
    elif op not in ("add", "min", "max"):
        name = f"b{dtype.width}"
    elif op == "add" and dtype is Int64:
        name = "u64"
    return mnemonic(count > 1 and f"v{count}", name)


def _ordering(sem: str, scope: str) -> str | None:
    require(sem != "weak" or scope == "sys", "a weak access has no `scope`; give `sem` too")
    return None if sem == "weak" else f"{sem}.{scope}"
