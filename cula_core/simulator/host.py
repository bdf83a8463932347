"""Links a compiled function's own host code, so that its calls into CUDA go to the simulator."""

import ctypes
import threading
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from cula_core.simulator import binaries, device, native
from cula_core.simulator.errors import NotModelledError, SimulationError
from cula_core.simulator.tensors import as_tvm_ffi

__tracebackhide__ = True  # pytest shows a hazard at the user's call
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


_call = threading.local()
"""The `error` of the call in progress, which cannot be raised through the host code, and the `memory` it took."""


def simulated(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which runs linked host code, raising what its launches raise."""

    @wraps(function)
    def call(*args: Any) -> Any:
        if not device.active:
            raise SimulationError(
                "This function was compiled for the simulator. Call it inside `simulate()`."
            )
        _call.error, _call.memory = None, []
        try:
            return function(*args)
        finally:
            error, _call.error, _call.memory = _call.error, None, []
            if error is not None:
                raise error

    return call


def tvm_ffi_entry(code: bytes, name: str) -> Callable[..., Any]:
    """The function `name` of an object that was exported for TVM-FFI."""
    import tvm_ffi

    library = _link({"host.o": code})
    address = ctypes.cast(getattr(library, f"__tvm_ffi_{name}"), ctypes.c_void_p).value
    entry = tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=library)
    return simulated(lambda *args: entry(*as_tvm_ffi(args)))


def plain_entry(code: bytes, prefix: str, name: str) -> Callable[..., Any]:
    """The function `name` of an object that was dumped with `prefix`. It takes the addresses of its arguments."""
    library = _link({"host.o": code})
    if hasattr(library, f"{prefix}_cuda_init"):
        handle = ctypes.byref(ctypes.c_void_p())
        library[f"{prefix}_cuda_init"](handle)
        library[f"{prefix}_cuda_load"](handle)
    packed = library[f"_mlir_{prefix}__mlir_ciface_{name}"]

    def entry(*addresses: Any) -> int:
        status = ctypes.c_int()
        packed((ctypes.c_void_p * (len(addresses) + 1))(*addresses, ctypes.addressof(status)))
        if status.value:
            raise SimulationError(f"The host function failed with CUDA error {status.value}.")
        return 0

    return simulated(entry)


def run_program(files: Iterable[Path]) -> int:
    """The result of `main`, in a C program that launches kernels which were exported inside `simulate()`."""
    status: int = simulated(_link({path.name: path.read_bytes() for path in files}).main)()
    return status


def _link(files: dict[str, bytes]) -> ctypes.CDLL:
    shim = Path(__file__).with_name("host_shim.c").read_bytes()
    try:
        library = ctypes.CDLL(str(native.build({**files, "shim.c": shim}, "-Wl,-Bsymbolic")))
    except OSError as error:
        raise NotModelledError(f"The host code calls something that the simulator lacks: {error}") from None
    for name, callback in _CALLBACKS.items():
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
    return library


def _launch(pointer: Any, binary: int, name: bytes, arguments: Any) -> None:
    launch = pointer.contents
    attributes = launch.attributes[: launch.count]
    cluster = next((tuple(each.value[:3]) for each in attributes if each.id == _CLUSTER_DIMENSION), (1, 1, 1))
    geometry = device.Geometry(tuple(launch.grid), tuple(launch.block), cluster, launch.shared)
    try:
        if _call.error is None:
            device.active[-1].launch(binaries.ptx_at(binary), name.decode(), geometry, arguments)
    except BaseException as error:
        _call.error = error


def _attribute(attribute: int) -> int:
    """The value of a `cudaDeviceAttr`."""
    card = device.active[-1].card
    major, minor = card.capability
    shared = {8: 48 << 10, 81: card.shared_capacity + 1024, 97: card.shared_capacity}
    return {16: card.processors, 38: card.l2_cache, 75: major, 76: minor, **shared}.get(attribute, 0)


def _allocate(size: int) -> int:
    _call.memory.append(torch.empty(size, dtype=torch.uint8))
    address: int = _call.memory[-1].data_ptr()
    return address


_CALLBACKS = {
    "on_launch": ctypes.CFUNCTYPE(
        None,
        ctypes.POINTER(_Configuration),
        ctypes.c_void_p,
        ctypes.c_char_p,
        ctypes.POINTER(ctypes.c_void_p),
    )(_launch),
    "on_attribute": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(_attribute),
    "on_allocate": ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(_allocate),
}
