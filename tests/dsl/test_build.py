import cutlass
import pytest
from packaging.version import Version

from cula_core.dsl import mlir, releases
from cula_core.dsl.build import Build, current_build
from cula_core.errors import ArgumentError, BuildError, UntestedBuildWarning
from tests.support import python


@pytest.fixture
def pretend(monkeypatch):
    def release(version):
        monkeypatch.setattr(cutlass, "__version__", version)
        return current_build.__wrapped__()

    return release


@pytest.mark.parametrize("version", ["4.4.2", "4.7", "4.9", "4.9.0", "4.7.1+corp.3", "v4.5.3"])
def test_supported_versions(version):
    assert releases.is_supported(version)


@pytest.mark.parametrize(
    "version", ["4.4.1", "4.5", "4.5.0", "4.9.1", "4.10.0", "4.7.0.dev3", "4.9.0rc1", "?"]
)
def test_unsupported_versions(version):
    assert not releases.is_supported(version)


@pytest.mark.parametrize(
    ("version", "before"), [("4.6.3", True), ("4.7.0.dev1", False), ("4.7+x", False), ("4.10", False)]
)
def test_a_development_build_counts_as_its_release(version, before):
    assert Build(Version(version), (12, 9)).before("4.7") is before


def test_an_untested_release_fails_naming_itself_and_the_range(pretend):
    with pytest.raises(BuildError, match=r"4\.10\.0 is untested.*4\.4\.2 to 4\.9\.0.*CULA_ALLOW_UNTESTED=1"):
        pretend("4.10.0")


@pytest.mark.parametrize("setting", ["1", " True\r\n"])
def test_an_untested_release_can_be_allowed(pretend, monkeypatch, setting):
    monkeypatch.setenv("CULA_ALLOW_UNTESTED", setting)
    with pytest.warns(UntestedBuildWarning, match=r"5\.0\.0 is untested"):
        assert pretend("5.0.0").version == Version("5")


def test_a_garbled_switch_is_an_error(pretend, monkeypatch):
    monkeypatch.setenv("CULA_ALLOW_UNTESTED", "maybe")
    with pytest.raises(ArgumentError, match="Set it to 1 or 0"):
        pretend("5.0.0")


def test_the_check_runs_at_first_use():
    done = python(
        "import cutlass, cula_core; cutlass.__version__ = '4.3.5'; print('in'); from cula_core import ops"
    )
    assert done.stdout == "in\n"
    assert "BuildError: CuTeDSL 4.3.5 is untested" in done.stderr


def test_a_missing_binding_is_named(monkeypatch):
    monkeypatch.delattr(mlir.vector, "from_elements")
    with pytest.raises(BuildError, match=r"lacks `dialects\.vector\.from_elements`"):
        mlir._load.__wrapped__("dialects.vector")
