"""The pytest plugin, as its entry point loads it in an author's own project."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

FAULTY = """
from cutlass import Float32, Int32
from cula_core import inline_ptx
from cula_core.plugin import Backend, Form, Operand, Sample, scalar, targets

wrong, idle, moody, spec = (Backend(name, priority=1, api=1) for name in ("wrong", "idle", "moody", "spec"))
wrong.implements("tanh")(lambda x: inline_ptx("sin.approx.f32 $0, $1;", x, outputs=Float32, pure=True))
idle.implements("tanh", refuse=lambda call: "not today")(lambda x: x)
moody.implements("tanh", refuse=lambda call: 1 / 0)(lambda x: x)

@spec.declares(Sample(Int32))
def misspelt(x: Operand) -> Form:
    return Form("berv.b32 $result, $x;", {"x": scalar(Int32)}, scalar(Int32), targets=targets.ALL, effect="pure")

@spec.declares(Sample())
def elsewhere() -> Form:
    return Form("trap;", targets=frozenset({"sm_89"}), effect="effectful")
"""

CACHED = """
from functools import cache
import pytest
import cula_core
from test_kernel import Int64, launch

pytestmark = pytest.mark.cula_backends("example", "asm")

@cache
def compiled(key, arch="sm_90a"):
    return cula_core.compile(launch, Int64(0), arch=arch)

@pytest.mark.parametrize("turn", [1, 2])
def test_keyed(cula_backend, turn):
    assert compiled(cula_core.fingerprint("sm_90a")).decisions[0].backend == cula_backend

def test_stale(cula_backend):
    compiled("no fingerprint")

@pytest.mark.cula_backends("example")
def test_fallback(cula_backend):
    compiled(cula_core.fingerprint(), "sm_100a")

@pytest.mark.cula_backends("asm", ops=["lg2"])
def test_absent_op(cula_backend):
    compiled(cula_core.fingerprint())

@pytest.mark.cula_backends("asn")
def test_misspelt(cula_backend):
    pass
"""

UNMARKED = """
from test_cached import compiled, cula_core

def test_every(cula_backend):
    compiled(cula_core.fingerprint())
"""


def run(site, arguments, status):
    """Each test's name, with its outcome and message."""
    report = site.path / "report.xml"
    command = [sys.executable, "-m", "pytest", "--strict-markers", f"--junitxml={report}", *arguments.split()]
    done = subprocess.run(command, cwd=site.path, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    outcomes = {"stderr": done.stderr}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname').rpartition('.')[2]}::{case.get('name')}"
        outcomes[name] = f"{case[0].tag}: {case[0].get('message')}" if len(case) else "passed"
    return outcomes


def test_a_run_that_does_not_use_it_loads_neither_cutlass_nor_torch(site):
    (site.path / "test_light.py").write_text(
        "import sys\ndef test_light():\n"
        "    assert {'cula_core.pytest_plugin', 'cutlass', 'torch'} & set(sys.modules) == {'cula_core.pytest_plugin'}"
    )
    assert run(site, "", 0)["test_light::test_light"] == "passed"


def test_the_example_conforms_and_its_own_tests_pass(site):
    site.install_example()
    outcomes = run(site, "--cula-conform Example --cula-arch sm_90a,sm_100a", 0)
    assert outcomes["example::ex2(x=Float32)-sm_90a"] == "passed"
    assert outcomes["example::ex2(x=Float32)-sm_100a"] == "skipped: refused: it is written for sm_90a only"
    assert outcomes["example::declared-brev(x=Int32)-sm_100a"] == "passed"
    assert (
        outcomes["test_kernel::test_kernel[example]"] == outcomes["test_kernel::test_kernel[asm]"] == "passed"
    )


def test_the_kit_fails_faulty_backends(site):
    site.install("faulty", FAULTY, **{name: name for name in ("wrong", "idle", "moody", "spec")})
    outcomes = run(site, "--cula-conform wrong,idle,moody --cula-conform spec --cula-arch sm_90a", 1)
    for name, cause in {
        "wrong::tanh(x=Float32)-sm_90a": "sin.approx.f32",
        "idle::serves_something": "not today",
        "moody::tanh(x=Float32)-sm_90a": "ZeroDivisionError",
        "spec::declared-misspelt(x=Int32)-sm_90a": "does not compile",
        "spec::declared-elsewhere": "--cula-arch",
    }.items():
        assert outcomes[name].startswith("failure")
        assert cause in outcomes[name]


def test_the_kit_refuses_a_plugin_that_did_not_load(site):
    site.install("absent", "import nowhere", absent="backend")
    assert "of absent 1.0 did not load" in run(site, "--cula-conform absent", 4)["stderr"]


def test_the_fixture_fails_a_test_whose_backend_did_not_run(site):
    site.install_example()
    site.install("faulty", FAULTY, idle="idle", absent="absent")
    (site.path / "test_cached.py").write_text(CACHED)
    (site.path / "test_unmarked.py").write_text(UNMARKED)
    outcomes = {
        name.partition("::test_")[2]: outcome for name, outcome in run(site, "-k not(test_kernel)", 1).items()
    }
    assert [outcome for name, outcome in outcomes.items() if name.startswith("keyed")] == ["passed"] * 4
    assert outcomes["stale[example]"] == outcomes["every[example]"] == outcomes["every[cute]"] == "passed"
    for name, kind, cause in [
        ("stale[asm]", "failure", "put cula_core.fingerprint() in its key"),
        ("fallback[example]", "failure", "went to cute; example: it is written for sm_90a only"),
        ("absent_op[asm]", "failure", "served no call of lg2"),
        ("misspelt[asn]", "error", "Did you mean 'asm'"),
        ("every[idle]", "skipped", "not today"),
        ("every[absent]", "error", "did not load"),
    ]:
        assert outcomes[name].startswith(kind)
        assert cause in outcomes[name]


def test_a_benchmark_is_saved_only_if_its_backend_ran(site, monkeypatch):
    pytest.importorskip("pytest_benchmark")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark turns itself off in a worker
    site.install_example()
    (site.path / "test_cached.py").write_text(
        CACHED + "\ndef test_time(benchmark, cula_backend):\n    benchmark.pedantic(compiled, ('stale',))"
    )
    run(site, "-k test_time --benchmark-json times.json", 1)
    (saved,) = json.loads((site.path / "times.json").read_text())["benchmarks"]
    assert saved["extra_info"] == {"cula_backend": "example", "cula_served": {"ex2": 1}}
