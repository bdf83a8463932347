"""The token-by-token kernels compile, with no GPU and no torch, to the code that they were written for."""

import dataclasses
import re
import subprocess
import sys

import pytest
from cutlass import BFloat16, Float16, Float32, Int64

import cula_core
from cula_kernels.gdn import decode as gdn
from cula_kernels.kda import decode as kda
from cula_kernels.kda.decode import KdaTokenRule, example
from cula_kernels.lightning import decode as lightning
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.variant import PoolForm

ARCHS = ["sm_80", "sm_90a", "sm_100a", "sm_120a"]
VARIANTS = {
    "example": {},
    "unaligned": {"aligned": False, "g_dtype": Float32, "pool": PoolForm(layout="strided")},
    "narrow pool": {"pool": PoolForm(BFloat16, "channels", has_null=True)},
    "small heads": {
        "key_size": 64,
        "value_size": 64,
        "heads": 3,
        "value_heads": 6,
        "rule": KdaTokenRule("bounded", True, 1),
    },
    "wide values": vars(gdn.EXAMPLE) | {"key_size": 96, "value_size": 192},
    "lightning": vars(lightning.EXAMPLE),
    "plain fp16": {
        "dtype": Float16,
        "g_dtype": Float32,
        "beta_dtype": Float16,
        "index_dtype": Int64,
        "rates_dtype": None,
        "dt_bias_dtype": None,
        "rule": KdaTokenRule("ready", False, 0),
    },
}


def compiled(name, arch, **options):
    kernel = DecodeKernel(dataclasses.replace(kda.EXAMPLE, **VARIANTS[name]), **options)
    return cula_core.compile(*kernel.as_target(), arch=arch)


def global_accesses(ptx):
    return re.findall(r"\b(?:ld|st)\.[\w.:]*global[\w.:]*", ptx)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("arch", ARCHS)
def test_compiles_without_spills(arch, name):
    artifact = compiled(name, arch)
    assert [kernel.stack for kernel in artifact.kernels] == [0]
    assert ("griddepcontrol.wait" in artifact.ptx) == (arch != "sm_80")


@pytest.mark.parametrize("backend", ["cute", "primitives", "asm"])
def test_the_state_moves_in_128_bit_accesses(backend):
    if backend == "primitives":
        pytest.importorskip("cutlass.experimental.primitives", reason="needs CuTeDSL 4.7")
    kernel, *arguments = example()
    artifact = cula_core.compile(kernel, *arguments, arch="sm_90a", backend=backend)
    quads = kernel.sharing.rows * kernel.variant.key_size // (4 * kernel.sharing.lanes)
    wide = [access[:2] for access in global_accesses(artifact.ptx) if re.search(r"v4\.\w32|v2\.\w64", access)]
    assert wide.count("st") == quads
    assert wide.count("ld") >= quads
    assert {"ld_global", "st_global"} <= {each.op for each in artifact.decisions if each.backend == backend}


@pytest.mark.parametrize("name", VARIANTS)
def test_only_the_guess_is_read_before_the_previous_kernel_ends(name):
    early, late = compiled(name, "sm_90a").ptx.split("griddepcontrol.wait")
    assert set(global_accesses(early)) <= {"ld.relaxed.gpu.global.b32"}
    assert global_accesses(late)
    # ptxas may move a non-coherent load anywhere, above the wait too.
    assert not any(".nc" in access for access in global_accesses(late))


@pytest.mark.parametrize(
    "target",
    [
        kda.recurrent,
        kda.verify,
        kda.commit,
        kda.fused,
        gdn.fused,
        gdn.journalled,
        gdn.verify,
        lightning.recurrent,
    ],
    ids=lambda target: f"{target.__module__}:{target.__name__}",
)
def test_the_other_kernels_neither_spill_nor_warn(target, capfd):
    artifact = cula_core.compile(*target(), arch="sm_90a")
    # Some builds spill one address in the kernel for 16 drafts, which holds all the registers that two blocks allow.
    assert all(kernel.stack <= (16 if "verify_16" in kernel.name else 0) for kernel in artifact.kernels)
    assert ("f32.tf32.tf32" in artifact.ptx) == (target.__name__ in ("verify", "journalled"))
    assert "warning" not in capfd.readouterr().err


def test_overlap_can_be_left_out():
    ptx = compiled("example", "sm_90a", overlap=False).ptx
    assert "griddepcontrol" not in ptx
    assert "prefetch" not in ptx


def test_device_code_needs_neither_torch_nor_tvm_ffi():
    script = """
import sys
sys.modules["torch"] = sys.modules["tvm_ffi"] = None
import cula_core, cula_kernels
from cula_kernels.kda.decode import example
print(cula_core.compile(*example(), arch="sm_90a").arch)
try:
    cula_kernels.kda_decode
except ImportError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout.splitlines() == [
        "sm_90a",
        "cula_kernels.kda_decode needs torch, which cannot be imported; install cula-core's `torch` extra",
    ], result.stderr
