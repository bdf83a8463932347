"""`cula lint --build` and `cula migrate --build` on large libraries. docs/public-names.md gives the figures.

It times them in processor time, which is more than they take on two idle cores.
"""

import json
import os
import shutil
from collections import Counter

import pytest

from cula_core.binary import child
from cula_core.jobs.matrix.builds import BuildName
from cula_core.jobs.matrix.environment import environment
from tests.source.drift.libraries import installed
from tests.source.migrate.libraries import cula

LIBRARIES = ["vllm==0.36.0", "sglang==1.0.1", "nvidia-cudnn-frontend==1.35.1"]

# Prints those of the dotted names that Python cannot reach, by attributes or else by importing modules.
MISSING = """
import importlib, json, sys
def exists(path):
    parts = path.split(".")
    value = importlib.import_module(parts[0])
    for end, part in enumerate(parts[1:], 2):
        try:
            value = getattr(value, part) if hasattr(value, part) else importlib.import_module(".".join(parts[:end]))
        except ModuleNotFoundError as error:
            return not error.name.startswith("cutlass")
    return True
print(json.dumps([path for path in sys.argv[1:] if not exists(path)]))
"""


def timed(*arguments):
    start = sum(os.times()[2:4])
    report, _ = cula(*arguments)
    seconds = sum(os.times()[2:4]) - start
    print(f"\ncula {arguments[0]}: {seconds:.0f} s")
    assert seconds < 180
    return report


@pytest.fixture(scope="module", params=LIBRARIES)
def migration(request, tmp_path_factory):
    """The deprecated uses before and after, by lint's count, and the folder."""
    tree = tmp_path_factory.mktemp("library") / "tree"
    shutil.copytree(installed(request.param), tree)

    def deprecated():
        findings = cula("lint", tree, "--build", "4.9.1", "--quick")[0]["findings"]
        return [each for each in findings if each.get("builds", {}).get("deprecating")]

    before = deprecated()
    assert timed("migrate", tree, "--build", "4.9.1")["failed"] == []
    after = deprecated()
    print(f"{request.param}: {len(before) - len(after)} of {len(before)} deprecated uses rewritten")
    print("left:", dict(Counter(each["name"].rpartition(".")[2] for each in after)))
    return before, after, tree


def test_all_that_has_a_replacement_is_rewritten(migration):
    _, after, tree = migration
    assert [each for each in after if each["replacements"]] == []
    assert cula("migrate", tree, "--build", "4.9.1")[0]["changed"] == []


def test_the_share_of_deprecated_uses(migration):
    before, after, _ = migration
    assert 1 - len(after) / len(before) >= 0.95


@pytest.mark.parametrize("library", LIBRARIES)
def test_nothing_is_called_missing_that_the_real_build_has(library):
    findings = timed("lint", installed(library), "--build", "4.8.0")["findings"]
    names = sorted({each["name"] for each in findings if each["kind"] == "missing"})
    print(f"{library}: missing in 4.8.0: {names}")
    print(
        "refused:",
        {(each["name"], each["notes"]["lacking"]) for each in findings if each["kind"] == "arguments"},
    )
    with environment(BuildName.parse("4.8.0")) as real:
        done = child.run(
            [real.python, "-c", MISSING, "cutlass.cute.arch.mapa", "cutlass.memory", *names],
            env=real.variables,
        )
    assert json.loads(done.stdout) == ["cutlass.cute.arch.mapa", *names]
