import re

import cutlass
import numpy as np
import pytest
from cutlass import Float32, Int64, cute
from cutlass.cute.nvgpu import cpasync

import cula_core
from cula_core import ops
from cula_core.dsl import raw
from cula_core.errors import ArgumentError
from tests.support import build


@cute.kernel
def fetch(atom: cute.CopyAtom, out: cute.Pointer):
    box, mbar = cute.arch.alloc_smem(Float32, 32, 128), cute.arch.alloc_smem(Int64, 1, 8)
    ops.mbarrier_init(mbar, 1)
    ops.fence_proxy("async")
    ops.mbarrier_arrive(mbar, expect_tx=128)
    ops.tma_load(box, ops.tensor_map_address(atom), (8, 4), mbar)
    cute.arch.mbarrier_wait(mbar, 0)
    for i in cutlass.range_constexpr(0, 32, 4):
        ops.st_global(out + i, ops.ld_shared(box + i, num=4))


def atom_of(x, direction=cpasync.CopyBulkTensorTileG2SOp):
    tensor = cute.make_tensor(x, cute.make_layout((16, 8)))
    return cpasync.make_tiled_tma_atom(direction(), tensor, cute.make_layout((8, 4)), (8, 4))[0]


@cute.jit
def launch(x: cute.Pointer, out: cute.Pointer, direction: cutlass.Constexpr):
    fetch(atom_of(x, direction), out).launch(grid=(1, 1, 1), block=(1, 1, 1))


def pointer(address):
    return cute.runtime.make_ptr(Float32, address, raw.address_space("global"), assumed_align=16)


@pytest.mark.parametrize("direction", [cpasync.CopyBulkTensorTileG2SOp, cpasync.CopyBulkTensorTileS2GOp])
def test_the_address_is_that_of_the_kernel_s_parameter(direction):
    ptx = cula_core.compile(launch, pointer(0), pointer(0), direction, arch="sm_90a").ptx
    (address,) = re.findall(r"cp\.async\.bulk\.tensor\S+ \[\S+\], \[(%\w+)", ptx)
    (parameter,) = re.findall(rf"cvta\.param\.u64\s+{address}, (%\w+);", ptx)
    assert re.search(rf"mov\.b64\s+{parameter}, \w+_param_0;", ptx)


@pytest.mark.gpu
@pytest.mark.hardware
def test_tma_load_reads_through_an_atom_s_map():
    import torch

    x, out = torch.arange(128.0, device="cuda").view(8, 16), torch.zeros(4, 8, device="cuda")
    pointers = pointer(x.data_ptr()), pointer(out.data_ptr())
    cula_core.compile(launch, *pointers, cpasync.CopyBulkTensorTileG2SOp)(*pointers)
    np.testing.assert_array_equal(out.cpu(), x[4:, 8:].cpu())


@pytest.mark.executes("ld_param")
def test_ld_param_reads_the_map(device):
    """A map starts with its tensor's address."""

    def body(x, out, atom):
        address = ops.tensor_map_address(atom)
        ops.st_global(out, ops.ld_param(address, element="b64"), element="b64")
        ops.st_global(out + 1, ops.ld_param(address, num=2))
        ops.st_global(out + 2, ops.ld_param(address + 2, element="u16", dtype=Int64), element="b64")

    x, out = device.tensor(np.zeros(128, np.float32)), device.tensor(np.zeros(3, np.int64))
    device.launch(body, x, out, threads=1, more=lambda x, out: (atom_of(x),))
    assert out.tolist() == [x.data_ptr(), x.data_ptr(), x.data_ptr() >> 16 & 0xFFFF]


@pytest.mark.parametrize(
    "make", [lambda: 3, lambda: cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), Float32)]
)
def test_anything_else_is_refused(make):
    with pytest.raises(ArgumentError, match="make_tiled_tma_atom"):
        build(lambda *_: ops.tensor_map_address(make()))
