"""Arithmetic on thread and block indices."""

from typing import Any

from cutlass import Int32, Uint32


def mod(index: Any, size: Any) -> Int32:
    """`index % size`, for an index that is not negative. CuTeDSL 4.9 warns of every signed `%`."""
    return Int32(Uint32(index) % Uint32(size))
