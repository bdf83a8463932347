"""`cula_core.cached`, as another library uses it. Nothing here needs torch or a GPU."""

import enum
import errno
import importlib.util
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from cutlass import Float16, Float32
from cutlass.cutlass_dsl import CuTeDSL

import cula_core
from cula_core.binary.store import Entry
from cula_core.dispatch.fingerprint import fingerprinting_pose
from cula_core.errors import ArgumentError
from tests.support import python

pytest.importorskip("tvm_ffi")

LIBRARY = """
from cutlass import Float32, cute
from cutlass.cute.runtime import make_fake_compact_tensor
import cula_core
from cula_core import ops

@cute.kernel
def kernel(x: cute.Tensor):
    x[0] = ops.ex2(2.0 * x[0].to(Float32)).to(x.element_type)

@cute.jit
def launch(x: cute.Tensor):
    kernel(x).launch(grid=(1, 1, 1), block=(1, 1, 1))

@cula_core.cached
def power(dtype, size=7):
    return launch, make_fake_compact_tensor(dtype, (size if type(size) is int else 7,))
"""
LOOK_UP = """
import cula_core, cutlass, powers
with cula_core.record() as decisions:
    powers.power(cutlass.Float32, arch="sm_90a")
print("compiled" if decisions else "loaded")
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.delenv("CULA_CACHE")
    monkeypatch.setenv("CULA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def library(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "powers.py").write_text(LIBRARY)
    return tmp_path / "site"


@pytest.fixture
def power(library, monkeypatch):
    spec = importlib.util.spec_from_file_location("powers", library / "powers.py")
    monkeypatch.setitem(sys.modules, "powers", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module.power


def compiles(power, *key, arch="sm_90a"):
    """Whether a new process would have to compile."""
    power.cache_clear()
    with cula_core.record() as decisions:
        power(*key or (Float32,), arch=arch)
    return bool(decisions)


def in_a_new_process(library, first="", **variables):
    result = python(first + LOOK_UP, PYTHONPATH=f"{library}:{os.environ.get('PYTHONPATH', '')}", **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_memory_serves_the_second_call_until_the_policy_changes(power, monkeypatch):
    monkeypatch.setenv("CULA_CACHE", "off")
    first = power(Float32, arch="sm_90a")
    with cula_core.use("asm"), cula_core.record() as decisions:
        assert power(Float32, arch="sm_90a") is not first
    assert {each.backend for each in decisions} == {"asm"}
    assert power(Float32, arch="sm_90a") is first


def test_kernels_for_a_posed_card_mix_with_no_others_and_stay_off_the_disk(power, directory):
    with fingerprinting_pose("a card"):
        posed = power(Float32, arch="sm_90a")
    assert not directory.exists()
    assert power(Float32, arch="sm_90a") is not posed
    with fingerprinting_pose("a card"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(power, Float32, arch="sm_90a").result() is posed


def test_an_entry_loads_as_the_function_that_was_compiled(power):
    assert [compiles(power, Float32, 21), compiles(power, Float32, 21)] == [True, False]
    with pytest.raises(TypeError, match=r"x: Tensor\(\[21\], float32\)"):
        power(Float32, 21, arch="sm_90a")()


@dataclass(frozen=True)
class Tiling:
    rows: int
    hidden: int = field(default=0, repr=False)
    uncompared: int = field(default=0, compare=False)


class Mode(enum.Enum):
    FAST, EXACT = 1, 2


def test_each_key_target_policy_and_option_has_its_entry(power, directory):
    settings = (1, True, "1", (1,), Tiling(1), Tiling(1, hidden=1), Mode.FAST, Mode.EXACT)
    keys = [(Float16,), *((Float32, each) for each in settings)]
    assert all(compiles(power, *key) for key in keys)
    assert not any(compiles(power, *key) for key in keys)
    assert compiles(power, Float16, arch="sm_100a")
    with cula_core.use("asm"):
        assert compiles(power, Float16)
    assert compiles(cula_core.cached(options="--opt-level 1")(power.__wrapped__), Float16)
    assert compiles(cula_core.cached(packages="pluggy")(power.__wrapped__), Float16)
    assert len(list(directory.glob("*.kernel"))) == len(keys) + 4


def test_keys_that_are_equal_and_not_the_same_get_their_own_functions(power):
    settings = [(1,), (1.0,), (True,), 0.0, -0.0, Tiling(0.0), Tiling(-0.0), Tiling(0.0, uncompared=1)]
    functions = [power(Float32, each, arch="sm_90a") for each in settings]
    assert len(set(map(id, functions))) == len(settings)
    copies = pickle.loads(pickle.dumps(settings))
    assert all(power(Float32, each, arch="sm_90a") is f for each, f in zip(copies, functions, strict=True))


@dataclass(unsafe_hash=True)
class Mutable:
    rows: int


@pytest.mark.parametrize(
    "setting", [object(), [1], frozenset("ab"), lambda: 0, (1, object()), Mutable(1)], ids=type
)
def test_a_key_that_a_later_process_could_mistake_is_refused(power, setting):
    with pytest.raises(ArgumentError, match=r"cannot tell .* from another in a later process"):
        power(Float32, setting, arch="sm_90a")


def test_a_function_that_could_close_over_values_is_refused():
    with pytest.raises(ArgumentError, match="at the top of a module"):
        cula_core.cached(lambda: None)


def describes_nothing():
    return None


def test_a_wrong_description_and_an_unknown_package_name_their_cause():
    with pytest.raises(ArgumentError, match="describes_nothing returned NoneType"):
        cula_core.cached(describes_nothing)(arch="sm_90a")
    with pytest.raises(ArgumentError, match="cannot read the source of 'no_such_package'"):
        cula_core.cached(packages=["no_such_package"])(describes_nothing)


def test_source_that_is_in_no_file_stays_off_the_disk(power, directory, monkeypatch):
    monkeypatch.delattr(sys.modules["powers"], "__file__")
    fileless = cula_core.cached(power.__wrapped__)
    with pytest.raises(ArgumentError, match="its source is in no file"):
        fileless.precompile(Float32, arch="sm_90a")
    assert not directory.exists()


def test_processes_at_once_compile_once_and_the_key_follows_the_source_and_not_its_place(library, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(in_a_new_process, [library] * 4)) == ["compiled"] + ["loaded"] * 3
    copy = shutil.copytree(library, tmp_path / "elsewhere")
    assert in_a_new_process(copy) == "loaded"
    (copy / "powers.py").write_text(LIBRARY.replace("2.0 *", "30.0 *"))
    assert in_a_new_process(copy) == "compiled"


def test_a_python_that_was_built_for_an_old_c_library_loads_an_entry(library):
    lacking = "import os, time; vars(os).pop('memfd_create', 0), vars(time).pop('CLOCK_BOOTTIME', 0)"
    assert [in_a_new_process(library, lacking) for _ in range(2)] == ["compiled", "loaded"]


def test_a_kernel_with_an_assert_that_pytest_has_rewritten_is_kept(library):
    source = LIBRARY.replace("def power(dtype, size=7):", "def power(dtype, size=7):\n    assert size > 0")
    test = "def test_it():\n    power.precompile(Float32, arch='sm_90a')\n"
    (file := library / "test_powers.py").write_text(f"{source}\n{test}")
    result = python(f"import pytest; raise SystemExit(pytest.main([{str(file)!r}]))")
    assert result.returncode == 0, result.stdout


def test_precompile_fills_the_disk(power):
    power.precompile(Float32, arch="SM90a")
    assert not compiles(power)


def test_an_entry_with_no_record_of_its_source_is_neither_served_nor_removed(power, directory):
    """Release 0.1 wrote such entries, under names that only it looks for."""
    compiles(power)
    (path,) = directory.glob("*.kernel")
    entry, old = Entry(directory, path.stem), Entry(directory, f"power-{'0' * 32}")
    code = entry.read().partition(b"\n")[2]
    for each in (entry, old):
        each.write(code)
    assert [compiles(power), compiles(power)] == [True, False]
    assert old.read() == code


def test_the_entries_that_were_used_longest_ago_make_room(power, directory, monkeypatch):
    for size in (1, 2):
        compiles(power, Float32, size)
    for age, path in enumerate(sorted(directory.glob("*.kernel"), key=os.path.getmtime)):
        os.utime(path, (age, age))
    (mine := directory / "mine.kernel").write_bytes(bytes(1 << 20))
    monkeypatch.setenv("CULA_CACHE_SIZE", f" {2.5 * path.stat().st_size / 1024:.1f} KiB")
    assert [compiles(power, Float32, size) for size in (1, 3, 1, 3, 2)] == [False, True, False, False, True]
    assert mine.exists()
    monkeypatch.setenv("CULA_CACHE_SIZE", "plenty")
    with pytest.raises(ArgumentError, match="CULA_CACHE_SIZE is 'plenty'"):
        compiles(power)


def test_a_setting_of_cutedsl_that_changes_code_has_its_entry(power, monkeypatch):
    compiles(power)
    monkeypatch.setattr(CuTeDSL._get_dsl().envar, "print_after_preprocessor", True)
    assert not compiles(power)
    monkeypatch.setattr(CuTeDSL._get_dsl().envar, "enable_assertions", True)
    assert compiles(power)


def test_a_truncated_entry_is_made_again(power, directory):
    compiles(power)
    (entry,) = directory.glob("*.kernel")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [compiles(power), compiles(power)] == [True, False]


def test_a_read_only_directory_serves_what_it_has_and_warns_of_the_rest(
    power, directory, monkeypatch, caplog
):
    """Modes do not bind root, so the two calls that write there fail as they do on a read-only mount."""

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    compiles(power)
    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert not compiles(power)
    assert not caplog.records
    assert compiles(power, arch="sm_80")
    assert f"Cannot keep compiled kernels in {directory}" in caplog.text


def test_a_file_in_the_place_of_the_directory(power, directory, caplog):
    directory.write_text("mine")
    assert compiles(power)
    assert "Set CULA_CACHE_DIR" in caplog.text
    with pytest.raises(ArgumentError, match="Cannot keep compiled kernels"):
        power.precompile(Float32, arch="sm_90a")
    assert directory.read_text() == "mine"


def test_the_settings_as_people_type_them(power, directory, monkeypatch):
    monkeypatch.setenv("CULA_CACHE", " Off ")
    assert compiles(power)
    with pytest.raises(ArgumentError, match="CULA_CACHE is off"):
        power.precompile(Float32, arch="sm_90a")
    assert not directory.exists()
    monkeypatch.setenv("CULA_CACHE", "/var/cache")
    with pytest.raises(ArgumentError, match="CULA_CACHE is '/var/cache'"):
        compiles(power)
    monkeypatch.setenv("CULA_CACHE", "")
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.setenv("CULA_CACHE_DIR", " ~/my kernels ")
    compiles(power)
    assert list(directory.glob("my kernels/*.kernel"))
