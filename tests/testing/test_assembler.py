import pytest
from cutlass import Float32

from cula_core import ops
from cula_core.plugin import Backend, Form, Operand, Sample, registered, scalar, targets
from cula_core.testing.assembler import target_faults

# The tested targets, and those that differ from them only in having no arch-specific features.
ARCHS = (*targets.TESTED, "sm_89", "sm_90", "sm_100", "sm_120")
# The CUDA 12.9 assembler accepts these, and CUDA 13's says that they need sm_90.
LENIENT = {f"fence: {arch} is not listed, but assembles fence.acquire.cta" for arch in ("sm_80", "sm_89")}


@pytest.mark.parametrize("family", sorted({op.family for op in ops.CATALOGUE}))
def test_target_sets_are_those_of_the_assembler(family):
    names = [op.name for op in ops.CATALOGUE if op.family == family]
    assert set(target_faults(names, ARCHS, every_sample=False)) - LENIENT == set()


def test_a_wrong_target_set_is_caught_both_ways():
    backend = Backend("vendor", priority=1, api=1)

    @backend.declares(Sample(Float32))
    def to_tf32(x: Operand) -> Form:
        slot = scalar(Float32)
        return Form(
            "cvt.rn.tf32.f32 $result, $x;", {"x": slot}, slot, targets=frozenset({"sm_80"}), effect="pure"
        )

    with registered(backend):
        assert list(target_faults(["to_tf32"], ["sm_80", "sm_90a"])) == [
            "to_tf32: sm_80 is listed, but does not assemble cvt.rn.tf32.f32",
            "to_tf32: sm_90a is not listed, but assembles cvt.rn.tf32.f32",
        ]
