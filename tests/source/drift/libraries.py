"""Other people's libraries at given versions, kept in cula-core's cache and never put into the environment.

`python -m tests.source.drift.libraries NAME==VERSION...` installs them there, without their dependencies.
"""

import subprocess
import sys

import pytest

from cula_core.dsl.directories import cache_directory

HOME = cache_directory() / "libraries"


def folder(requirement):
    return HOME / requirement.replace("==", "-")


def is_installed(requirement):
    return any(folder(requirement).glob("*.dist-info"))


def installed(requirement):
    """The folder that holds the library. Copy it before changing it."""
    if not is_installed(requirement):
        pytest.skip(f"needs `python -m tests.source.drift.libraries {requirement}`")
    return folder(requirement)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        if not is_installed(each):
            options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", folder(each)]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, each], check=True)
