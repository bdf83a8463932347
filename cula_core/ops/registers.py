"""From the tuples that ops return back to CuTe's register tensors."""

from collections.abc import Sequence
from typing import Any

from cutlass import cute

from cula_core.dsl import raw, scalars, trace
from cula_core.errors import ArgumentError
from cula_core.spec import dtype_of, group, words
from cula_core.spec.operands import kind_of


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
