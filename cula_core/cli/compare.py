"""`cula compare`: compile one target under several policies."""

import os
from dataclasses import asdict
from typing import Annotated

import typer

from cula_core.analysis.comparison import compare_measurements
from cula_core.analysis.measurement import measure
from cula_core.cli import compare_view, options, output
from cula_core.dsl.build import current_build


def compare(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help="An op, file.py:function or module:function. The function takes nothing and returns "
            "(jit_function, *compile_arguments).",
        ),
    ],
    arguments: options.CallWords = None,
    arch: options.Arch = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            "--backend",
            metavar="POLICY",
            help="A policy to compile under, as in CULA_BACKEND. Repeat it. Default: each backend in turn.",
        ),
    ] = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show each PTX diff whole.")] = False,
    flags: Annotated[str, typer.Option("--options", help="Options for cute.compile.")] = "",
    as_json: options.Json = False,
) -> None:
    """Compile under each backend and compare the code.

    Exits 1 when a compile fails. A difference in the code is not a failure.

    Example: cula compare cula_kernels.kda.decode:example --arch sm_90a
    """
    with options.working():
        from cula_core.analysis.subject import load
        from cula_core.dispatch import policy, scope

        registry = scope.current_registry()
        policies = [str(policy.parse(text, registry, "--backend")) for text in backend or registry.backends]
        subject = load(target, arguments or [], arch)
        comparison = compare_measurements([measure(subject, text, flags) for text in dict.fromkeys(policies)])
    heading = {"target": subject.name, "arch": subject.arch, "build": str(current_build())}
    if as_json:
        output.print_json(heading | asdict(comparison))
    else:
        output.paragraph("{target} on {arch}, CuTeDSL {build}".format_map(heading), "bold")
        if beneath := os.environ.get("CULA_BACKEND", "").strip():
            output.paragraph(f"Each policy applies over CULA_BACKEND={beneath}.")
        compare_view.render(comparison, whole_diffs=diff, keep_idle=bool(backend))
    if any(measurement.error for measurement in comparison.measurements):
        raise typer.Exit(1)
