"""Libraries that CuTeDSL 4.9 broke work on it and on 4.4.2 after `cula migrate --build` alone."""

import os
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path

import pytest

from cula_core import current_build
from cula_core.binary import child
from cula_core.jobs.matrix.builds import BuildName
from cula_core.jobs.matrix.environment import environment
from tests.source.drift.libraries import installed
from tests.source.migrate.libraries import cula

pytest.importorskip("torch", exc_type=ImportError)
pytestmark = pytest.mark.xdist_group("old libraries")

LIBRARIES = {
    "flash_attn": ["flash-attn-4==4.0.0b7", "quack-kernels==0.3.7"],
    "cudnn": ["nvidia-cudnn-frontend==1.23.0"],
}
# Another build's environment borrows torch from this one, whose packages come after its own.
RUN = f"""
import runpy, sys
sys.path.append({sysconfig.get_path("purelib")!r})
runpy.run_path({str(Path(__file__).with_name("old_kernels.py"))!r}, run_name="__main__")
"""


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    @cache
    def tree(name):
        folder = tmp_path_factory.mktemp(name)
        for each in LIBRARIES[name]:
            shutil.copytree(installed(each), folder, dirs_exist_ok=True)
        assert cula("migrate", folder, "--build", "4.4.2,4.9.1")[0]["failed"] == []
        return folder

    return tree


def run(trees, kernels, python=sys.executable, variables=os.environ):
    path = os.pathsep.join([*map(str, trees), *filter(None, [variables.get("PYTHONPATH")])])
    variables = {**variables, "PYTHONPATH": path, "QUACK_CACHE_ENABLED": "0"}
    return child.run([python, "-W", "ignore", "-c", RUN, *kernels], env=variables)


def assert_right(done, build, kernels):
    assert done.returncode == 0, done.stderr[-3000:]
    results = dict(line.split() for line in done.stdout.splitlines() if line.startswith(("build ", *kernels)))
    print(results)
    assert results["build"] == build
    # Rounding to bf16 alone gives 0.0017. The amax GEMM writes float32.
    assert all(float(results[name]) < (1e-6 if name == "amax" else 0.004) for name in kernels)


@pytest.mark.parametrize(
    ("name", "kernel", "cause"), [("flash_attn", "attention", "ThrCopy"), ("cudnn", "amax", "ReduxKind")]
)
def test_it_is_broken_as_it_was_released(name, kernel, cause):
    if current_build().before("4.6"):
        pytest.skip("needs a release that broke it")
    done = run(map(installed, LIBRARIES[name]), [kernel])
    assert done.returncode
    assert "AttributeError" in done.stderr
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("flash_attn", ["attention", "attention_backward", "softmax", "gemm"]), ("cudnn", ["amax"])],
    ids=LIBRARIES,
)
def test_on_the_build_at_hand(migrated, name, kernels):
    assert_right(run([migrated(name)], kernels), str(current_build()), kernels)


@pytest.mark.parametrize(
    ("name", "build", "kernels"),
    [("flash_attn", "4.4.2", ["attention", "softmax"]), ("cudnn", "4.4.2[cu13]", ["amax"])],
    ids=LIBRARIES,
)
def test_on_the_release_that_it_was_written_for(migrated, name, build, kernels):
    """QuACK's GEMM is left out: 4.4.2's `TmemAllocator` gives it a race, migrated or not."""
    tree = migrated(name)
    with environment(BuildName.parse(build)) as old:
        assert_right(run([tree], kernels, old.python, old.variables), build, kernels)
