"""`cula matrix`: the conformance kit, or any command, on each CuTeDSL build."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from enum import Enum
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cula_core.cli import options, output
from cula_core.dsl.directories import expand
from cula_core.errors import ArgumentError
from cula_core.jobs.matrix import builds, environment, report, run, tables

T = TypeVar("T")
Names = list[str] | None


class Coverage(str, Enum):
    ALL = "all"
    FORMS = "forms"
    OPS = "ops"


def matrix(
    command: Annotated[
        Names, typer.Argument(metavar="[-- COMMAND...]", help="Run this on each build, in place of the kit.")
    ] = None,
    build: Annotated[
        Names,
        typer.Option(
            "--build",
            "-b",
            metavar="BUILD",
            help="4.7.1, 4.7.1[cu13], oldest, newest, generations or all (default).",
        ),
    ] = None,
    op: Annotated[Names, typer.Option("--op", metavar="OP", help="An op, a pattern or a family.")] = None,
    arch: Annotated[
        Names, typer.Option("--arch", metavar="ARCH", help="Default: every tested target.")
    ] = None,
    backend: Annotated[
        Names, typer.Option("--backend", metavar="NAME", help="Default: every backend.")
    ] = None,
    coverage: Annotated[
        Coverage,
        typer.Option(
            case_sensitive=False, help="Each form on each target, each form on one, or one form an op."
        ),
    ] = Coverage.ALL,
    extra: Annotated[
        Names, typer.Option("--with", metavar="REQUIREMENT", help="Also install this package, or ./project.")
    ] = None,
    saved: Annotated[
        list[Path] | None, typer.Option("--from", metavar="FILE", help="Show saved --json reports, merged.")
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Builds at a time.")] = min(
        os.cpu_count() or 1, 8
    ),
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run the conformance kit, or a command, on each CuTeDSL build."""
    if as_markdown and as_json:
        raise ArgumentError(
            "Choose one of --markdown and --json. `--from` shows a saved JSON report as Markdown."
        )
    if saved and (command or build):
        raise ArgumentError(
            "--from shows saved reports and runs nothing, so it takes no command and no --build."
        )
    if (command or saved) and (op or arch or backend or coverage != Coverage.ALL):
        raise ArgumentError(
            "--op, --arch, --backend and --coverage choose the kit's cases. Leave them out here."
        )
    chosen = builds.select(build or ())
    if not saved:
        environment.find_uv()
    if command:
        outcomes = _each(chosen, jobs, 1, lambda name, _: run.run_command(name, command, extra or ()))
        failed = [outcome for outcome in outcomes if outcome.status != 0]
        rows = [
            [o.build, {0: "ok", None: "did not start"}.get(o.status, f"exit status {o.status}")]
            for o in outcomes
        ]
        summary = tables.Table("Results", ["build", "result"], rows)
        if as_json:
            output.print_json([asdict(outcome) for outcome in outcomes])
        elif as_markdown:
            typer.echo(summary.markdown(), nl=False)
        else:
            for outcome in outcomes:
                output.line(f"--- {outcome.build}", "bold")
                typer.echo(outcome.output.rstrip() + "\n")
            output.table(summary.rows, summary.header)
        raise typer.Exit(bool(failed))
    if saved:
        found = report.merge([report.load(expand(path)) for path in saved])
    else:
        selection = _selection(options.listed(op), options.listed(backend), options.listed(arch), coverage)
        kit = lambda name, step: run.run_kit(name, selection, extra or (), lambda _: step())  # noqa: E731
        found = report.merge(_each(chosen, jobs, len(selection.ops), kit))
    _show(found, as_markdown, as_json)
    raise typer.Exit(bool(found.findings))


def _selection(ops: list[str], backends: list[str], archs: list[str], coverage: Coverage) -> run.Selection:
    """Check the names here, before any environment is made."""
    with options.working():
        from cula_core.dispatch.scope import current_registry
        from cula_core.dsl.target import canonical
        from cula_core.spec import targets

        registry, names = current_registry(), []
        for word in ops or ["*"]:
            matches = [
                op.name for op in registry.ops.values() if word == op.family or fnmatchcase(op.name, word)
            ]
            names += matches or [registry.op(word).name]
        return run.Selection(
            list(dict.fromkeys(names)),
            [registry.backend(name).name for name in backends or registry.backends],
            [canonical(arch) for arch in archs] or list(targets.TESTED),
            coverage.value,
        )


def _each(
    chosen: Sequence[builds.BuildName],
    jobs: int,
    steps: int,
    work: Callable[[builds.BuildName, Callable[[], None]], T],
) -> list[T]:
    """`work(build, step)` for each build, with progress on stderr: bars in a terminal, a line a build elsewhere."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:

        def one(name: builds.BuildName) -> T:
            task = progress.add_task(str(name), total=steps)
            started = progress.get_time()
            result = work(name, partial(progress.advance, task))
            progress.remove_task(task)
            console.print(f"{name}: finished in {progress.get_time() - started:.0f} s")
            return result

        pool = ThreadPoolExecutor(jobs)
        try:
            return list(pool.map(one, chosen))
        finally:
            pool.shutdown(cancel_futures=True)


def _show(found: report.Report, as_markdown: bool, as_json: bool) -> None:
    if as_json:
        output.print_json(found.to_dict())
    elif as_markdown:
        typer.echo(tables.markdown(found), nl=False)
    else:
        counts, *families = tables.tables(found)
        for table in (*families, counts):
            output.line(table.title, "bold")
            output.table(table.rows, table.header)
            output.line()
        output.paragraph(tables.LEGEND, "dim")
        for finding in found.findings:
            output.paragraph(finding, "red")
