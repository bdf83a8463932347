"""The MLIR operations that migrated code needs and CuTeDSL has no public name for.

Each function emits just the MLIR operation that it stands for, so the machine code stays the same. None goes
through a backend, and all but `tensor_map_pointer` work in host code too. They take DSL values and raw ones,
such as `x.ir_value()`, and return DSL scalars and `TensorSSA`s. A raw integer counts as signed.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import wraps
from math import prod
from typing import Any

import cutlass
from cutlass import cute

from cula_core.dsl import mlir, raw, scalars, trace
from cula_core.errors import ArgumentError

__all__ = [
    "CollectorBBuffer",
    "CollectorOp",
    "bitcast",
    "collector",
    "flat",
    "from_elements",
    "inline_asm",
    "insert",
    "is_raw",
    "llvm_pointer",
    "maximum",
    "minimum",
    "register",
    "subvector",
    "tensor_map_pointer",
    "trunc_div",
]


def _emitting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give `function` the keywords `loc` and `ip`, and put its name in its errors."""

    @wraps(function)
    def emit(*arguments: Any, loc: Any = None, ip: Any = None, **keywords: Any) -> Any:
        try:
            _require(trace.tracing(), "it was called outside any @cute.jit or @cute.kernel function")
            with trace.emitting_at(loc or trace.caller_location(), ip):
                return function(*arguments, **keywords)
        except ArgumentError as error:
            raise ArgumentError(f"compat.{function.__name__}: {error}.") from None

    return emit


@_emitting
def inline_asm(
    template: str, constraints: str, /, *operands: Any, outputs: Any = (), pure: bool = False
) -> Any:
    """Inline asm with LLVM's own constraints, for a site that computes them. Prefer `inline_ptx`.

    `outputs` is a DSL class or a sequence of them, and gives a scalar or a tuple. An MLIR type, such as
    `Int32.mlir_type`, gives a raw value.
    """
    parts = [part.strip() for part in constraints.split(",")]
    inputs = [part for part in parts if part and not part.startswith(("=", "~"))]
    _require(
        len(inputs) == len(operands), f"{constraints!r} has {len(inputs)} inputs, but got {len(operands)}"
    )
    is_group = isinstance(outputs, (tuple, list))
    if is_group:
        result_type = (
            raw.struct_type(outputs) if len(outputs) > 1 else outputs[0].mlir_type if outputs else None
        )
    else:
        result_type = outputs.mlir_type if scalars.is_dtype(outputs) else outputs
    values = list(map(_raw, operands))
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


@_emitting
def register(value: Any, letter: str) -> Any:
    """`value` as the DSL scalar that LLVM would put in a register of this constraint letter.

    Its bits stay. A narrower value is extended with zeros, a wider one is cut, and a pointer is its address.
    """
    classes = {"b": "Boolean", "h": "Int16", "r": "Int32", "l": "Int64", "f": "Float32", "d": "Float64"}
    _require(letter in classes, f"the letter is one of {', '.join(classes)}, not {letter!r}")
    dtype, bits = getattr(cutlass, classes[letter]), _raw(value)
    if bits.type == dtype.mlir_type:
        return dtype(bits)
    integer = mlir.ir.IntegerType.get_signless(dtype.width)
    if str(bits.type).startswith("!llvm.ptr"):
        bits = mlir.llvm.ptrtoint(integer, bits)
    elif (width := _width(bits)) != dtype.width:
        resize = mlir.arith.extui if width < dtype.width else mlir.arith.trunci
        bits = resize(integer, _bits_as(bits, mlir.ir.IntegerType.get_signless(width)))
    return dtype(_bits_as(bits, dtype.mlir_type))


@_emitting
def trunc_div(a: Any, b: Any) -> Any:
    """The signed quotient, rounded toward zero as in C. Python's `//` rounds down, at a cost."""
    return _binary(mlir.arith.divsi, a, b, cutlass.Integer)


@_emitting
def maximum(a: Any, b: Any, *, nan: bool = False) -> Any:
    """The larger float. A NaN is ignored, or with `nan` is the result. Vectorised loops take it."""
    return _binary(mlir.arith.maximumf if nan else mlir.arith.maxnumf, a, b, cutlass.Float)


@_emitting
def minimum(a: Any, b: Any, *, nan: bool = False) -> Any:
    """The smaller float. A NaN is ignored, or with `nan` is the result. Vectorised loops take it."""
    return _binary(mlir.arith.minimumf if nan else mlir.arith.minnumf, a, b, cutlass.Float)


@_emitting
def bitcast(x: Any, dtype: Any, *, shape: tuple[int, ...] | None = None) -> Any:
    """The bits of `x` as `dtype`: a scalar for the shape `()`, and otherwise a `TensorSSA`.

    By default a scalar stays a scalar, and a vector gets as many elements as its bits make.
    """
    _require(scalars.is_dtype(dtype), f"`dtype` is a DSL numeric class, not {dtype!r}")
    bits = _raw(x)
    if shape is None:
        shape = (_width(bits) // dtype.width,) if _count(bits) else ()
    wanted = prod(shape) * dtype.width
    _require(
        wanted == _width(bits), f"{bits.type} has {_width(bits)} bits, and the result would have {wanted}"
    )
    if not shape:
        return dtype(_bits_as(bits, dtype.mlir_type))
    return cute.TensorSSA(_bits_as(bits, raw.vector_type(dtype, prod(shape))), shape, dtype)


@_emitting
def flat(vector: Any) -> Any:
    """A raw vector or a `TensorSSA` as a `TensorSSA` of one mode. A scalar is a vector of one."""
    bits = _raw(vector)
    return _typed(bits) if _count(bits) else from_elements([bits])


@_emitting
def from_elements(values: Iterable[Any]) -> Any:
    """Scalars of one type as a `TensorSSA`."""
    elements = list(map(_raw, values))
    _require(len({str(each.type) for each in elements}) == 1, "it takes one or more scalars of one type")
    return _typed(
        mlir.vector.from_elements(mlir.ir.VectorType.get([len(elements)], elements[0].type), elements)
    )


@_emitting
def insert(vector: Any, index: Any, value: Any) -> Any:
    """`vector` with `value` at `index`."""
    bits, element = _raw(vector), _raw(value)
    _require(_count(bits) and element.type == _dtype(bits).mlir_type, f"{bits.type} holds no {element.type}")
    if not isinstance(index, int):
        return _typed(mlir.llvm.insertelement(bits, element, _raw(index)))
    _require(0 <= index < _count(bits), f"{bits.type} has no element {index}")
    return _typed(mlir.vector.insert(element, bits, [], [index]))


@_emitting
def subvector(vector: Any, start: int, size: int) -> Any:
    """The `size` elements from `start` on."""
    bits = _raw(vector)
    _require(0 <= start < start + size <= _count(bits), f"{bits.type} has no {size} elements from {start} on")
    result = raw.vector_type(_dtype(bits), size)
    return _typed(mlir.vector.extract_strided_slice(result, bits, [start], [size], [1]))


@_emitting
def llvm_pointer(address: Any, space: str) -> Any:
    """An integer address or an LLVM pointer as an LLVM pointer into a PTX state space."""
    _require(
        space in raw.ADDRESS_SPACES, f"the space is one of {', '.join(raw.ADDRESS_SPACES)}, not {space!r}"
    )
    value = _raw(address)
    cast = mlir.llvm.addrspacecast if str(value.type).startswith("!llvm.ptr") else mlir.llvm.inttoptr
    return cast(mlir.llvm.PointerType.get(raw.ADDRESS_SPACES[space]), value)


@_emitting
def tensor_map_pointer(atom: Any, *, align: int = 64) -> Any:
    """`ops.tensor_map_address(atom)`, with the element type that `cute.copy(tma_desc_ptr=...)` needs."""
    _require(isinstance(atom, cute.CopyAtom), f"it takes a TMA atom, not this {type(atom).__name__}")
    return raw.tensor_map_pointer(atom, align)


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


def is_raw(value: object) -> bool:
    """Whether `value` is one of MLIR's values, as `x.ir_value()` and a `TensorSSA` are, and `Int32(x)` is not."""
    return isinstance(value, mlir.ir.Value)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ArgumentError(problem)


def _raw(value: Any) -> Any:
    if is_raw(value):
        return value
    if isinstance(value, (bool, int, float)):
        value = cutlass.as_numeric(value)
    if hasattr(value, "ir_value"):
        return value.ir_value()
    _require(
        is_raw(getattr(value, "result", None)), f"it takes traced values, not this {type(value).__name__}"
    )
    return value.result


def _count(bits: Any) -> int:
    """The length of a vector, or 0 for a scalar."""
    return prod(mlir.ir.VectorType(bits.type).shape) if str(bits.type).startswith("vector") else 0


def _dtype(bits: Any) -> Any:
    element = mlir.ir.VectorType(bits.type).element_type if _count(bits) else bits.type
    _require(not str(element).startswith("!"), f"it takes numbers, not {bits.type}")
    return cutlass.Numeric.from_mlir_type(element)


def _width(bits: Any) -> int:
    return int(_dtype(bits).width) * max(_count(bits), 1)


def _typed(bits: Any) -> Any:
    return cute.TensorSSA(bits, (_count(bits),), _dtype(bits)) if _count(bits) else _dtype(bits)(bits)


def _bits_as(bits: Any, mlir_type: Any) -> Any:
    if bits.type == mlir_type:
        return bits
    vectors = bool(_count(bits)) + str(mlir_type).startswith("vector")
    return (mlir.arith, mlir.llvm, mlir.vector)[vectors].bitcast(mlir_type, bits)


def _binary(operation: Any, a: Any, b: Any, family: Any) -> Any:
    a, b = _raw(a), _raw(b)
    is_valid = a.type == b.type and issubclass(_dtype(a), family)
    _require(is_valid, f"it takes two {family.__name__.lower()}s of one type, not {a.type} and {b.type}")
    return _typed(operation(a, b))
