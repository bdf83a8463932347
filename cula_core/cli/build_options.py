"""The options with which `compare` and `check` reach other CuTeDSL builds."""

from typing import Annotated

import typer

from cula_core.errors import ArgumentError
from cula_core.jobs.compare import worker
from cula_core.jobs.matrix.builds import BuildName
from cula_core.jobs.matrix.environment import find_uv

Builds = Annotated[
    list[str] | None,
    typer.Option(
        "--build",
        "-b",
        metavar="BUILD",
        help="A CuTeDSL build: 4.7.1, 4.7.1[cu13], oldest, newest or installed (default). Repeat it.",
    ),
]
Extra = Annotated[
    list[str] | None,
    typer.Option(
        "--with", metavar="REQUIREMENT", help="Install this package, or ./project, beside a --build."
    ),
]


def chosen(words: list[str] | None, extra: list[str] | None) -> list[BuildName | None]:
    """The builds to compile on. None is the installed one."""
    builds = worker.select(words or ()) or [None]
    if extra and builds == [None]:
        raise ArgumentError("--with installs a package beside another build. Add --build, or leave it out.")
    if any(builds):
        find_uv()
    return builds
