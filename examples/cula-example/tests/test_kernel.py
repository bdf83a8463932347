import pytest
from cutlass import Float32, Int64, cute

import cula_core
from cula_core import ops


@cute.kernel
def kernel(out: Int64):
    lane = cute.arch.lane_idx()
    ops.st_global(out + 8 * lane, (ops.ex2(Float32(lane), ftz=True), ops.brev(lane)))


@cute.jit
def launch(out: Int64):
    kernel(out).launch(grid=(1, 1, 1), block=(32, 1, 1))


@pytest.mark.cula_backends("example", "asm", ops=["ex2"])
def test_kernel(cula_backend):
    artifact = cula_core.compile(launch, Int64(0), arch="sm_90a")
    assert "ex2.approx.ftz.f32" in artifact.ptx
    assert "brev.b32" in artifact.ptx
