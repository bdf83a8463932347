"""Ops outside a kernel. The bit counts do not branch, so they serve Python integers too."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Uint32, Uint64

from cula_core.dsl import mlir, scalars, trace
from cula_core.spec import Form, require


def popc(form: Form, x: Any) -> Any:
    return _result(_ones(_bits(form, x)), x)


def clz(form: Form, x: Any) -> Any:
    dtype = form.operands["x"].dtype
    if type(x) is int or not trace.tracing():
        return _result(dtype.width - _length(_bits(form, x)), x)
    # LLVM's own operation, so that migrated host code stays as it was. Its binding differs between builds.
    value, poison = scalars.numeric(x).ir_value(), {"is_zero_poison": mlir.ir.BoolAttr.get(False)}
    count = mlir.ir.Operation.create("llvm.intr.ctlz", [value.type], [value], poison)
    return Int32(dtype(count.result))


def bfind(form: Form, x: Any, shiftamt: bool) -> Any:
    dtype = form.operands["x"].dtype
    may_be_negative = x < 0 if type(x) is int else dtype.signed
    length = _result(_length(_bits(form, x ^ x >> dtype.width - 1 if may_be_negative else x)), x)
    none_found = (length - 1) >> 31
    return (dtype.width - length) | none_found if shiftamt else length - 1


def through_math(name: str) -> Callable[..., Any]:
    """The host's form of an op without modifiers, which is the function `name` of MLIR's `math` dialect."""

    def on_host(form: Form, **arguments: Any) -> Any:
        modifiers = [
            key for key, value in arguments.items() if key not in form.operands and value not in ("rn", False)
        ]
        require(trace.tracing(), "it was called outside any @cute.jit or @cute.kernel function")
        require(not modifiers, f"`{', '.join(modifiers)}` needs a kernel, and this is host code")
        values = [
            form.operands[key].convert(value) for key, value in arguments.items() if key in form.operands
        ]
        return type(values[0])(getattr(mlir.math, name)(*(value.ir_value() for value in values)))

    return on_host


def _bits(form: Form, x: Any) -> Any:
    """The bits of `x`, with zeros above: as an `int` if it is one, and else as a `Uint64`."""
    width = form.operands["x"].dtype.width
    if type(x) is int:
        scalars.constant(x, form.operands["x"].dtype)
        return x % (1 << width)
    bits = Uint64(scalars.numeric(x))
    return bits if width == 64 else bits & Uint64(0xFFFFFFFF)


def _length(bits: Any) -> Any:
    for shift in (1, 2, 4, 8, 16, 32):
        bits |= bits >> _like(bits, shift)
    return _ones(bits)


def _ones(bits: Any) -> Any:
    for shift in (1, 2, 4, 8, 16, 32):
        mask = _like(bits, ((1 << 64) - 1) // ((1 << shift) + 1))
        bits = (bits & mask) + (bits >> _like(bits, shift) & mask)
    return bits


def _like(bits: Any, constant: int) -> Any:
    return type(bits)(constant)


def _result(count: Any, x: Any) -> Any:
    return count if type(x) is int else Int32(Uint32(count))
