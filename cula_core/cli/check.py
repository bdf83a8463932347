"""`cula check`: fail when a kernel's code is worse than its saved figures."""

import os
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from cula_core.binary import dropped
from cula_core.cli import build_options, check_view, options, output
from cula_core.dsl.directories import expand
from cula_core.errors import ArgumentError, CulaError, UnknownNameError
from cula_core.jobs.check import baseline, guard
from cula_core.jobs.check.choice import Wanted
from cula_core.jobs.check.guard import Outcome
from cula_core.jobs.compare import worker
from cula_core.jobs.matrix import builds


def check(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...",
            help="file.py:function, module:function or an op. Default: every saved entry for the build.",
            show_default=False,
        ),
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Save the figures as they are now.")] = False,
    file: Annotated[
        Path, typer.Option("--file", metavar="FILE", help="The saved figures.")
    ] = baseline.DEFAULT,
    arch: options.Archs = None,
    backend: options.Policy = None,
    flags: Annotated[str | None, typer.Option("--options", help="Options for cute.compile.")] = None,
    build: build_options.Builds = None,
    extra: build_options.Extra = None,
    against: Annotated[
        str | None,
        typer.Option("--against", metavar="BUILD", help="Judge by the figures of this other build."),
    ] = None,
    tolerance: Annotated[
        float, typer.Option("--tolerance", metavar="PERCENT", min=0, help="How many more instructions pass.")
    ] = 2,
    allow_dropped: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-dropped", metavar="INSTRUCTION", help="Pass although the assembler drops this."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare registers, spills, synchronisation and instruction selection with saved figures.

    Exits 1 on a regression, a failed compile, a dropped instruction or missing figures.

    Example: cula check --update my_kernel.py:example --arch sm_90a,sm_100a
    """
    beneath = os.environ.get("CULA_BACKEND", "").strip()
    if update and beneath:
        raise ArgumentError(
            f"The file cannot record CULA_BACKEND={beneath}. Unset it, or pass the policy as --backend."
        )
    chosen = build_options.chosen(build, extra)
    wanted = Wanted(
        targets or (),
        options.listed(arch),
        ",".join(backend) if backend else None,
        flags and flags.strip(),
        _one_build(against) if against else None,
        update,
        _droppable(options.listed(allow_dropped)),
        cache(options.note_guess),
    )
    file = expand(file)
    saved = {} if update and targets and not os.path.exists(file) else baseline.read(file)  # noqa: PTH110
    if beneath and not as_json:
        output.paragraph(f"Each entry compiles over CULA_BACKEND={beneath}.")
    outcomes: list[Outcome] = []
    problems: list[str] = []
    for each in chosen:
        try:
            with worker.on(each, extra or ()) as child:
                for outcome in guard.run(child, saved, file.resolve().parent, wanted, tolerance):
                    outcomes.append(outcome)
                    if not as_json:
                        check_view.entry(outcome)
        except CulaError as error:
            if isinstance(error, ArgumentError) and not outcomes:
                raise
            problems.append(str(error))
    if update:
        baseline.update(file, {outcome.key: outcome.figures for outcome in outcomes if outcome.figures})
    failing = ("failed",) if update else ("failed", "regressed", "new")
    ok = not problems and not any(outcome.status in failing for outcome in outcomes)
    if as_json:
        output.print_json(
            {"ok": ok, "file": str(file), "problems": problems, "entries": [*map(_json, outcomes)]}
        )
    else:
        check_view.summary(outcomes, problems, file, update)
    if not ok:
        raise typer.Exit(1)


def _droppable(names: list[str]) -> list[str]:
    if unknown := next((name for name in names if name not in dropped.BECOMES), None):
        raise UnknownNameError("instruction", unknown, dropped.BECOMES, " in --allow-dropped")
    return names


def _one_build(text: str) -> str:
    build, *others = builds.select([text])
    if others:
        raise ArgumentError(f"--against takes one build, such as 4.7.1, and {text!r} names several.")
    return str(build)


def _json(outcome: Outcome) -> dict[str, Any]:
    return outcome.key._asdict() | {name: value for name, value in asdict(outcome).items() if name != "key"}
