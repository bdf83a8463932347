"""The card's global memory, which lies in the host's: what the driver allocated, and tensors whose address is out."""

import ctypes
from typing import Any
from weakref import WeakValueDictionary

_ALIGNMENT = 512


class _Allocation:
    """It has the two methods of a torch storage that say where it is. Its floats start as NaN."""

    def __init__(self, size: int) -> None:
        self._size, self._buffer = size, ctypes.create_string_buffer(size + _ALIGNMENT)
        ctypes.memset(self._buffer, 255, size + _ALIGNMENT)

    def data_ptr(self) -> int:
        start = ctypes.addressof(self._buffer)
        return start + -start % _ALIGNMENT

    def nbytes(self) -> int:
        return self._size


_allocations: dict[int, _Allocation] = {}
_exposed: WeakValueDictionary[int, Any] = WeakValueDictionary()


def allocate(size: int) -> int:
    allocation = _Allocation(size)
    _allocations[allocation.data_ptr()] = allocation
    return allocation.data_ptr()


def free(address: int) -> None:
    _allocations.pop(address, None)


def expose(storage: Any) -> None:
    """A torch storage is global memory from now on, for as long as it lives."""
    _exposed[id(storage)] = storage


def regions() -> list[Any]:
    """All that a kernel may touch, each with `data_ptr()` and `nbytes()`."""
    return [*_allocations.values(), *_exposed.values()]
