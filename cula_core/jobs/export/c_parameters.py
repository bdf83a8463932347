"""What a compiled function reads, argument by argument, in the terms of C.

Python's arguments give names and meaning. Every width comes from the lowered signature, because what CuTeDSL
says of an argument is not always what its code reads. Where the two cannot be matched up, nothing is described.
"""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_origin

import cutlass
from cuda.bindings import driver, runtime
from cutlass import cute

from cula_core.errors import UnsupportedError

Kind = Literal["tensor", "pointer", "stream", "scalar"]

_TENSOR = re.compile(r"struct<\(ptr(?:<\d>)?, ((?:struct<\(|\)>|, |i32|i64)+)")
_SCALARS = {"i1": "uint8_t", "f16": "uint16_t", "bf16": "uint16_t", "f32": "float", "f64": "double"}
_SCALARS |= {f"i{width}": f"int{width}_t" for width in (8, 16, 32, 64)}


@dataclass(frozen=True)
class Dimensions:
    """A tensor's shape or its strides. `mask` marks the dynamic entries, and `width` is 0 if there are none."""

    mask: tuple[bool, ...] = ()
    width: int = 0


@dataclass(frozen=True)
class Value:
    """One value of the lowered signature. `source` is the Python argument."""

    kind: Kind
    c_type: str = ""
    llvm_type: str = ""
    shape: Dimensions = Dimensions()
    strides: Dimensions = Dimensions()
    source: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class Parameter:
    """One argument. The values of a list or tuple are all equal."""

    name: str
    values: tuple[Value, ...]
    is_list: bool


def describe(fn: Any, args: Sequence[Any], types: list[str] | None) -> list[Parameter]:
    """The parameters of `fn`, compiled for `args` to a function that reads the LLVM `types`."""
    if types is None:
        raise UnsupportedError(
            "Cannot export a function that returns a value, or one compiled for TVM-FFI. Return nothing, "
            "and leave out --enable-tvm-ffi and CUTE_DSL_ENABLE_TVM_FFI."
        )
    arguments = [(name, argument, _members(name, argument)) for name, argument in _dynamic(fn, args)]
    if (count := sum(len(members) for *_, members in arguments)) != len(types):
        raise UnsupportedError(
            f"Cannot export: the arguments {', '.join(name for name, *_ in arguments)} make {count} values, "
            f"and the compiled function reads {len(types)}. Annotate compile-time ones as cutlass.Constexpr."
        )
    remaining = iter(types)
    return [
        Parameter(
            name, _alike(name, [_value(name, each, next(remaining)) for each in members]), _is_list(argument)
        )
        for name, argument, members in arguments
        if members
    ]


def _dynamic(fn: Any, args: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    bound = inspect.signature(fn, eval_str=True).bind(*args)
    bound.apply_defaults()
    for name, argument in bound.arguments.items():
        annotation = bound.signature.parameters[name].annotation
        constant = (get_origin(annotation) or annotation) is cutlass.Constexpr or isinstance(argument, type)
        if argument is not None and not constant:
            yield name, argument


def _is_list(argument: Any) -> bool:
    return isinstance(argument, (list, tuple))


def _members(name: str, argument: Any) -> list[tuple[Kind, Any]]:
    return [(_kind(name, each), each) for each in (argument if _is_list(argument) else [argument])]


def _kind(name: str, argument: Any) -> Kind:
    if isinstance(argument, cute.Tensor):
        return "tensor"
    if isinstance(argument, cute.Pointer):
        return "pointer"
    if isinstance(argument, (driver.CUstream, runtime.cudaStream_t, type(cute.runtime.make_fake_stream()))):
        return "stream"
    if isinstance(argument, (cutlass.Numeric, cute.SymInt, int, float)):
        return "scalar"
    raise _refusal(
        name,
        f"C has no form for a {type(argument).__name__}. Pass CuTe tensors, pointers, numbers, a stream or flat "
        "lists of one of those, and annotate compile-time arguments as cutlass.Constexpr",
    )


def _value(name: str, member: tuple[Kind, Any], llvm_type: str) -> Value:
    kind, source = member
    if kind == "tensor" and (match := _TENSOR.fullmatch(llvm_type)):
        widths = [int(width) for width in re.findall(r"i(\d+)", match[1])]
        shape, strides = source.dynamic_shapes_mask, source.dynamic_strides_mask
        if len(widths) == sum(shape) + sum(strides):
            return Value(
                kind,
                shape=_dimensions(name, "extents", shape, widths[: sum(shape)]),
                strides=_dimensions(name, "strides", strides, widths[sum(shape) :]),
                source=source,
            )
    elif kind in ("pointer", "stream") and llvm_type.startswith("ptr"):
        return Value(kind, "void *" if kind == "pointer" else "struct CUstream_st *", source=source)
    elif kind == "scalar" and (c_type := _SCALARS.get(llvm_type)):
        unsigned = c_type.startswith("int") and not getattr(source, "signed", True)
        return Value(kind, "u" * unsigned + c_type, llvm_type, source=source)
    raise _refusal(name, f"it is a {kind}, which the compiled function reads as {llvm_type}")


def _dimensions(name: str, what: str, mask: Sequence[int], widths: list[int]) -> Dimensions:
    if len(set(widths)) > 1:
        raise _refusal(
            name,
            f"it mixes 32- and 64-bit dynamic {what}, and C holds them in one array. "
            "Make them all with cute.sym_int32 or all with cute.sym_int64",
        )
    return Dimensions(tuple(map(bool, mask)), max(widths, default=0))


def _alike(name: str, values: list[Value]) -> tuple[Value, ...]:
    for index, value in enumerate(values):
        for (what, first), other in zip(_traits(values[0]).items(), _traits(value).values(), strict=True):
            if first != other:
                raise _refusal(
                    name,
                    f"members 0 and {index} differ in {what} ({first} and {other}), and C holds them in one "
                    "array. Make them alike, or pass them as separate arguments",
                )
    return tuple(values)


def _traits(value: Value) -> dict[str, object]:
    return {
        "type": value.llvm_type or value.kind,
        "signedness": value.c_type,
        "shape mask": value.shape.mask,
        "stride mask": value.strides.mask,
        "shape width": value.shape.width,
        "stride width": value.strides.width,
    }


def _refusal(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"Cannot export the argument {name!r}: {reason}.")
