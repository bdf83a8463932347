"""Links a compiled function's own host code, so that its calls into CUDA go to the simulator."""

import ctypes
import hashlib
import io
import os
import re
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from elftools.elf.elffile import ELFFile

from cula_core.errors import NotModelledError
from cula_core.simulator import device, host_calls, ledger, native
from cula_core.simulator.errors import LaunchError, SimulationError

__tracebackhide__ = True  # pytest shows a hazard at the user's call

# What host code takes from CuTeDSL's runtime, which would ask for the real driver and end the process.
_INTO_CUDA = re.compile(rb"_cu(?:da)?[A-Z][A-Za-z0-9]+|cuda_dialect_\w+|CuteDSLRT_\w+")
_MOST_ARGUMENTS = 12

_call = threading.local()
"""The `error` of the call in progress, which cannot be raised through the host code."""


def load(code: bytes) -> ctypes.CDLL:
    """`code` is an object file or a shared library."""
    if ELFFile(io.BytesIO(code))["e_type"] != "ET_DYN":
        return _link({"host.o": code})
    # The loader binds a file only once, so this copy is one that the program cannot have loaded.
    copy = native.directory() / f"{hashlib.sha256(code).hexdigest()[:32]}.so"
    with TemporaryDirectory(dir=copy.parent) as scratch:
        (written := Path(scratch, copy.name)).write_bytes(code)
        written.replace(copy)
    return _link({}, copy)


def tvm_ffi_entry(library: ctypes.CDLL, name: str) -> Callable[..., Any]:
    """The function `name` of code that was exported for TVM-FFI."""
    import tvm_ffi

    address = ctypes.cast(library.cula_enter, ctypes.c_void_p).value
    enter = tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=library)
    return _guarded(library, f"__tvm_ffi_{name}", lambda *args: enter(*map(_as_tvm_ffi, args)))


def plain_entry(library: ctypes.CDLL, prefix: str, symbol: str) -> Callable[..., Any]:
    """A function of code that was dumped with `prefix`. It takes the addresses of its arguments."""
    if hasattr(library, f"{prefix}_cuda_init"):
        handle = ctypes.byref(ctypes.c_void_p())
        for step in ("init", "load"):
            _guarded(library, f"{prefix}_cuda_{step}", library.cula_enter)(handle)
    packed = _guarded(library, symbol, library.cula_enter)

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
        with host_calls.noting_faults():
            raise error

    return call


def _link(files: dict[str, bytes], shared: Path | None = None) -> ctypes.CDLL:
    """A `shared` library cannot be linked in. It is loaded with the shim, where it looks first for what it lacks."""
    shim = Path(__file__).with_name("host_shim.c").read_bytes()
    code = shared.read_bytes() if shared else b"\0".join(files.values())
    names = {b"abort", *_INTO_CUDA.findall(code)} - {*_INTO_CUDA.findall(shim)}
    shim += b"".join(b"FORWARDED(%s)\n" % name for name in sorted(names))
    flags = ["-Wl,-Bsymbolic", "-fno-builtin-abort", *(["-Wl,--no-as-needed", str(shared)] if shared else [])]
    try:
        built = native.build({**files, "shim.c": shim}, *flags)
        library = ctypes.CDLL(str(built), os.RTLD_DEEPBIND if shared else ctypes.DEFAULT_MODE)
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
