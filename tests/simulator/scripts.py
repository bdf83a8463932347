"""CuTeDSL code that knows nothing of cula-core. As a script it reverses 64 numbers; `racy` drops its barrier."""

import sys

import cutlass
import torch
from cutlass import cute
from cutlass.cute.runtime import from_dlpack


@cute.kernel
def kernel(x: cute.Tensor, add: cutlass.Float32, racy: cutlass.Constexpr):
    thread = cute.arch.thread_idx()[0]
    shared = cute.make_tensor(cute.arch.alloc_smem(cutlass.Float32, 64), cute.make_layout(64))
    shared[thread] = x[thread]
    if cutlass.const_expr(not racy):
        cute.arch.sync_threads()
    x[thread] = shared[63 - thread] + add


@cute.jit
def reverse(x: cute.Tensor, add: cutlass.Float32, racy: cutlass.Constexpr = False):
    kernel(x, add, racy).launch(grid=(1, 1, 1), block=(64, 1, 1))


def launch(racy=True):
    reverse(from_dlpack(torch.zeros(64, device="cuda")), 0.0, racy)


if __name__ == "__main__":
    numbers = torch.arange(64.0, device="cuda")
    reverse(from_dlpack(numbers), 0.0, "racy" in sys.argv)
    print(numbers[0].item())
