"""`precompile`: the kernels that calls on `meta` tensors put in the disk cache."""

import pytest

pytest.importorskip("torch", exc_type=ImportError)

import cula_core
import cula_kernels
from cula_core.errors import ArgumentError
from cula_kernels.lightning.decode import EXAMPLE
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.runtime import launch
from tests.kernels import pool_cases, prefill_cases
from tests.kernels.gradient_cases import gradients, seeds_for
from tests.support import python


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.delenv("CULA_CACHE")
    monkeypatch.setenv("CULA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def in_a_new_process(code, **variables):
    result = python(code, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_precompile_fills_the_cache_from_meta_tensors(directory, monkeypatch):
    monkeypatch.setenv("CULA_BACKEND", "asm")
    call = pool_cases.make_call(5, 64, 64, family="lightning", device="meta")
    with cula_kernels.precompile("SM90"):
        assert pool_cases.decode(**call).is_meta
        pool_cases.speculate(**call)
        sequences = prefill_cases.make_call("lightning", sizes=(64, 64), device="meta")
        assert prefill_cases.run(sequences)[1].shape == (1, 2, 64, 64)
        cula_kernels.fused_recurrent_lightning_attn(**sequences)
    kinds = sorted(each.name.partition("Kernel")[0] for each in directory.glob("*.kernel"))
    assert kinds == ["Commit", "Decode", "Prefill", "Sequence", "Verify"]
    launch.compiled.cache_clear()
    with cula_core.record() as decisions:
        launch.Card("sm_90a", 1).launcher(DecodeKernel, EXAMPLE)
    assert not decisions
    with pytest.raises(ArgumentError, match="state is on meta"):
        pool_cases.decode(**call)


def test_a_test_run_finds_the_kernels_that_a_plain_process_compiled(directory):
    """In an ordinary install, pytest rewrites the modules of all our packages."""
    look_up = """
import cula_core
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.gdn.prefill import EXAMPLE
from cula_kernels.runtime.launch import compiled
def test_it():
    with cula_core.record() as decisions:
        compiled(PrefillKernel, EXAMPLE, arch="sm_90a")
    print("compiled" if decisions else "loaded")
"""
    assert in_a_new_process(f"{look_up}test_it()") == "compiled"
    (file := directory.parent / "test_it.py").write_text(
        f"import pytest; pytest.register_assert_rewrite('cula_kernels'){look_up}"
    )
    assert "loaded" in in_a_new_process(f"import pytest; pytest.main(['-qs', {str(file)!r}])")


def test_a_backward_pass_on_meta_tensors_asks_for_its_kernels(monkeypatch):
    stored = []
    monkeypatch.setattr(
        launch.compiled, "precompile", lambda kernel, *_, arch: stored.append((arch, kernel.__name__))
    )
    with cula_kernels.precompile("sm_90a"):
        gradients(call := prefill_cases.make_call("kda", device="meta"), seeds_for(call))
    assert stored == [("sm_90a", f"{name}Kernel") for name in ("Prefill", "Terms", "Sweep", "Gradient")]


@pytest.mark.gpu
@pytest.mark.hardware
def test_kernels_compiled_with_no_gpu_run_on_one():
    calls = """
import cula_core, cula_kernels
from tests.kernels import pool_cases, prefill_cases
def run(where):
    call, sequences = pool_cases.make_call(device=where), prefill_cases.make_call("lightning", device=where)
    return pool_cases.cloned(call), call, pool_cases.decode(**call), sequences, prefill_cases.run(sequences)
"""
    in_a_new_process(
        f"{calls}with cula_kernels.precompile('{cula_core.current_arch()}'): run('meta')",
        CUDA_VISIBLE_DEVICES="",
    )
    check = """
with cula_core.record() as decisions:
    before, call, o, sequences, result = run("cuda")
pool_cases.assert_matches(call, o, pool_cases.reference(before))
prefill_cases.assert_matches(sequences, result)
print(len(decisions))
"""
    assert in_a_new_process(calls + check) == "0"
