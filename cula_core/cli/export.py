"""`cula export`: an object file, a C header and a manifest."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from cula_core.cli import options, output
from cula_core.dsl.directories import expand
from cula_core.jobs.compare import tasks, worker
from cula_core.jobs.compare.measurement import Job
from cula_core.jobs.export import task


def export(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="An op's name, file.py:function or module:function.")
    ],
    arguments: options.CallWords = None,
    directory: Annotated[Path, typer.Option("--directory", "-o", help="Where the files go.")] = Path(),
    name: Annotated[
        str | None,
        typer.Option("--name", help="Of the files and the C symbols. Default: the function's or the op's."),
    ] = None,
    arch: options.Arch = None,
    backend: options.Policy = None,
    flags: options.Flags = "",
    as_json: options.Json = False,
) -> None:
    """Write NAME.o, NAME.h and NAME.json, to call a kernel from C.

    Exits 1, and writes nothing, if the header cannot say exactly what the compiled function reads.

    Example: cula export cula_kernels.kda.decode:example --name kda_decode -o build --arch sm_90a
    """
    directory, words = expand(directory), tuple(arguments or ())
    with worker.on(None) as child:
        (policy,) = child.call(tasks.policies, [",".join(backend or ())])
        identity = child.call(tasks.identify, target, words, arch)
        if name is None:
            name = next(iter(re.findall(r"\w+", target.rpartition(":")[2])), "")
        written = child.call(
            task.export, Job(target, words, identity.arch, policy, flags), directory.absolute(), name
        )
    if identity.guessed:
        options.note_guess(identity.arch)
    paths = {kind: str(directory / file) for kind, file in written.items()}
    if as_json:
        output.print_json(paths | json.loads(Path(paths["manifest"]).read_bytes()))
    else:
        for path in paths.values():
            output.line(path)
