"""The NVFP4 GEMM's code for SM120."""

import re

import pytest

import cula_core
from cula_core.binary import launches, ptx, sass
from cula_core.errors import UnsupportedError
from cula_kernels.blackwell.nvfp4 import example


@pytest.mark.cula_backends("cute", "asm")
def test_it_fits_and_uses_the_block_scaled_mma(cula_backend):
    artifact = cula_core.compile(*example(), arch="sm_120a")
    assert {kernel.stack for kernel in artifact.kernels} == {0}
    dynamic = launches.dynamic_shared(str(artifact.function.ir_module), ptx.entries(artifact.ptx))
    assert 64 << 10 < max(dynamic[kernel.name] + kernel.shared for kernel in artifact.kernels) <= 99 << 10
    opcodes = sass.opcodes(sass.disassemble(artifact.cubin))
    assert opcodes["OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"] == 32
    assert opcodes["LDSM.16.M88.4"] == 12
    assert {"UTMALDG.3D", "UTMALDG.4D", "UTMASTG.3D"} <= opcodes.keys()
    assert "cluster" not in artifact.ptx


def test_a_proxy_fence_parts_the_loads_of_a_stage_from_its_release():
    listing = sass.disassemble(cula_core.compile(*example(), arch="sm_120a").cubin)
    order = re.findall(r"\b(LDSM?|FENCE\.VIEW\.ASYNC|SYNCS\.ARRIVE)\b", listing)
    last_load = max(i for i, name in enumerate(order) if name.startswith("LDS"))
    assert order[last_load + 1 : last_load + 3] == ["FENCE.VIEW.ASYNC", "SYNCS.ARRIVE"]


def test_hopper_refuses_it_unless_the_emulator_is_named(emulator):
    with pytest.raises(UnsupportedError, match=r"sm_90a has no mma\.sync.*block_scale"):
        cula_core.compile(*example(), arch="sm_90a")
