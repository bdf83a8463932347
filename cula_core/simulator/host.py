"""Runs a compiled function's own host code, with its kernel launches going to the simulator."""

import ctypes
import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from cula_core.dsl.host_code import exporting
from cula_core.simulator import device, native
from cula_core.simulator.errors import NotModelledError, SimulationError
from cula_core.simulator.tensors import as_cuda_dlpack

_CLUSTER_DIMENSION = 4


class _Attribute(ctypes.Structure):
    """`cudaLaunchAttribute`."""

    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint32 * 16))


class _Configuration(ctypes.Structure):
    """`cudaLaunchConfig_t`."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", ctypes.c_uint32),
    )


_OnLaunch = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_Configuration), ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p)
)
_call = threading.local()
"""The `ptx` of the call in progress, and its `error`, which cannot be raised through the host code."""


class SimulatedFunction:
    """Stands in for the result of `cute.compile`. It is linked at its first call."""

    def __init__(self, function: Any, ptx: str) -> None:
        self._function, self._ptx = function, ptx

    def __call__(self, *args: Any) -> None:
        if not device.active:
            raise SimulationError(
                "This function was compiled for the simulator. Call it inside `simulate()`."
            )
        entry = self._entry
        _call.ptx, _call.error = self._ptx, None
        entry(*args)
        if _call.error is not None:
            raise _call.error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    @cached_property
    def _entry(self) -> Callable[..., Any]:
        through_tvm_ffi = type(self._function).__name__.startswith("TVMFFI")
        with exporting(self._function):
            return self._tvm_ffi_entry() if through_tvm_ffi else self._plain_entry()

    def _tvm_ffi_entry(self) -> Callable[..., Any]:
        import tvm_ffi

        with TemporaryDirectory() as directory:
            self._function.export_to_c(f"{directory}/host.o", function_name="entry")
            library = _link({"host.o": Path(directory, "host.o").read_bytes()})
        address = ctypes.cast(library["__tvm_ffi_entry"], ctypes.c_void_p).value
        entry = tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=library)
        return lambda *args: entry(*as_cuda_dlpack(args))

    def _plain_entry(self) -> Callable[..., Any]:
        library = _link({"host.o": self._function.dump_to_object("entry")})
        handle = ctypes.pointer(ctypes.c_void_p())
        library.entry_cuda_init(ctypes.byref(handle))
        library.entry_cuda_load(handle)
        packed = library[f"_mlir_entry__mlir_ciface_{self._function.function_name}"]

        def entry(*args: Any) -> None:
            addresses, _alive = self._function.generate_execution_args(*args)
            status = ctypes.c_int()
            packed((ctypes.c_void_p * (len(addresses) + 1))(*addresses, ctypes.addressof(status)))
            if status.value:
                raise SimulationError(f"The host function failed with CUDA error {status.value}.")

        return entry


def run_program(files: Iterable[Path], ptx: str) -> int:
    """The result of `main`, in a C program that launches the exported kernels of `ptx`."""
    library = _link({path.name: path.read_bytes() for path in files})
    _call.ptx, _call.error, _call.memory = ptx, None, []
    status: int = library.main()
    _call.memory.clear()
    if _call.error is not None:
        raise _call.error
    return status


def _link(files: dict[str, bytes]) -> ctypes.CDLL:
    shim = Path(__file__).with_name("host_shim.c").read_bytes()
    library = ctypes.CDLL(str(native.build({**files, "shim.c": shim}, "-Wl,-Bsymbolic")))
    for name, callback in _CALLBACKS.items():
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
    return library


def _launch(pointer: Any, name: bytes, arguments: Any) -> int:
    launch = pointer.contents
    try:
        for attribute in launch.attributes[: launch.count]:
            if attribute.id == _CLUSTER_DIMENSION and prod(attribute.value[:3]) > 1:
                raise NotModelledError(
                    "The simulator does not model clusters of several blocks. Run on a GPU."
                )
        if _call.error is None:
            grid, block = tuple(launch.grid), tuple(launch.block)
            device.active[-1].launch(_call.ptx, name.decode(), grid, block, launch.shared, arguments)
    except BaseException as error:
        _call.error = error
    return 0


def _attribute(attribute: int) -> int:
    """The value of a `cudaDeviceAttr`."""
    card = device.active[-1]
    major, minor = card.capability
    shared = {8: 48 << 10, 81: card.shared_capacity + 1024, 97: card.shared_capacity}
    return {16: card.processors, 75: major, 76: minor, **shared}.get(attribute, 0)


def _allocate(size: int) -> int:
    _call.memory.append(torch.empty(size, dtype=torch.uint8))
    address: int = _call.memory[-1].data_ptr()
    return address


_CALLBACKS = {
    "on_launch": _OnLaunch(_launch),
    "on_attribute": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(_attribute),
    "on_allocate": ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(_allocate),
}
