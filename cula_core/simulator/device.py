"""The simulated card, and the launch of one kernel on it."""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any
from weakref import WeakValueDictionary

from cula_core.simulator import native
from cula_core.simulator.errors import NotModelledError, SimulationError
from cula_core.simulator.ptx import SHARED_START, Kernel, read_kernel
from cula_core.simulator.translate import stack_size, to_c
from cula_core.spec import targets

Extents = tuple[int, ...]

_LOCK = threading.Lock()
_MAX_GRID = ((1 << 31) - 1, 65535, 65535)

storages: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The live torch storages whose addresses have been asked for. Global memory is these and nothing else."""


@dataclass(frozen=True)
class Device:
    arch: str
    processors: int
    reverse: bool

    @property
    def capability(self) -> tuple[int, int]:
        return targets.capability(self.arch)

    @property
    def shared_capacity(self) -> int:
        """The bytes of shared memory that a block may have."""
        major, minor = self.capability
        return (227 if major in (9, 10, 11) else 163 if (major, minor) in ((8, 0), (8, 7)) else 99) << 10

    def launch(
        self, ptx: str, name: str, grid: Extents, block: Extents, shared: int, arguments: Sequence[int]
    ) -> None:
        """Run the entry `name` to its end. `arguments` holds the address of each parameter's value."""
        kernel, library = _loaded(ptx, name)
        self._check(kernel, grid, block, shared)
        parameters = ctypes.create_string_buffer(kernel.sizes["param"] + 1)
        for index, (offset, size) in enumerate(kernel.parameters):
            ctypes.memmove(ctypes.addressof(parameters) + offset, arguments[index], size)
        launch = _Launch(
            *(ctypes.cast(library.kernel, ctypes.c_void_p), ctypes.addressof(parameters)),
            *(grid, block, kernel.sizes["param"], kernel.dynamic_shared + shared, shared),
            *(stack_size(kernel), self.processors, self.reverse),
        )
        live, runtime = list(storages.values()), native.runtime()
        with _LOCK:
            for storage in live:
                runtime.sim_allow(ctypes.c_void_p(storage.data_ptr()), ctypes.c_uint64(storage.nbytes()))
            library.prepare()
            if runtime.sim_run(ctypes.byref(launch)):
                message = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(runtime, "sim_message")))
                line = ctypes.c_int.in_dll(runtime, "sim_line").value
                text = next((each.text for each in kernel.statements if each.line == line), "")
                raise SimulationError(f"{message.decode()}\n  PTX line {line}: {text}\n  in {name[:100]}")

    def _check(self, kernel: Kernel, grid: Extents, block: Extents, shared: int) -> None:
        if prod(kernel.directive("reqnctapercluster") or ()) > 1:
            raise NotModelledError("The simulator does not model clusters of several blocks. Run on a GPU.")
        shared += kernel.dynamic_shared - SHARED_START
        most = prod(kernel.directive("maxntid") or (1024,))
        if not all(0 < extent <= limit for extent, limit in zip(grid, _MAX_GRID, strict=True)):
            fault = f"each extent of the grid {grid} must be from 1 up to {_MAX_GRID}"
        elif not 0 < prod(block) <= most or (kernel.directive("reqntid") or block) != block:
            fault = f"it was not compiled for a block of {block}"
        elif shared > self.shared_capacity:
            fault = f"it asks for {shared} bytes of shared memory, and {self.arch} has {self.shared_capacity}"
        else:
            return
        raise SimulationError(f"Cannot launch {kernel.name[:100]}: {fault}.")


active: list[Device] = []
"""The devices of the `simulate` blocks that are open, innermost last."""


class _Launch(ctypes.Structure):
    """`Launch` of simulator.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "parameters")),
        *((name, ctypes.c_uint32 * 3) for name in ("grid", "block")),
        *((name, ctypes.c_uint32) for name in ("parameter_size", "shared_end", "dynamic_shared")),
        *((name, ctypes.c_uint32) for name in ("stack_size", "processors", "reverse")),
    )


@lru_cache(maxsize=64)
def _loaded(ptx: str, name: str) -> tuple[Kernel, ctypes.CDLL]:
    kernel = read_kernel(ptx, name)
    return kernel, native.load_kernel(to_c(kernel))
