"""`cula explain`: the decision for one call."""

from typing import Annotated

import typer
from rich.text import Text

from cula_core.cli import options, output


def explain(
    op: Annotated[str, typer.Argument(metavar="OP", help="An op, as `cula ops` lists them.")],
    arguments: options.CallWords = None,
    arch: options.Arch = None,
    backend: options.Policy = None,
    as_json: options.Json = False,
) -> None:
    """Say which backend serves a call, and why.

    What you leave out comes from the op's nearest sample. Exits 1 when no backend serves the call.

    Example: cula explain tcgen05_ld num=8 dtype=Float32 --arch sm_100a
    """
    with options.working(backend):
        from cula_core.dispatch import resolver, scope
        from cula_core.jobs.subject.calls import read_call

        request = read_call(op, arguments or [])
        resolution = resolver.resolve(request, options.chosen_arch(arch), scope.current_regime())
    decision = resolution.decision
    if as_json:
        output.print_json(decision.to_dict())
    else:
        verdict = (decision.backend, "green") if decision.backend else ("none", "red")
        output.table(
            [
                ["call", decision.call],
                ["instruction", decision.instruction],
                ["target", decision.arch],
                ["served by", Text.assemble(verdict, f" ({decision.reason})")],
            ]
        )
        output.line()
        output.table(
            [
                [c.backend, str(c.priority), c.reason if c.accepted else f"refuses: {c.reason}"]
                for c in decision.candidates
            ],
            ["backend", "priority", "answer"],
        )
        if resolution.advice:
            output.line()
            output.paragraph(resolution.advice.strip().partition("\n")[0])
    if decision.backend is None:
        raise typer.Exit(1)
