"""Add a CuTeDSL release to the tested list, in both flavours: `python -m tools.add_release 4.10.0`.

It runs the conformance kit on the release, and renews the list, the bounds, the tables and the API facts. All of that
happens in a copy of the project, so that a failure changes nothing.
"""

import argparse
import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.version import Version

from cula_core.dsl import mlir, releases
from cula_core.errors import ArgumentError, CulaError
from cula_core.jobs.compare import worker
from cula_core.jobs.matrix import report
from cula_core.jobs.matrix.builds import BuildName
from cula_core.source.lint.bindings import BINDINGS

ROOT = Path(__file__).parent.parent
LIST = Path("cula_core/dsl/releases.py")
BOUNDS = Path("pyproject.toml")
POLICY = Path("docs/support.md")
BINDINGS_BY_BUILD = Path("tests/source/lint/bindings_by_build.json")
# The tests of all that is chosen by version number, or is true of some builds only.
TESTS = (
    "tests/dsl",
    "tests/backends/test_known_bugs.py",
    "tests/kernels/device/test_ptxas.py",
    "tests/source/drift/test_facts.py",
    "tests/source/lint/test_tables.py",
)

# The parameters of each generated binding, by its name.
Bindings = Mapping[str, list[str]]


def add(release: str) -> list[Path]:
    """Add or renew `release`, and return the files that changed."""
    with TemporaryDirectory(prefix="cula-release-") as scratch:
        copy = Path(scratch, "project")
        before = _files(ROOT)
        _write(copy, before)
        _renew(copy, release, Path(scratch, "kit.json"))
        changed = {path: data for path, data in _files(copy).items() if data != before.get(path)}
    now = _files(ROOT)
    if edited := [path for path in changed if now.get(path) != before.get(path)]:
        raise CulaError(f"{edited[0]} was edited while this ran. Run it again.")
    _write(ROOT, changed)
    return sorted(changed)


def read_release(text: str) -> str:
    """The release that `text` names, spelled as its wheels spell it."""
    version = BuildName.parse(text).version
    if str(version) != version.base_version or version not in releases.ADMITTED:
        raise ArgumentError(
            f"{version} is not a final release within {releases.ADMITTED}. To go beyond that, first change "
            f"ADMITTED in {LIST} and the requirement in {BOUNDS}."
        )
    return str(version) + ".0" * (3 - len(version.release))


def _renew(copy: Path, release: str, results: Path) -> None:
    builds = [release, f"{release}[cu13]"]
    print("Reading the bindings", flush=True)
    bindings = {build: _bindings_of(build) for build in dict.fromkeys([release, *releases.GENERATIONS])}
    generations = generations_with(release, bindings)
    write_lists(copy, release, generations)
    owners = bindings_by_build({build: bindings[build] for build in generations})
    (copy / BINDINGS_BY_BUILD).write_text(json.dumps(owners, indent=2) + "\n")
    _run(copy, "Renewing the API facts", "tools.api_facts", *builds)

    # The copy counts the release as tested, so the kit judges the backends at the priorities that they will have.
    matrix = ["cula_core.cli", "matrix", "--build", ",".join(builds)]
    pytest = ["--with", "pytest", "--with", "hypothesis", "--", "python", "-m", "pytest", "-q"]
    _run(copy, "Running the tests that depend on the build", *matrix, *pytest, *TESTS)
    results.write_text(_run(copy, "Running the kit", *matrix, "--coverage", "forms", "--json", may_find=True))
    if findings := report.load(results).findings:
        raise CulaError("\n  ".join(["The kit fails:", *findings]))
    _run(copy, "Renewing the support table", "tools.support_table", "--from", str(results))


def generations_with(release: str, bindings: Mapping[str, Bindings]) -> list[str]:
    """The newest release stands for its generation, which is a new one if its bindings differ from the last."""
    *older, last = releases.GENERATIONS
    if Version(release) <= BuildName.parse(last).version:
        return [*older, last]
    return [*older, release] if bindings[release] == bindings[last] else [*older, last, release]


def write_lists(project: Path, release: str, generations: Sequence[str]) -> None:
    """Put `release` in the list, the bounds and the page that states them."""
    tested, cu13 = (
        sorted({*old, release}, key=Version) for old in (releases.RELEASES, releases.CU13_RELEASES)
    )
    for name, members in (("RELEASES", tested), ("CU13_RELEASES", cu13), ("GENERATIONS", generations)):
        lines = "".join(f'    "{member}",\n' for member in members)
        _replace(project / LIST, rf"^({name} = )\([^)]*\)", f"(\n{lines})")
    _replace(project / BOUNDS, r"^(tested = .*<=)[\d.]+", tested[-1])
    _replace(project / POLICY, r"^(\| Releases \|.* to )[\d.]*\d", tested[-1])
    _replace(
        project / POLICY, r"^(\| cu13 flavour \| ).*?\d(?=\. )", f"{', '.join(cu13[:-1])} and {cu13[-1]}"
    )


def bindings_by_build(bindings: Mapping[str, Bindings]) -> dict[str, list[str]]:
    """Those of lint's bindings that only some of these builds have, each under the newest that has it."""
    owners: dict[str, list[str]] = {}
    for name in sorted(BINDINGS):
        having = [build for build in bindings if name in bindings[build]]
        if 0 < len(having) < len(bindings):
            owners.setdefault(having[-1], []).append(name)
    return {build: owners[build] for build in bindings if build in owners}


def _bindings_of(build: str) -> Bindings:
    with worker.on(BuildName.parse(build)) as child:
        return dict(child.stream(_bindings))


def _bindings() -> Iterator[tuple[str, list[str]]]:
    """Runs in the child."""
    for dialect in {name.partition(".")[0] for name in BINDINGS}:
        for name, function in inspect.getmembers(getattr(mlir, dialect), inspect.isfunction):
            yield f"{dialect}.{name}", list(inspect.signature(function).parameters)


def _files(tree: Path) -> dict[Path, bytes]:
    """The files that git does not ignore, in the project or its copy."""
    listing = ["git", f"--work-tree={tree}", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return {Path(name): (tree / name).read_bytes() for name in names if (tree / name).is_file()}


def _write(tree: Path, files: Mapping[Path, bytes]) -> None:
    for path, data in files.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_bytes(data)


def _replace(path: Path, pattern: str, text: str) -> None:
    """Put `text` in place of what follows the first group of `pattern`."""
    new, count = re.subn(pattern, lambda match: match[1] + text, path.read_text("utf-8"), flags=re.MULTILINE)
    if count != 1:
        raise CulaError(f"Cannot renew {path.name}: {count} of its lines match {pattern!r}, and one should.")
    path.write_text(new, "utf-8")


def _run(copy: Path, step: str, *module: str, may_find: bool = False) -> str:
    """What `python -m` prints for a module of the copy. With `may_find`, the caller judges any output."""
    print(step, flush=True)
    search = os.pathsep.join(str(copy / folder) for folder in (".", "backends", "kernels"))
    done = subprocess.run(
        [sys.executable, "-m", *module],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": search},
        capture_output=True,
        text=True,
    )
    if done.returncode and not (may_find and done.stdout):
        raise CulaError(f"{step} failed:\n{done.stdout}{done.stderr}".rstrip())
    return done.stdout


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tools.add_release", description=__doc__)
    parser.add_argument("release", help="such as 4.10.0")
    try:
        changed = add(read_release(parser.parse_args(words).release))
    except CulaError as error:
        sys.exit(f"{error}\nNothing was changed.")
    print("Renewed:", *list(map(str, changed)) or ["nothing, since all was current"], sep="\n  ")
    print(
        "Next, renew the kernels' figures with `cula check --update --build newest`, and the README's counts."
    )


if __name__ == "__main__":
    from tools import add_release  # under its own name, by which a child process finds its functions

    add_release.main()
