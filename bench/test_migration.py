"""`cula migrate` on real libraries. docs/migrating.md gives the method and the figures."""

import os
import shutil
import subprocess
import sys
import time
from functools import cache

import pytest

from cula_core.dsl.target import has_gpu
from tests.source.drift.libraries import installed
from tests.source.migrate.libraries import TARGETS, assert_same_machine_code, cula, migrated

KERNELS = [
    ("flash_attn", "attention", "sm_90a,sm_100a"),
    ("flash_attn", "attention_backward", "sm_90a,sm_100a"),
    ("quack", "gemm_relu", "sm_90a,sm_100a"),
    ("quack", "gemm_swiglu", "sm_90a,sm_100a"),
    ("quack", "gemm_stochastic", "sm_90a,sm_100a"),
]
ENGINES = {
    "vllm==0.36.0": ("vllm_solve", "vllm_states", "vllm_outputs"),
    "sglang==1.0.1": ("sglang_solve", "sglang_states", "sglang_outputs"),
    "nvidia-cudnn-frontend==1.35.1": ("cudnn_amax", "cudnn_srelu", "cudnn_swiglu"),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return cache(lambda package: migrated(package, tmp_path_factory.mktemp(package)))


def share(report, *kinds):
    done, left = (
        sum(not kinds or use["kind"] in kinds for use in report[key]) for key in ("converted", "left")
    )
    print(f"{' and '.join(kinds) or 'all uses'}: {done} of {done + left} converted")
    return done / (done + left)


@pytest.mark.parametrize(("package", "least"), [("flash_attn", 1), ("quack", 0.9), ("cula", 1)])
def test_the_share_of_uses(library, package, least):
    assert share(library(package).report) >= least


def test_flashinfer(library):
    start = time.perf_counter()
    _, after, report = library("flashinfer")
    seconds = time.perf_counter() - start
    print(f"\n{report['read']} files in {seconds:.0f} s, with the copy")
    share(report)
    assert share(report, "asm") >= 0.95
    assert share(report, "asm", "call") >= 0.85
    assert seconds < 180
    again, _ = cula("migrate", after)
    assert (report["failed"], again["failed"], again["changed"]) == ([], [], [])


@pytest.mark.parametrize(("package", "target", "arch"), KERNELS)
def test_the_machine_code_is_the_same(library, package, target, arch):
    assert_same_machine_code(library(package), target, arch)


@pytest.mark.parametrize("requirement", ENGINES)
def test_a_large_library_leaves_the_private_and_the_deprecated_names(requirement, tmp_path):
    before, after = installed(requirement), tmp_path / "after"
    shutil.copytree(before, after, ignore=shutil.ignore_patterns("__pycache__"), copy_function=os.link)
    start = time.perf_counter()
    report, _ = cula("migrate", after)
    seconds = time.perf_counter() - start
    print(f"\n{requirement}: {report['read']} files in {seconds:.0f} s")
    assert share(report) >= 0.97
    assert seconds < 180
    cula("migrate", after, "--build", "4.9.1")
    targets = [f"{TARGETS.with_name('engine_targets.py')}:{name}" for name in ENGINES[requirement]]
    verdicts, status = cula("same", *targets, "--arch", "sm_100a", "--before", before, "--after", after)
    assert status == 0, verdicts


def on(tree, *arguments):
    path = os.pathsep.join([str(tree), *filter(None, sys.path)])
    variables = os.environ | {"PYTHONPATH": path, "QUACK_CACHE_ENABLED": "0"}
    return subprocess.run(
        [sys.executable, *arguments], env=variables, capture_output=True, text=True, check=True
    )


def test_culas_backward_compiles(library, tmp_path):
    arguments = ("same", f"{TARGETS}:kda_backward", "--arch", "sm_100a", "--save", tmp_path / "digest.json")
    assert "Saved 1 kernel" in on(library("cula").after, "-m", "cula_core.cli", *arguments).stdout


def test_a_column_costs_about_one_compile(library):
    """In processor time, from the start of Python. The plain compile is told of a card, and is not captured."""

    def seconds(*arguments):
        start = sum(os.times()[2:4])
        on(library("cula").after, *arguments)
        return sum(os.times()[2:4]) - start

    plain = seconds(
        "-c",
        "from cula_core.jobs.subject.stage import staged\nfrom tests.source.migrate import library_targets\n"
        "with staged('sm_100a'): library_targets.kda_backward()",
    )
    target = (f"{TARGETS}:kda_backward", "--arch", "sm_100a")
    column = seconds("-m", "cula_core.cli", "compare", *target, "--backend", "asm")
    print(f"\none compile takes {plain:.1f} s, and cula compare with one column {column:.1f} s")
    assert column < 1.5 * plain


@pytest.mark.skipif(not has_gpu(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    ("package", "target"), [kernel[:2] for kernel in KERNELS if "swiglu" not in kernel[1]]
)
def test_the_bits_are_the_same(library, package, target):
    before, after = (on(tree, TARGETS, target).stdout.split()[-2:] for tree in library(package)[:2])
    assert before[0] == after[0]
    assert int(before[1]) == 0 < int(after[1])
