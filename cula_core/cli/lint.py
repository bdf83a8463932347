"""`cula lint`: find the uses of CuTeDSL's private modules, and of public names that some build does not take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cula_core.cli.options import Json
from cula_core.cli.output import count, print_json

if TYPE_CHECKING:
    from cula_core.source.finding import Finding
    from cula_core.source.lint.report import Report

Builds = Annotated[
    list[str] | None,
    typer.Option(
        "--build",
        "-b",
        metavar="BUILDS",
        help="Also treat the public names that these CuTeDSL builds lack or deprecate: 4.4.2,4.9.1, all or installed.",
    ),
]


def lint(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...", help="Files and folders. Default: the current folder.", readable=False
        ),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option("--baseline", metavar="FILE", help="Report only the uses that this file does not list."),
    ] = None,
    update: Annotated[
        bool, typer.Option("--update-baseline", help="Write today's uses to the baseline.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Do not work out which uses `cula migrate` converts.")
    ] = False,
    builds: Builds = None,
    json: Json = False,
) -> None:
    """Find uses of cutlass._mlir, say what replaces them, and mark those that `cula migrate` converts.

    With --build, also find the public names, keywords and arities that one of those builds lacks or deprecates.
    Reads the source and never imports it. Settings are in [tool.cula.lint] of pyproject.toml.
    """
    from cula_core.source.lint import report as linter

    report = linter.lint(paths or [Path()], baseline, update, builds or ())
    if report.findings and not quick:
        from cula_core.source.migrate.project import convertible

        report.convertible = convertible(report)
    if json:
        print_json(_as_json(report))
    else:
        typer.echo("\n".join([*_lines(report), _summary(report)]).encode(errors="backslashreplace"))
    if report.findings or report.unreadable:
        raise typer.Exit(1)


def _as_json(report: "Report") -> dict[str, Any]:
    return {
        "ok": not (report.findings or report.unreadable),
        "findings": [_finding_as_json(report, file, finding) for file, finding in report.findings],
        "unreadable": [{"file": _shown(file), **why._asdict()} for file, why in report.unreadable],
        "checked": report.checked,
        "allowed": report.allowed,
        "accepted": report.accepted,
        "fixed": report.fixed,
        "written": [_shown(file) for file in report.written],
        **({"builds": report.build_names} if report.build_names else {}),
    }


def _finding_as_json(report: "Report", file: Path, finding: "Finding") -> dict[str, Any]:
    always = {
        key: getattr(finding, key) for key in ("line", "column", "kind", "name", "scope", "instructions")
    }
    advice = finding.advice
    where_present = {
        "cell": finding.cell,
        "call": advice.call,
        "notes": dict(advice.notes),
        "builds": finding.support and finding.support._asdict(),
        "migrate": report.converts(file, finding),
    }
    return {
        "file": _shown(file),
        **always,
        "replacements": advice.replacements,
        **{key: value for key, value in where_present.items() if value},
    }


def _lines(report: "Report") -> list[str]:
    return [
        *(
            f"{_shown(file)}:{_place(each)}: {_message(each)}{' [migrate]' * report.converts(file, each)}"
            for file, each in report.findings
        ),
        *(f"{_shown(file)}:{why.line}:1: not checked: {why.reason}" for file, why in report.unreadable),
    ]


def _place(finding: "Finding") -> str:
    return f"cell {finding.cell}:" * bool(finding.cell) + f"{finding.line}:{finding.column}"


def _message(finding: "Finding") -> str:
    from cula_core.source.lint.advice import listed

    subject, advice = finding.name, finding.advice
    if finding.kind == "asm":
        subject = listed(finding.instructions)
        subject = {"": "an empty template", "?": "a computed template"}.get(subject, subject)
    replacement = advice.call or ", ".join(advice.replacements)
    notes = "; ".join(note for _, note in advice.notes)
    return f"{finding.kind}: {subject}{replacement and f' -> {replacement}'}{notes and f' ({notes})'}"


def _summary(report: "Report") -> str:
    parts = [f"{_found(report)}. Checked {count(report.checked, 'file')}{against(report.build_names)}"]
    if report.allowed:
        parts.append(f"{report.allowed} more allowed")
    if report.unreadable:
        parts.append(f"could not check {len(report.unreadable)}")
    if report.accepted and not report.written:
        parts.append(f"the baseline covers {count(report.accepted, 'use')}")
    stale = f" The baseline lists {count(report.fixed, 'use')} no longer there: run with --update-baseline."
    marked = sum(report.converts(*each) for each in report.findings)
    return (
        "; ".join(parts)
        + "."
        + (stale if report.fixed else "")
        + f" `cula migrate` converts the {marked} marked [migrate]." * bool(marked)
    )


def _found(report: "Report") -> str:
    if report.written:
        accepted = count(report.accepted, "use" if report.build_names else "private use")
        return f"Wrote {accepted} to {', '.join(map(_shown, report.written))}"
    new = "new " if report.accepted else ""
    public = sum(bool(finding.support) for _, finding in report.findings)
    counts = {f"{new}private use": len(report.findings) - public}
    counts |= {f"{new}public name": public} if report.build_names else {}
    if not report.findings:
        return f"No {new}private uses" + f", and no {new}public names to change" * bool(report.build_names)
    files = count(len({file for file, _ in report.findings}), "file")
    return f"{' and '.join(count(number, noun) for noun, number in counts.items())} in {files}"


def against(builds: list[str]) -> str:
    """The end of a summary's sentence, which names the builds if there are few."""
    return f" for {' and '.join(builds) if len(builds) <= 2 else count(len(builds), 'build')}" * bool(builds)


def _shown(file: Path) -> str:
    return str(file).removeprefix(f"{Path.cwd()}/")
