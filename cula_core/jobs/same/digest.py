"""The machine code of a target in brief, the file that keeps it, and how two of them differ."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cula_core.dsl.directories import replace_text
from cula_core.errors import ArgumentError
from cula_core.jobs.check.entry import RESOURCES, Key
from cula_core.jobs.compare.measurement import Measurement

VERSION = 1
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Digest:
    """Each kernel's figures, with the hash of its code, and the count of each SASS opcode over all of them."""

    kernels: list[dict[str, Any]]
    opcodes: dict[str, int]

    @classmethod
    def of(cls, measurement: Measurement) -> "Digest":
        return cls([dict(kernel) for kernel in measurement.kernels], measurement.sass_opcodes)


def differences(before: Digest, after: Digest) -> Iterator[str]:
    """A line for each kernel that is not as it was. Names and order do not count."""
    gone, new = _without(before, after), _without(after, before)
    for (_, old), (index, kernel) in zip(gone, new, strict=False):
        moved = [f"{name} {old[name]} -> {kernel[name]}" for name in RESOURCES if old[name] != kernel[name]]
        yield f"{_title(index, kernel)}: {', '.join(moved) or 'other code, with the same figures'}"
    yield from (f"{_title(*each)}: no longer compiled" for each in gone[len(new) :])
    yield from (f"{_title(*each)}: not compiled before" for each in new[len(gone) :])


def read(path: Path) -> dict[Key, Digest]:
    """The entries of a file that `save` wrote."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        data = json.loads(content)
        if data["version"] != VERSION:
            raise ValueError(f"its format is version {data['version']!r}, and this cula-core reads {VERSION}")
        return dict(map(_entry, data["entries"]))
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
    try:
        replace_text(path.resolve(), json.dumps({"version": VERSION, "entries": rows}, indent=1) + "\n")
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}. Nothing was changed.") from None


def _entry(row: dict[str, Any]) -> tuple[Key, Digest]:
    kernels = [
        {name: kernel[name] for name in RESOURCES} | {name: str(kernel[name]) for name in ("name", "digest")}
        for kernel in row["kernels"]
    ]
    opcodes = {name: int(count) for name, count in row["opcodes"].items()}
    return Key(*(str(row[name]) for name in Key._fields)), Digest(kernels, opcodes)


def _without(digest: Digest, other: Digest) -> list[tuple[int, dict[str, Any]]]:
    """The kernels of `digest` that `other` lacks, with their places."""
    spare, lone = Counter(map(_identity, other.kernels)), []
    for index, kernel in enumerate(digest.kernels):
        spare[_identity(kernel)] -= 1
        if spare[_identity(kernel)] < 0:
            lone.append((index, kernel))
    return lone


def _identity(kernel: dict[str, Any]) -> str:
    """Shared memory is set at the launch, and is no part of the code."""
    return f"{kernel['digest']} {kernel['shared']}"


def _title(index: int, kernel: dict[str, Any]) -> str:
    return f"kernel {index} ({kernel['name'].removeprefix('kernel_cutlass_')[:48]})"
