"""KDA's backward kernels compile with no GPU and no torch, and fit each target. Their sizes are in cula-check.toml."""

import pytest
from cutlass import BFloat16, Float16, Float32
from hypothesis import given, settings
from hypothesis import strategies as st

import cula_core
from cula_kernels.chunked.kernel import shared_capacity
from cula_kernels.chunked.problem import CHUNK, Shape
from cula_kernels.compiled import as_target
from cula_kernels.kda.backward.checkpoints import count_slots
from cula_kernels.kda.backward.kernel import GradientKernel, SweepKernel
from cula_kernels.kda.backward.stages import Memory
from cula_kernels.kda.prefill import Kda


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_103a", "sm_120a"])
def test_the_largest_form_fits_shared_memory(arch):
    memory = Memory.fitting(Kda(Shape(128, 128, BFloat16), "ready", Float32, Float32), shared_capacity(arch))
    assert memory.size <= (99 if arch == "sm_120a" else 227) << 10
    assert memory.stages >= 3


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=8), st.sampled_from([2, 4, 8]))
def test_packed_sequences_have_slots_of_their_own(lengths, chunks):
    size, start, slots = chunks * CHUNK, 0, []
    for sequence, length in enumerate(lengths):
        slots += [start // size + sequence + run for run in range(-(-length // size))]
        start += length
    assert len(set(slots)) == len(slots)
    assert max(slots, default=0) < count_slots(len(lengths), start, chunks, packed=True)


@pytest.mark.parametrize("make", [SweepKernel, GradientKernel])
def test_compiles_without_spills_or_warnings(make, capfd):
    kernel = make(Kda(Shape(64, 128, Float16), "softplus", Float32, Float32), shared_capacity("sm_120a"))
    artifact = cula_core.compile(*as_target(kernel), arch="sm_120a", backend="asm", options=kernel.options)
    assert {each.backend for each in artifact.decisions} == {"asm"}
    assert "mma.sync.aligned.m16n8k16" in artifact.ptx
    assert {each.stack for each in artifact.kernels} == {0}
    assert "warning" not in capfd.readouterr().err
