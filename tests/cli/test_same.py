import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from cula_core.dsl.build import current_build
from tests.jobs.compare.support import in_process  # noqa: F401

KERNELS = """
from cutlass import Float32, Int64, cute
from cula_core import ops

@cute.kernel
def power(out: Int64, x: Float32):
    ops.st_global(out, ops.ex2(x * 3.0))

@cute.jit
def launch(out: Int64, x: Float32):
    power(out, x).launch(grid=(1, 1, 1), block=(32, 1, 1), smem=64)

def example():
    cute.compile(launch, Int64(0), Float32(0))(0, 0.0)
"""
quick = pytest.mark.usefixtures("in_process")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("mine.py").write_text(KERNELS)


def edit(old, new, file="mine.py"):
    Path(file).write_text(KERNELS.replace(old, new))


def save(cula, *more):
    return cula("same", "mine.py:example", "--arch", "sm_90a", "--save", "digests/before.json", *more)


@quick
@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("power", "renamed", None),
        ("3.0", "5.0", "other code, with the same figures"),
        ("ex2", "tanh", "+1 MUFU.TANH"),
        ("smem=64", "smem=128", "shared 64 -> 128"),
    ],
)
def test_an_edit_against_a_digest(cula, old, new, finding):
    assert "Saved 1 kernel" in save(cula).prose
    edit(old, new)
    prose = cula("same", "--before", "digests/before.json", status=int(bool(finding))).prose
    assert (finding or "The machine code is the same, byte for byte, in 1 kernel.") in prose


@quick
def test_a_digest_grows_and_is_read_from_any_directory(cula, monkeypatch):
    save(cula)
    save(cula, "--backend", "ASM")
    monkeypatch.chdir("digests")
    report = json.loads(cula("same", "--before", "before.json", "--json").stdout)
    assert [(each["target"], each["backend"], each["status"]) for each in report["entries"]] == [
        ("../mine.py:example", "", "same"),
        ("../mine.py:example", "asm", "same"),
    ]
    assert "in 1 kernel" in cula("same", "../mine.py:example", "--before", "before.json").prose


@quick
def test_nothing_passes_uncompared(cula):
    save(cula)
    before = ("--before", "digests/before.json")
    assert "1 new." in cula("same", "mine.py:example", "--arch", "sm_80", *before, status=1).prose
    assert "nothing to compile" in cula("same", "--arch", "sm_80", *before, status=2).stderr
    edit("ops.ex2(", "ops.ex2(x, ")
    assert "1 failed." in cula("same", *before, status=1).prose
    digest = Path(before[1])
    digest.write_text(digest.read_text().replace(str(current_build()), "4.0.0"))
    assert "within one build only" in cula("same", *before, status=2).stderr


@pytest.mark.parametrize("text", ["", "[]", '{"version": 3}', '{"version": 1, "entries": [{}]}'])
def test_another_file_is_not_saved_over(cula, text):
    Path("notes.json").write_text(text)
    assert "left untouched" in cula("same", "ex2", "--save", "notes.json", status=2).stderr
    assert Path("notes.json").read_text() == text


VERSION_1 = {"name", "digest", "registers", "spill_stores", "spill_loads", "stack", "shared", "instructions"}


@quick
def test_a_digest_of_version_1_opens_and_proves_only_a_difference(cula):
    save(cula)
    file, before = Path("digests/before.json"), ("--before", "digests/before.json")
    (entry,) = json.loads(file.read_text())["entries"]
    del entry["steps"]
    entry["kernels"] = [{name: each[name] for name in VERSION_1} for each in entry["kernels"]]
    file.write_text(json.dumps({"version": 1, "entries": [entry]}))
    prose = cula("same", *before, status=1).prose
    assert "1 unknown." in prose
    assert "The kernels in the digest are as they were" in prose
    save(cula, "--backend", "asm")
    assert json.loads(file.read_text())["version"] == 2
    assert "1 unknown, 1 same." in cula("same", *before, status=1).prose
    edit("3.0", "5.0")
    assert "2 differs." in cula("same", *before, status=1).prose


@pytest.mark.skipif(not (find_spec("torch") and find_spec("tvm_ffi")), reason="needs the `torch` extra")
def test_a_target_that_leaves_it_to_tvm_ffi_to_import_torch(cula):
    edit("Float32(0))(0, 0.0)", 'Float32(0), options="--enable-tvm-ffi")(0, 0.0)')
    assert "Saved 1 kernel" in save(cula).prose


def test_two_trees_of_a_library(cula):
    for tree in ("library", "old/library"):
        Path(tree).mkdir(parents=True)
        shutil.copy("mine.py", f"{tree}/__init__.py")
    Path("targets.py").write_text("from library import example")
    words = ("same", "targets.py:example", "--arch", "sm_90a", "--before", "old")
    assert "is the same" in cula(*words).prose
    edit("ex2", "tanh", "library/__init__.py")
    assert "\n+MUFU.TANH R, " in cula(*words, "--diff", status=1).stdout


def test_a_file_target_is_taken_from_each_tree(cula):
    Path("old").mkdir()
    edit("3.0", "5.0", "old/mine.py")
    assert "1 differs." in cula("same", "mine.py:example", "--before", "old", status=1).prose


def test_a_tree_that_is_not_what_ran_is_refused(cula, monkeypatch, tmp_path):
    for tree in ("src", "old/src"):
        Path(tree).mkdir(parents=True)
    shutil.move("mine.py", "src/library.py")
    edit("3.0", "5.0", "old/src/library.py")
    monkeypatch.syspath_prepend(tmp_path / "src")
    assert "imports nothing from" in cula("same", "library:example", "--before", "old", status=2).stderr
    for file in ("targets.py", "old/targets.py"):
        Path(file).write_text("from library import example")
    assert "where it should import" in cula("same", "targets.py:example", "--before", "old", status=2).stderr
    assert "Both sides" in cula("same", "targets.py:example", "--before", ".", status=2).stderr
