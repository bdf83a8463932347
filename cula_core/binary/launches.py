"""Read each launch from the host code: its grid, block, cluster and dynamic shared memory."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cula_core.binary import host

UNREADABLE = "computed"
"""Stands for a number that comes from memory, from a branch or from a formula too long to show."""

_STORE = re.compile(r"llvm\.store (%\w+), (%\w+)")
_LAUNCH = re.compile(r"llvm\.call @_cudaLaunchKernelEx\(%\w+, (%\w+)")
_LOAD = re.compile(r"llvm\.load (%\w+)")
_FIELD = re.compile(r"llvm\.getelementptr %\w+\[0, ([\d, ]+)\] .*, !llvm\.struct<\((.*)\)>$")
_CONFIGURATION = "array<3 x i32>, array<3 x i32>, i64,"  # how `cudaLaunchConfig_t` starts
_CLUSTER = "i32, i32, i32"
_CONSTANT = re.compile(r"llvm\.mlir\.constant\((\S+?)(?: :|\))")
_OPERATION = re.compile(r'llvm\.(?:intr\.)?(\w+)(?: "(\w+)")?')
_MAX_TERMS = 40


@dataclass(frozen=True)
class Launch:
    """Each number is a constant, or a formula such as `mul(argument 1, 4)` in the parameters of `function`."""

    kernel: str
    function: str
    grid: tuple[str, ...]
    block: tuple[str, ...]
    cluster: tuple[str, ...]
    shared: str


def read(code: str, kernels: Sequence[str]) -> list[Launch]:
    """The launches of `kernels` in the host code `code`, as they are written."""
    return [launch for item in host.items(code) for launch in _launches(item, kernels)]


def dynamic_shared(code: str, kernels: Sequence[str]) -> dict[str, int | None]:
    """The most bytes that `code` launches each kernel with, in launch order. None is not a constant."""
    sizes: dict[str, int | None] = {}
    for launch in read(code, kernels):
        most = sizes.get(launch.kernel, 0)
        known = most is not None and launch.shared.isdigit()
        sizes[launch.kernel] = max(most or 0, int(launch.shared)) if known else None
    return sizes | {kernel: None for kernel in kernels if kernel not in sizes}


def _launches(item: host.Item, kernels: Sequence[str]) -> Iterator[Launch]:
    fields: dict[str, str] = {}

    def three(prefix: str, otherwise: str) -> tuple[str, ...]:
        return tuple(fields.get(f"{prefix}{axis}", otherwise) for axis in range(3))

    for line in item.body:
        if (store := _STORE.match(line)) and (field := _FIELD.match(item.definitions.get(store[2], ""))):
            if field[2].startswith(_CONFIGURATION):
                fields[field[1]] = _formula(item, store[1])
            elif field[2] == _CLUSTER:  # a preferred cluster may follow the one that is required
                fields.setdefault(f"cluster {field[1]}", _formula(item, store[1]))
        elif launch := _LAUNCH.search(line):
            load = _LOAD.match(item.definitions.get(launch[1], ""))
            handle = item.definitions.get(load[1], "") if load else ""
            if named := [kernel for kernel in kernels if f"_{kernel} :" in handle]:
                shape = three("0, ", UNREADABLE), three("1, ", UNREADABLE), three("cluster ", "1")
                yield Launch(max(named, key=len), item.name or "", *shape, fields.get("2", UNREADABLE))
            fields.clear()


def _formula(item: host.Item, value: str) -> str:
    terms = 0

    def spelt(value: str) -> str:
        nonlocal terms
        terms += 1
        if value in item.parameters:
            return f"argument {item.parameters.index(value)}"
        text = item.definitions.get(value, "")
        if constant := _CONSTANT.match(text):
            return constant[1]
        if terms > _MAX_TERMS or not (host.is_pure(text) and (operation := _OPERATION.match(text))):
            return UNREADABLE
        name, parts = operation[2] or operation[1], [spelt(each) for each in host.operands(text)]
        if name == "extractvalue":
            return parts[0] + text[text.index("[") : text.index("]") + 1]
        if name == "sext":
            return parts[0]
        return UNREADABLE if name in ("mlir", "insertvalue") else f"{name}({', '.join(parts)})"

    formula = spelt(value)
    return UNREADABLE if UNREADABLE in formula else formula
