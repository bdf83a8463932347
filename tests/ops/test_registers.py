import numpy as np
import pytest
from cutlass import Float32, Int32, Uint32

from cula_core import ops
from cula_core.errors import ArgumentError
from tests.support import build


@pytest.mark.executes("ld_global")
def test_tensor_ssa_keeps_the_order_the_shape_and_the_signedness(device):
    def body(x, out):
        values = ops.ld_global(x, num=4, dtype=Uint32)
        grid = ops.tensor_ssa((*values, 0xFFFFFFFF, 6), (2, 3))
        assert (grid.shape, grid.element_type, ops.tensor_ssa(values).shape) == ((2, 3), Uint32, (4,))
        ops.st_global(out, grid[None, 1])
        ops.st_global(out + 2, grid[None, 2] // 2)

    out = device.tensor(np.zeros(4, np.int32))
    device.launch(body, device.tensor(np.arange(1, 5, dtype=np.int32)), out, threads=1)
    assert out.tolist() == [3, 4, 0x7FFFFFFF, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (Int32(1),), "write `\\(x,\\)`"),
        (lambda: ((),), "one or more values of one type"),
        (lambda: ((Int32(1), Float32(1)),), "of one type, not \\(Int32, Float32\\)"),
        (lambda: ((Int32(1), 0.5),), "must be Int32 x 2"),
        (lambda: ((1, 2, 3), (2, 2)), "holds 3 values"),
    ],
)
def test_tensor_ssa_refuses(arguments, message):
    with pytest.raises(ArgumentError, match=f"ops.tensor_ssa: .*{message}"):
        build(lambda *_: ops.tensor_ssa(*arguments()))
