"""DSL scalars from whatever a kernel author holds: constants, pointers, register tensors."""

from typing import Any

import cutlass
from cutlass import cute

from cula_core.dsl import mlir
from cula_core.errors import ArgumentError

CONSTANT_TYPES = {bool: cutlass.Boolean, int: cutlass.Int32, float: cutlass.Float32}


def is_dtype(thing: object) -> bool:
    """Whether `thing` is a concrete DSL numeric class, such as `Float32`."""
    return isinstance(thing, type) and issubclass(thing, cutlass.Numeric) and bool(getattr(thing, "width", 0))


def is_group(value: object) -> bool:
    """Whether `value` is a sequence of scalars, a tensor or a `TensorSSA`."""
    return isinstance(value, (tuple, list, range, cute.Tensor, cute.TensorSSA))


def group_size(value: Any) -> int:
    """The number of elements of a register tensor or `TensorSSA`."""
    if not isinstance(value, cute.TensorSSA) and value.memspace.name != "rmem":
        raise ArgumentError(
            f"a tensor in {value.memspace.name} is not a register group; load it into registers first"
        )
    size = 1
    for extent in cute.flatten_to_tuple(value.shape):
        if not isinstance(extent, int):
            raise ArgumentError("a register group must have a static shape")
        size *= extent
    return size


def elements(value: Any) -> list[Any]:
    """The scalars of a group, in the order of a flat index."""
    if isinstance(value, (tuple, list, range)):
        return list(value)
    return [value[i] for i in range(group_size(value))]


def numeric(value: Any) -> Any:
    """`value` as a DSL scalar if it is a bare traced value, such as a loop index; otherwise unchanged."""
    if isinstance(value, mlir.ir.Value) and hasattr(value, "signed") and not is_group(value):
        return cutlass.as_numeric(value)
    return value


def constant(value: int | float, dtype: Any) -> Any:
    """A Python number as a `dtype`. An integer may be written signed or unsigned, but must fit."""
    if issubclass(dtype, cutlass.Float):
        return dtype(float(value))
    width = dtype.width
    if not (-(1 << width - 1) if width > 1 else 0) <= value < 1 << width:
        raise ArgumentError(f"the constant {value} does not fit {dtype.__name__}")
    if dtype is cutlass.Boolean:
        return dtype(bool(value))
    bits = int(value) % (1 << width)
    return dtype(bits - (1 << width) if dtype.signed and bits >> width - 1 else bits)
