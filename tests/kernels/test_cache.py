"""The disk cache of compiled kernels. Only the last tests need torch, and only the very last a GPU."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import cula_core
import cula_kernels
from cula_core.errors import ArgumentError
from cula_kernels import compiled
from cula_kernels.lightning.decode import FORM
from cula_kernels.recurrent.decode import DecodeKernel
from tests.support import python

pytest.importorskip("tvm_ffi")

LOOK_UP = """
import sys
sys.modules["torch"] = None
import cula_core
from cula_kernels.compiled import launcher
from cula_kernels.lightning.decode import FORM, DecodeKernel
with cula_core.record() as decisions:
    launcher("sm_90a", DecodeKernel, FORM)
print("compiled" if decisions else "loaded")
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.delenv("CULA_CACHE")
    monkeypatch.setenv("CULA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def look_up(form=FORM, arch="sm_90a"):
    """As a new process would: the kernel, and whether it had to be compiled."""
    with cula_core.record() as decisions:
        launch = compiled._launcher.__wrapped__(arch, cula_core.fingerprint(arch), DecodeKernel, (form,))
    return launch, bool(decisions)


def in_a_new_process(code=LOOK_UP, **variables):
    result = python(code, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_an_entry_holds_the_kernel_and_loads_as_that_kernel(directory):
    form = replace(FORM, heads=7, value_heads=21)
    assert look_up(form)[1]
    (entry,) = directory.glob("*.kernel")
    assert (
        cula_core.compile(*compiled.as_target(DecodeKernel(form)), arch="sm_90a").cubin[-64:]
        in entry.read_bytes()
    )
    launch, again = look_up(form)
    assert not again
    with pytest.raises(TypeError, match=r"q: Tensor\(\[n0, 1, 7, 128\], bfloat16\)"):
        launch()


def test_the_form_the_target_and_the_policy_each_have_their_entry(directory):
    assert look_up()[1]
    assert look_up(replace(FORM, aligned=False))[1]
    assert look_up(arch="sm_100a")[1]
    with cula_core.use("asm"):
        assert look_up()[1]
    assert not look_up()[1]
    assert len(list(directory.glob("*.kernel"))) == 4


def test_the_key_follows_the_source_and_not_its_place(tmp_path):
    look_up()
    copy = shutil.copytree(Path(cula_kernels.__file__).parent, tmp_path / "elsewhere" / "cula_kernels")
    assert in_a_new_process(PYTHONPATH=str(copy.parent)) == "loaded"
    rule = copy / "lightning" / "rule.py"
    rule.write_text(rule.read_text().replace("exp(rate)", "exp(2 * rate)"))
    assert in_a_new_process(PYTHONPATH=str(copy.parent)) == "compiled"


def test_eight_processes_at_once_compile_once():
    with ThreadPoolExecutor(8) as pool:
        outcomes = pool.map(lambda _: in_a_new_process(), range(8))
    assert sorted(outcomes) == ["compiled"] + ["loaded"] * 7


def test_a_truncated_entry_is_made_again(directory):
    look_up()
    (entry,) = directory.glob("*.kernel")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [look_up()[1], look_up()[1]] == [True, False]


def test_a_read_only_directory_serves_what_it_has_and_warns_of_the_rest(directory, monkeypatch, caplog):
    """Modes do not bind root, so the two calls that write there fail as they do on a read-only mount."""

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    look_up()
    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert not look_up()[1]
    assert not caplog.records
    assert look_up(arch="sm_80")[1]
    assert f"Cannot keep compiled kernels in {directory}" in caplog.text


def test_a_file_in_the_place_of_the_directory(directory, caplog):
    directory.write_text("mine")
    assert look_up()[1]
    assert "Set CULA_CACHE_DIR" in caplog.text
    with pytest.raises(ArgumentError, match="Cannot keep compiled kernels"):
        compiled.store("sm_90a", DecodeKernel, FORM)
    assert directory.read_text() == "mine"


def test_the_settings_as_people_type_them(directory, monkeypatch):
    monkeypatch.setenv("CULA_CACHE", " Off ")
    assert look_up()[1]
    with pytest.raises(ArgumentError, match="CULA_CACHE is off"):
        compiled.store("sm_90a", DecodeKernel, FORM)
    assert not directory.exists()
    monkeypatch.setenv("CULA_CACHE", "/var/cache")
    with pytest.raises(ArgumentError, match="CULA_CACHE is '/var/cache'"):
        look_up()
    monkeypatch.setenv("CULA_CACHE", "")
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.setenv("CULA_CACHE_DIR", " ~/my kernels ")
    look_up()
    assert list(directory.glob("my kernels/*.kernel"))


def test_precompile_fills_the_cache_from_meta_tensors(directory, monkeypatch):
    pytest.importorskip("torch", exc_type=ImportError)
    from tests.kernels import pool_cases, prefill_cases

    monkeypatch.setenv("CULA_BACKEND", "asm")
    call = pool_cases.make_call(5, 64, 64, family="lightning", device="meta")
    with cula_kernels.precompile("SM90"):
        assert pool_cases.decode(**call).is_meta
        pool_cases.speculate(**call)
        sequences = prefill_cases.make_call("lightning", sizes=(64, 64), device="meta")
        assert prefill_cases.run(sequences)[1].shape == (1, 2, 64, 64)
        cula_kernels.fused_recurrent_lightning_attn(**sequences)
    kinds = sorted(each.name.partition("Kernel")[0] for each in directory.glob("*.kernel"))
    assert kinds == ["Commit", "Decode", "Prefill", "Scan", "Verify"]
    assert not look_up()[1]
    with pytest.raises(ArgumentError, match="state is on meta"):
        pool_cases.decode(**call)


def test_a_backward_pass_on_meta_tensors_asks_for_its_kernels(monkeypatch):
    pytest.importorskip("torch", exc_type=ImportError)
    from tests.kernels.gradient_cases import gradients, seeds_for
    from tests.kernels.prefill_cases import make_call

    stored = []
    monkeypatch.setattr(compiled, "store", lambda arch, kernel, *_: stored.append((arch, kernel.__name__)))
    with cula_kernels.precompile("sm_90a"):
        gradients(call := make_call("kda", device="meta"), seeds_for(call))
    assert stored == [("sm_90a", name) for name in ("PrefillKernel", "SweepKernel", "GradientKernel")]


@pytest.mark.gpu
@pytest.mark.hardware
def test_kernels_compiled_with_no_gpu_run_on_one():
    from cula_kernels.device import device

    calls = """
import cula_core, cula_kernels
from tests.kernels import pool_cases, prefill_cases
def run(where):
    call, sequences = pool_cases.make_call(device=where), prefill_cases.make_call("lightning", device=where)
    return pool_cases.cloned(call), call, pool_cases.decode(**call), sequences, prefill_cases.run(sequences)
"""
    in_a_new_process(
        f"{calls}with cula_kernels.precompile('{device(0).arch}'): run('meta')", CUDA_VISIBLE_DEVICES=""
    )
    check = """
with cula_core.record() as decisions:
    before, call, o, sequences, result = run("cuda")
pool_cases.assert_matches(call, o, pool_cases.reference(before))
prefill_cases.assert_matches(sequences, result)
print(len(decisions))
"""
    assert in_a_new_process(calls + check) == "0"
