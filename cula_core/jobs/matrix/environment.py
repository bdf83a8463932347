"""A virtual environment with one CuTeDSL build, in which this very cula-core and its plugins run.

uv installs the dependencies, and the environment is kept for next time. cula-core and the plugins are linked
in for each run, so they are the same code however they were installed.
"""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import importlib_metadata
from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cula_core.binary import child
from cula_core.dsl import installer
from cula_core.dsl.directories import cache_directory
from cula_core.errors import BuildError
from cula_core.jobs.matrix.builds import BuildName

_OWN_PACKAGES = ("cula_core", "cula_backends", "cula_kernels")
# This also leaves bytecode for what it imports. Under PYTHONDONTWRITEBYTECODE nothing else would, and
# every process in the environment would compile CuTeDSL anew.
_IDENTIFY = (
    "import sys, cula_core.dsl.build as build; sys.dont_write_bytecode = False; print(build.identify())"
)


@dataclass(frozen=True)
class Environment:
    """Run a program with `variables` as its environment, and `python` and `cula` are this build's."""

    build: BuildName
    python: str
    variables: Mapping[str, str]


@contextmanager
def environment(build: BuildName, extra: Sequence[str] = ()) -> Iterator[Environment]:
    """An environment for `build`, which also has the `extra` requirements or project directories."""
    linked = {point.dist.name: point.dist for point in _entry_points() if point.dist is not None}
    requirements = _requirements(build, linked, extra)
    key = hashlib.sha256("\n".join([sys.version, *requirements]).encode()).hexdigest()[:12]
    home = cache_directory() / "environments" / f"{build.version}-{build.flavour}-{key}"
    python = str(home / "bin" / "python")
    with TemporaryDirectory(prefix="cula-") as scratch:
        links = Path(scratch)
        _link(links, linked, python)
        variables = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONHOME"},
            "VIRTUAL_ENV": str(home),
            "PYTHONPATH": str(links),
            "PATH": os.pathsep.join([str(links / "bin"), str(home / "bin"), os.environ.get("PATH", "")]),
        }
        result = Environment(build, python, variables)
        try:
            home.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{home}.lock"):
                if not ((home / "ready").exists() and Path(python).exists()):
                    _install(result, home, requirements, [*linked], links)
                    (home / "ready").touch()
        except OSError as error:
            raise BuildError(
                f"Cannot make an environment ({error}). Set CULA_CACHE_DIR to a writable directory."
            ) from None
        yield result


def find_uv() -> str:
    """The program that installs other builds. Call it before a command starts on several."""
    try:
        import uv
    except ImportError:
        raise BuildError(
            "Installing other CuTeDSL builds needs uv, which comes with the extra `builds`: "
            f"run `{installer.install('cula-core[builds]')}`."
        ) from None
    return uv.find_uv_bin()


def _entry_points() -> importlib_metadata.EntryPoints:
    return importlib_metadata.entry_points(group="cula.backends")


def _requirements(
    build: BuildName, linked: Mapping[str, importlib_metadata.Distribution], extra: Sequence[str]
) -> list[str]:
    provided = {canonicalize_name(name) for name in (*linked, "nvidia-cutlass-dsl", "uv")}
    needed = {
        str(requirement)
        for distribution in linked.values()
        for requirement in map(Requirement, distribution.requires or ())
        if canonicalize_name(requirement.name) not in provided
        and (requirement.marker is None or requirement.marker.evaluate({"extra": ""}))
    }
    asked = [f"--editable={Path(each).resolve()}" if _is_project(each) else each.strip() for each in extra]
    return [build.requirement, *sorted(needed), *sorted(asked)]


def _is_project(requirement: str) -> bool:
    return requirement.startswith((".", os.sep)) and Path(requirement).is_dir()


def _link(links: Path, linked: Mapping[str, importlib_metadata.Distribution], python: str) -> None:
    """Fill `links` with the packages and the entry points of cula-core and its plugins."""
    packages = {
        *_OWN_PACKAGES,
        *(point.value.partition(":")[0].partition(".")[0] for point in _entry_points()),
    }
    for spec in filter(None, map(importlib.util.find_spec, filter(str.isidentifier, packages))):
        source = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
        (links / source.name).symlink_to(source)
    for name, distribution in linked.items():
        metadata = links / f"{canonicalize_name(name).replace('-', '_')}-{distribution.version}.dist-info"
        metadata.mkdir()
        for file in ("METADATA", "entry_points.txt"):
            (metadata / file).write_text(distribution.read_text(file) or "", encoding="utf-8")
    (links / "bin").mkdir()
    (links / "bin" / "cula").write_text('#!/bin/sh\nexec "$VIRTUAL_ENV/bin/python" -m cula_core.cli "$@"\n')
    (links / "bin" / "cula").chmod(0o755)


def _install(
    target: Environment, home: Path, requirements: list[str], linked: list[str], scratch: Path
) -> None:
    build = target.build
    # Whatever `extra` asks for, the build stays this one, and nothing linked is fetched from an index.
    overrides = scratch / "overrides.txt"
    overrides.write_text(
        "\n".join([build.requirement, *(f"{name}; sys_platform == 'never'" for name in linked)])
    )
    install = ["pip", "install", "--python", target.python]
    _uv(build, "venv", "--clear", "--no-project", "--python", sys.executable, str(home))
    _uv(build, *install, "--overrides", str(overrides), *requirements)
    if build.flavour != "cu12":
        # Up to 4.5 the flavours' wheels own the same files, and the last one written wins.
        _uv(
            build,
            *install,
            "--reinstall",
            "--no-deps",
            f"nvidia-cutlass-dsl-libs-{build.flavour}=={build.version}",
        )
    found = child.run([target.python, "-c", _IDENTIFY], env=target.variables)
    if found.stdout.split()[-1:] != [str(build)]:
        problem = (
            f"it loads as {found.stdout.strip()}" if found.returncode == 0 else found.stderr.strip()[-400:]
        )
        raise BuildError(f"CuTeDSL {build} was installed, but {problem}")


def _uv(build: BuildName, *arguments: str) -> None:
    done = child.run([find_uv(), "--quiet", *arguments])
    if done.returncode:
        raise BuildError(f"Cannot install CuTeDSL {build}. uv says:\n{done.stderr.strip()[-1200:]}")
