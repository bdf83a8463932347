"""Value tests: ops run on a GPU under each backend, against references that share no code with them.

    @pytest.mark.executes("ex2")
    def test_ex2(device):
        x = device.tensor(values)
        device.launch(body, x, out, threads=32)      # body(x, out) gets cute.Pointers

`--compile-only` traces and compiles these kernels for sm_90a where there is no GPU.
"""

import cutlass
import pytest
from cutlass import cute

import cula_core
from cula_core.dispatch.scope import current_registry
from cula_core.dsl import raw
from cula_core.dsl.build import current_build
from cula_core.dsl.target import has_gpu, target
from cula_core.errors import UnsupportedError
from cula_core.simulator import NotModelledError

ELEMENTS = {
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
    "float64": cutlass.Float64,
    "uint8": cutlass.Uint8,
    "int16": cutlass.Int16,
    "int32": cutlass.Int32,
    "uint32": cutlass.Uint32,
    "int64": cutlass.Int64,
}


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        backends = [pytest.param(name, marks=pytest.mark.gpu) for name in current_registry().backends]
        metafunc.parametrize("device", backends, indirect=True)


def pytest_itemcollected(item):
    """CI simulates every value test under `asm`, which has every form: on sm_90a, unless the test says otherwise."""
    if "device" in item.fixturenames and not item.get_closest_marker("simulated"):
        item.add_marker(pytest.mark.simulated("sm_90a", device="asm"))


class Device:
    """Launches kernels with the ops under test forced to one backend."""

    def __init__(self, backend, ops):
        self.backend, self.ops, self.ran = backend, set(ops), set()
        self.arch = target() if has_gpu() else "sm_90a"

    def tensor(self, values):
        """A torch tensor or NumPy array, copied to the device."""
        import torch

        return torch.as_tensor(values).contiguous().to("cuda" if has_gpu() else "cpu", copy=True)

    def launch(self, body, *tensors, threads=32, blocks=1, cluster=None, smem=None, more=None, **options):
        """Run `body(*pointers)` and wait for it. Skips the test if the backend refuses a form.

        `more(*pointers)` runs in host code, and gives a tuple of further arguments for `body`.
        """
        import torch

        dtypes = [ELEMENTS[str(tensor.dtype).removeprefix("torch.")] for tensor in tensors]
        options |= {"grid": (blocks, 1, 1), "block": (threads, 1, 1)}
        options |= {"cluster": (cluster, 1, 1)} if cluster else {}
        options |= {"smem": smem} if smem else {}

        def arguments(pointers):
            return pointers + (more(*pointers) if more else ())

        @cute.kernel
        def kernel(pointers: tuple):
            body(*pointers)

        @cute.jit
        def host(pointers: tuple):
            kernel(arguments(pointers)).launch(**options)

        pointers = tuple(
            cute.runtime.make_ptr(dtype, tensor.data_ptr(), raw.address_space("global"), assumed_align=16)
            for dtype, tensor in zip(dtypes, tensors, strict=True)
        )
        policy = ",".join(f"{op}={self.backend}" for op in self.ops)
        try:
            artifact = cula_core.compile(host, pointers, arch=self.arch, backend=policy)
        except UnsupportedError as error:
            pytest.skip(f"refused: {error}")
        ran = {(each.op, each.backend) for each in artifact.decisions if each.op in self.ops}
        assert {backend for _, backend in ran} == {self.backend}
        self.ran |= {op for op, _ in ran}
        if not has_gpu():
            pytest.skip("compiled, not run")
        try:
            artifact(pointers)
        except NotModelledError as error:
            pytest.skip(str(error))
        torch.cuda.synchronize()


@pytest.fixture
def device(request):
    ops = request.node.get_closest_marker("executes").args
    device = Device(request.param, ops)
    yield device
    verb = "simulated" if request.config.getoption("--cula-simulate") else "executed"
    request.node.user_properties += [(verb, f"{op} {current_build()} {device.backend}") for op in device.ran]
    assert not device.ran or device.ran == device.ops, "the test never calls some of the ops that it names"
