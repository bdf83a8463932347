"""What programs do around their launches: graphs, autotuning, profiling, loading and references."""

import subprocess

import cutlass
import pytest
from cutlass import Float32, cute
from cutlass.base_dsl.common import DSLCudaRuntimeError
from cutlass.cute.runtime import from_dlpack

import cula_core
from cula_core import ops
from cula_core.errors import NotModelledError
from cula_core.simulator import HazardError, dismiss
from tests.simulator.support import torch

testing = getattr(cutlass, "testing", cute.testing)


@cute.kernel
def kernel(x: cute.Tensor, amount: Float32):
    x[cute.arch.thread_idx()[0]] += amount


@cute.jit
def add(x: cute.Tensor, amount: Float32):
    kernel(x, amount).launch(grid=(1, 1, 1), block=(32, 1, 1))


@pytest.fixture
def launches():
    with cula_core.simulate() as launches:
        yield launches


def test_a_graph_runs_only_when_it_is_replayed_and_keeps_its_arguments(launches):
    x, graph = torch.zeros(32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        add(from_dlpack(x[:32]), 1.0)
        add(from_dlpack(torch.empty(32, device="cuda")), 5.0)
        add(from_dlpack(x), 10.0)
    assert (x[0], launches, torch.cuda.is_current_stream_capturing()) == (0, [], False)
    graph.replay()
    graph.replay()
    assert (x[0], len(launches)) == (22, 6)


def test_a_replay_reports_its_hazards(launches):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add(from_dlpack(torch.empty(8, device="cuda")), 1.0)
    with pytest.raises(HazardError, match="out-of-bounds") as raised:
        graph.replay()
    dismiss(raised.value)


def test_a_graph_refuses_an_operator_that_it_could_not_replay(launches):
    x = torch.zeros(32, device="cuda")
    with pytest.raises(NotModelledError, match="add_"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
    assert x.add_(2)[0] == 2


def test_an_autotuner_tries_each_candidate_once_and_takes_the_first(launches):
    x = torch.zeros(32, device="cuda")

    def candidate(amount=0.0):
        return lambda: add(from_dlpack(x), amount)

    assert testing.tune(candidate, params_dict={"amount": [1.0, 10.0]}) == {"amount": 1.0}
    assert x[0] == 11


def test_a_profile_of_the_card_runs(launches):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        add(from_dlpack(x := torch.zeros(32, device="cuda")), 1.0)
    assert x[0] == 1


@pytest.mark.parametrize("suffix", [".o", ".so"])
@pytest.mark.parametrize("tvm_ffi", [False, True])
def test_an_exported_function_is_loaded(launches, tmp_path, suffix, tvm_ffi):
    x, path = torch.zeros(32, device="cuda"), tmp_path / "add.o"
    if tvm_ffi:
        pytest.importorskip("tvm_ffi")
        compiled = cute.compile(add, from_dlpack(x, enable_tvm_ffi=True), 0.0, options="--enable-tvm-ffi")
        compiled.export_to_c(str(path), function_name="add")
    else:
        path.write_bytes(cute.compile(add, from_dlpack(x), 0.0).dump_to_object("add"))
    subprocess.run(["gcc", "-shared", path, "-o", path.with_suffix(".so")], check=True)
    module = cute.runtime.load_module(str(path.with_suffix(suffix)), enable_tvm_ffi=tvm_ffi)
    module.add(x if tvm_ffi else from_dlpack(x), 3.0)
    assert (x[0], len(launches)) == (3, 1)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs torch 2.8")
def test_torchs_block_scaled_product(launches):
    """Each byte holds 1 and then -2. Only the scale of row 33 and block 5, in the second tile, is not 1."""
    a = torch.full((128, 64), 0xC2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    ones = torch.ones(1024)
    scales = ones.index_fill(0, torch.tensor(512 + 1 * 16 + 1 * 4 + 1), 4)
    factors = (each.to(torch.float8_e4m3fn) for each in (scales, ones))
    expected = torch.full((128, 128), 8 * 40.0).index_fill(0, torch.tensor(33), 11 * 40.0)
    assert torch.equal(torch._scaled_mm(a, a.T, *factors, out_dtype=torch.float32), expected)


@pytest.mark.skipif(not hasattr(cutlass, "Array"), reason="needs CuTeDSL 4.7")
def test_a_store_to_an_array_is_reported_at_its_line(launches):
    @cute.kernel
    def clash():
        shared = cutlass.Array(cutlass.Int32, 1, space=cutlass.AddressSpace.smem)
        shared[0] = cute.arch.thread_idx()[0]
        cute.printf(shared[0])

    @cute.jit
    def launch():
        clash().launch(grid=(1, 1, 1), block=(2, 1, 1))

    with pytest.raises(HazardError, match=r"shared\[0\] = ") as raised:
        launch()
    dismiss(raised.value)


def test_a_cooperative_grid_must_fit_the_card_and_its_blocks_get_different_processors():
    @cute.kernel
    def count(x: cute.Tensor):
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.atomic_add(x.iterator + ops.special_register("smid"), Float32(1))

    @cute.jit
    def launch(x: cute.Tensor, rows: cutlass.Int32):
        count(x).launch(grid=(1, rows, 1), block=(1024, 1, 1), cooperative=True)

    with cula_core.simulate(processors=2):
        launch(from_dlpack(x := torch.zeros(2, device="cuda")), 4)
        with pytest.raises(DSLCudaRuntimeError) as raised:
            launch(from_dlpack(x), 5)
    assert (x.tolist(), raised.value.error_code) == ([2, 2], 720)
