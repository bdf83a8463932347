"""Links a compiled function's own host code, so that its calls into CUDA go to the simulator."""

import ctypes
import re
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cula_core.errors import NotModelledError
from cula_core.simulator import device, host_calls, ledger, native
from cula_core.simulator.errors import LaunchError, SimulationError

__tracebackhide__ = True  # pytest shows a hazard at the user's call

# What host code takes from CuTeDSL's runtime, which would ask for the real driver and end the process.
_INTO_CUDA = re.compile(rb"_cu(?:da)?[A-Z][A-Za-z0-9]+|cuda_dialect_\w+|CuteDSLRT_\w+")
_MOST_ARGUMENTS = 12

_call = threading.local()
"""The `error` of the call in progress, which cannot be raised through the host code."""


def tvm_ffi_entry(code: bytes, name: str) -> Callable[..., Any]:
    """The function `name` of an object that was exported for TVM-FFI."""
    import tvm_ffi

    library = _link({"host.o": code})
    address = ctypes.cast(library.cula_enter, ctypes.c_void_p).value
    enter = tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=library)
    return _guarded(library, f"__tvm_ffi_{name}", lambda *args: enter(*map(_as_tvm_ffi, args)))


def plain_entry(code: bytes, prefix: str, name: str) -> Callable[..., Any]:
    """The function `name` of an object that was dumped with `prefix`. It takes the addresses of its arguments."""
    library = _link({"host.o": code})
    if hasattr(library, f"{prefix}_cuda_init"):
        handle = ctypes.byref(ctypes.c_void_p())
        for step in ("init", "load"):
            _guarded(library, f"{prefix}_cuda_{step}", library.cula_enter)(handle)
    packed = _guarded(library, f"_mlir_{prefix}__mlir_ciface_{name}", library.cula_enter)

    def entry(*addresses: Any) -> int:
        status = ctypes.c_int()
        packed((ctypes.c_void_p * (len(addresses) + 1))(*addresses, ctypes.addressof(status)))
        if status.value:
            raise LaunchError(f"The host function failed with CUDA error {status.value}.")
        return 0

    return entry


def run_program(files: Iterable[Path]) -> int:
    """The result of `main`, in a C program that launches kernels which were exported inside `simulate()`."""
    library = _link({path.name: path.read_bytes() for path in files})
    status: int = _guarded(library, "main", library.cula_enter)()
    return status


def _guarded(library: ctypes.CDLL, name: str, enter: Callable[..., Any]) -> Callable[..., Any]:
    """The function `name`, raising what its calls into CUDA raise. `enter` calls the shim's `cula_enter`."""
    function = getattr(library, name)

    def call(*args: Any) -> Any:
        if not device.active:
            raise SimulationError(
                "This function was compiled for the simulator. Call it inside `simulate()`."
            )
        _call.error = None
        library.cula_choose(function)
        result = enter(*args)
        error, _call.error = _call.error, None
        if error is None:
            return result
        if isinstance(error, Exception) and not isinstance(error, LaunchError):
            ledger.note_fault(error)
        raise error

    return call


def _link(files: dict[str, bytes]) -> ctypes.CDLL:
    shim = Path(__file__).with_name("host_shim.c").read_bytes()
    names = {b"abort", *_INTO_CUDA.findall(b"\0".join(files.values()))} - {*_INTO_CUDA.findall(shim)}
    shim += b"".join(b"FORWARDED(%s)\n" % name for name in sorted(names))
    try:
        library = ctypes.CDLL(
            str(native.build({**files, "shim.c": shim}, "-Wl,-Bsymbolic", "-fno-builtin-abort"))
        )
    except OSError as error:
        refusal = NotModelledError(f"The host code calls something that the simulator lacks: {error}")
        ledger.note_fault(refusal)
        raise refusal from None
    ctypes.c_void_p.in_dll(library, "on_call").value = ctypes.cast(_on_call, ctypes.c_void_p).value
    return library


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
def _on_call(name: bytes, arguments: Any) -> bool:
    """Whether the call failed."""
    try:
        host_calls.call(name.decode(), arguments[:_MOST_ARGUMENTS])
    except BaseException as error:
        _call.error = error
        return True
    return False


def _as_tvm_ffi(value: Any) -> Any:
    """`value`, with each CPU tensor in it as a TVM-FFI tensor that says that it is on CUDA device 0."""
    import tvm_ffi

    if isinstance(value, tuple | list):
        return tuple(map(_as_tvm_ffi, value))
    return tvm_ffi.from_dlpack(value) if getattr(value, "is_cpu", False) else value
