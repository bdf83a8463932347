"""Which releases may be used. A future release is this one under another number, with or without a planted fault."""

import warnings

import pytest
from cutlass import cute
from packaging.version import Version

import cula_core
from cula_core import ops
from cula_core.dsl import mlir, releases
from cula_core.dsl.build import Build, current_build
from cula_core.errors import ArgumentError, BuildError, UntestedBuildWarning
from cula_core.plugin import Backend, registered
from tests.support import build, kernel_around, posing_as, python, served

FUTURE = "4.99.0"
quietly = pytest.mark.filterwarnings("ignore::cula_core.errors.UntestedBuildWarning")


def exponentiate(pointer, _):
    row = cute.make_tensor(pointer, 1)
    row[0] = ops.ex2(row[0], ftz=True)


@pytest.mark.parametrize("version", ["4.4.2", "4.7", "4.9", "4.9.1", "4.7.1+corp.3", "v4.5.3"])
def test_tested_versions(version):
    assert releases.is_tested(version)


@pytest.mark.parametrize("version", ["4.4.1", "4.5", "4.5.0", FUTURE, "4.7.0.dev3", "4.9.0rc1", "?"])
def test_untested_versions(version):
    assert not releases.is_tested(version)


@pytest.mark.parametrize(
    ("version", "before"), [("4.6.3", True), ("4.7.0.dev1", False), ("4.7+x", False), ("4.10", False)]
)
def test_a_development_build_counts_as_its_release(version, before):
    assert Build(Version(version), (12, 9)).before("4.7") is before


@pytest.mark.parametrize("version", [FUTURE, "4.99.0.dev3", "4.7.9"])
def test_an_untested_release_below_5_warns_once(version):
    with posing_as(version), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not current_build().tested
        assert cula_core.supports("ex2", arch="sm_90a")
    (warning,) = [each for each in caught if each.category is UntestedBuildWarning]
    assert f"{version} is untested" in str(warning.message)


def test_the_warning_stops_no_program_that_makes_warnings_errors():
    with posing_as(FUTURE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        assert str(current_build().version) == FUTURE
    assert [each.category for each in caught] == [UntestedBuildWarning]


@quietly
@pytest.mark.skipif(current_build().before("4.7"), reason="the cute backend has no ex2 yet")
def test_a_wrong_public_function_is_passed_over_unless_a_policy_names_it(monkeypatch):
    monkeypatch.setattr(cute.math, "exp2", cute.math.log2)
    with posing_as(FUTURE):
        default, preferred, forced = (
            build(exponentiate, backend=each) for each in (None, "cute", "ex2=cute")
        )
    assert served(default) == {("ex2", "asm")}
    assert "ex2.approx.ftz.f32" in default.ptx
    assert f"{FUTURE} is untested" in default.decisions[0].reason
    for wrong in (preferred, forced):
        assert served(wrong) == {("ex2", "cute")}
        assert "lg2.approx" in wrong.ptx


@quietly
def test_a_plugin_keeps_its_rank():
    vendor = Backend("vendor", priority=250, api=1)
    vendor.implements("ex2")(lambda x: x)
    with posing_as(FUTURE), registered(vendor):
        decision = cula_core.explain("ex2", arch="sm_90a")
    assert [each.backend for each in decision.candidates][:2] == ["vendor", "asm"]
    assert decision.backend == "vendor"


@quietly
def test_first_use_may_be_in_the_middle_of_a_trace():
    with posing_as(FUTURE), cula_core.record() as decisions:
        cute.compile(*kernel_around(exponentiate), no_jit_engine=True, options="--gpu-arch sm_90a")
    assert [each.backend for each in decisions] == ["asm"]


GATEWAY_FAULTS = {
    "other text": lambda real, kind, values, text, *rest, **named: real(
        kind, values, text.replace("st.global", "st.shared"), *rest, **named
    ),
    "swapped operands": lambda real, kind, values, *rest, **named: real(
        kind, values[:1] + values[:0:-1], *rest, **named
    ),
    "lost effects": lambda real, *given, **_: real(*given, has_side_effects=False),
    "dropped statements": lambda real, kind, *rest, **named: kind and real(kind, *rest, **named),
    "another signature": lambda real, kind, values: None,
}


@pytest.mark.parametrize("fault", GATEWAY_FAULTS.values(), ids=GATEWAY_FAULTS)
def test_a_broken_gateway_is_an_error_whatever_the_setting(monkeypatch, fault):
    real = mlir.llvm.inline_asm
    monkeypatch.setattr(mlir.llvm, "inline_asm", lambda *given, **named: fault(real, *given, **named))
    monkeypatch.setenv("CULA_ALLOW_UNTESTED", "1")
    with posing_as(FUTURE):
        for use in (current_build, lambda: cula_core.inline_ptx("exit;"), lambda: build(exponentiate)):
            with pytest.raises(
                BuildError, match=rf"{FUTURE} is untested, and fails.* inline PTX .*pip install"
            ):
                use()


def test_a_missing_binding_is_named(monkeypatch):
    monkeypatch.delattr(mlir.vector, "from_elements")
    with posing_as(FUTURE), pytest.raises(BuildError, match=r"lacks `dialects\.vector\.from_elements`"):
        current_build()


@pytest.mark.parametrize("version", ["4.3.5", "4.5.0", "4.5.0.dev0", "5.0.0", "5.0.0rc1", "nightly"])
def test_other_releases_fail_naming_themselves_and_the_range(version):
    message = f"{version} is untested and unsupported.* {releases.RELEASES[0]} to {releases.RELEASES[-1]}"
    with posing_as(version), pytest.raises(BuildError, match=message):
        current_build()


@pytest.mark.parametrize("setting", ["1", " True\r\n"])
def test_the_setting_gives_any_release_a_trial(monkeypatch, setting):
    monkeypatch.setenv("CULA_ALLOW_UNTESTED", setting)
    with posing_as("5.0.0"), pytest.warns(UntestedBuildWarning, match=r"5\.0\.0 is untested"):
        assert current_build().version == Version("5")


def test_the_setting_can_refuse_every_untested_release(monkeypatch):
    monkeypatch.setenv("CULA_ALLOW_UNTESTED", "Off")
    with posing_as(releases.RELEASES[-1]):
        assert current_build().tested
    with posing_as(FUTURE), pytest.raises(BuildError, match="CULA_ALLOW_UNTESTED=0 allows only"):
        current_build()


def test_a_garbled_setting_is_an_error(monkeypatch):
    monkeypatch.setenv("CULA_ALLOW_UNTESTED", "maybe")
    with posing_as(FUTURE), pytest.raises(ArgumentError, match="Set it to 1 or 0"):
        current_build()


def test_importing_a_name_never_raises_or_warns_for_a_version():
    done = python(
        "import warnings, cutlass; cutlass.__version__ = '5.0.0'; warnings.simplefilter('error')\n"
        "from cula_core import *\n"
        "from cula_core.ops import *; from cula_core.plugin import *; from cula_core.testing import *\n"
        "print('imported'); supports('ex2')"
    )
    assert done.stdout == "imported\n", done.stderr
    assert "BuildError: CuTeDSL 5.0.0 is untested" in done.stderr


def test_a_library_can_require_a_tested_release(monkeypatch):
    with posing_as(releases.RELEASES[-1]):
        cula_core.require_tested_build("mylib")
    with posing_as(FUTURE):
        with pytest.raises(BuildError, match=r"mylib runs only on a tested.*CULA_ALLOW_UNTESTED=1"):
            cula_core.require_tested_build("mylib")
        monkeypatch.setenv("CULA_ALLOW_UNTESTED", "1")
        with pytest.warns(UntestedBuildWarning):
            cula_core.require_tested_build("mylib")
