import importlib_metadata
import pytest
from packaging.requirements import Requirement

from cula_core.dsl import releases
from cula_core.errors import ArgumentError
from cula_core.jobs.matrix.builds import BuildName, select

PUBLISHED_BUT_UNTESTED = ["4.3.5", "4.4.0", "4.4.1", "4.5.0"]


def test_the_dependency_bounds_admit_exactly_the_tested_releases():
    requirements = map(Requirement, importlib_metadata.requires("cula-core"))
    (bounds,) = [each.specifier for each in requirements if each.name == "nvidia-cutlass-dsl"]
    candidates = [*PUBLISHED_BUT_UNTESTED, *releases.RELEASES, "4.9.1", "4.10.0", "5.0.0"]
    assert tuple(bounds.filter(candidates)) == releases.RELEASES


def test_every_generation_is_a_tested_build():
    assert set(releases.GENERATIONS) < set(releases.BUILDS) == set(map(str, select([])))


@pytest.mark.parametrize("text", ["4.9.0[cu13]", " 4.9 [CU13]\r\n", "4.9.0-cu13", "4.9.0+cu13", "v4.9cu13"])
def test_builds_as_people_type_them(text):
    build = BuildName.parse(text)
    assert (str(build), build.requirement) == ("4.9.0[cu13]", "nvidia-cutlass-dsl[cu13]==4.9.0")


def test_a_selection_is_ordered_and_has_no_repeats():
    assert list(map(str, select(["Newest, 4.7.1[cu13]", "4.7.1", "4.9.0"]))) == [
        "4.7.1",
        "4.7.1[cu13]",
        "4.9.0",
    ]


@pytest.mark.parametrize("text", ["latest", "4.7.1[cu11]", "4.7.1 --index-url x"])
def test_an_unreadable_build_is_an_error(text):
    with pytest.raises(ArgumentError, match="Cannot read the build"):
        select([text])
