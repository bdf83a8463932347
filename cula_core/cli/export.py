"""`cula export`: an object file, a C header and a manifest."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from cula_core.cli import options, output
from cula_core.errors import CompileError, CulaError
from cula_core.failure import describe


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
    flags: Annotated[str, typer.Option("--options", help="Options for cute.compile.")] = "",
    as_json: options.Json = False,
) -> None:
    """Write NAME.o, NAME.h and NAME.json, to call a kernel from C.

    Exits 1, and writes nothing, if the header cannot say exactly what the compiled function reads.

    Example: cula export cula_kernels.kda.decode:example --name kda_decode -o build --arch sm_90a
    """
    with options.working(backend):
        from cula_core.export import files
        from cula_core.subject import load

        found = load.load(target, arguments or [], arch)
        if name is None:
            name = re.findall(r"\w+", target.rpartition(":")[2])[0]
        try:
            written = files.export(
                found.function,
                *found.arguments,
                directory=directory,
                name=name,
                arch=found.arch,
                options=flags,
            )
        except CulaError:
            raise
        except Exception as error:
            raise CompileError(f"Compiling {found.name} failed: {describe(error)}") from error
    if as_json:
        paths = {kind: str(path) for kind, path in written._asdict().items()}
        output.print_json(paths | json.loads(written.manifest.read_text()))
    else:
        for path in written:
            output.line(str(path))
