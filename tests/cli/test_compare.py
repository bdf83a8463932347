import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from cutlass import Float32
from typer.testing import CliRunner

from cula_core import inline_ptx
from cula_core.cli.app import app
from cula_core.dsl.build import current_build
from cula_core.errors import BuildError
from cula_core.jobs.compare.comparison import compare_measurements
from cula_core.jobs.compare.measurement import Measurement
from cula_core.jobs.matrix import environment
from cula_core.plugin import Backend, registered
from tests.jobs.compare.support import TARGETS, in_process, line_of, needs_remarks  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")

KERNEL = """
import os

import cutlass
from cutlass import cute

from cula_core import ops
from {helper} import REPEATS

print("printed on import")


@cute.kernel
def kernel(out: cutlass.Int64, x: cutlass.Float32):
    print("printed while tracing")
    for _ in cutlass.range_constexpr(REPEATS):
        x = ops.ex2(x)
    ops.st_global(out, (x,))


@cute.jit
def launch(out: cutlass.Int64, x: cutlass.Float32):
    kernel(out, x).launch(grid=(1, 1, 1), block=(32, 1, 1))


def example():
    os.write(1, b"written to the descriptor")
    return launch, cutlass.Int64(0), cutlass.Float32(0)


@cute.kernel
def plain_kernel():
    cute.arch.barrier()


@cute.jit
def plain_launch():
    plain_kernel().launch(grid=(1, 1, 1), block=(64, 1, 1))


def no_ops():
    return (plain_launch,)


def forgetful():
    pass


def raising():
    raise KeyError("[oops]")
"""


@pytest.fixture
def kernel(tmp_path):
    """A user's file with a BOM and CRLF, in a directory with a space, that imports its neighbour."""
    directory = tmp_path / "my kernels"
    directory.mkdir()
    (directory / f"{tmp_path.name}.py").write_text("REPEATS = 20\n")
    path = directory / "chain.py"
    path.write_text(KERNEL.format(helper=tmp_path.name), encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.fixture
def backends():
    """`twin` emits what `asm` does, `wrong` another instruction, `broken` raises and `idle` refuses."""
    twin, wrong, broken, idle = all_four = [
        Backend(name, priority=1, api=1) for name in ("twin", "wrong", "broken", "idle")
    ]

    twin.implements("ex2")(lambda x: unary("ex2", x))
    wrong.implements("ex2")(lambda x: unary("tanh", x))
    broken.implements("ex2")(lambda x: 1 / 0)
    idle.declines("ex2", because="it is on holiday")
    with ExitStack() as stack:
        for backend in all_four:
            stack.enter_context(registered(backend))
        yield


def unary(name, x):
    return inline_ptx(f"{name}.approx.f32 $0, $1;", x, outputs=Float32, pure=True)


def policies(*texts):
    return [word for text in texts for word in ("--backend", text)]


def test_an_op_gets_a_target_that_has_it(cula, monkeypatch):
    from cula_core.dsl import target

    monkeypatch.setattr(target._dsl().envar, "arch", "sm_90a")
    report = json.loads(cula("compare", "tcgen05_ld", "num=8", "--json").stdout)
    assert report["arch"] == "sm_100a"
    columns = {m["label"]: m for m in report["measurements"]}
    assert set(columns) >= {"cute", "primitives", "asm", "nvvm"}
    for name, column in columns.items():
        assert (column["served"] == {"tcgen05_ld": {name: 1}}) != (name in column["idle"])
    assert columns["asm"]["idle"] == {}
    assert columns["asm"]["registers"] >= 8
    assert any(opcode.startswith("LDTM") for opcode in columns["asm"]["sass_opcodes"])


def test_a_target_that_lacks_the_op_is_reported_once(cula):
    prose = cula("compare", "tcgen05_ld", "--arch", "sm_90a", status=1).prose
    assert prose.count("sm_90a has no tcgen05.ld") == 1


def test_identical_code_and_an_idle_backend(cula, backends):
    prose = cula("compare", "ex2", *policies("asm", "twin", "idle,asm")).prose
    assert "ex2 asm twin asm" in prose
    assert "SASS is identical under asm, twin and idle,asm." in prose
    assert "No op changed backend between asm and idle,asm." in prose
    assert "Changed backend from asm to twin: ex2 (asm -> twin)" in prose
    assert "PTX is the same under asm, twin and idle,asm" in prose
    assert "idle served nothing under idle,asm: it is on holiday." in prose


def test_a_failure_loses_no_other_column(cula, backends):
    result = cula("compare", "ex2", *policies("broken", "asm", "ex2=idle", "wrong"), status=1)
    assert "ex2 asm wrong" in result.prose
    assert "SASS differs between asm and wrong." in result.prose
    assert re.search(r"Failed under broken: .*ZeroDivisionError.* \(at test_compare.py:", result.prose)
    assert "forces idle, which refuses: it is on holiday" in result.prose
    assert "\n-ex2.approx.f32 %" in result.stdout
    assert "\n+tanh.approx.f32 %" in result.stdout
    assert "\n-MUFU.EX2 R, R\n" in result.stdout


def test_a_long_diff_is_summarised_until_asked_for(cula, backends, kernel):
    arguments = ["compare", f"{kernel}:example", "--arch", "sm_90a", *policies("asm", "wrong,asm")]
    short = cula(*arguments)
    assert "ex2 x20 asm wrong" in short.prose
    assert "-20 ex2.approx.f32 +20 tanh.approx.f32" in short.prose
    assert "Add --diff" in short.prose
    whole = cula(*arguments, "--diff", "--opcodes")
    assert whole.stdout.count("\n+tanh.approx.f32") == whole.stdout.count("\n+MUFU.TANH R, ") == 20
    assert "MUFU.EX2 20 0 MUFU.TANH 0 20" in whole.prose


def test_a_kernel_with_no_op_is_said_to_have_none(cula, kernel):
    prose = cula("compare", f"{kernel}:no_ops", *policies("cute", "asm")).prose
    assert "calls no op of cula_core.ops, so every backend served nothing" in prose


def test_a_kernel_that_cutedsl_rejects_shows_only_the_first_error(cula, kernel):
    source = kernel.read_text(encoding="utf-8-sig")
    kernel.write_text(source.replace('print("printed while tracing")', "if x > 0:\n        return"))
    prose = cula("compare", f"{kernel}:example", status=1).prose
    assert prose.count("Failed") == 1
    assert "early exit" in prose.lower()


def test_measurements_survive_json(cula, backends):
    report = json.loads(cula("compare", "ex2", *policies("asm", "wrong"), "--json").stdout)
    again = compare_measurements([Measurement(**data) for data in report["measurements"]])
    assert again.sass_identical is report["sass_identical"] is False
    assert again.differences[0].ptx_diff == report["differences"][0]["ptx_diff"]
    assert again.differences[0].changed_ops == ["ex2"]


def test_json_is_pure_when_a_module_target_prints(kernel):
    script = "import sys; sys.path.remove(''); from cula_core.cli import main; main()"
    command = [sys.executable, "-c", script, "compare", "chain:example", "--backend", "asm", "--json"]
    result = subprocess.run(command, cwd=kernel.parent, capture_output=True, text=True, check=True)
    (column,) = json.loads(result.stdout)["measurements"]
    assert column["served"] == {"ex2": {"asm": 20}, "st_global": {"asm": 1}}
    for noise in ("printed on import", "printed while tracing", "written to the descriptor"):
        assert noise in result.stderr


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("exampel", "Did you mean 'example'?"),
        ("forgetful", "returned NoneType"),
        ("raising", "KeyError: '[oops]' (at chain.py:"),
    ],
)
def test_a_bad_target_function(cula, kernel, function, message):
    assert message in cula("compare", f"{kernel}:{function}", status=2).stderr


def test_a_terminal_gets_colour(backends, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = CliRunner().invoke(app, ["compare", "ex2", *policies("asm", "wrong")])
    assert "\x1b[31m-ex2.approx" in result.stdout
    assert "\x1b[32m+tanh.approx" in result.stdout


def test_a_backend_that_adds_a_barrier_is_called_out(cula):
    cautious = Backend("cautious", priority=1, api=1)
    cautious.implements("ex2")(lambda x: (inline_ptx("bar.sync 0;"), unary("ex2", x))[1])
    with registered(cautious):
        prose = cula("compare", "ex2", *policies("asm", "cautious")).prose
    assert "Synchronisation changed from asm to cautious: +1 barrier.sync" in prose


@needs_remarks
def test_a_warning_is_shown_with_its_line_and_its_columns(cula):
    result = cula("compare", f"{TARGETS}:unelected", "--arch", "sm_100a", *policies("cute", "asm"))
    assert "tcgen05_commit cute asm" in result.prose
    assert "Under cute, warning[nvvm-diag:C11]: tcgen05.commit is not guarded" in result.prose
    assert f"targets.py:{line_of('tcgen05_commit')}: ops.tcgen05_commit(barrier)" in result.stdout


@pytest.mark.parametrize("in_process", [False], indirect=True)
def test_an_abort_costs_one_column(cula):
    arguments = [f"{TARGETS}:aborting", "--arch", "sm_90a", *policies("asm", "cute")]
    prose = cula("compare", *arguments, status=1).prose
    assert "ex2 cute" in prose
    assert "Failed under asm: The compiling process died (Aborted)" in prose


@pytest.mark.parametrize("in_process", [False], indirect=True)
def test_builds_compile_in_their_own_environments(cula, monkeypatch):
    @contextmanager
    def made(build, extra):
        assert extra == ["numpy"]
        if build.flavour == "cu13":
            raise BuildError("Cannot install it.")
        yield environment.Environment(build, sys.executable, {**os.environ, "VARIANT": "fenced"})

    monkeypatch.setattr(environment, "environment", made)
    arguments = [f"{TARGETS}:varying", "--arch", "sm_90a", "--with", "numpy"]
    prose = cula("compare", *arguments, "-b", "Installed, 4.7.1-cu13", "-b", "oldest", status=1).prose
    build = current_build()
    assert f"No op changed backend between {build} (installed) and {build}." in prose
    assert "fences 0 1" in prose
    assert re.search(r"compile seconds \d+\.\d\d \d+\.\d\d", prose)
    assert "Failed under 4.7.1[cu13]: Cannot install it." in prose


def test_a_single_build_is_compared_with_the_installed_one(cula):
    report = json.loads(cula("compare", "ex2", "--build", "newest", "--json").stdout)
    assert [m["label"].endswith("(installed)") for m in report["measurements"]] == [True, False]
    assert "Add --build" in cula("compare", "ex2", "--with", "numpy", status=2).stderr
