"""Each case runs the real command. A broken CuTeDSL is a fake one, earlier on the import path."""

import json
import os
import re

import cutlass
import pytest

from cula_core.errors import UntestedBuildWarning


@pytest.fixture
def fake_cutlass(tmp_path, monkeypatch, cula):
    def install(source):
        (tmp_path / "cutlass").mkdir()
        (tmp_path / "cutlass" / "__init__.py").write_text(source)
        (tmp_path / "cutlass" / "cute.py").touch()
        monkeypatch.syspath_prepend(tmp_path)

    return install


def release(version, cuda=12):
    return f"__version__ = {version!r}\nclass CUDA_VERSION: major, minor = {cuda}, 1\n"


def test_a_healthy_installation(cula):
    report = json.loads(cula("doctor", "--json").stdout)
    assert (report["ok"], report["problems"]) == (True, [])
    assert (report["version"], report["flavour"]) == (cutlass.__version__, f"cu{cutlass.CUDA_VERSION.major}")
    assert report["wheels"]["nvidia-cutlass-dsl"] == cutlass.__version__
    asm = next(backend for backend in report["backends"] if backend["name"] == "asm")
    assert (asm["priority"], asm["usable"]) == (200, True)
    assert asm["distribution"].startswith("cula-core ")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ModuleNotFoundError(name='cutlass')", "CuTeDSL is not installed"),
        ("raise OSError('[bad] ELF header')", "fails to import (OSError: [bad] ELF header)"),
        ("import os; os.kill(os.getpid(), 9)", "Importing CuTeDSL kills the process (Killed)"),
        ("import os; os._exit(0)", "Importing CuTeDSL kills the process (exit status 0)"),
        (release("4.5.0"), "CuTeDSL 4.5.0 is untested"),
        (release("4.6.1", cuda=13), "not in its cu13 flavour"),
        (release("4.7.1"), "has no usable `ir` bindings"),
    ],
)
def test_a_broken_cutedsl_is_named_with_its_repair(cula, fake_cutlass, source, message):
    fake_cutlass(source)
    prose = cula("doctor", status=1).prose
    assert message in prose
    assert "pip install" in prose


@pytest.mark.parametrize(
    ("source", "advice", "command"),
    [
        ("raise ImportError('libcuda.so.1: cannot open shared object file')", "Install the driver", "^$"),
        ('raise ImportError("version `GLIBCXX_3.4.30\' not found")', "newer system", "^$"),
        ("raise KeyError('sm_9000')", "CUTE_DSL_ARCH is 'sm_9000'", "^unset CUTE_DSL_ARCH$"),
        ("import a_dependency", "needs the module a_dependency", "^[^&]*pip install [^&]*$"),
        ("", "cutlass/__init__.py, which is not CuTeDSL's", "pip uninstall .* && .*pip install "),
    ],
)
def test_the_repair_fits_the_cause(cula, fake_cutlass, monkeypatch, source, advice, command):
    fake_cutlass(source)
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_9000")
    (problem,) = json.loads(cula("doctor", "--json", status=1).stdout)["problems"]
    assert advice in problem["advice"]
    assert re.search(command, problem["command"])


def test_an_untested_release_is_a_note_or_a_problem_by_its_check(cula, tmp_path, monkeypatch):
    fake = tmp_path / "sitecustomize.py"
    fake.write_text("import cutlass\ncutlass.__version__ = '4.99.0'\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = cula("doctor", "--json")
    report = json.loads(result.stdout)
    (note,) = report["notes"]
    assert (report["ok"], report["tested"], result.stderr) == (True, False, "")
    assert "4.99.0 is untested" in note["what"]
    assert "`asm` backend serves" in note["what"]
    assert "CULA_ALLOW_UNTESTED=1" in note["advice"]

    fake.write_text(f"{fake.read_text()}from cula_core.dsl import assembly\nassembly._emit = None\n")
    (problem,) = json.loads(cula("doctor", "--json", status=1).stdout)["problems"]
    assert "fails cula-core's check" in problem["what"]
    assert "pip install" in problem["command"]


def test_a_command_with_several_children_warns_once_of_an_untested_release(cula, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import cutlass\ncutlass.__version__ = '4.99.1'\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.warns(UntestedBuildWarning, match="4.99.1 is untested") as caught:
        cula("compare", "ex2", "--arch", "sm_90a", "--backend", "asm", "--backend", "cute", "--no-remarks")
    assert len(caught) == 1


def test_damaged_files_are_found_even_when_the_import_fails(cula, fake_cutlass, tmp_path):
    fake_cutlass("raise ImportError")
    info = tmp_path / "nvidia_cutlass_dsl_libs_base-4.0.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: nvidia-cutlass-dsl-libs-base\nVersion: 4.0.0\n")
    (info / "RECORD").write_text("cutlass/__init__.py,sha256=other,1\n")
    prose = cula("doctor", status=1).prose
    assert "wheels are of different versions" in prose
    assert "not as any wheel installed them: 1" in prose


def test_bad_settings_and_plugins_are_all_reported(cula, tmp_path, monkeypatch):
    info = tmp_path / "vendor-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    points = ["absent = nowhere:backend", "moody = vendor_ops:moody", "future = vendor_ops:future"]
    (info / "entry_points.txt").write_text("\n".join(["[cula.backends]", *points]))
    (tmp_path / "vendor_ops.py").write_text(
        "from cula_core.plugin import Backend\n"
        "print('a chatty plugin')\n"
        "moody = Backend('moody', priority=7, api=1)\n"
        "moody.implements('ex2', refuse=lambda call: 1 / 0 if call.arch == 'sm_80' else None)(lambda x: x)\n"
        "future = Backend('future', priority=8, api=1, refuse=lambda call: 'it needs CuTeDSL 9')\n"
        "future.implements_rest()(lambda call, operands: None)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CULA_BACKEND", "asn")
    monkeypatch.setenv("CULA_LOG", "loud")
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    result = cula("doctor", status=1)
    for message in (
        "sm_90a, from CUTE_DSL_ARCH",
        "CULA_BACKEND=asn",
        "Unknown backend 'asn' in CULA_BACKEND",
        "CULA_LOG is 'loud'",
        "backend 'absent' of vendor 1.0 did not load",
        "on sm_80, its predicate raised ZeroDivisionError",
        "future 8 vendor 1.0 unusable: it needs CuTeDSL 9",
        "moody 7 vendor 1.0 accepts 1 op",
        "Found 4 problems.",
    ):
        assert message in result.prose
    assert "chatty" not in result.stdout
