"""Gated DeltaNet's gradient kernel compiles with no GPU and no torch, and fits each target."""

import pytest
from cutlass import BFloat16, Float16, Float32

import cula_core
from cula_kernels.chunked.problem import Shape
from cula_kernels.gdn.backward.kernel import GdnGradientKernel
from cula_kernels.gdn.backward.memory import SpanBuffers
from cula_kernels.gdn.prefill import GdnChunkRule


@pytest.mark.parametrize(
    ("arch", "kib", "depth"), [("sm_80", 163, 1), ("sm_90a", 227, 2), ("sm_120a", 99, 1)]
)
def test_the_largest_form_fits_shared_memory(arch, kib, depth):
    buffers = SpanBuffers.fitting(Shape(128, 128, BFloat16), arch)
    assert buffers.layout.size <= kib << 10
    assert buffers.depth == depth


def test_compiles_without_spills_or_warnings(capfd):
    kernel = GdnGradientKernel(GdnChunkRule(Shape(96, 64, Float16), "softplus", Float32, Float32))
    artifact = cula_core.compile(*kernel.as_target(), arch="sm_120a", backend="asm")
    assert {each.backend for each in artifact.decisions} == {"asm"}
    assert {each.stack for each in artifact.kernels} == {0}
    assert "warning" not in capfd.readouterr().err
