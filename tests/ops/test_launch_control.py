"""Cluster launch control: a block that runs takes over the work of blocks that have not started."""

import numpy as np
import pytest
from cutlass import Boolean, Int32, Int64, cute

from cula_core import ops


@cute.jit
def work_until_none_is_left(visits):
    response = cute.arch.alloc_smem(Int32, 4, alignment=16)
    mbar = cute.arch.alloc_smem(Int64, 1, alignment=8)
    ops.mbarrier_init(mbar, 1)
    ops.fence_mbarrier_init()
    block, phase, has_work = Int32(cute.arch.block_idx()[0]), Int32(0), Boolean(True)
    while has_work:
        ops.red(visits + block, Int32(1))
        ops.fence_proxy("async")
        ops.mbarrier_arrive(mbar, expect_tx=16)
        ops.clusterlaunchcontrol_try_cancel(response, mbar)
        cute.arch.mbarrier_wait(mbar, phase)
        taken, _, _, is_valid = cute.arch.clc_response(response)
        block, phase, has_work = Int32(taken), phase ^ 1, Boolean(is_valid)


@pytest.mark.executes("clusterlaunchcontrol_try_cancel")
@pytest.mark.simulated("sm_100a", device="asm")
def test_each_block_is_worked_on_once(device):
    visits = device.tensor(np.zeros(9, np.int32))
    device.launch(work_until_none_is_left, visits, threads=1, blocks=9)
    assert visits.tolist() == [1] * 9
