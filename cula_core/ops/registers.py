"""From the tuples that ops return back to CuTe's register tensors and `TensorSSA`."""

from collections.abc import Sequence
from math import prod
from typing import Any

from cutlass import cute

from cula_core.dsl import raw, scalars, trace
from cula_core.errors import ArgumentError
from cula_core.spec import dtype_of, group, require, words
from cula_core.spec.operands import kind_of, spell

__all__ = ["store_registers", "tensor_ssa"]


def store_registers(values: Sequence[Any], tensor: Any) -> None:
    """Write `values` into a register tensor, in the order of a flat index.

    They have the tensor's element type, or they are the 32-bit words that hold its 8- or 16-bit elements.
    """
    trace.require_kernel("ops.store_registers")
    try:
        if not isinstance(tensor, cute.Tensor) or not scalars.is_group(values):
            raise ArgumentError("it takes a sequence of scalars and then a register tensor")
        dtype, size, kinds = tensor.element_type, scalars.group_size(tensor), kind_of(values)
        packed = dtype.width in (8, 16) and all(dtype_of(kind).width == 32 for kind in kinds)
        packed = packed and len(kinds) * 32 == size * dtype.width
        slot = words(len(kinds)) if packed else group(dtype, size)
        slot.check(kinds)
    except ArgumentError as error:
        raise ArgumentError(f"ops.store_registers: the values do not fit the tensor: {error}.") from None
    with trace.emitting_at(trace.caller_location()):
        for i, element in enumerate(raw.repack(slot.convert(values), dtype)):
            tensor[i] = element


def tensor_ssa(values: Sequence[Any], shape: Any = None) -> Any:
    """`values`, which have one type, as a `cute.TensorSSA` of `shape`, by default `(len(values),)`.

    They fill it in the order of a flat index. Python numbers take the type of the other values.
    """
    trace.require_kernel("ops.tensor_ssa")
    try:
        require(scalars.is_group(values), "it takes a sequence of scalars; write `(x,)` for one")
        kinds = kind_of(values)
        dtypes = {dtype_of(kind) for kind in set(kinds) - set(scalars.CONSTANT_TYPES) or kinds}
        require(len(dtypes) == 1, f"it takes one or more values of one type, not {spell(kinds)}")
        slot, shape = group(dtypes.pop(), len(kinds)), (len(kinds),) if shape is None else shape
        slot.check(kinds)
        extents = cute.flatten_to_tuple(shape)
        require(
            all(type(extent) is int and extent > 0 for extent in extents) and prod(extents) == len(kinds),
            f"`shape` must be an integer or a tuple of them that holds {len(kinds)} values, not {shape}",
        )
        with trace.emitting_at(trace.caller_location()):
            return cute.TensorSSA(raw.to_vector(slot.convert(values)), shape, slot.dtype)
    except ArgumentError as error:
        raise ArgumentError(f"ops.tensor_ssa: {error}.") from None
