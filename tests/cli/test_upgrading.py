"""The commands with which docs/upgrading.md finds kernels that depend on the meaning of `%` and `//`."""

from pathlib import Path

import pytest

from cula_core.dsl.build import current_build

SETTING = "CUTE_DSL_COMPILER_OPT=divmod-semantics"
LIBRARY = """
import cutlass
from cutlass import cute

@cute.kernel
def kernel(out: cute.Tensor, step: cutlass.Int32, backwards: cutlass.Constexpr):
    i = cute.arch.thread_idx()[0]
    out[i] = (i - step) % 3 if cutlass.const_expr(backwards) else i % 3 + i // step

@cute.jit
def launch(out: cute.Tensor, step: cutlass.Int32, backwards: cutlass.Constexpr):
    kernel(out, step, backwards).launch(grid=(1, 1, 1), block=(4, 1, 1))

def affected():
    cute.compile(launch, cute.runtime.make_fake_compact_tensor(cutlass.Int32, (4,)), 1, True, options="--opt-level 3")

def unaffected():
    return launch, cute.runtime.make_fake_compact_tensor(cutlass.Int32, (4,)), cutlass.Int32(1), False
"""


@pytest.mark.skipif(current_build().before("4.9"), reason="older builds have one meaning")
def test_same_tells_an_affected_kernel_from_an_unaffected_one(cula, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "upgrading.md").read_text()
    assert f"{SETTING}=legacy cula same " in page
    assert f"{SETTING}=python cula same --before " in page
    monkeypatch.chdir(tmp_path)
    Path("ring.py").write_text(LIBRARY)
    variable, _, option = SETTING.partition("=")
    monkeypatch.setenv(variable, f"{option}=legacy")
    cula("same", "ring.py:affected", "ring.py:unaffected", "--arch", "sm_90a", "--save", "legacy.json")
    monkeypatch.setenv(variable, f"{option}=python")
    prose = cula("same", "--before", "legacy.json", status=1).prose
    assert "differs ring.py:affected" in prose
    assert "same ring.py:unaffected" in prose
