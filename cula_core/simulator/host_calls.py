"""The calls that compiled host code makes into CUDA. Each takes its C arguments as integers, and raises if it fails."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from cutlass.base_dsl.common import DSLCudaRuntimeError

from cula_core.binary import ptx as reader
from cula_core.posing import driver, graphs, memory
from cula_core.posing.tensor_maps import encode_tiled
from cula_core.simulator import binaries, device, ledger
from cula_core.simulator.errors import LaunchError
from cula_core.simulator.kernel import read_kernel

__tracebackhide__ = True  # pytest shows a hazard at the user's call
_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4

_kernels: dict[int, tuple[int, str]] = {}
"""By its handle, a kernel's binary and name. A library's handle is the address of its binary."""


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


class _GridTooLargeError(LaunchError, DSLCudaRuntimeError):
    """Programs catch CuTeDSL's error, to find the largest cooperative grid."""

    def __init__(self) -> None:
        DSLCudaRuntimeError.__init__(self, 720, "cudaErrorCooperativeLaunchTooLarge")


class _CapturedLaunch:
    """It copies its arguments, and keeps alive the tensors that they may point to, as a graph's pool does."""

    def __init__(self, ptx: str, name: str, geometry: device.Geometry, addresses: Sequence[int]) -> None:
        sizes = [size for _, size in read_kernel(reader.read(ptx), name).parameters]
        values = (ctypes.string_at(addresses[index], size) for index, size in enumerate(sizes))
        self._kernel, self._values = (ptx, name, geometry), list(map(ctypes.create_string_buffer, values))
        self._alive = memory.regions()

    def __call__(self) -> None:
        with noting_faults():
            device.active[-1].launch(*self._kernel, list(map(ctypes.addressof, self._values)))


@contextmanager
def noting_faults() -> Iterator[None]:
    """A program may catch the error, so the ledger gets it too."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, LaunchError):
            ledger.note_fault(error)
        raise


def call(name: str, arguments: Sequence[int]) -> None:
    """`arguments` goes on past those that the function has, with whatever the registers and the stack held."""
    if name not in _CALLS:
        raise driver.not_modelled(f"{name.removeprefix('_')} in compiled host code")
    _CALLS[name](*arguments)


def _int(argument: int) -> int:
    """The upper half of a 32-bit argument's register is undefined."""
    return ctypes.c_int(argument).value


def _store(address: int, value: int, kind: Any = ctypes.c_int) -> None:
    kind.from_address(address).value = value


def _launch(configuration: int, kernel: int, arguments: int, *_: int) -> None:
    launch, (binary, name) = _Configuration.from_address(configuration), _kernels[kernel]
    attributes = launch.attributes[: launch.count]
    cluster = next((tuple(each.value[:3]) for each in attributes if each.id == _CLUSTER_DIMENSION), (1, 1, 1))
    geometry = device.Geometry(tuple(launch.grid), tuple(launch.block), cluster, launch.shared)
    addresses: Any = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))
    ptx, cooperates = (
        binaries.ptx_at(binary),
        any(each.value[0] for each in attributes if each.id == _COOPERATIVE),
    )
    if cooperates and not device.active[-1].holds_at_once(ptx, name, geometry):
        raise _GridTooLargeError
    if graphs.capturing:
        graphs.enqueue(_CapturedLaunch(ptx, name, geometry, addresses))
    else:
        device.active[-1].launch(ptx, name, geometry, addresses)


def _find_kernel(result: int, library: int, name: int, *_: int) -> None:
    _kernels[handle := len(_kernels) + 1] = library, ctypes.string_at(name).decode()
    _store(result, handle, ctypes.c_void_p)


def _encode_tiled(result: int, element: int, rank: int, address: int, *rest: int) -> None:
    def axes(start: int, kind: Any, count: int = _int(rank)) -> list[int]:
        return list(ctypes.cast(start, ctypes.POINTER(kind))[:count])

    extents, strides = axes(rest[0], ctypes.c_uint64), axes(rest[1], ctypes.c_uint64, _int(rank) - 1)
    box, steps = axes(rest[2], ctypes.c_uint32), axes(rest[3], ctypes.c_uint32)
    try:
        encoded = encode_tiled(_int(element), address, extents, strides, box, steps, *map(_int, rest[4:]))
    except ValueError as error:
        raise LaunchError(f"The driver refuses a tensor map: {error}.") from None
    ctypes.memmove(result, encoded, len(encoded))


def _require_success(status: int, *_: int) -> None:
    if _int(status):
        raise LaunchError(f"The host function failed with CUDA error {_int(status)}.")


def _abort(*_: int) -> NoReturn:
    raise LaunchError("The host function aborted, as it does when an assertion of its own fails.")


def _nothing(*_: int) -> None:
    pass


_CALLS = driver.by_name(
    {
        "_cudaLaunchKernelEx": _launch,
        "_cudaLibraryLoadData": lambda result, binary, *_: _store(result, binary, ctypes.c_void_p),
        "_cudaLibraryGetKernel": _find_kernel,
        "_cuTensorMapEncodeTiled": _encode_tiled,
        "_cuTensorMapReplaceAddress": lambda encoded, address, *_: _store(encoded, address, ctypes.c_void_p),
        "_cudaDeviceGetAttribute": lambda result, number, *_: _store(result, driver.attribute(_int(number))),
        "_cudaGetDevice _cuDeviceGet _cuKernelGetAttribute": lambda result, *_: _store(result, 0),
        "_cudaGetDeviceCount _cudaOccupancyMaxActiveBlocksPerMultiprocessor": lambda result, *_: _store(
            result, 1
        ),
        "_cudaMalloc _cudaMallocAsync _cudaMallocHost _cudaMallocManaged": (
            lambda result, size, *_: _store(result, memory.allocate(size), ctypes.c_void_p)
        ),
        "_cudaFree _cudaFreeAsync _cudaFreeHost": lambda address, *_: memory.free(address),
        "_cudaMemcpy _cudaMemcpyAsync": driver.copy,
        "_cudaMemset _cudaMemsetAsync": driver.fill,
        "_cudaStreamCreate _cudaEventCreate": lambda result, *_: _store(
            result, driver.HANDLE, ctypes.c_void_p
        ),
        "cuda_dialect_assert_success cuda_dialect_print_on_error": _require_success,
        "abort": _abort,
        "_cudaSetDevice _cudaFuncSetAttribute _cudaKernelSetAttributeForDevice _cudaLibraryUnload": _nothing,
        "_cudaDeviceSynchronize _cudaStreamSynchronize _cudaStreamWaitEvent _cudaEventRecord": _nothing,
        "_cudaStreamDestroy _cudaEventDestroy": _nothing,
    }
)
