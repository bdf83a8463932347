"""A kernel as the translator needs it: its variables, and its statements with the names that each one sees."""

import re
from collections import ChainMap
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from cula_core.binary.ptx import Module, Statement
from cula_core.errors import NotModelledError
from cula_core.simulator.places import place

SHARED_START = 1024
"""As on sm_90, the first kibibyte of the shared window is not the kernel's."""

REGISTERS = 65536
"""Of one multiprocessor."""

_VARIABLE = re.compile(
    r"\.(?P<space>param|shared|local|global|const)\s+(?:\.align\s+(?P<align>\d+)\s+)?\.[a-z]+(?P<bits>\d+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+)?\.align\s+\d+\s+)?(?P<name>[\w$]+)(?P<extents>(?:\[\d*\])*)"
    r"(?:\s*=\s*(?P<initial>[^;]*))?"
)


@dataclass(frozen=True)
class Name:
    """A register, label or variable, as C. A variable's `code` is its address in its own state space."""

    code: str
    bits: int = 0
    """The width of a register's storage; 0 for anything else."""
    index: int = 0
    """A register's place among those of its width."""
    predicate: bool = False
    space: str = ""
    members: tuple[str, ...] = ()
    """The registers of a vector, or the labels of a list of branch targets."""


class Step(NamedTuple):
    """An instruction or a label."""

    statement: Statement
    names: ChainMap[str, Name]


@dataclass
class Kernel:
    name: str
    target: str
    directives: str
    steps: list[Step] = field(default_factory=list)
    parameters: list[tuple[int, int]] = field(default_factory=list)
    """The offset and size of each."""
    sizes: dict[str, int] = field(default_factory=lambda: {"param": 0, "local": 0, "shared": SHARED_START})
    registers: dict[int, int] = field(default_factory=lambda: {32: 0, 64: 0, 128: 0})
    tables: dict[str, str] = field(default_factory=dict)
    """The C definitions of the `.global` and `.const` variables, by their C names."""

    @property
    def dynamic_shared(self) -> int:
        """Where the launch's shared memory starts."""
        return _round_up(self.sizes["shared"], 16)

    @property
    def starting_registers(self) -> int:
        """Those that ptxas gives each thread of a kernel with `setmaxnreg`; 0 if it cannot tell, and ignores that."""
        threads = self.directive("reqntid") or self.directive("maxntid")
        if limit := self.directive("maxnreg"):
            return _round_up(limit[0], 8)
        if not (threads and (blocks := self.directive("minnctapersm"))):
            return 0
        lanes = _round_up(_round_up(prod(threads), 32) * blocks[0], 128)
        return min(REGISTERS // lanes // 8 * 8, 256)

    def directive(self, name: str) -> tuple[int, ...] | None:
        """The three extents that `.reqntid` or the like gives."""
        found = re.search(rf"\.{name}\s+([\d, ]+)", self.directives)
        return (*map(int, found[1].split(",")), 1, 1)[:3] if found else None


def not_modelled(what: str, statement: Statement) -> NotModelledError:
    return NotModelledError(
        f"The simulator does not model {what}: `{statement.text[:200]}`\n  at {place(statement)}\n"
        "Run this kernel on a GPU."
    )


def read_kernel(module: Module, name: str) -> Kernel:
    """The entry `name` of `module`."""
    entry = module.entries[name]
    target = next(each.arguments[0].terms[0] for each in module.directives if each.opcode == ".target")
    kernel, outermost = Kernel(name, target, entry.directives), ChainMap[str, Name]()
    for parameter in filter(None, map(_VARIABLE.match, entry.parameters)):
        kernel.parameters.append(_declare(kernel, parameter, outermost, "param"))
    names = outermost.new_child()
    for statement in entry.body:
        if statement.kind in ("open", "close"):
            names = names.new_child() if statement.kind == "open" else names.parents
        elif statement.kind == "directive":
            _read_directive(kernel, statement, names)
        else:
            if statement.kind == "label":
                names[statement.opcode] = Name(f"L{len(kernel.steps)}")
            kernel.steps.append(Step(statement, names))
    text = " ".join(statement.text for statement in entry.body)
    variables = (_VARIABLE.search(statement.text) for statement in module.directives)
    used = [each for each in variables if each and each["name"] in text]
    for variable in sorted(used, key=lambda each: each["extents"] == "[]"):
        _declare(kernel, variable, outermost, variable["space"])
    return kernel


def _read_directive(kernel: Kernel, statement: Statement, names: ChainMap[str, Name]) -> None:
    if statement.opcode.startswith(".reg"):
        _declare_registers(kernel, statement, names)
    elif variable := _VARIABLE.match(statement.text):
        # The parameters of a call are each thread's own.
        _declare(kernel, variable, names, variable["space"].replace("param", "local"))
    elif statement.opcode == ".branchtargets":
        label = kernel.steps.pop().statement.opcode
        names[label] = Name("", members=tuple(map(str.strip, statement.rest.split(","))))
    elif statement.opcode != ".pragma":
        raise not_modelled("this directive", statement)


def _declare_registers(kernel: Kernel, statement: Statement, names: ChainMap[str, Name]) -> None:
    if not (found := re.fullmatch(r"\.reg\s*(?:\.v([24])\s*)?\.(\w+)\s+([^.]*)", statement.text)):
        raise not_modelled("these registers", statement)
    length, kind, declared = found.groups()
    bits = 128 if kind == "b128" else 64 if kind.endswith(("64", "32x2")) else 32
    for stem, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", declared):
        for name in [f"{stem}{index}" for index in range(int(count))] if count else [stem]:
            members = tuple(f"{name}.{axis}" for axis in "xyzw"[: int(length)]) if length else ()
            if members:
                names[name] = Name("", members=members)
            for each in members or [name]:
                index = kernel.registers[bits]
                names[each] = Name(f"r{bits}[{index}]", bits, index, kind == "pred")
                kernel.registers[bits] += 1


def _declare(
    kernel: Kernel, variable: re.Match[str], names: ChainMap[str, Name], space: str
) -> tuple[int, int]:
    """Give `variable` its place. Returns its offset and size."""
    element = int(variable["bits"]) // 8
    count = prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", variable["extents"]))
    alignment = int(variable["align"] or element)
    if space in ("global", "const"):
        table = f"table{len(kernel.tables)}"
        initial = re.sub(r"\b0[fd](?=[0-9A-F]{8})", "0x", variable["initial"] or "0").strip("{}")
        kernel.tables[table] = (
            f"static _Alignas({alignment}) u{8 * element} {table}[{count}] = {{{initial}}};"
        )
        names[variable["name"]] = Name(f"(u64){table}")
        return 0, count * element
    offset = _round_up(kernel.sizes[space], alignment)
    kernel.sizes[space] = offset + count * element
    names[variable["name"]] = Name(
        f"(sim_thread->base + {offset})" if space == "shared" else str(offset), space=space
    )
    return offset, count * element


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
