"""Shared memory: how much a block may have, and layouts of it with named fields."""

from types import SimpleNamespace
from typing import Any

from cutlass import Int32, cute

import cula_core


class Array:
    """`count` items end to end. An item is a number of bytes, an `Array` or a `Struct`."""

    def __init__(self, count: int, item: "Field") -> None:
        self.item, self.size = item, count * _size(item)

    def at(self, address: Any) -> Any:
        """The array at `address`. Indexing it gives an item's address, or its own fields."""
        return _Items(self.item, address)


class Struct:
    """Named fields end to end, with no padding. A field is a number of bytes, an `Array` or a `Struct`."""

    def __init__(self, **fields: "Field") -> None:
        self.fields, self.offsets, self.size = fields, dict[str, int](), 0
        for name, field in fields.items():
            self.offsets[name] = self.size
            self.size += _size(field)

    def at(self, address: Any) -> Any:
        """The struct at `address`. An attribute of it is that field's address, or its own fields."""
        return SimpleNamespace(
            **{name: _place(field, address + self.offsets[name]) for name, field in self.fields.items()}
        )


Field = int | Array | Struct


class _Items:
    def __init__(self, item: Field, address: Any) -> None:
        self._item, self._address = item, address

    def __getitem__(self, index: Any) -> Any:
        return _place(self._item, self._address + index * _size(self._item))


def _size(field: Field) -> int:
    return field if isinstance(field, int) else field.size


def _place(field: Field, address: Any) -> Any:
    return address if isinstance(field, int) else field.at(address)


def dynamic_shared(alignment: int = 16) -> Int32:
    """The address of the shared memory that the launch asked for."""
    return Int32(cute.arch.get_dyn_smem(Int32, alignment=alignment).toint())


def shared_capacity(arch: str | None = None) -> int:
    """The bytes that a block may have on `arch`: by default, on what is being compiled for."""
    arch = cula_core.current_arch(arch)
    return (227 if arch.startswith(("sm_9", "sm_10", "sm_11")) else 163 if arch == "sm_80" else 99) << 10


def swizzled(row: Any, piece: Any, width: int) -> Any:
    """Where TMA and the tensor cores keep a row's 16-byte `piece`, among rows of `width` bytes.

    The result is an offset from the first row, which starts on a multiple of 1024 bytes.
    """
    start = row * width
    return start + (piece ^ (start >> 7 & width // 16 - 1)) * 16
