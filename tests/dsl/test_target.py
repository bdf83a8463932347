import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from cutlass import Float32, cute
from cutlass.cutlass_dsl import CuTeDSL

import cula_core
from cula_core import ops
from cula_core.dsl.target import canonical, has_gpu, known_archs, target
from cula_core.errors import ArgumentError, CompileError, UnsupportedError
from tests.support import build, kernel_around, python, served


def store(pointer, word):
    ops.st_global(pointer, ops.ld_global(pointer + 4, num=4, dtype=Float32))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100f", "sm_120a"])
def test_ops_see_the_target_of_the_compile(arch):
    artifact = build(store, arch)
    assert re.search(r"\.target (\w+)", artifact.ptx)[1] == arch
    assert {decision.arch for decision in artifact.decisions} == {arch}


def test_ops_see_the_target_of_a_plain_cute_compile():
    with cula_core.record() as decisions:
        cute.compile(*kernel_around(store), no_jit_engine=True, options="--gpu-arch sm_103a")
    assert {decision.arch for decision in decisions} == {"sm_103a"}


def test_thor_is_unknown_only_where_nothing_compiles_for_it():
    empty = kernel_around(lambda pointer, word: None)
    with nullcontext() if "sm_110a" in known_archs() else pytest.raises(Exception, match="NVVM"):
        assert cute.compile(*empty, no_jit_engine=True, options="--gpu-arch sm_110a") is not None


@pytest.mark.skipif("sm_110a" not in known_archs(), reason="this build cannot compile for Thor")
def test_thor_has_one_name_on_every_build():
    artifact = build(store, "sm_101a")
    assert artifact.arch == artifact.decisions[0].arch == "sm_110a"
    assert "st.global" in artifact.ptx


def test_a_failed_compile_leaves_the_default_target_alone():
    default = target()
    with pytest.raises(UnsupportedError):
        build(lambda pointer, word: ops.tcgen05_wait("ld"), "sm_86")
    assert target() == default


@pytest.mark.parametrize("spelling", ["SM_90A", " sm90a\r\n", "90a"])
def test_targets_as_people_type_them(spelling):
    assert canonical(spelling) == "sm_90a"


def test_an_unknown_target_is_refused():
    with pytest.raises(ArgumentError, match=r"Unknown architecture 'sm_91a'.*Did you mean"):
        build(store, "sm_91a")


def test_an_unknown_default_target_names_its_variable():
    done = python("import cula_core; cula_core.explain('ex2')", CUTE_DSL_ARCH="hopper")
    assert (
        "CUTE_DSL_ARCH" in done.stderr.splitlines()[-1] or "fails to import" in done.stderr.splitlines()[-1]
    )


def test_concurrent_compiles_keep_their_own_target_and_policy():
    jobs = [("sm_90a", "asm"), ("sm_120a", "cute")] * 3
    kernel = kernel_around(store)
    with ThreadPoolExecutor(3) as pool:
        artifacts = pool.map(lambda job: cula_core.compile(*kernel, arch=job[0], backend=job[1]), jobs)
    for (arch, backend), artifact in zip(jobs, artifacts, strict=True):
        assert f".target {arch}" in artifact.ptx
        assert served(artifact) == {("ld_global", backend), ("st_global", backend)}
        assert ("inline asm" in artifact.ptx) == (backend == "asm")


@pytest.mark.parametrize(
    ("options", "cause"), [("--gpu-arch sm_80", "pass the target as"), ("'", "Cannot read")]
)
def test_bad_options(options, cause):
    with pytest.raises(ArgumentError, match=cause):
        build(store, options=options)


def test_an_assembler_error_is_short():
    with pytest.raises(CompileError, match="Compiling for sm_90a failed") as caught:
        build(lambda pointer, word: cula_core.inline_ptx("frobnicate.b32 $0;", word))
    assert len(str(caught.value)) < 2000
    assert "gpu.module" not in str(caught.value)


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a CUDA device")
def test_launching_without_a_gpu_says_so():
    with pytest.raises(UnsupportedError, match="no CUDA device"):
        build(store)(0, 0)


@pytest.mark.parametrize("name", ["sm_107", "SM107a", "107f"])
def test_sm_107_is_refused_with_the_reason(name):
    with pytest.raises(cula_core.CulaError, match=r"does not support sm_107.*descriptors"):
        cula_core.explain("ex2", arch=name)


def test_sm_107_is_refused_in_a_compile_of_cutedsls_own(monkeypatch):
    """Only the cu13 flavour gets as far as a trace, so this stands in for its answer."""

    def body(pointer, word):
        with monkeypatch.context() as patch:
            patch.setattr(CuTeDSL, "get_arch_enum", lambda _: SimpleNamespace(name="sm_107a"))
            store(pointer, word)

    with pytest.raises(cula_core.CulaError, match="does not support sm_107a"):
        build(body)
