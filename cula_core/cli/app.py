"""The list of commands, and how an error ends one."""

import errno
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import importlib_metadata
import typer

from cula_core.cli import check, compare, doctor, explain, export, lint, matrix, migrate, ops, same, simulate
from cula_core.errors import ArgumentError, CulaError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"cula-core {importlib_metadata.version('cula-core')}")
        raise typer.Exit


@app.callback()
def cula(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Inspect the ops of cula-core and the backends that emit them. No command needs a GPU.

    Exit status: 0 is fine, 1 is a finding, 2 is a usage error.
    """


def refusal_of_the_system(error: OSError) -> str:
    """One line for an error that no command has a message of its own for."""
    reason = error.strerror or str(error)
    if error.filename is not None:
        return f"Cannot use {error.filename}: {reason}."
    if error.errno in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF):
        return f"Cannot write: {reason}. The output is incomplete."
    return f"{reason}."


def _require_directory() -> None:
    try:
        Path.cwd()
    except FileNotFoundError:
        raise ArgumentError("The current directory has been deleted. Change to one that exists.") from None


def _reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            _require_directory()
            command(**arguments)
        except OSError as error:
            typer.echo(f"cula: {refusal_of_the_system(error)}", err=True)
            raise typer.Exit(1) from None
        except CulaError as error:
            typer.echo(f"cula: {error}", err=True)
            raise typer.Exit(2 if isinstance(error, ArgumentError) else 1) from None

    return run


for _command in (
    doctor.doctor,
    ops.ops,
    explain.explain,
    compare.compare,
    check.check,
    same.same,
    lint.lint,
    migrate.migrate,
    matrix.matrix,
    export.export,
    simulate.simulate,
):
    app.command()(_reporting_errors(_command))
