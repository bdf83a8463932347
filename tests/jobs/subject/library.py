"""A small library with the habits of real ones, and targets that call it."""

import os
import tempfile
from pathlib import Path

import cutlass
from cutlass import Int64, cute
from cutlass.cute.runtime import from_dlpack
from cutlass.cutlass_dsl import CuTeDSL
from cutlass.utils import HardwareInfo

import cula_core
from cula_core import ops


@cute.kernel
def kernel(out: Int64, value: cutlass.Constexpr):
    ops.st_global(out, value)


@cute.jit
def launch(out: Int64, *, value: cutlass.Constexpr = 1):
    kernel(out, value).launch(grid=(1, 1, 1), block=(32, 1, 1))


@cute.jit
def on_the_host(out: Int64):
    pass


@cute.kernel
def fill(x: cute.Tensor):
    x[0] = x.element_type(1.0)


@cute.jit
def launch_fill(x: cute.Tensor):
    fill(x).launch(grid=(1, 1, 1), block=(32, 1, 1))


def every_way():
    cute.compile(launch, Int64(0), value=0x101)(0)
    cute.compile[cute.GPUArch("sm_100f")](launch, Int64(0), value=0x102).to(None)(0)
    cute.compile(launch, Int64(0), value=0x103, options="--gpu-arch sm_80")(0)
    for _ in range(2):
        launch(Int64(0), value=0x104)
    on_the_host(Int64(0))
    artifact = cula_core.compile(launch, Int64(0))
    return artifact, artifact(0)


def with_options():
    cute.compile(launch, Int64(0), options="--ptxas-options '--opt-level=0'")


def without_options():
    cute.compile(launch, Int64(0))


def asking():
    assert CuTeDSL._get_dsl().get_arch_enum().name == os.environ["CUTE_DSL_ARCH"] == "sm_90a"
    cute.compile(launch, Int64(0), value=HardwareInfo().get_max_active_clusters(2))


def preparing():
    launch(Int64(0), value=0x105)
    return launch, Int64(0)


def failing_later():
    cute.compile(launch, Int64(0))
    raise KeyError("no result")


def _from_cache(directory):
    path = directory / "kernel.o"
    try:
        if not path.exists():
            directory.mkdir(parents=True, exist_ok=True)
            cute.compile(launch, Int64(0)).export_to_c(str(path), function_name="f")
        cute.runtime.load_module(str(path), enable_tvm_ffi=True).f(0)
    except Exception:
        path.unlink(missing_ok=True)


def caching():
    for directory in (Path.home() / ".cache", Path(tempfile.gettempdir()), Path(os.environ["MY_CACHE_DIR"])):
        _from_cache(directory / "library")


def caching_elsewhere():
    _from_cache(Path(os.environ["ELSEWHERE"]))


def with_torch():
    import torch

    @torch.library.custom_op("library::fill", mutates_args=["x"], device_types="cuda")
    def operator(x: torch.Tensor) -> None:
        assert x.is_cuda
        assert torch.cuda.get_device_capability(x.device) == (12, 0)
        cute.compile(launch_fill, from_dlpack(x, enable_tvm_ffi=True), options="--enable-tvm-ffi")(x)

    x = torch.zeros(8, device="cuda")
    operator(x)
    launch_fill(from_dlpack(x.half()))
    assert not x.any()


@cute.jit
def launch_with_a_default(out: Int64, spare: cutlass.Int32 = 1):
    kernel(out, 1).launch(grid=(1, 1, 1), block=(32, 1, 1))


def with_a_default():
    cute.compile(launch_with_a_default, Int64(0), cutlass.Int32(1), options="--enable-tvm-ffi")
    cula_core.compile(launch_with_a_default, Int64(0), cutlass.Int32(1), options="--enable-tvm-ffi")
