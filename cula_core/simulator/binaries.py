"""The PTX of each GPU binary that was compiled for the simulator.

It is kept on disk, because a library may store a compiled function in a cache of its own and load it in a later run.
"""

import ctypes
import hashlib
from functools import lru_cache

from cula_core.binary.store import Entry
from cula_core.simulator import native
from cula_core.simulator.errors import SimulationError

_HEADER = 16


def remember(binary: bytes, ptx: str) -> None:
    _entry(binary).write(ptx.encode())


@lru_cache(maxsize=256)
def ptx_at(address: int) -> str:
    """The PTX of the fat binary at `address`, in a library that stays loaded."""
    if (ptx := _entry(ctypes.string_at(address, _size(ctypes.string_at(address, _HEADER)))).read()) is None:
        raise SimulationError(
            "This kernel was compiled outside `simulate()`, so its PTX is not known. Compile it inside. If a "
            "library loaded it from a cache of its own, turn that cache off or give it another directory."
        )
    return ptx.decode()


def _size(binary: bytes) -> int:
    return _HEADER + int.from_bytes(binary[8:_HEADER], "little")


def _entry(binary: bytes) -> Entry:
    return Entry(native.directory(), hashlib.sha256(binary[: _size(binary)]).hexdigest()[:32])
