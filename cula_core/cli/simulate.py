"""`cula simulate`: run a Python script with the simulator in the place of its GPU."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from cula_core.cli import options, output
from cula_core.dsl.directories import expand
from cula_core.errors import ArgumentError
from cula_core.simulator import HazardError
from cula_core.simulator.script import run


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
    waive: Annotated[
        list[str] | None,
        typer.Option("--waive", metavar="FILE:LINE", help="A line at which hazards are not reported."),
    ] = None,
    time_limit: Annotated[
        float, typer.Option("--time-limit", metavar="SECONDS", help="Stop a block after this much CPU time.")
    ] = 60,
    processors: Annotated[
        int | None,
        typer.Option("--processors", help="The card's multiprocessors. Default: the usual card's."),
    ] = None,
    reverse: Annotated[
        bool, typer.Option("--reverse", help="Run blocks and threads from last to first.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Run a script's CuTeDSL kernels on the CPU, and look for their hazards.

    Exits 1 when a launch has a hazard, even one that the script catches; when the script fails; or when it
    launches nothing.

    Example: cula simulate train.py --arch sm_100a -- --steps 1
    """
    if not (path := expand(script)).is_file():
        raise ArgumentError(f"There is no file {str(script)!r}. Name a Python script.")
    settings = {
        "ignore": ignore or (),
        "waive": waive or (),
        "time_limit": time_limit,
        "processors": processors,
        "reverse": reverse,
    }
    with options.stdout_to_stderr() if as_json else nullcontext():
        verdict = run(path, arguments or [], ",".join(backend or ()), settings | {"arch": arch})
    problems = [fault.told_for(path.absolute()) for fault in verdict.faults]
    problems = list(dict.fromkeys(filter(None, [*problems, verdict.failure])))
    if not (problems or verdict.launches):
        problems = [f"{script} launched no kernel, so nothing was checked."]
    if as_json:
        errors = [fault.error for fault in verdict.faults if isinstance(fault.error, HazardError)]
        hazards = dict.fromkeys(hazard for error in errors for hazard in error.hazards)
        lists = {"launches": verdict.launches, "hazards": list(map(asdict, hazards))}
        output.print_json({"version": 1, **lists, "error": "\n\n".join(problems) or None})
    elif problems:
        typer.echo("\n\n".join(f"cula: {each}" for each in problems), err=True)
    else:
        ran = f"{len(verdict.launches)} launch{'es' if len(verdict.launches) > 1 else ''}"
        is_excused = any(each["excused"] for each in verdict.launches)
        unless = " but for any that the settings ignore or waive" if is_excused else ""
        typer.echo(f"cula: {ran} on a simulated {arch}, and no hazard{unless}.", err=True)
    if problems:
        raise typer.Exit(1)
