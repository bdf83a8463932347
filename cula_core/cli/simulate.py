"""`cula simulate`: run a Python script with the simulator in the place of its GPU."""

import runpy
import sys
import traceback
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import typer

from cula_core.binary.failure import describe
from cula_core.cli import options, output
from cula_core.dsl.build import current_build
from cula_core.dsl.directories import expand
from cula_core.errors import ArgumentError, CulaError
from cula_core.simulator import HazardError


def simulate(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGUMENT...]", help="The script's own arguments.", show_default=False),
    ] = None,
    arch: Annotated[str, typer.Option("--arch", metavar="ARCH", help="The simulated card.")] = "sm_90a",
    backend: options.Policy = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option("--ignore", metavar="KIND", help="A kind of hazard not to look for, or `all`."),
    ] = None,
    time_limit: Annotated[
        float, typer.Option("--time-limit", metavar="SECONDS", help="Stop a block after this much CPU time.")
    ] = 60,
    processors: Annotated[
        int | None,
        typer.Option("--processors", help="The card's multiprocessors. Default: the usual card's."),
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Run threads from last to first.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run a script's CuTeDSL kernels on the CPU, and look for their hazards.

    Exits 1 when a launch has a hazard, the script fails, or it launches nothing.

    Example: cula simulate train.py --arch sm_100a -- --steps 1
    """
    if not (path := expand(script)).is_file():
        raise ArgumentError(f"There is no file {str(script)!r}. Name a Python script.")
    current_build()
    from cula_core.simulator import session

    with (
        options.stdout_to_stderr() if as_json else nullcontext(),
        options.applying(backend),
        session.simulate(
            arch, ignore=ignore or (), time_limit=time_limit, processors=processors, reverse=reverse
        ) as launches,
    ):
        error = _run(path, arguments or [])
    if error is None and not launches:
        error = CulaError(f"{script} launched no kernel, so nothing was checked.")
    if as_json:
        hazards = error.hazards if isinstance(error, HazardError) else ()
        lists = {"launches": list(map(asdict, launches)), "hazards": list(map(asdict, hazards))}
        output.print_json({"version": 1, **lists, "error": error and describe(error)})
    elif error is None:
        ran = f"{len(launches)} launch{'es' if len(launches) > 1 else ''}"
        typer.echo(f"cula: {ran} on a simulated {arch}, and no hazard.", err=True)
    elif isinstance(error, CulaError):
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
        typer.echo(
            f"cula: {error}" + "".join(f"\n\nCalled from {path}:{each.lineno}" for each in frames[-1:]),
            err=True,
        )
    else:
        traceback.print_exception(error)
    if error is not None:
        raise typer.Exit(1)


def _run(path: Path, arguments: list[str]) -> BaseException | None:
    """Run the script as `python` would. Returns what ended it, unless it succeeded."""
    with patch.multiple(sys, argv=[str(path), *arguments], path=[str(path.resolve().parent), *sys.path]):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            return CulaError(f"{path} exited with {stop.code!r}.") if stop.code else None
        except Exception as error:
            return error
    return None
