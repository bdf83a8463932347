"""`cula doctor`: what is installed, what is wrong with it and how to repair it."""

from dataclasses import asdict

import typer

from cula_core.cli import options, output
from cula_core.jobs.doctor.examine import examine
from cula_core.jobs.doctor.health import BackendState, Health


def doctor(as_json: options.Json = False) -> None:
    """Check CuTeDSL, the settings and the backends.

    Runs even when CuTeDSL is missing or broken. Exits 1 when it finds a problem.
    """
    health = examine()
    if as_json:
        output.print_json({"ok": not health.problems} | asdict(health))
    else:
        _render(health)
    if health.problems:
        raise typer.Exit(1)


def _render(health: Health) -> None:
    rows = [["cula-core", health.cula_core], ["Python", health.python]]
    if health.version:
        standing = "" if health.tested else ", untested"
        rows.append(["CuTeDSL", f"{health.version}, flavour {health.flavour} (CUDA {health.cuda}){standing}"])
    else:
        rows.append(["CuTeDSL", "not usable"])
    rows.append(["wheels", "\n".join(map(" ".join, health.wheels.items())) or "none"])
    if health.arch:
        rows.append(["target", f"{health.arch}, from {health.arch_source}"])
    if health.gpu is not None:
        rows.append(["GPU", "found" if health.gpu else "none (only launching needs one)"])
    rows.append(["nvdisasm", health.nvdisasm or "not found"])
    rows.append(["settings", "\n".join(map("=".join, health.settings.items())) or "none"])
    output.table(rows)
    if health.backends:
        output.line()
        output.table(map(_backend_row, health.backends), ["backend", "priority", "from", "on this build"])
    for label, style, findings in (("Note", "yellow", health.notes), ("Problem", "red", health.problems)):
        for finding in findings:
            output.line()
            output.paragraph(f"{label}: {finding.what}", style)
            if finding.advice:
                output.paragraph(finding.advice, indent=2)
            if finding.command:
                output.line(f"    {finding.command}", "bold")
    output.line()
    if health.problems:
        output.line(f"Found {output.count(len(health.problems), 'problem')}.", "red")
    else:
        output.line("No problems found.", "green")


def _backend_row(backend: BackendState) -> list[str]:
    state = f"accepts {output.count(backend.ops, 'op')}" if backend.usable else f"unusable: {backend.reason}"
    return [backend.name, str(backend.priority), backend.distribution, state]
