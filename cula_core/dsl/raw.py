"""Opaque MLIR values and types, for the CuTeDSL calls that take nothing else.

Backends pass these handles along and never look inside, so a change in the bindings stops here.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import cute

from cula_core.dsl import mlir
from cula_core.dsl.identity import identify

__all__ = [
    "address_space",
    "attribute",
    "cute_pointer",
    "from_struct",
    "from_vector",
    "nvvm",
    "pointer",
    "recast",
    "reinterpret",
    "repack",
    "split",
    "struct_type",
    "to_vector",
    "vector_type",
]

ADDRESS_SPACES = {"generic": 0, "global": 1, "shared": 3, "tmem": 6, "shared::cluster": 7}
_CUTE_SPACES = {"global": "gmem", "shared": "smem", "shared::cluster": "dsmem"}


def nvvm() -> Any:
    """The generated NVVM bindings. Their signatures differ between builds: probe before you call."""
    return mlir.nvvm


def attribute(text: str) -> Any:
    """An attribute, from MLIR's text for it."""
    return mlir.ir.Attribute.parse(text)


def reinterpret(value: Any, dtype: Any) -> Any:
    """The bits of the DSL scalar `value` as a `dtype` of the same width."""
    if type(value) is cutlass.Uint64 and type(value.value) is int and value.value >> 63:
        value = cutlass.Int64(value.value - (1 << 64))  # 4.4 cannot emit such a constant unsigned
    if type(value) is dtype:
        return value
    bits = value.ir_value()
    if {type(value), dtype} == {cutlass.Float16, cutlass.BFloat16} and identify().before("4.7"):
        # On 4.4 and 4.5, NVVM fails on a cast between these two, however many steps it takes. A move hides it.
        half = cutlass.Int16.mlir_type
        bits = mlir.llvm.inline_asm(half, [mlir.arith.bitcast(half, bits)], "mov.b16 $0, $1;", "=h,h")
    if bits.type != dtype.mlir_type:
        bits = mlir.arith.bitcast(dtype.mlir_type, bits)
    return _scalar(bits, dtype)


def repack(values: Sequence[Any], dtype: Any) -> tuple[Any, ...]:
    """The bits of `values` as elements of `dtype`, the first element in the lowest bits."""
    source = type(values[0])
    if source.width == dtype.width:
        return tuple(reinterpret(value, dtype) for value in values)
    if len(values) == 1:
        return from_vector(split(values[0], _integer(dtype)), dtype)
    count = len(values) * source.width // dtype.width
    vector = to_vector([reinterpret(value, _integer(source)) for value in values])
    vector = mlir.llvm.bitcast(vector_type(_integer(dtype), count), vector)
    return from_vector(vector, dtype)


def pointer(address: Any, space: str) -> Any:
    """An LLVM pointer to an integer `address` in a PTX state space."""
    return mlir.llvm.inttoptr(mlir.llvm.PointerType.get(ADDRESS_SPACES[space]), address.ir_value())


def address_space(space: str) -> Any:
    """CuTe's name for a PTX state space. The enum moved to `cutlass` in 4.6, and its old home now warns."""
    spaces = getattr(cutlass, "AddressSpace", None) or cute.AddressSpace
    return spaces[_CUTE_SPACES.get(space, space)]


def cute_pointer(address: Any, space: str, dtype: Any, align: int) -> Any:
    """A `cute.Pointer` to an integer `address` in a PTX state space, aligned to `align` bytes."""
    return cute.make_ptr(
        dtype, address, address_space(space), assumed_align=align, loc=mlir.ir.Location.current
    )


def tensor_map_of(atom: Any) -> Any:
    """The generic address of a tiled TMA atom's tensor map, or None for anything else."""
    if not (isinstance(atom, cute.CopyAtom) and "non_exec_tiled_tma" in str(atom.type)):
        return None
    return tensor_map_pointer(atom, 64).toint()


def tensor_map_pointer(atom: Any, align: int) -> Any:
    """A `cute.Pointer` to a tiled TMA atom's tensor map, with CuTe's own element type for it."""
    executable = mlir.cute_nvgpu.atom_make_exec_tma(atom._trait.value)
    return mlir.cute_nvgpu.get_tma_desc_addr(_tensor_map_type("generic", align), executable)


def as_tensor_map(pointer: Any, align: int) -> Any:
    """A `cute.Pointer` with CuTe's element type for a tensor map."""
    return mlir.cute.recast_iter(_tensor_map_type(pointer.memspace.name, align), pointer.value)


def _tensor_map_type(space: str, align: int) -> Any:
    return mlir.ir.Type.parse(f"!cute.ptr<!cute_nvgpu.tma_descriptor_tiled, {space}, align<{align}>>")


def vector_type(dtype: Any, count: int) -> Any:
    """The type of a vector of `count` elements."""
    return mlir.ir.VectorType.get([count], dtype.mlir_type)


def to_vector(values: Sequence[Any]) -> Any:
    """A vector of DSL scalars of one type."""
    return mlir.vector.from_elements(
        vector_type(type(values[0]), len(values)), [value.ir_value() for value in values]
    )


def from_vector(vector: Any, dtype: Any) -> tuple[Any, ...]:
    """The elements of a vector, reinterpreted as `dtype`."""
    count = mlir.ir.VectorType(vector.type).shape[0]
    return tuple(_scalar(mlir.vector.extract(vector, [], [i]), dtype) for i in range(count))


def split(value: Any, dtype: Any) -> Any:
    """The bits of a DSL scalar as a vector of the narrower `dtype`."""
    count = value.width // dtype.width
    vector = mlir.llvm.bitcast(vector_type(_integer(dtype), count), value.ir_value())
    wanted = vector_type(dtype, count)
    return vector if vector.type == wanted else mlir.vector.bitcast(wanted, vector)


def recast(vector: Any, dtype: Any) -> tuple[Any, ...]:
    """The bits of a vector as elements of `dtype`, which may have another width."""
    source = mlir.ir.VectorType(vector.type)
    if source.element_type.width == dtype.width:
        return from_vector(vector, dtype)
    count = source.shape[0] * source.element_type.width // dtype.width
    return from_vector(mlir.vector.bitcast(vector_type(_integer(dtype), count), vector), dtype)


def struct_type(members: Sequence[Any]) -> Any:
    """The type of a struct. A member is a DSL numeric class or the result of `vector_type`."""
    return mlir.llvm.StructType.get_literal([getattr(member, "mlir_type", member) for member in members])


def from_struct(struct: Any, dtype: Any) -> tuple[Any, ...]:
    """The members of a struct, each reinterpreted as a `dtype` of its width."""
    members = mlir.llvm.StructType(struct.type).body
    return tuple(
        _scalar(mlir.llvm.extractvalue(member, struct, [i]), dtype) for i, member in enumerate(members)
    )


def _scalar(value: Any, dtype: Any) -> Any:
    if value.type != dtype.mlir_type:
        is_vector = str(value.type).startswith("vector")
        value = (mlir.llvm if is_vector else mlir.arith).bitcast(dtype.mlir_type, value)
    return dtype(mlir.ir.Value(value).maybe_downcast())


def _integer(dtype: Any) -> Any:
    return getattr(cutlass, f"Int{dtype.width}")
