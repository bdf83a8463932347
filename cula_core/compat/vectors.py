"""MLIR's operations on vectors. A shape is MLIR's: the last dimension is the contiguous one."""

import re
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from cutlass import cute

from cula_core.compat._values import as_raw, as_typed, dtype_of, emitting, length_of, require, type_of
from cula_core.dsl import mlir, raw

__all__ = ["broadcast", "extract", "flat", "from_elements", "insert", "reshape", "subvector", "vector_type"]


@emitting
def flat(vector: Any) -> Any:
    """A raw vector or a `TensorSSA` as a `TensorSSA` of one mode. A scalar is a vector of one."""
    bits = as_raw(vector)
    return (
        cute.TensorSSA(bits, (length_of(bits),), dtype_of(bits)) if length_of(bits) else from_elements([bits])
    )


@emitting
def from_elements(values: Iterable[Any]) -> Any:
    """Scalars of one type as a `TensorSSA`."""
    elements = list(map(as_raw, values))
    require(len({str(each.type) for each in elements}) == 1, "it takes one or more scalars of one type")
    return as_typed(
        mlir.vector.from_elements(mlir.ir.VectorType.get([len(elements)], elements[0].type), elements)
    )


@emitting
def extract(container: Any, index: Any) -> Any:
    """What a vector or a raw struct holds at `index`: an element, a row or a member."""
    bits = as_raw(container)
    if not length_of(bits):
        members = _members(bits)
        require(0 <= index < len(members), f"{bits.type} has no member {index}")
        return as_typed(mlir.llvm.extractvalue(members[index], bits, [index]))
    if not isinstance(index, int):
        return as_typed(mlir.llvm.extractelement(bits, as_raw(index)))
    require(0 <= index < mlir.ir.VectorType(bits.type).shape[0], f"{bits.type} has no element {index}")
    return as_typed(mlir.vector.extract(bits, [], [index]))


@emitting
def insert(vector: Any, index: Any, value: Any) -> Any:
    """`vector` with `value` at `index`: an element, or a row if it has rows."""
    bits, element = as_raw(vector), as_raw(value)
    require(length_of(bits) and dtype_of(element) is dtype_of(bits), f"{bits.type} holds no {element.type}")
    if not isinstance(index, int):
        return as_typed(mlir.llvm.insertelement(bits, element, as_raw(index)))
    require(0 <= index < length_of(bits), f"{bits.type} has no element {index}")
    return as_typed(mlir.vector.insert(element, bits, [], [index]))


@emitting
def subvector(vector: Any, start: int, size: int) -> Any:
    """The `size` elements from `start` on."""
    bits = as_raw(vector)
    require(
        0 <= start < start + size <= length_of(bits), f"{bits.type} has no {size} elements from {start} on"
    )
    result = raw.vector_type(dtype_of(bits), size)
    return as_typed(mlir.vector.extract_strided_slice(result, bits, [start], [size], [1]))


@emitting
def reshape(vector: Any, shape: Sequence[int]) -> Any:
    """The same elements in another shape, such as `(n // 2, 2)` for rows of two."""
    bits = as_raw(vector)
    require(prod(shape) == length_of(bits), f"{bits.type} does not fill the shape {shape}")
    return as_typed(mlir.vector.shape_cast(vector_type(shape, dtype_of(bits)), bits))


@emitting
def broadcast(value: Any, shape: Sequence[int]) -> Any:
    """A scalar or a row, repeated to fill `shape`."""
    bits = as_raw(value)
    return as_typed(mlir.vector.broadcast(vector_type(shape, dtype_of(bits)), bits))


@emitting
def vector_type(shape: Sequence[int], element: Any) -> Any:
    """The MLIR type that `cute.arch.load` takes for several elements of a DSL class or an MLIR type."""
    return mlir.ir.VectorType.get(list(shape), type_of(element))


def _members(bits: Any) -> list[Any]:
    """The types in one of LLVM's structs or arrays."""
    if array := re.fullmatch(r"!llvm\.array<(\d+) x (\w+)>", str(bits.type)):
        return [mlir.ir.Type.parse(array[2])] * int(array[1])
    require(str(bits.type).startswith("!llvm.struct"), f"it takes a vector or a struct, not {bits.type}")
    return list(mlir.llvm.StructType(bits.type).body)
