"""The card's driver and runtime, as Python reaches them through `cuda.bindings`.

Every function of the two modules is replaced, so no call gets through to a real card. Work is done before its call
returns, so streams and events stand for nothing. A function that has no answer here raises `NotModelledError`.
"""

import ctypes
import math
import re
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

from cuda.bindings import driver, runtime

from cula_core.errors import NotModelledError
from cula_core.posing import graphs, memory
from cula_core.posing.card import MEMORY, PROPERTIES, posed
from cula_core.posing.patches import Patches
from cula_core.posing.tensor_maps import encode_tiled

HANDLE = 0x100
"""The value of every context, stream, event, library and function."""


class _Refusal(Exception):
    """The call returns CUDA's error of this number, and None for its one result."""


_INVALID_VALUE, _INVALID_DEVICE = 1, 101


def pose(patches: Patches) -> None:
    for module in (driver, runtime):
        patches.enter_context(patch.dict(vars(module), _stand_ins(module)))


def attribute(number: int, device: Any = 0) -> int:
    """The driver and the runtime number their attributes alike."""
    _device(device)
    name = driver.CUdevice_attribute(int(number)).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
    return posed[-1].attributes.get(name, 0)


def copy(target: Any, source: Any, size: int, *_kind_and_stream: Any) -> None:
    graphs.enqueue(lambda: ctypes.memmove(_address(target), _address(source), size))


def fill(target: Any, value: int, count: int, *_stream: Any, width: int = 1) -> None:
    word = (value % (1 << 8 * width)).to_bytes(width, "little")
    copy(target, word * count, width * count)


def not_modelled(name: str) -> NotModelledError:
    return NotModelledError(f"The simulated card does not model CUDA's {name}. Run this on a GPU.")


def by_name(table: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """A key of `table` lists the functions that share an answer."""
    return {name: answer for names, answer in table.items() for name in names.split()}


@cache
def _stand_ins(module: ModuleType) -> dict[str, Callable[..., Any]]:
    status = driver.CUresult if module is driver else runtime.cudaError_t
    return {
        name: partial(_call, name, real, status)
        for name, real in vars(module).items()
        if re.match(r"cu(da)?[A-Z]", name) and callable(real) and not isinstance(real, type)
    }


def _call(name: str, real: Any, status: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not posed:  # somebody imported the name during a pose, and kept it
        return real(*args, **kwargs)
    if name not in _ANSWERS:
        raise not_modelled(name)
    if kwargs:
        args += tuple(kwargs[each] for each in real.__code__.co_varnames[len(args) : len(args) + len(kwargs)])
    try:
        result = _ANSWERS[name](*args)
    except _Refusal as refusal:
        return status(*refusal.args), None
    return status(0), *(() if result is None else result if isinstance(result, tuple) else (result,))


def _address(memory: Any) -> int:
    """`memory` is an address, or an object with a buffer."""
    if isinstance(memory, int | driver.CUdeviceptr):
        return int(memory)
    if isinstance(memory, bytes | ctypes.c_void_p):
        return ctypes.cast(memory, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _device(index: Any = 0) -> Any:
    if int(index) != 0:
        raise _Refusal(_INVALID_DEVICE)
    return driver.CUdevice(0)


def _properties(device: int) -> Any:
    _device(device)
    properties, attributes = runtime.cudaDeviceProp(), posed[-1].attributes
    properties.name, properties.totalGlobalMem = posed[-1].name.encode().ljust(256, b"\0"), MEMORY
    for name, _, field in PROPERTIES:
        setattr(properties, field, attributes[name])
    return properties


def _active_clusters(_function: Any, launch: Any) -> int:
    """A multiprocessor holds one block at a time."""
    size = 1
    for each in launch.attrs[: launch.numAttrs]:
        if each.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            size = each.value.clusterDim.x * each.value.clusterDim.y * each.value.clusterDim.z
    return max(posed[-1].processors // size, 1)


def _tensor_map(element: Any, rank: Any, address: Any, *rest: Any) -> Any:
    extents, strides, box, steps = ([int(each) for each in axes or ()][: int(rank)] for axes in rest[:4])
    try:
        encoded = encode_tiled(
            int(element),
            _address(address),
            extents,
            strides[: int(rank) - 1],
            box,
            steps,
            *map(int, rest[4:]),
        )
    except ValueError:
        raise _Refusal(_INVALID_VALUE) from None
    result = driver.CUtensorMap()
    ctypes.memmove(result.getPtr(), encoded, len(encoded))
    return result


def _always(result: Any) -> Callable[..., Any]:
    return lambda *_: result


_ANSWERS = by_name(
    {
        # The card
        "cuInit cudaInitDevice cudaSetDevice cudaGetLastError cudaPeekAtLastError": _always(None),
        "cuDriverGetVersion cudaDriverGetVersion cudaRuntimeGetVersion": _always(driver.CUDA_VERSION),
        "cuDeviceGetCount cudaGetDeviceCount": _always(1),
        "cuDeviceGet cuCtxGetDevice": _device,
        "cudaGetDevice": _always(0),
        "cuDeviceGetAttribute cudaDeviceGetAttribute": attribute,
        "cuDeviceGetName": lambda length, _device: posed[-1].name.encode().ljust(length, b"\0")[:length],
        "cudaGetDeviceProperties": _properties,
        "cuDeviceTotalMem": _always(MEMORY),
        "cuGetErrorName cuGetErrorString cudaGetErrorName cudaGetErrorString": lambda code: (
            code.name.encode()
        ),
        # Contexts, streams and events
        "cuCtxCreate cuCtxGetCurrent cuCtxPopCurrent cuDevicePrimaryCtxRetain cuStreamGetCtx": _always(
            driver.CUcontext(HANDLE)
        ),
        "cuCtxSetCurrent cuCtxPushCurrent cuCtxDestroy cuDevicePrimaryCtxRelease": _always(None),
        "cuStreamCreate cuStreamCreateWithPriority": _always(driver.CUstream(HANDLE)),
        "cudaStreamCreate cudaStreamCreateWithFlags": _always(runtime.cudaStream_t(HANDLE)),
        "cuStreamIsCapturing": lambda _: driver.CUstreamCaptureStatus(bool(graphs.capturing)),
        "cudaStreamIsCapturing": lambda _: runtime.cudaStreamCaptureStatus(bool(graphs.capturing)),
        "cuEventCreate": _always(driver.CUevent(HANDLE)),
        "cudaEventCreate cudaEventCreateWithFlags": _always(runtime.cudaEvent_t(HANDLE)),
        "cuEventElapsedTime cudaEventElapsedTime": _always(math.nan),
        "cuCtxSynchronize cudaDeviceSynchronize cuStreamWaitEvent cudaStreamWaitEvent": _always(None),
        "cuStreamSynchronize cudaStreamSynchronize cuStreamQuery cudaStreamQuery": _always(None),
        "cuEventSynchronize cudaEventSynchronize cuEventQuery cudaEventQuery": _always(None),
        "cuStreamDestroy cudaStreamDestroy cuEventDestroy cudaEventDestroy": _always(None),
        "cuEventRecord cudaEventRecord": _always(None),
        # Memory
        "cuMemGetInfo cudaMemGetInfo": _always((MEMORY, MEMORY)),
        "cuMemAlloc cuMemAllocAsync": lambda size, *_: driver.CUdeviceptr(memory.allocate(size)),
        "cudaMalloc cudaMallocAsync cudaMallocHost cuMemAllocHost": lambda size, *_: memory.allocate(size),
        "cuMemFree cuMemFreeAsync cuMemFreeHost cudaFree cudaFreeAsync cudaFreeHost": (
            lambda address, *_: memory.free(_address(address))
        ),
        "cuMemcpy cuMemcpyHtoD cuMemcpyDtoH cuMemcpyDtoD cudaMemcpy": copy,
        "cuMemcpyAsync cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuMemcpyDtoDAsync cudaMemcpyAsync": copy,
        "cuMemsetD8 cuMemsetD8Async cudaMemset cudaMemsetAsync": fill,
        "cuMemsetD16 cuMemsetD16Async": partial(fill, width=2),
        "cuMemsetD32 cuMemsetD32Async": partial(fill, width=4),
        "cuTensorMapEncodeTiled": _tensor_map,
        # Libraries load a kernel to ask how many of it fit. It cannot be launched this way.
        "cuLibraryLoadData": _always(driver.CUlibrary(HANDLE)),
        "cuModuleLoadData": _always(driver.CUmodule(HANDLE)),
        "cuLibraryGetKernel": _always(driver.CUkernel(HANDLE)),
        "cuLibraryEnumerateKernels": lambda count, _library: [driver.CUkernel(HANDLE)] * count,
        "cuKernelGetFunction cuModuleGetFunction": _always(driver.CUfunction(HANDLE)),
        "cuFuncSetAttribute cuKernelSetAttribute cuLibraryUnload cudaLibraryUnload cuModuleUnload": _always(
            None
        ),
        "cuOccupancyMaxActiveBlocksPerMultiprocessor": _always(1),
        "cuOccupancyAvailableDynamicSMemPerBlock": lambda _function, blocks, _threads: (
            (posed[-1].shared_capacity + 1024) // blocks - 1024
        ),
        "cuOccupancyMaxActiveClusters": _active_clusters,
    }
)
