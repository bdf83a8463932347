"""Migrate a copy of a library that is installed by name, and compare its kernels with the original's."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

TARGETS = Path(__file__).with_name("library_targets.py")


class Migrated(NamedTuple):
    """The folders that hold the package before and after, and what `cula migrate --json` printed."""

    before: Path
    after: Path
    report: dict


def cula(*arguments):
    command = [sys.executable, "-m", "cula_core.cli", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    assert done.stdout, done.stderr
    return json.loads(done.stdout), done.returncode


def migrated(package, folder):
    spec = find_spec(package)
    if spec is None:
        pytest.skip(f"needs {package}: docs/migrating.md says how to install it")
    original = Path(next(iter(spec.submodule_search_locations)))
    shutil.copytree(original, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    return Migrated(original.parent, folder, cula("migrate", folder)[0])


def assert_same_machine_code(library, target, arch):
    trees = ("--before", library.before, "--after", library.after)
    report, status = cula("same", f"{TARGETS}:{target}", "--arch", arch, *trees)
    assert status == 0, report
