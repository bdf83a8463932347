"""The prefill kernels compile with no GPU and no torch, and fit each target. Their sizes are in cula-check.toml."""

import pytest
from cutlass import BFloat16, Float16, Float32

import cula_core
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.problem import NO_PROBLEM, Shape, flatten, unflatten
from cula_kernels.chunked.ring import Ring
from cula_kernels.kda.prefill import KdaChunkRule
from cula_kernels.lightning.prefill import LightningChunkRule


@pytest.mark.parametrize(("arch", "kib"), [("sm_80", 163), ("sm_89", 99), ("sm_90a", 227), ("sm_120a", 99)])
@pytest.mark.parametrize("key_size", [64, 128])
def test_the_ring_fits_shared_memory(arch, kib, key_size):
    ring = Ring.fitting(Shape(key_size, 128, BFloat16), 4, 8, arch)
    assert ring.layout.size <= kib << 10
    assert ring.stages >= ring.preparers >= 4


def test_a_problem_survives_flattening():
    integers = tuple(range(len(flatten(NO_PROBLEM))))
    assert flatten(problem := unflatten(NO_PROBLEM, integers)) == integers
    assert problem.k.address == 4


@pytest.mark.parametrize(
    ("rule", "arch"),
    [
        (LightningChunkRule(Shape(128, 128, BFloat16)), "sm_120a"),
        (KdaChunkRule(Shape(64, 128, Float16), "softplus", Float32, Float32), "sm_90a"),
    ],
    ids=["lightning", "kda"],
)
def test_compiles_with_few_spills_and_no_warnings(rule, arch, capfd):
    artifact = cula_core.compile(*PrefillKernel(rule).as_target(), arch=arch, backend="asm")
    assert {each.backend for each in artifact.decisions} == {"asm"}
    assert "mma.sync.aligned.m16n8k16" in artifact.ptx
    assert max(each.stack for each in artifact.kernels) <= (32 if arch == "sm_90a" else 0)
    assert "warning" not in capfd.readouterr().err
