"""The multimem ops on the simulator, where there is one GPU and a multicast address stands for itself."""

import numpy as np
import pytest
from cutlass import cute

from cula_core import ops


@pytest.mark.executes("multimem_ld_reduce", "multimem_st", "multimem_red")
@pytest.mark.simulated("sm_90a", "sm_100a", device="asm")
def test_a_group_of_one_gpu(device, request):
    if not request.config.getoption("--cula-simulate"):
        pytest.skip("needs a multicast object, and so several GPUs")

    def body(x, copy, total):
        thread = cute.arch.thread_idx()[0]
        values = ops.multimem_ld_reduce(x + 4 * thread, num=4)
        ops.multimem_st(copy + 4 * thread, values[::-1])
        ops.multimem_red(total, thread)

    x = np.arange(128, dtype=np.float32).reshape(32, 4)
    tensors = [device.tensor(each) for each in (x, np.zeros_like(x), np.ones(1, np.int32))]
    device.launch(body, *tensors)
    assert (tensors[1].tolist(), tensors[2].item()) == (x[:, ::-1].tolist(), 1 + sum(range(32)))
