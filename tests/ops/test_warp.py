import numpy as np
import pytest
from cutlass import cute

from cula_core import ops

LANES = np.arange(32)


@pytest.mark.executes("shfl")
@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize("mode", ["idx", "bfly", "up", "down"])
def test_shfl(device, mode, width):
    def body(values, out):
        lane = cute.arch.thread_idx()[0]
        (value,) = ops.ld_global(values + lane)
        ops.st_global(out + lane, ops.shfl(value, 3, mode=mode, width=width))

    values = np.random.default_rng(0).integers(1 << 31, size=32, dtype=np.int32)
    out = device.tensor(np.full(32, -1, np.int32))
    device.launch(body, device.tensor(values), out)

    source = {"idx": LANES // width * width + 3, "bfly": LANES ^ 3, "up": LANES - 3, "down": LANES + 3}[mode]
    source = np.where(source // width == LANES // width, source, LANES)
    np.testing.assert_array_equal(out.cpu(), values[source])
