"""`export`: a compiled function as an object file, a C header and a manifest."""

import hashlib
import json
import os
import platform
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from cula_core.binary.artifact import compile
from cula_core.dispatch.fingerprint import fingerprint
from cula_core.dispatch.scope import use
from cula_core.dsl import host_code
from cula_core.dsl.build import current_build
from cula_core.dsl.directories import expand
from cula_core.errors import ArgumentError, UnsupportedError
from cula_core.jobs.export import c_parameters
from cula_core.jobs.export.c_header import header

VERSION = 1
"""Of the manifest."""

_MAX_NAME = 128


class Exported(NamedTuple):
    """The files that `export` wrote."""

    object: Path
    header: Path
    manifest: Path


def export(
    fn: Any,
    *args: Any,
    directory: str | os.PathLike[str],
    name: str,
    arch: str | None = None,
    backend: str | None = None,
    options: str = "",
) -> Exported:
    """Compile `fn` as `compile` does, and write `name.o`, `name.h` and `name.json` in `directory`.

    It needs no GPU. If the header cannot say exactly what the function reads, it raises and writes nothing.
    """
    name = name.strip()
    if len(name) > _MAX_NAME or not _is_identifier(name):
        raise ArgumentError(
            f"The name {name[: _MAX_NAME + 1]!r} cannot begin C symbols. Use a letter, then letters, digits "
            f"and underscores, {_MAX_NAME} at most."
        )
    with use(backend or ""):
        artifact = compile(fn, *args, arch=arch, options=options)
        key = fingerprint(artifact.arch)
    function, build = artifact.function, current_build()
    parameters = c_parameters.describe(fn, args, host_code.parameter_types(function))
    if not _is_identifier(symbol := f"{name}_{function.function_name}"):
        raise UnsupportedError(
            f"Cannot export: CuTeDSL made the symbol {symbol!r} of the function's name and its compile-time "
            "arguments, and C cannot call that. Wrap the call in a @cute.jit function with a plain name."
        )
    with host_code.exporting(function):
        files = {f"{name}.o": function.dump_to_object(name)}
    files[f"{name}.h"] = header(name, symbol, parameters, artifact.arch, str(build)).encode()
    manifest = {
        "version": VERSION,
        "name": name,
        "build": str(build),
        "target": artifact.arch,
        "host": platform.machine(),
        "options": options,
        "fingerprint": key,
        "files": {file: hashlib.sha256(content).hexdigest() for file, content in files.items()},
        "decisions": [decision.to_dict() for decision in dict.fromkeys(artifact.decisions)],
    }
    files[f"{name}.json"] = json.dumps(manifest, indent=2).encode() + b"\n"
    return Exported(*_write(expand(directory), files))


def _is_identifier(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z]\w*", text, re.ASCII) is not None


def _write(directory: Path, files: dict[str, bytes]) -> list[Path]:
    """No file takes its place until all are written."""
    paths = [directory / file for file in files]
    if obstacle := next((path for path in paths if path.is_dir()), None):
        raise ArgumentError(f"Cannot write {obstacle}: it is a directory. Choose another name or place.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".cula-", dir=directory) as drafts:
            for file, content in files.items():
                Path(drafts, file).write_bytes(content)
            return [Path(drafts, path.name).replace(path) for path in paths]
    except OSError as error:
        raise ArgumentError(f"Cannot write in {directory}: {error}. Choose another directory.") from None
