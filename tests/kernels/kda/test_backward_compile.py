"""KDA's backward kernels compile with no GPU and no torch, and fit each target. Their sizes are in cula-check.toml."""

import pytest
from cutlass import BFloat16, Float16, Float32

import cula_core
from cula_kernels.chunked.problem import Shape
from cula_kernels.kda.backward.kernel import GradientKernel, SweepKernel
from cula_kernels.kda.backward.memory import SpanMemory
from cula_kernels.kda.prefill import KdaChunkRule


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_103a", "sm_120a"])
def test_the_largest_form_fits_shared_memory(arch):
    memory = SpanMemory.fitting(KdaChunkRule(Shape(128, 128, BFloat16), "ready", Float32, Float32), arch)
    assert memory.layout.size <= (99 if arch == "sm_120a" else 227) << 10
    assert memory.depth >= 3


@pytest.mark.parametrize("make", [SweepKernel, GradientKernel])
def test_compiles_without_spills_or_warnings(make, capfd):
    kernel = make(KdaChunkRule(Shape(64, 128, Float16), "softplus", Float32, Float32))
    artifact = cula_core.compile(*kernel.as_target(), arch="sm_120a", backend="asm")
    assert {each.backend for each in artifact.decisions} == {"asm"}
    assert "mma.sync.aligned.m16n8k16" in artifact.ptx
    assert {each.stack for each in artifact.kernels} == {0}
    assert "warning" not in capfd.readouterr().err
