"""What real programs do in their host code, which must neither fail on the simulator nor end the process."""

import importlib.util
import shutil

import cutlass
import pytest
from cuda.bindings import driver
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import from_dlpack, make_ptr

import cula_core
from cula_core import ops
from cula_core.simulator import HazardError, NotModelledError, SimulationError, host_calls, native
from cula_kernels.device.flow import await_phase
from tests.simulator.support import torch

scripts = pytest.importorskip("tests.simulator.scripts")
DEFAULT_STREAM = driver.CUstream(0)


@cute.kernel
def mark(x: cute.Tensor):
    x[0] = 1.0


@cute.jit
def on_a_stream(x: cute.Tensor, stream: driver.CUstream = DEFAULT_STREAM):
    mark(x).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


@cute.jit
def two_at_once(x: cute.Tensor):
    mark(x).launch(grid=(1, 1, 1), block=(1, 1, 1), min_blocks_per_mp=2, smem=1024)


@cute.jit
def on_a_pointer(x: cute.Pointer):
    mark(cute.make_tensor(x, cute.make_layout(1))).launch(grid=(1, 1, 1), block=(1, 1, 1))


def marked(launch, arch="sm_90a"):
    with cula_core.simulate(arch):
        launch(from_dlpack(x := torch.zeros(4, device="cuda")))
    return x.tolist() == [1, 0, 0, 0]


def test_a_stream_with_a_default():
    assert marked(lambda x: cute.compile(on_a_stream, x, stream=DEFAULT_STREAM)(x))


def test_a_launch_that_asks_the_card_for_its_shared_memory():
    assert marked(two_at_once)


def test_the_experimental_language_compiles_for_the_card():
    try:
        from cutlass.cute import experimental
    except (ImportError, NotImplementedError):
        pytest.skip("this build has no cute.experimental")

    @experimental.kernel
    def kernel(x: cute.Tensor):
        x[0] = 1.0

    @experimental.jit
    def launch(x: cute.Tensor):
        kernel(x).launch(grid=(1, 1, 1), block=(1, 1, 1))

    assert marked(lambda x: experimental.compile(launch, x)(x))


def test_memory_from_the_driver_is_global_until_it_is_freed():
    with cula_core.simulate():
        address, result = driver.cuMemAlloc(4)[1], torch.zeros(1)
        pointer = make_ptr(Float32, int(address), from_dlpack(result).memspace)
        on_a_pointer(pointer)
        driver.cuMemcpyDtoH(result.data_ptr(), address, 4)
        driver.cuMemFree(address)
        with pytest.raises(HazardError, match="out-of-bounds"):
            on_a_pointer(pointer)
    assert result.item() == 1


def test_a_tensor_map_that_host_code_makes():
    cuda = pytest.importorskip("cutlass.experimental.cuda")

    @cute.kernel
    def kernel(tensor_map: cutlass.GridConstant[cuda.TensorMap], out: cute.Tensor):
        shared = Int32(cute.arch.get_dyn_smem(Int32, 1024).toint())
        ops.mbarrier_init(barrier := shared + 1024, 1)
        ops.fence_proxy("async")
        ops.mbarrier_arrive(barrier, expect_tx=64)
        ops.tma_load(shared, tensor_map.get_ptr().toint(), (8, 3), barrier)
        await_phase(barrier, Int32(0))
        for index in cutlass.range_constexpr(16):
            out[index] = ops.ld_shared(shared + 4 * index)[0]

    @cute.jit
    def launch(x: cute.Tensor, out: cute.Tensor, skew: Int32):
        tensor_map = cuda.create_tensor_map_tiled(x.iterator.toint() + skew, Int32, [64, 8], [16], [8, 2])
        kernel(tensor_map, out).launch(grid=(1, 1, 1), block=(1, 1, 1), smem=2048)

    with cula_core.simulate():
        x, out = torch.arange(512, dtype=torch.int32).view(8, 64), torch.zeros(16, dtype=torch.int32)
        compiled = cute.compile(launch, from_dlpack(x), from_dlpack(out), 0)
        compiled(from_dlpack(x), from_dlpack(out), 0)
        with pytest.raises(SimulationError, match="aligned to 16 bytes"):
            compiled(from_dlpack(x), from_dlpack(out), 4)
    assert torch.equal(out.view(2, 8), x[3:5, 8:16])


def test_a_call_that_the_simulator_lacks_is_named(monkeypatch):
    monkeypatch.delitem(host_calls._CALLS, "_cudaLaunchKernelEx")
    with pytest.raises(NotModelledError, match="cudaLaunchKernelEx"):
        marked(two_at_once)


def test_a_failed_assertion_in_host_code_raises():
    @cute.jit
    def launch(x: cute.Tensor, count: Int32):
        cute.testing.assert_(count > 0, "the count must be positive")  # noqa: PT009
        mark(x).launch(grid=(1, 1, 1), block=(1, 1, 1))

    with pytest.raises(SimulationError, match="assertion"):
        marked(lambda x: cute.compile(launch, x, 1, options="--enable-assertions")(x, 0))


def test_a_report_names_a_file_with_any_name(tmp_path):
    path = shutil.copy(scripts.__file__, tmp_path / 'a "b" \\ %41 \N{GREEK SMALL LETTER PI}.py')
    spec = importlib.util.spec_from_file_location("scripts", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with pytest.raises(HazardError, match=r"shared\[thread\] = x\[thread\]") as caught, cula_core.simulate():
        module.reverse(from_dlpack(torch.zeros(64)), 0.0, True)
    assert {line.rpartition(":")[0] for line in caught.value.hazards[0].lines} == {str(path)}


@pytest.mark.parametrize("damage", [lambda code: code[:5000], lambda code: code[:999] + b"?" + code[1000:]])
def test_a_damaged_library_is_built_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("CULA_CACHE_DIR", str(tmp_path))
    files = {"one.c": b"int one(void) { return 1; }"}
    whole = (library := native.build(files)).read_bytes()
    library.write_bytes(damage(whole))
    assert native.build(files).read_bytes() == whole
