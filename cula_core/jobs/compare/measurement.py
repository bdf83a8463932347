"""What to compile and what came of it, as plain data that needs no CuTeDSL."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from cula_core.binary.remarks import Remark


@dataclass(frozen=True)
class Job:
    """A target to measure. `words` are an op's arguments, and imports search `tree` first.

    With `contents`, the steps say what each tensor holds.
    """

    target: str
    words: tuple[str, ...] = ()
    arch: str | None = None
    policy: str = ""
    options: str = ""
    remarks: bool = True
    tree: Path | None = None
    contents: bool = False


class KernelFigures(TypedDict):
    """One of a target's kernels. `shared` is static plus dynamic, and None if the host code computes it.

    Then `computed_shared` says how, and from which arguments. `digest` covers its machine code and the
    constants that this reads.
    """

    name: str
    registers: int
    spill_stores: int
    spill_loads: int
    stack: int
    shared: int | None
    computed_shared: str | None
    instructions: int
    digest: str


OPAQUE = "sha256:"
"""Starts a fact that is a digest, which is not worth showing."""


class Step(TypedDict):
    """One thing that a target does, such as a compile or a call. Its `name` is only for people.

    Two steps do the same if their `kind` and `facts` are equal, and nothing about either is `unknown`.
    """

    kind: str
    name: str
    facts: dict[str, str]
    unknown: list[str]


@dataclass(frozen=True)
class Measurement:
    """One run of a target. Every field is JSON, so `Measurement(**json.loads(...))` works. Sizes are in bytes.

    `named` holds the backends that the policy prefers or forces, and `idle` those that served nothing,
    with the reason. `served` counts the traced calls by op and backend. `registers` and `stack` are those of
    the kernel that uses most. `dropped` counts the instructions that the assembler left out. `remarks` is None
    unless they were asked for and the build makes them. After an `error` there is only `calls`, the number of ops
    traced until then, or `crashed` if the compiling process died.
    """

    label: str
    policy: str
    build: str = ""
    named: list[str] = field(default_factory=list)
    error: str | None = None
    crashed: bool = False
    calls: int = 0
    served: dict[str, dict[str, int]] = field(default_factory=dict)
    idle: dict[str, str] = field(default_factory=dict)
    registers: int | None = None
    stack: int | None = None
    kernels: list[KernelFigures] = field(default_factory=list)
    synchronisation: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    remarks: list[Remark] | None = None
    compile_seconds: float | None = None
    ptx_instructions: int | None = None
    sass_instructions: int | None = None
    sass_opcodes: dict[str, int] = field(default_factory=dict)
    sass_digest: str | None = None
    ptx: list[str] = field(default_factory=list)
    sass: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
