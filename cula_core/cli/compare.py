"""`cula compare`: compile one target under several policies, or on several builds."""

import os
from dataclasses import asdict
from typing import Annotated

import typer

from cula_core.cli import build_options, compare_view, options, output, values_view
from cula_core.jobs.compare import values
from cula_core.jobs.compare.columns import collect
from cula_core.jobs.compare.comparison import compare_measurements
from cula_core.jobs.compare.measurement import Job


def compare(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help="An op, file.py:function or module:function. The function takes nothing. It returns "
            "(jit_function, *compile_arguments), or calls a library that compiles.",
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
    build: build_options.Builds = None,
    extra: build_options.Extra = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show each PTX and SASS diff whole.")] = False,
    opcodes: Annotated[bool, typer.Option("--opcodes", help="Count every SASS opcode.")] = False,
    flags: options.Flags = "",
    remarks: Annotated[
        bool,
        typer.Option(
            "--remarks/--no-remarks", help="Ask the compiler for remarks, which takes a little longer."
        ),
    ] = True,
    run: Annotated[
        bool,
        typer.Option(
            "--run", help="Also launch the target, on the GPU or the simulator, and compare its values."
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Compile under each backend, or on each CuTeDSL build, and compare the code.

    Exits 1 when a compile fails. A difference in the code is not a failure. With --run, a difference in the values is.

    Example: cula compare cula_kernels.kda.decode:example --arch sm_90a
    """
    builds = build_options.chosen(build, extra)
    policies = backend or ([""] if build else None)
    if policies and len(policies) == len(builds) == 1 and builds != [None]:
        builds.insert(0, None)
    job = Job(target, tuple(arguments or ()), arch, options=flags, remarks=remarks)
    columns = collect(job, policies, builds, extra or (), run=run)
    agreements = values.agreements(columns.outcomes)
    if columns.guessed:
        options.note_guess(str(columns.arch))
    comparison = compare_measurements(columns.measurements)
    names = list(dict.fromkeys(measurement.build for measurement in comparison.measurements))
    if as_json:
        heading = {"target": columns.target, "arch": columns.arch, "build": names[0]}
        output.print_json(
            heading | asdict(comparison) | ({"values": list(map(asdict, agreements))} if run else {})
        )
    else:
        output.paragraph(f"{columns.target} on {columns.arch}, CuTeDSL {compare_view.listed(names)}", "bold")
        if len(builds) > 1 and backend and len(backend) == 1:
            output.paragraph(f"The policy is {backend[0]}.")
        if beneath := os.environ.get("CULA_BACKEND", "").strip():
            output.paragraph(f"Each policy applies over CULA_BACKEND={beneath}.")
        compare_view.render(
            comparison, whole_diffs=diff, all_opcodes=opcodes, keep_idle=bool(policies), with_remarks=remarks
        )
        if agreements:
            values_view.render(agreements)
    disagrees = any(each.verdict in ("different", "failed") for each in agreements)
    if disagrees or any(measurement.error for measurement in comparison.measurements):
        raise typer.Exit(1)
