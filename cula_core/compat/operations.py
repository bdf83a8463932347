"""The MLIR operations that migrated code needs and CuTeDSL has no public name for.

Each function emits just the MLIR operation that it stands for, so the machine code stays the same. None goes
through a backend, and all but `tensor_map_pointer` work in host code too. They take DSL values and raw ones,
such as `x.ir_value()`, and return DSL scalars and `TensorSSA`s. A raw integer counts as signed.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import cutlass
from cutlass import cute

from cula_core.compat._values import (
    as_raw,
    as_typed,
    bits_as,
    dtype_of,
    emitting,
    length_of,
    require,
    type_of,
    width_of,
)
from cula_core.dsl import mlir, modifiers, scalars
from cula_core.dsl import raw as handles
from cula_core.errors import UnknownNameError

__all__ = [
    "bitcast",
    "elementwise",
    "inline_asm",
    "is_raw",
    "llvm_pointer",
    "load",
    "maximum",
    "minimum",
    "raw",
    "register",
    "store",
    "struct_type",
    "tensor_map_pointer",
    "trunc_div",
    "typed",
]


@emitting
def inline_asm(
    template: str, constraints: str, /, *operands: Any, outputs: Any = (), pure: bool = False
) -> Any:
    """Inline asm with LLVM's own constraints, for a site that computes them. Prefer `inline_ptx`.

    `outputs` is a DSL class or a sequence of them, and gives a scalar or a tuple. An MLIR type, such as
    `Int32.mlir_type`, gives a raw value.
    """
    parts = [part.strip() for part in constraints.split(",")]
    inputs = [part for part in parts if part and not part.startswith(("=", "~"))]
    require(
        len(inputs) == len(operands), f"{constraints!r} has {len(inputs)} inputs, but got {len(operands)}"
    )
    is_group = isinstance(outputs, (tuple, list))
    if is_group:
        result_type = (
            handles.struct_type(outputs) if len(outputs) > 1 else outputs[0].mlir_type if outputs else None
        )
    else:
        result_type = outputs.mlir_type if scalars.is_dtype(outputs) else outputs
    values = list(map(as_raw, operands))
    result = mlir.llvm.inline_asm(result_type, values, template, constraints, has_side_effects=not pure)
    if result_type is None:
        return None
    if not is_group:
        return outputs(result) if scalars.is_dtype(outputs) else result
    if len(outputs) == 1:
        return (outputs[0](result),)
    return tuple(
        dtype(mlir.llvm.extractvalue(dtype.mlir_type, result, [i])) for i, dtype in enumerate(outputs)
    )


@emitting
def register(value: Any, letter: str) -> Any:
    """`value` as the DSL scalar that LLVM would put in a register of this constraint letter.

    Its bits stay. A narrower value is extended with zeros, a wider one is cut, and a pointer is its address.
    """
    classes = {"b": "Boolean", "h": "Int16", "r": "Int32", "l": "Int64", "f": "Float32", "d": "Float64"}
    require(letter in classes, f"the letter is one of {', '.join(classes)}, not {letter!r}")
    dtype, bits = getattr(cutlass, classes[letter]), as_raw(value)
    if bits.type == dtype.mlir_type:
        return dtype(bits)
    integer = mlir.ir.IntegerType.get_signless(dtype.width)
    if str(bits.type).startswith("!llvm.ptr"):
        bits = mlir.llvm.ptrtoint(integer, bits)
    elif (width := width_of(bits)) != dtype.width:
        resize = mlir.arith.extui if width < dtype.width else mlir.arith.trunci
        bits = resize(integer, bits_as(bits, mlir.ir.IntegerType.get_signless(width)))
    return dtype(bits_as(bits, dtype.mlir_type))


@emitting
def typed(value: Any, *, unsigned: bool = False) -> Any:
    """A raw value, a DSL one or a tuple as a DSL scalar or a `TensorSSA`, whose integers have the given sign."""
    bits = handles.to_vector(value) if isinstance(value, tuple) else as_raw(value)
    return as_typed(bits, unsigned=unsigned)


@emitting
def raw(value: Any) -> Any:
    """`value` as one of MLIR's operations gives it. Unlike a `TensorSSA`, a raw vector never promotes its elements."""
    return mlir.ir.Value(as_raw(value)).maybe_downcast()


@emitting
def struct_type(members: Sequence[Any]) -> Any:
    """The MLIR type of several results of `inline_asm`. Each member is a DSL class or an MLIR type."""
    return handles.struct_type(members)


@emitting
def elementwise(
    name: str, /, *operands: Any, to: Any = None, predicate: str | None = None, fastmath: str | None = None
) -> Any:
    """An operation of MLIR's `arith` or `math` dialect, such as `remsi` or `log`, on scalars or vectors.

    A cast takes the class `to`, and a comparison the name of its `predicate`. `fastmath` names a flag, such as `fast`.
    """
    if name not in modifiers.ELEMENTWISE:
        raise UnknownNameError("operation", name, modifiers.ELEMENTWISE, " for compat.elementwise")
    dialect, count, form = modifiers.ELEMENTWISE[name]
    require(len(operands) == count, f"{name} takes {count} operands, not {len(operands)}")
    require((to is not None) == (form == "cast"), "`to` goes with a cast, and only it")
    require(
        (predicate is not None) == (form == "comparison"),
        "`predicate` goes with cmpi and cmpf, and only them",
    )
    values = list(map(as_raw, operands))
    if predicate:
        predicates = mlir.arith.CmpIPredicate if name == "cmpi" else mlir.arith.CmpFPredicate
        values.insert(0, _member(predicates, predicate))
    elif to:
        shape = mlir.ir.VectorType(values[0].type).shape if length_of(values[0]) else None
        values.insert(0, mlir.ir.VectorType.get(shape, type_of(to)) if shape else type_of(to))
    flags = {"fastmath": _member(mlir.arith.FastMathFlags, fastmath)} if fastmath else {}
    return as_typed(getattr(getattr(mlir, dialect), name)(*values, **flags))


@emitting
def trunc_div(a: Any, b: Any) -> Any:
    """The signed quotient, rounded toward zero as in C. Python's `//` rounds down, at a cost."""
    return _binary(mlir.arith.divsi, a, b, cutlass.Integer)


@emitting
def maximum(a: Any, b: Any, *, nan: bool = False) -> Any:
    """The larger float. A NaN is ignored, or with `nan` is the result. Vectorised loops take it."""
    return _binary(mlir.arith.maximumf if nan else mlir.arith.maxnumf, a, b, cutlass.Float)


@emitting
def minimum(a: Any, b: Any, *, nan: bool = False) -> Any:
    """The smaller float. A NaN is ignored, or with `nan` is the result. Vectorised loops take it."""
    return _binary(mlir.arith.minimumf if nan else mlir.arith.minnumf, a, b, cutlass.Float)


@emitting
def bitcast(x: Any, dtype: Any, *, shape: tuple[int, ...] | None = None) -> Any:
    """The bits of `x` as `dtype`: a scalar for the shape `()`, and otherwise a `TensorSSA`.

    By default a scalar stays a scalar, and a vector gets as many elements as its bits make.
    """
    require(scalars.is_dtype(dtype), f"`dtype` is a DSL numeric class, not {dtype!r}")
    bits = as_raw(x)
    if shape is None:
        shape = (width_of(bits) // dtype.width,) if length_of(bits) else ()
    wanted = prod(shape) * dtype.width
    require(
        wanted == width_of(bits), f"{bits.type} has {width_of(bits)} bits, and the result would have {wanted}"
    )
    if not shape:
        return dtype(bits_as(bits, dtype.mlir_type))
    return cute.TensorSSA(bits_as(bits, handles.vector_type(dtype, prod(shape))), shape, dtype)


@emitting
def llvm_pointer(address: Any, space: str) -> Any:
    """An integer address or an LLVM pointer as an LLVM pointer into a PTX state space."""
    require(
        space in handles.ADDRESS_SPACES,
        f"the space is one of {', '.join(handles.ADDRESS_SPACES)}, not {space!r}",
    )
    value = as_raw(address)
    cast = mlir.llvm.addrspacecast if str(value.type).startswith("!llvm.ptr") else mlir.llvm.inttoptr
    return cast(mlir.llvm.PointerType.get(handles.ADDRESS_SPACES[space]), value)


@emitting
def load(address: Any, dtype: Any, *, align: int | None = None) -> Any:
    """LLVM's plain load, from an LLVM pointer, of a DSL class or an MLIR type. The compiler may merge or widen it."""
    return as_typed(mlir.llvm.load(type_of(dtype), as_raw(address), alignment=align))


@emitting
def store(address: Any, value: Any, *, align: int | None = None) -> None:
    """LLVM's plain store, to an LLVM pointer."""
    mlir.llvm.store(as_raw(value), as_raw(address), alignment=align)


@emitting
def tensor_map_pointer(atom: Any, *, align: int = 64) -> Any:
    """A TMA atom's tensor map, or a `cute.Pointer` to one, as `cute.copy(tma_desc_ptr=...)` takes it."""
    if isinstance(atom, cute.Pointer):
        return handles.as_tensor_map(atom, align)
    require(
        isinstance(atom, cute.CopyAtom), f"it takes a TMA atom or a pointer, not this {type(atom).__name__}"
    )
    return handles.tensor_map_pointer(atom, align)


def is_raw(value: object) -> bool:
    """Whether `value` is one of MLIR's values, as `x.ir_value()` and a `TensorSSA` are, and `Int32(x)` is not."""
    return isinstance(value, mlir.ir.Value)


def _member(enum: Any, name: str) -> Any:
    require(name in enum.__members__, f"{name!r} is none of {', '.join(enum.__members__)}")
    return enum[name]


def _binary(operation: Any, a: Any, b: Any, family: Any) -> Any:
    a, b = as_raw(a), as_raw(b)
    is_valid = a.type == b.type and issubclass(dtype_of(a), family)
    require(is_valid, f"it takes two {family.__name__.lower()}s of one type, not {a.type} and {b.type}")
    return as_typed(operation(a, b))
