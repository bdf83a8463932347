"""What the functions of `compat` share: raw values from DSL ones and back, and the wrapper of each function."""

from collections.abc import Callable
from functools import wraps
from math import prod
from typing import Any

import cutlass
from cutlass import cute

from cula_core.dsl import mlir, trace
from cula_core.errors import ArgumentError


def emitting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give `function` the keywords `loc` and `ip`, and put its name in its errors."""

    @wraps(function)
    def emit(*arguments: Any, loc: Any = None, ip: Any = None, **keywords: Any) -> Any:
        try:
            require(trace.tracing(), "it was called outside any @cute.jit or @cute.kernel function")
            with trace.emitting_at(loc or trace.caller_location(), ip):
                return function(*arguments, **keywords)
        except ArgumentError as error:
            raise ArgumentError(f"compat.{function.__name__}: {error}.") from None

    return emit


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ArgumentError(problem)


def as_raw(value: Any) -> Any:
    if isinstance(value, (bool, int, float)):
        value = cutlass.as_numeric(value)
    if hasattr(value, "ir_value"):
        return value.ir_value()
    bits = value if isinstance(value, mlir.ir.Value) else getattr(value, "result", None)
    require(isinstance(bits, mlir.ir.Value), f"it takes traced values, not this {type(value).__name__}")
    return bits


def type_of(dtype: Any) -> Any:
    """The MLIR type of a DSL class, or an MLIR type as it is."""
    return getattr(dtype, "mlir_type", dtype)


def length_of(bits: Any) -> int:
    """The length of a vector, or 0 for a scalar."""
    return prod(mlir.ir.VectorType(bits.type).shape) if str(bits.type).startswith("vector") else 0


def dtype_of(bits: Any) -> Any:
    element = mlir.ir.VectorType(bits.type).element_type if length_of(bits) else bits.type
    require(not str(element).startswith("!"), f"it takes numbers, not {bits.type}")
    return cutlass.Numeric.from_mlir_type(element)


def width_of(bits: Any) -> int:
    return int(dtype_of(bits).width) * max(length_of(bits), 1)


def as_typed(bits: Any, *, unsigned: bool = False) -> Any:
    """A raw number or vector as a DSL one. Any other value, such as a struct, has no DSL class and stays raw."""
    if "!" in str(bits.type):
        return bits
    dtype = dtype_of(bits)
    if unsigned and issubclass(dtype, cutlass.Integer) and dtype.width > 1:
        dtype = getattr(cutlass, f"Uint{dtype.width}")
    return (
        cute.TensorSSA(bits, tuple(mlir.ir.VectorType(bits.type).shape), dtype)
        if length_of(bits)
        else dtype(bits)
    )


def bits_as(bits: Any, mlir_type: Any) -> Any:
    if bits.type == mlir_type:
        return bits
    vectors = bool(length_of(bits)) + str(mlir_type).startswith("vector")
    return (mlir.arith, mlir.llvm, mlir.vector)[vectors].bitcast(mlir_type, bits)
