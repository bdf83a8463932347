import json
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from cula_core.binary import ptx
from cula_core.dsl.build import current_build
from cula_core.dsl.target import target
from cula_core.errors import CulaError
from cula_core.jobs.subject.capture import Compile, capture
from cula_core.jobs.subject.load import LoadError, find
from tests.support import python

LIBRARY = Path(__file__).with_name("library.py")


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def captured(name, arch="sm_90a", **settings):
    events = capture(find(f"{LIBRARY}:{name}", arch=arch), **settings)
    return [each.artifact for each in events if isinstance(each, Compile) and each.artifact.cubin]


def stored(artifact):
    """The architecture, and the constant that the kernel stores."""
    statements = list(ptx.statements(artifact.ptx))
    arch = next(each.rest for each in statements if each.opcode == ".target")
    operands = (each.arguments[-1].terms[0] for each in statements if each.opcode.startswith(("mov", "st.")))
    return arch, next(int(operand) for operand in operands if operand.isdigit())


def test_every_way_to_compile_is_captured_with_its_keywords():
    assert list(map(stored, captured("every_way", "sm_100a"))) == [
        ("sm_100a", 0x101),
        ("sm_100f", 0x102),
        ("sm_100a", 0x103),
        ("sm_100a", 0x104),
        ("sm_100a", 0x104),
        ("sm_100a", 1),
    ]


def test_a_librarys_options_hold_beside_ours():
    def code(name, **settings):
        (artifact,) = captured(name, **settings)
        return artifact.kernels[0].code

    slow = code("with_options", with_remarks=not current_build().before("4.7"))
    assert (
        slow == code("without_options", options="--ptxas-options '--opt-level=0'") != code("without_options")
    )


def test_the_architecture_reaches_the_targets_code_and_is_put_back():
    before = target(), dict(os.environ)
    assert list(map(stored, captured("asking"))) == [("sm_90a", 66)]
    assert (target(), dict(os.environ)) == before


def test_a_target_that_returns_a_function_keeps_its_other_compiles():
    assert list(map(stored, captured("preparing"))) == [("sm_90a", 0x105), ("sm_90a", 1)]


def test_a_failure_is_the_users_only_until_a_compile_starts():
    with pytest.raises(LoadError, match="AssertionError"):
        captured("asking", "sm_80")
    with pytest.raises(KeyError, match="no result"):
        captured("failing_later")


def test_a_librarys_caches_are_neither_read_nor_written(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "library").mkdir()
    (tmp_path / ".cache").mkdir()
    (tmp_path / "library/kernel.o").write_text("old")
    before = sorted(tmp_path.rglob("*"))
    assert len(captured("caching")) == 3
    assert sorted(tmp_path.rglob("*")) == before


def test_a_cache_that_cannot_be_moved_is_named_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("ELSEWHERE", str(tmp_path))
    assert len(captured("caching_elsewhere")) == 1
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "kernel.o").write_text("old")
    with pytest.raises(CulaError, match=r"compiled earlier, from .*kernel\.o"):
        captured("caching_elsewhere")
    assert (tmp_path / "kernel.o").read_text() == "old"


@pytest.mark.skipif(not (find_spec("torch") and find_spec("tvm_ffi")), reason="needs the `torch` extra")
def test_torch_tensors_are_global_memory_on_a_card_of_that_architecture():
    words = ["compare", f"{LIBRARY}:with_torch", "--arch", "sm_120a", "--backend", "asm", "--json"]
    done = python(f"from cula_core.cli import app; app({words})")
    assert done.returncode == 0, done.stdout + done.stderr
    (column,) = json.loads(done.stdout)["measurements"]
    assert [line.split()[0] for line in column["ptx"] if line.startswith("st.")] == [
        "st.global.b32",
        "st.global.b16",
    ]


def test_a_tvm_ffi_function_with_a_default_compiles_with_no_gpu():
    pytest.importorskip("tvm_ffi")
    assert len(captured("with_a_default")) == 2
