"""The options that several commands share, and the setting in which a command does its work."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer

from cula_core.dsl.build import current_build
from cula_core.dsl.target import is_guessed, target

Json = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else on stdout.")]
Arch = Annotated[
    str | None,
    typer.Option(
        "--arch", metavar="ARCH", help="The target, such as sm_90a. Default: as `cula doctor` shows."
    ),
]
Archs = Annotated[
    list[str] | None,
    typer.Option("--arch", metavar="ARCH", help="A target such as sm_90a. Repeat it. Default: as saved."),
]
Flags = Annotated[str, typer.Option("--options", help="Options for cute.compile.")]
Policy = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        metavar="POLICY",
        help="A policy, as in CULA_BACKEND: `asm` prefers, `ex2=asm` forces, `-cute` bars.",
    ),
]
CallWords = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[ARGUMENT]...",
        help="An op's modifiers (num=8) and operand types (Int64, Float32x4, pointer).",
        show_default=False,
    ),
]


def listed(words: list[str] | None) -> list[str]:
    """The names in a repeated option, each of which may hold several with commas, in lower case."""
    return [name.strip().lower() for word in words or () for name in word.split(",") if name.strip()]


def note_guess(arch: str) -> None:
    """Say that nothing but a default chose `arch`. On stderr, since what a command prints may be read by a program."""
    typer.echo(
        f"cula: {arch} is only a default: no GPU or setting chose it. `--arch` names the target.", err=True
    )


def chosen_arch(arch: str | None) -> str:
    """The target of a command that works in this process."""
    if arch is None and is_guessed():
        note_guess(target())
    return target(arch)


@contextmanager
def working(policy: list[str] | None = None) -> Iterator[None]:
    """Load CuTeDSL and apply `policy`. What targets, plugins and the compiler print goes to stderr."""
    with stdout_to_stderr(), applying(policy):
        yield


@contextmanager
def applying(policy: list[str] | None) -> Iterator[None]:
    current_build()
    import cula_core.ops  # noqa: F401 (gives the registry its ops, even if no backend loads)
    from cula_core.dispatch import scope
    from cula_core.dispatch.policy import parse

    text = ",".join(policy or ())
    parse(text, scope.current_regime().registry, "--backend")
    with scope.use(text):
        yield


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    stdout, descriptor = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        ctypes.CDLL(None).fflush(None)  # native code buffers its own output
        os.dup2(descriptor, 1)
        os.close(descriptor)
