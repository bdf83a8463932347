"""`cula migrate`: rewrite the uses of CuTeDSL's private modules, and of public names that some build does not take."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cula_core.cli.lint import Builds, against
from cula_core.cli.options import Json
from cula_core.cli.output import count, print_json
from cula_core.source.finding import PUBLIC_KINDS

if TYPE_CHECKING:
    from cula_core.source.migrate.project import Report


def migrate(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Files and folders to rewrite.", readable=False)
    ],
    diff: Annotated[bool, typer.Option("--diff", help="Show the changes, and write nothing.")] = False,
    ops: Annotated[
        bool, typer.Option("--ops", help="Turn inline asm that is exactly one op into that op.")
    ] = False,
    builds: Builds = None,
    json: Json = False,
) -> None:
    """Rewrite uses of cutlass._mlir in place, and list those that cannot be converted safely.

    With --build, also rewrite public names and calls to a spelling that all of those builds take.
    Reads the source and never imports it. The exit status is 1 if a use is left.
    """
    from cula_core.source.migrate import project

    report = project.migrate(paths, ops=ops, write=not diff, builds=builds or ())
    data = _as_json(report, diff)
    if json:
        print_json(data)
    else:
        typer.echo(b"".join(outcome.diff for outcome in report.outcomes.values()), nl=False)
        lines = [
            f"{each['file']}:{each['line']}: left: {each['name']}: {each['reason']}" for each in data["left"]
        ]
        lines += (f"{each['file']}:{each['line']}: not migrated: {each['reason']}" for each in data["failed"])
        typer.echo("\n".join([*lines, _summary(data, diff)]).encode(errors="backslashreplace"), err=diff)
    if not data["ok"]:
        raise typer.Exit(1)


def _as_json(report: "Report", diff: bool) -> dict[str, Any]:
    data: dict[str, Any] = {"version": 1, "ok": False, "changed": [], "converted": [], "left": []}
    for path, outcome in report.outcomes.items():
        file = _shown(path)
        data["changed"] += [file] * outcome.changed
        data["converted"] += (
            {"file": file, "line": each.line, "kind": each.kind, "name": each.name}
            for each in outcome.converted
        )
        data["left"] += (
            {
                "file": file,
                "line": use.line if diff else line,
                "kind": use.kind,
                "name": use.name,
                "reason": why,
            }
            for use, line, why in outcome.left
        )
    data["failed"] = [{"file": _shown(path), **why._asdict()} for path, why in report.failed.items()]
    data |= {
        "ok": not (data["left"] or data["failed"]),
        "read": len(report.outcomes),
        "allowed": report.allowed,
    }
    if report.builds:
        data["builds"] = report.builds
    if diff:
        data["diff"] = b"".join(each.diff for each in report.outcomes.values()).decode(errors="replace")
    return data


def _summary(data: dict[str, Any], diff: bool) -> str:
    builds = data.get("builds", [])
    read = f"Read {count(data['read'], 'file')}{against(builds)}"
    read += f"; {data['allowed']} more allowed" * bool(data["allowed"])
    read += f"; could not migrate {len(data['failed'])}" * bool(data["failed"])
    if not (data["converted"] or data["left"]):
        return f"No private uses{', and no public names to change' * bool(builds)}. {read}."
    shares = _share(data, "private use", public=False)
    shares += f" and {_share(data, 'public name', public=True)}" * bool(builds)
    verb = "Would convert" if diff else "Converted"
    files = count(len(data["changed"]), "file")
    return f"{verb} {shares} in {files}; {len(data['left']) or 'none'} left. {read}."


def _share(data: dict[str, Any], noun: str, public: bool) -> str:
    done, left = (
        sum((use["kind"] in PUBLIC_KINDS) == public for use in data[key]) for key in ("converted", "left")
    )
    return f"{done} of {count(done + left, noun)}"


def _shown(file: Path) -> str:
    return os.fspath(file).removeprefix(f"{Path.cwd()}/")
