"""`cached` compiles again after any change to what a trace reads, wherever that lies, and only then."""

import importlib
import linecache
import runpy
import sys
import time
import types
import zipfile
from pathlib import Path

import pytest

import cula_core
from cula_core.binary import dependencies
from cula_core.dispatch import sources
from cula_core.errors import ArgumentError

pytest.importorskip("tvm_ffi")

KERNEL = """
import cutlass, cula_core
from cutlass import cute
from cula_core import ops
{head}

@cute.kernel
def kernel(out: cutlass.Int64, x: cutlass.Float32, act: cutlass.Constexpr):
    ops.st_global(out, {value})

@cute.jit
def launch(out: cutlass.Int64, x: cutlass.Float32, act: cutlass.Constexpr):
    kernel(out, x, act).launch(grid=(1, 1, 1), block=(1, 1, 1))

@cula_core.cached
def build(act=None, _other=None):
    return launch, cutlass.Int64(0), cutlass.Float32(0), {act}
"""
ACT = "def act(x):\n    return x * @\n"
JIT_ACT = f"from cutlass import cute\n@cute.jit\n{ACT}"


def kernel(head="", value="act(x)", act="act"):
    return KERNEL.format(head=head, value=value, act=act)


class Project:
    """Files in which a final `@` stands for a factor, and what a new process would make of them."""

    def __init__(self, root, monkeypatch):
        self.root, self._monkeypatch = root, monkeypatch

    def write(self, files, factor=2.0):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text.replace("@\n", f"{factor}\n"))

    def restart(self):
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self.root)):
                del sys.modules[name]
        sources.source_digest.cache_clear()
        dependencies._grown.clear()
        linecache.clearcache()
        importlib.invalidate_caches()
        self._monkeypatch.setattr(sources, "_FIRST_IMPORT", time.time())
        time.sleep(0.02)  # a file's time is coarse

    def start(self, module="main"):
        self.restart()
        return importlib.import_module(module)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("CULA_CACHE")
    monkeypatch.setenv("CULA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    project = Project(tmp_path / "site", monkeypatch)
    yield project
    project.restart()


def compiles(module, *key):
    with cula_core.record() as decisions:
        module.build(*key, arch="sm_90a")
    return bool(decisions)


CLASS = """
class Base:
    factor = @
    def __call__(self, x):
        return x * self.factor
class Act(Base): ...
"""
WRAPPED = """
import functools
def times(factor, function):
    @functools.wraps(function)
    def scaled(x):
        return function(x) * factor
    return scaled
def identity(x):
    return x
"""
LOADING = """
import importlib.util, pathlib
def load():
    spec = importlib.util.spec_from_file_location("made", pathlib.Path(__file__).with_name("made.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.act
"""
KINDS = {
    "a neighbour": {"main.py": kernel("from helper import act as f", act="f"), "helper.py": ACT},
    "a neighbour's jit function": {"main.py": kernel("import helper", "helper.act(x)"), "helper.py": JIT_ACT},
    "a neighbour with a name of the standard library's": {
        "main.py": kernel("import tabnanny", "tabnanny.act(x)"),
        "tabnanny.py": ACT,
    },
    "a constant from two modules away": {
        "main.py": kernel("from helper import FACTOR", "x * FACTOR"),
        "helper.py": "import base\nFACTOR = base.TABLE['a'] + 1\n",
        "base.py": "TABLE = {}\nTABLE['a'] = @\n",
    },
    "a base class in another package": {
        "main.py": kernel("import other.acts", act="other.acts.Act()"),
        "other/__init__.py": "",
        "other/acts.py": CLASS,
    },
    "an import inside a function": {
        "main.py": kernel("def f(x):\n    from helper import act\n    return act(x)", act="f"),
        "helper.py": ACT,
    },
    "an import by a computed name": {
        "main.py": kernel("from importlib import import_module", "import_module('HELPER'.lower()).act(x)"),
        "helper.py": ACT,
    },
    "an attribute by a computed name": {
        "main.py": kernel("import helper", "getattr(helper, 'SCALED'.lower())(x)"),
        "helper.py": ACT.replace("act", "scaled"),
    },
    "a file that is loaded as no module": {"main.py": kernel(LOADING, act="load()"), "made.py": ACT},
    "a function that another module registers": {
        "main.py": kernel("from table import ACTS\nimport plugin", act="ACTS['mine']"),
        "table.py": "ACTS = {}\n",
        "plugin.py": "import table\ntable.ACTS['mine'] = lambda x: x * @\n",
    },
    "a closure": {
        "main.py": kernel("from helper import f", act="f"),
        "helper.py": WRAPPED + "FACTOR = @\nf = times(FACTOR, identity)\n",
    },
    "a function behind a decorator": {
        "main.py": kernel("from helper import factor", "x * factor()"),
        "helper.py": "import functools\n@functools.cache\ndef factor():\n    return @\n",
    },
    "a file that the trace reads": {
        "main.py": kernel(
            "from pathlib import Path", "x * float(Path(__file__).with_name('factor').read_text())"
        ),
        "factor": "@\n",
    },
}


@pytest.mark.parametrize("files", KINDS.values(), ids=KINDS)
def test_an_edit_of(project, files):
    project.write(files)
    assert [compiles(project.start()), compiles(project.start())] == [True, False]
    project.write(files, 3.0)
    assert compiles(project.start())


@pytest.mark.parametrize(
    "head",
    ["FACTOR = float(os.environ['FACTOR'])\nf = lambda: FACTOR", "f = lambda: float(os.getenv('FACTOR'))"],
)
def test_an_environment_variable_that_the_code_reads(project, monkeypatch, head):
    project.write({"main.py": kernel(f"import os\n{head}", "x * f()")})
    results = []
    for factor in "223":
        monkeypatch.setenv("FACTOR", factor)
        results.append(compiles(project.start()))
    assert results == [True, False, True]


@pytest.mark.parametrize("added", ["FACTOR = 3.0", "def float(_):\n    return 3.0"])
def test_a_global_that_a_neighbour_gains(project, added):
    helper = "def act(x):\n    return x * float(2)\n"
    project.write({"main.py": kernel("import helper", "helper.act(x) * getattr(helper, 'FACTOR', 1)")})
    results = []
    for text in (helper, helper, helper + added):
        project.write({"helper.py": text})
        results.append(compiles(project.start()))
    assert results == [True, False, True]


def test_functions_in_a_key_that_share_a_name(project):
    project.write({"main.py": kernel(WRAPPED)})
    for expected in (True, False):
        main = project.start()
        assert [compiles(main, main.times(factor, main.identity)) for factor in (2.0, 3.0)] == [expected] * 2


def test_a_memo_and_an_unrelated_edit_cost_no_entry(project):
    helper = "MEMO = {}\ndef factor(key):\n    return MEMO.setdefault(key, 2.0)\nUNUSED = @\n"
    files = {"main.py": kernel("import helper", "x * helper.factor(act)"), "helper.py": helper}
    project.write(files)
    main = project.start()
    assert [compiles(main, 1), compiles(main, 2)] == [True, True]
    project.write(files, 3.0)
    assert not compiles(project.start(), 2)


@pytest.mark.parametrize("helper", [ACT, JIT_ACT], ids=["plain", "jit"])
@pytest.mark.parametrize("traced_before", [False, True])
def test_a_file_that_is_edited_after_its_import(project, helper, traced_before):
    files = {"helper.py": helper}
    project.write({"main.py": kernel("import helper", "helper.act(x)"), **files})
    main = project.start()
    if traced_before:
        cula_core.compile(*main.build.__wrapped__(), arch="sm_90a")
    project.write(files, 3.0)
    with pytest.raises(ArgumentError, match=r"helper\.py has changed since it was imported"):
        main.build.precompile(arch="sm_90a")
    assert [compiles(main), compiles(main)] == [True, False]
    assert compiles(project.start())


def test_a_reload_is_not_served_from_memory(project):
    files = {"helper.py": JIT_ACT}
    project.write({"main.py": kernel("import helper", "helper.act(x)"), **files})
    main = project.start()
    assert compiles(main)
    project.write(files, 3.0)
    importlib.reload(main.helper)
    assert compiles(main)


def test_a_notebooks_cell_that_is_run_again(project, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    for index, cell in enumerate([kernel("FACTOR = 2.0", "x * FACTOR"), "FACTOR = 3.0"]):
        monkeypatch.setitem(
            linecache.cache, name := f"<cell {index}>", (0, None, cell.splitlines(True), name)
        )
        exec(compile(cell, name, "exec"), vars(notebook))
        assert [compiles(notebook), compiles(notebook)] == [True, False]
    assert not (tmp_path / "cache").exists()


def test_a_module_that_runs_as_main_has_its_packages_files(project):
    ending = "with cula_core.record() as decisions:\n    build(arch='sm_90a')\n"
    files = {"package/__init__.py": "", "package/run.py": kernel(value="x") + ending, "package/a.ptx": "@\n"}
    results = []
    for factor in (2, 2, 3):
        project.write(files, factor)
        project.restart()
        results.append(
            bool(runpy.run_module("package.run", run_name="__main__", alter_sys=True)["decisions"])
        )
    assert results == [True, False, True]


def test_a_package_in_a_zip(project, monkeypatch):
    monkeypatch.syspath_prepend(archive := project.root / "library.zip")
    results = []
    for factor in (2.0, 2.0, 3.0):
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr(
                "zipped/__init__.py", kernel(JIT_ACT.replace("* @", f"* {factor}") + "f = act", act="f")
            )
        results.append(compiles(project.start("zipped")))
    assert results == [True, False, True]


@pytest.mark.parametrize("name", ["site/package/large.ptx", "elsewhere/small.ptx"])
def test_a_packages_digest_reads_large_files_and_follows_links(project, tmp_path, name):
    project.write({"package/__init__.py": ""})
    (tmp_path / "elsewhere").mkdir()
    (project.root / "package/link").symlink_to(tmp_path / "elsewhere")
    (project.root / "package/loop").symlink_to(project.root / "package")
    digests = set()
    for last in (b"2", b"3"):
        Path(tmp_path, name).write_bytes(bytes(2 << 20) * ("large" in name) + last)
        project.start("package")
        digests.add(sources.source_digest("package"))
    assert len(digests) == 2


def test_a_link_that_is_swapped_after_the_start_unsettles_what_lies_behind_it(project):
    project.write({"old/a.py": "", "new/a.py": ""})
    (link := project.root / "current").symlink_to("old")
    time.sleep(0.02)
    project.restart()
    assert sources.is_settled(str(link / "a.py"))
    link.unlink()
    link.symlink_to("new")
    assert not sources.is_settled(str(link / "a.py"))
