from pathlib import Path

import pytest
import tomlkit
from packaging.requirements import Requirement

from cula_core.dsl import releases
from cula_core.errors import ArgumentError
from cula_core.jobs.matrix.builds import BuildName, select

PROJECT = tomlkit.parse((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def required(lines):
    return {requirement.name: requirement for requirement in map(Requirement, lines)}


def test_the_plain_requirement_admits_what_gets_a_trial():
    assert required(PROJECT["dependencies"])["nvidia-cutlass-dsl"].specifier == releases.ADMITTED


def test_the_extra_admits_exactly_the_tested_releases():
    bounds = required(EXTRAS["tested"])["nvidia-cutlass-dsl"].specifier
    next_patch = f"{releases.RELEASES[-1]}.1"
    candidates = ["4.3.5", "4.4.0", "4.4.1", "4.5.0", *releases.RELEASES, next_patch, "4.99.0", "5.0.0"]
    assert tuple(bounds.filter(candidates)) == releases.RELEASES
    assert all("tested" in required(EXTRAS[extra])["cula-core"].extras for extra in ("torch", "dev"))


def test_every_generation_is_a_tested_build():
    assert set(releases.GENERATIONS) < set(releases.BUILDS) == set(map(str, select([])))


@pytest.mark.parametrize("text", ["4.9.0[cu13]", " 4.9 [CU13]\r\n", "4.9.0-cu13", "4.9.0+cu13", "v4.9cu13"])
def test_builds_as_people_type_them(text):
    build = BuildName.parse(text)
    assert (str(build), build.requirement) == ("4.9.0[cu13]", "nvidia-cutlass-dsl[cu13]==4.9.0")


def test_a_selection_is_ordered_and_has_no_repeats():
    assert list(map(str, select(["Newest, 4.7.1[cu13]", "4.7.1", releases.RELEASES[-1]]))) == [
        "4.7.1",
        "4.7.1[cu13]",
        releases.RELEASES[-1],
    ]


@pytest.mark.parametrize("text", ["latest", "4.7.1[cu11]", "4.7.1 --index-url x"])
def test_an_unreadable_build_is_an_error(text):
    with pytest.raises(ArgumentError, match="Cannot read the build"):
        select([text])
