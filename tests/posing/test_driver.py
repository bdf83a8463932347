"""What the posed driver tells programs that ask it directly, or through CuTeDSL."""

import ctypes
import os

import pytest
from cuda.bindings import driver, runtime
from cutlass.utils import HardwareInfo

import cula_core
from cula_core.dsl.target import has_gpu
from cula_core.errors import NotModelledError
from cula_core.posing.card import Card
from cula_core.posing.pose import posing_as


@pytest.fixture
def posed():
    with posing_as(Card("sm_100a", 10), "tested"):
        yield


def value(answer):
    status, *results = answer
    assert status == 0
    return results[0] if results else None


def test_the_driver_and_the_runtime_describe_the_card(posed):
    value(driver.cuInit(0))
    device = value(driver.cuDeviceGet(0))
    major = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    shared = runtime.cudaDeviceAttr.cudaDevAttrMaxSharedMemoryPerBlockOptin
    assert value(driver.cuDeviceGetCount()) == value(runtime.cudaGetDeviceCount()) == 1
    assert value(driver.cuDeviceGetAttribute(major, dev=device)) == 10
    assert value(runtime.cudaDeviceGetAttribute(shared, 0)) == 227 << 10
    assert value(driver.cuDeviceGetName(64, device)).rstrip(b"\0") == b"simulated sm_100a"
    assert value(runtime.cudaGetDeviceProperties(0)).multiProcessorCount == 10
    assert driver.cuDeviceGet(1) == (driver.CUresult.CUDA_ERROR_INVALID_DEVICE, None)


def test_cutedsl_learns_of_it_from_the_driver(posed):
    info = HardwareInfo()
    assert (info.get_device_multiprocessor_count(), info.get_l2_cache_size_in_bytes()) == (10, 50 << 20)
    assert [info.get_max_active_clusters(size) for size in (1, 4, 16)] == [10, 2, 1]


def test_memory_is_copied_and_filled(posed):
    address, words = value(driver.cuMemAlloc(16)), (ctypes.c_uint32 * 4)(1, 2, 3, 4)
    value(driver.cuMemcpyHtoD(address, words, 16))
    value(driver.cuMemsetD32(int(address) + 8, 7, 1))
    value(driver.cuMemcpyDtoH(ctypes.addressof(words), address, 16))
    value(driver.cuMemFree(address))
    assert (list(words), int(address) % 512) == ([1, 2, 7, 4], 0)


def test_a_call_with_no_answer_is_named(posed):
    with pytest.raises(NotModelledError, match="cuGraphCreate"):
        driver.cuGraphCreate(0)


def test_a_tensor_map_that_breaks_a_rule_is_refused(posed):
    def encode(stride):
        return driver.cuTensorMapEncodeTiled(7, 2, 512, [64, 8], [stride], [8, 8], [1, 1], 0, 0, 0, 0)[0]

    assert (encode(256), encode(260)) == (0, driver.CUresult.CUDA_ERROR_INVALID_VALUE)


def test_poses_nest_and_leave_nothing():
    def state():
        return has_gpu(), cula_core.current_arch(), cula_core.fingerprint(), driver.cuInit, dict(os.environ)

    before = state()
    with posing_as(Card("sm_80", 3), "tested"):
        outer = state()
        with posing_as(Card("sm_80", 5), "tested"):
            assert HardwareInfo().get_device_multiprocessor_count() == 5
            assert cula_core.fingerprint() != outer[2]
        assert HardwareInfo().get_device_multiprocessor_count() == 3
        assert (state(), outer[:2]) == (outer, (True, "sm_80"))
    assert state() == before
