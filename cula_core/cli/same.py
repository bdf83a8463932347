"""`cula same`: does a target do what it did before an edit?"""

import os
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from cula_core.cli import check_view, compare_view, options, output
from cula_core.dsl.directories import expand
from cula_core.errors import ArgumentError
from cula_core.jobs.check.choice import Wanted
from cula_core.jobs.compare import worker
from cula_core.jobs.same import digest, verdicts
from cula_core.jobs.same.verdicts import Verdict

_MAX_LINES = 16


def same(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...",
            help="file.py:function or module:function. Default: every entry of the digest.",
            show_default=False,
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option("--save", metavar="FILE", help="Save a digest of the code as it is now.")
    ] = None,
    before: Annotated[
        Path | None,
        typer.Option("--before", metavar="PATH", help="A saved digest, or a directory with the old source."),
    ] = None,
    after: Annotated[
        Path | None,
        typer.Option(
            "--after", metavar="DIRECTORY", help="The new source. Default: what Python imports here."
        ),
    ] = None,
    arch: options.Archs = None,
    backend: options.Policy = None,
    flags: options.Flags = "",
    diff: Annotated[
        bool, typer.Option("--diff", help="Show every difference, and the whole SASS diff of two trees.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Say whether the kernels, their launches and their arguments are the same as before an edit.

    Exits 1 when something differs or cannot be known, a compile fails or the digest lacks a target.

    Example: cula same targets.py:forward --arch sm_90a --save before.json; edit; cula same --before before.json
    """
    save, before, after = (path and expand(path) for path in (save, before, after))
    if (place := save or before) is None or (save and before):
        raise ArgumentError(
            "Pass either --save FILE, before the edit, or --before with that file or the old source."
        )
    if (backend or flags) and not targets:
        raise ArgumentError("--backend and --options describe a TARGET. A digest's entries have their own.")
    tree = before.resolve() if before and before.is_dir() else None
    after = after and after.resolve()
    if after and not after.is_dir():
        raise ArgumentError(f"--after takes a directory, and {after} is not one.")
    if tree == (after or Path.cwd()):
        raise ArgumentError(
            f"Both sides are {tree}. Keep the old source elsewhere, as with `git worktree add`."
        )
    saved = digest.read(place) if not tree and (before or place.exists()) else {}
    home = Path.cwd() if tree else place.resolve().parent
    wanted = Wanted(targets or (), options.listed(arch), on_guess=cache(options.note_guess))
    if targets:
        wanted = replace(wanted, backend=",".join(backend or ()), options=flags.strip())
    if (beneath := os.environ.get("CULA_BACKEND", "").strip()) and not as_json:
        output.paragraph(f"Each entry compiles over CULA_BACKEND={beneath}.")
    results = []
    with worker.on(None) as child:
        known = {} if save and targets else saved
        for key in verdicts.entries(child, known, home, wanted):
            results.append(verdicts.judge(child, key, home, None if save else tree or saved.get(key), after))
            if not as_json:
                _show(results[-1], diff)
    if save and (digests := {each.key: each.digest for each in results if each.digest}):
        digest.save(save, digests)
    ok = all(each.status == ("new" if save else "same") for each in results)
    if as_json:
        entries = [
            each.key._asdict() | {k: v for k, v in asdict(each).items() if k != "key"} for each in results
        ]
        output.print_json({"ok": ok, "entries": entries})
    else:
        _conclude(results, save, ok)
    if not ok:
        raise typer.Exit(1)


def _show(verdict: Verdict, whole_diff: bool) -> None:
    check_view.heading(verdict.key, verdict.status)
    lines = list(filter(None, [verdict.error, *verdict.differences, *verdict.unknown]))
    if len(lines) > _MAX_LINES and not whole_diff:
        lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES} more, which --diff shows"]
    for line in lines:
        output.paragraph(line, indent=2)
    if verdict.sass_diff:
        compare_view.show_diff("SASS", verdict.sass_diff, verdict.opcodes, whole_diff)
    else:
        compare_view.show_counts(list(verdict.opcodes.items()))


def _conclude(results: list[Verdict], save: Path | None, ok: bool) -> None:
    kernels = output.count(sum(len(each.digest.kernels) for each in results if each.digest), "kernel")
    output.line()
    if save:
        output.paragraph(f"Saved {kernels} to {save}." + ("" if ok else " What failed is not saved."), "bold")
    elif ok:
        output.paragraph(f"The machine code is the same, byte for byte, in {kernels}.", "bold green")
        output.paragraph("So are the launches, the host code and the arguments of each call.", "bold green")
    else:
        lacking = " The digest lacks what is new." if any(each.status == "new" for each in results) else ""
        output.paragraph(f"{check_view.tally(each.status for each in results)}{lacking}", "bold red")
