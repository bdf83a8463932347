"""What runs a form: a real card, or the simulated one. Memory and tensor maps come from the driver on both."""

import ctypes
from contextlib import contextmanager
from functools import cache

import numpy as np
from cuda.bindings import driver

HEADER = ".version 8.7\n.target sm_90a\n.address_size 64\n"


class RefusedError(Exception):
    """The driver gave an error."""


def call(name, *args):
    status, *results = getattr(driver, name)(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RefusedError(status.name)
    return results[0] if results else None


@contextmanager
def on_card(array):
    """The address of a copy of `array`, which is copied back afterwards."""
    address = call("cuMemAlloc", array.nbytes)
    call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
    yield int(address)
    call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
    call("cuMemFree", address)


def launch_on_card(ptx, blocks, threads, arguments):
    """`arguments` has an array with the bytes of each parameter."""
    pointers = np.array([each.ctypes.data for each in arguments], np.uint64)
    call("cuLaunchKernel", _function(ptx), blocks, 1, 1, threads, 1, 1, 0, 0, pointers.ctypes.data, 0)
    call("cuCtxSynchronize")


def launch_on_simulator(ptx, blocks, threads, arguments):
    from cula_core.simulator import device

    geometry = device.Geometry((blocks, 1, 1), (threads, 1, 1), (1, 1, 1), 0)
    device.active[-1].launch(ptx, "form", geometry, [each.ctypes.data for each in arguments])


@cache
def _function(ptx):
    text = ctypes.create_string_buffer(ptx.encode())
    return call("cuModuleGetFunction", call("cuModuleLoadData", ctypes.addressof(text)), b"form")
