"""What a target compiles and calls, in brief, and the file that keeps it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cula_core.dsl.directories import replace_text
from cula_core.errors import ArgumentError
from cula_core.jobs.check.entry import FIGURES, Key
from cula_core.jobs.compare.measurement import Measurement, Step

VERSION = 2
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Digest:
    """Each kernel's figures, with the hash of its code, and the count of each SASS opcode over all of them.

    `steps` is None in an entry that was saved in version 1 of the format.
    """

    kernels: list[dict[str, Any]]
    opcodes: dict[str, int]
    steps: list[Step] | None

    @classmethod
    def of(cls, measurement: Measurement) -> "Digest":
        return cls(
            [dict(kernel) for kernel in measurement.kernels], measurement.sass_opcodes, measurement.steps
        )


def read(path: Path) -> dict[Key, Digest]:
    """The entries of a file that `save` wrote."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        data = json.loads(content)
        if data["version"] not in (1, VERSION):
            raise ValueError(
                f"its format is version {data['version']!r}, and this cula-core reads up to {VERSION}"
            )
        rows = map(_from_version_1, data["entries"]) if data["version"] == 1 else data["entries"]
        return dict(map(_entry, rows))
    except OSError as error:
        raise ArgumentError(
            f"Cannot read {path}: {error.strerror}. `cula same --save` makes a digest."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(
            f"{path} is not a digest that `cula same --save` wrote: {cause}. It was left untouched."
        ) from None


def save(path: Path, entries: Mapping[Key, Digest]) -> None:
    """Add `entries` to the file, and keep its others."""
    kept = read(path) if path.exists() else {}
    rows = [key._asdict() | asdict(digest) for key, digest in {**kept, **entries}.items()]
    if len(text := json.dumps({"version": VERSION, "entries": rows}, indent=1) + "\n") > MAX_BYTES:
        raise ArgumentError(
            f"{path} would pass the limit of {MAX_BYTES >> 20} MiB. Nothing was changed. Save fewer targets in "
            "one file, or have them make fewer calls."
        )
    try:
        replace_text(path.resolve(), text)
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}. Nothing was changed.") from None


def _entry(row: dict[str, Any]) -> tuple[Key, Digest]:
    kernels = [
        {name: kernel[name] for name in FIGURES} | {name: str(kernel[name]) for name in ("name", "digest")}
        for kernel in row["kernels"]
    ]
    opcodes = {name: int(count) for name, count in row["opcodes"].items()}
    steps = None if row["steps"] is None else list(map(_step, row["steps"]))
    return Key(*(str(row[name]) for name in Key._fields)), Digest(kernels, opcodes, steps)


def _step(row: dict[str, Any]) -> Step:
    facts = {name: str(value) for name, value in row["facts"].items()}
    return Step(
        kind=str(row["kind"]), name=str(row["name"]), facts=facts, unknown=[*map(str, row["unknown"])]
    )


def _from_version_1(row: dict[str, Any]) -> dict[str, Any]:
    """It kept only the kernels."""
    return row | {"kernels": [each | {"computed_shared": None} for each in row["kernels"]], "steps": None}
