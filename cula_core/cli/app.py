"""The list of commands, and how an error ends one."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import importlib_metadata
import typer

from cula_core.cli import check, compare, doctor, explain, export, lint, matrix, ops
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


def _reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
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
    lint.lint,
    matrix.matrix,
    export.export,
):
    app.command()(_reporting_errors(_command))
