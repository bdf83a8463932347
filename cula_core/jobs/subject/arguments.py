"""Describe what a target passes to a compiled function, in words that are the same in every run."""

import ctypes
import dataclasses
import enum
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings import driver
from cutlass import cute

from cula_core.jobs.subject.memory import Memory, Stretch, UnknownError, is_table

_MAX_DEPTH = 12
_CONSTANT = "a constant"


@dataclass(frozen=True)
class Argument:
    """One number, tensor or other single value. `place` is its position, such as `2` or, in a tuple, `2.0`.

    `memory` says which memory it refers to. If it is `unknown`, `value` says only what kind of thing it is.
    """

    place: str
    value: str
    memory: str = ""
    unknown: bool = False

    @property
    def is_passed(self) -> bool:
        """Whether the host code has a parameter for it."""
        return self.value not in ("None", _CONSTANT)


def describe(values: Sequence[Any], memory: Memory) -> list[Argument]:
    """The single values within `values`, in order."""
    return [each for index, value in enumerate(values) for each in _within(str(index), value, memory, 0)]


def tensors_in(value: Any) -> Iterator[Any]:
    """The torch tensors in nested tuples, lists and dictionaries."""
    if _is_a(value, "torch", "Tensor"):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def _within(place: str, value: Any, memory: Memory, depth: int) -> Iterator[Argument]:
    try:
        if (single := _single(value, memory)) is not None:
            yield Argument(place, *single)
            return
        if depth == _MAX_DEPTH:
            raise UnknownError(f"nested more than {_MAX_DEPTH} deep")
        parts = _parts(value)
    except UnknownError as error:
        yield Argument(place, str(error), unknown=True)
        return
    for key, part in parts.items():
        yield from _within(f"{place}.{key}", part, memory, depth + 1)


def _single(value: Any, memory: Memory) -> tuple[str, str] | None:
    """The `value` and `memory` of an `Argument`, or None for what has parts."""
    if isinstance(value, enum.Enum):
        return _single(value.value, memory)
    if value is None or isinstance(value, bool | float | str | bytes) or _is_a(value, "torch", "dtype"):
        return repr(value), ""
    if isinstance(value, int):
        return ("an address", place) if (place := memory.at(value)) else (str(int(value)), "")
    if isinstance(value, cutlass.Numeric | ctypes._SimpleCData):
        number = _single(value.value, memory)
        return number and (f"{type(value).__name__}({number[0]})", number[1])
    if inspect.isclass(value) or inspect.isroutine(value):  # what it does is in the code
        return _CONSTANT, ""
    if isinstance(value, driver.CUstream) or hasattr(value, "cuda_stream"):
        return f"stream {int(getattr(value, 'cuda_stream', value))}", ""
    if hasattr(value, "use_tvm_ffi_env_stream"):
        return "a stream", ""
    if type(value) is cute.runtime._FakeTensor:
        return str(value), ""
    if type(value) is cute.runtime._Pointer:
        return f"a pointer to {value.dtype}", memory.at(int(value._pointer)) or str(int(value._pointer))
    return _array(value if (source := memory.source_of(value)) is None else source, memory)


def _array(value: Any, memory: Memory) -> tuple[str, str] | None:
    if _is_a(value, "torch", "Tensor"):
        try:
            start, strides, width = value.data_ptr(), value.stride(), value.element_size()
        except RuntimeError:
            raise UnknownError(f"a {type(value).__name__} whose memory is not its value") from None
    elif _is_a(value, "tvm_ffi", "Tensor"):
        start, strides, width = value.data_ptr(), value.strides, value.dtype.itemsize
    elif _is_a(value, "numpy", "ndarray"):
        start, width = value.ctypes.data, value.itemsize
        strides = [stride // width for stride in value.strides]
    else:
        return None
    reaches = [(size - 1) * stride for size, stride in zip(value.shape, strides, strict=True)]
    first, count = sum(min(each, 0) for each in reaches), all(value.shape) * (1 + sum(map(abs, reaches)))
    stretch = Stretch(start + first * width, count * width, value, is_table(value.dtype))
    dtype = str(value.dtype).removeprefix("torch.")
    return f"{dtype}{list(value.shape)} with strides {list(strides)}", memory.describe(stretch)


def _parts(value: Any) -> Mapping[Any, Any]:
    """Fields go by position, as they do in the host code. Any other object is what it would be pickled as."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if dataclasses.is_dataclass(value):
        return dict(enumerate(getattr(value, each.name) for each in dataclasses.fields(value)))
    try:
        _, *recipe = value.__reduce_ex__(2)
    except Exception:
        raise UnknownError(f"a {type(value).__name__}, whose contents cannot be read") from None
    return dict(enumerate(list(each) if isinstance(each, Iterator) else each for each in recipe))


def _is_a(value: Any, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))
