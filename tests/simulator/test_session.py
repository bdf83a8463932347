"""Unchanged CuTeDSL code under `simulate`, `cula simulate` and `--cula-simulate`."""

import json
import math
import os
import re
from pathlib import Path

import cutlass
import pytest
from cutlass import Float32, cute
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.cute.runtime import from_dlpack, make_fake_compact_tensor
from typer.testing import CliRunner

import cula_core
from cula_core.cli.app import app
from cula_core.dsl.host_code import tvm_ffi_object
from cula_core.simulator import SimulationError
from tests.simulator.support import torch

scripts = pytest.importorskip("tests.simulator.scripts")
reverse = scripts.reverse


def for_tvm_ffi():
    pytest.importorskip("tvm_ffi")
    return cute.compile(reverse, make_fake_compact_tensor(Float32, (64,)), 0.0, options="--enable-tvm-ffi")


def stored(x, folder):
    (folder / "f.o").write_bytes(tvm_ffi_object(for_tvm_ffi(), "f"))
    cute.runtime.load_module(str(folder / "f.o"), enable_tvm_ffi=True)["f"](x, 1.0)


WAYS = {
    "direct": lambda x, _: reverse(from_dlpack(x), 1.0),
    "compiled": lambda x, _: cute.compile(reverse, from_dlpack(x), 0.0)(from_dlpack(x), add=1.0),
    "executor": lambda x, _: cute.compile(reverse, from_dlpack(x), 0.0).to(None)(from_dlpack(x), 1.0),
    "tvm-ffi": lambda x, _: for_tvm_ffi()(x, 1.0),
    "tvm-ffi with DLPack": lambda x, _: for_tvm_ffi()(from_dlpack(x, enable_tvm_ffi=True), 1.0),
    "stored": stored,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_launch(way, tmp_path):
    with cula_core.simulate("SM90") as launches:
        x = torch.arange(64.0, device="cuda")
        WAYS[way](x, tmp_path)
    assert x.tolist() == list(range(64, 0, -1))
    assert [each.block for each in launches] == [(64, 1, 1)]


def test_tensors_are_aligned_as_on_a_gpu():
    def offsets():
        return {each.data_ptr() % 512 for each in [torch.ones(size) + 1 for size in range(1, 200)]}

    with cula_core.simulate():
        assert offsets() == {0}
    assert offsets() != {0}


def test_streams_are_done_at_once_and_times_are_not_numbers():
    with cula_core.simulate() as launches:
        x, stream, (start, end) = torch.arange(64.0), torch.cuda.Stream(), map(torch.cuda.Event, [True] * 2)
        with torch.cuda.stream(stream):
            start.record()
            testing = getattr(cutlass, "testing", cute.testing)
            time = testing.benchmark(reverse, kernel_arguments=testing.JitArguments(from_dlpack(x), 0.0))
            end.record()
        torch.cuda.current_stream().wait_stream(stream)
    assert (len(launches), x[0], math.isnan(time), math.isnan(start.elapsed_time(end))) == (1, 63, True, True)


def test_a_default_device_holds():
    with cula_core.simulate():
        with torch.device("meta"):
            assert torch.zeros(2).is_meta
        with torch.device("cuda"):
            assert torch.zeros(2, pin_memory=True).pin_memory().tolist() == [0, 0]


def test_the_card_has_every_property_that_torch_declares():
    stub = Path(torch.__file__).with_name("_C") / "__init__.pyi"
    (fields,) = re.findall(r"class _CudaDeviceProperties:\n((?: .*\n)+)", stub.read_text())
    with cula_core.simulate():
        properties = torch.cuda.get_device_properties(0)
    assert {*re.findall(r"(\w+):", fields)} <= vars(properties).keys()
    assert 2 * properties.memory_clock_rate * properties.memory_bus_width // 8 == 3_352_320_000


def test_what_is_patched_is_restored():
    def state():
        owners = (torch, torch.Tensor, torch.cuda, torch.cuda.Stream, torch.device, BaseDSL, cute.runtime)
        patchable = [{key: value for key, value in vars(each).items() if callable(value)} for each in owners]
        return patchable, dict(os.environ), cula_core.current_arch(), torch.zeros(1).is_cuda

    def fail_inside():
        with cula_core.simulate("sm_120a"), cula_core.simulate("sm_80"):
            assert torch.cuda.get_device_capability() == (8, 0)
            raise KeyError

    with cula_core.simulate():
        compiled = cute.compile(reverse, from_dlpack(x := torch.zeros(64)), 0.0)
        compiled(from_dlpack(x), 0.0)
    before = state()
    with pytest.raises(KeyError):
        fail_inside()
    assert state() == before
    with pytest.raises(SimulationError, match="inside `simulate"):
        compiled(from_dlpack(x), 0.0)


def test_code_for_another_card_or_from_outside_is_refused(tmp_path):
    (tmp_path / "f.o").write_bytes(tvm_ffi_object(for_tvm_ffi_outside(), "f"))
    with cula_core.simulate("sm_90a"):
        x = torch.zeros(64, device="cuda")
        with pytest.raises(SimulationError, match="compiled outside"):
            cute.runtime.load_module(str(tmp_path / "f.o"), enable_tvm_ffi=True).f(x, 1.0)
        with pytest.raises(SimulationError, match="compiled for sm_100a"):
            cute.compile(reverse, from_dlpack(x), 0.0, options="--gpu-arch sm_100a")(from_dlpack(x), 0.0)


def for_tvm_ffi_outside():
    pytest.importorskip("tvm_ffi")
    x = make_fake_compact_tensor(Float32, (64,))
    return cula_core.compile(reverse, x, 0.0, arch="sm_90a", options="--enable-tvm-ffi").function


def test_it_says_that_it_needs_gcc(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SimulationError, match="apt install gcc"), cula_core.simulate():
        pass


def test_printf(capfd):
    @cute.kernel
    def kernel():
        cute.printf("%d and %.1f", cute.arch.thread_idx()[0] + 7, Float32(1.5))

    @cute.jit
    def launch():
        kernel().launch(grid=(1, 1, 1), block=(1, 1, 1))

    with cula_core.simulate():
        launch()
    assert capfd.readouterr().out == "7 and 1.5\n"


def test_the_command(tmp_path):
    done = CliRunner().invoke(app, ["simulate", scripts.__file__, "--arch", "sm_100a"])
    assert (done.exit_code, done.stdout) == (0, "63.0\n")
    done = CliRunner().invoke(app, ["simulate", scripts.__file__, "--json", "--", "racy"])
    assert done.exit_code == 1
    assert [each["kind"] for each in json.loads(done.stdout)["hazards"]] == ["race"]
    (tmp_path / "idle.py").touch()
    for name, status, message in (("idle.py", 1, "launched no kernel"), ("missing.py", 2, "no file")):
        done = CliRunner().invoke(app, ["simulate", str(tmp_path / name)])
        assert (done.exit_code, message in done.stderr) == (status, True)
