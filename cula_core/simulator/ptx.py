"""Reads PTX text into kernels: their variables, and their statements with the names that each one sees."""

import re
from collections import ChainMap
from dataclasses import dataclass, field
from math import prod

from cula_core.simulator.errors import NotModelledError

SHARED_START = 1024
"""As on sm_90, the first kibibyte of the shared window is not the kernel's."""

_IGNORED = re.compile(r"//.*|^[ \t]*\.(?:loc|file)\s.*", re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)")
_TOKEN = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$%]+)\s*:(?!:)|(?P<statement>[^;]*);)")
_VARIABLE = re.compile(
    r"\.(?P<space>param|shared|local|global|const)\s+(?:\.align\s+(?P<align>\d+)\s+)?\.[a-z]+(?P<bits>\d+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+)?\.align\s+\d+\s+)?(?P<name>[\w$]+)(?P<extents>(?:\[\d*\])*)"
    r"(?:\s*=\s*(?P<initial>[^;]*))?"
)
_MODULE_VARIABLE = re.compile(r"^(?:\.\w+\s+)?(\.(?:shared|global|const)\s[^;]*);", re.MULTILINE)


@dataclass(frozen=True)
class Name:
    """A register, label or variable, as C. A variable's `code` is its address in its own state space."""

    code: str
    bits: int = 0
    """The width of a register's storage; 0 for anything else."""
    predicate: bool = False


@dataclass(frozen=True)
class Statement:
    """An instruction, or a label if `text` ends in a colon."""

    text: str
    line: int
    names: ChainMap[str, Name]


@dataclass
class Kernel:
    name: str
    directives: str
    statements: list[Statement] = field(default_factory=list)
    parameters: list[tuple[int, int]] = field(default_factory=list)
    """The offset and size of each."""
    sizes: dict[str, int] = field(default_factory=lambda: {"param": 0, "local": 0, "shared": SHARED_START})
    registers: dict[int, int] = field(default_factory=lambda: {32: 0, 64: 0})
    tables: dict[str, str] = field(default_factory=dict)
    """The C definitions of the `.global` and `.const` variables, by their C names."""

    @property
    def dynamic_shared(self) -> int:
        """Where the launch's shared memory starts."""
        return _round_up(self.sizes["shared"], 16)

    def directive(self, name: str) -> tuple[int, ...] | None:
        """The three extents that `.reqntid` or the like gives."""
        found = re.search(rf"\.{name}\s+([\d, ]+)", self.directives)
        return (*map(int, found[1].split(",")), 1, 1)[:3] if found else None


def read_kernel(ptx: str, name: str) -> Kernel:
    """The entry `name` of the module `ptx`."""
    text = _IGNORED.sub("", ptx)
    entry = next(each for each in _ENTRY.finditer(text) if each[1] == name)
    kernel, names = Kernel(name, entry[3]), ChainMap[str, Name]()
    for parameter in _VARIABLE.finditer(entry[2]):
        kernel.parameters.append(_declare(kernel, parameter, names))
    end = _read_body(kernel, text, entry.end(), names)
    used = [
        variable
        for each in _MODULE_VARIABLE.finditer(text)
        if (variable := _VARIABLE.match(each[1])) and variable["name"] in text[entry.end() : end]
    ]
    for variable in sorted(used, key=lambda each: each["extents"] == "[]"):
        _declare(kernel, variable, names)
    return kernel


def _read_body(kernel: Kernel, text: str, position: int, names: ChainMap[str, Name]) -> int:
    line, counted = 1, 0
    while token := _TOKEN.match(text, position):
        position, start = token.end(), token.start(token.lastgroup or 0)
        line, counted = line + text.count("\n", counted, start), start
        if token["brace"]:
            names = names.new_child() if token["brace"] == "{" else names.parents
            if len(names.maps) == 1:
                return position
        elif token["label"]:
            names[token["label"]] = Name(f"L{len(kernel.statements)}")
            kernel.statements.append(Statement(token["label"] + ":", line, names))
        elif (statement := token["statement"].strip()).startswith(".reg"):
            _declare_registers(kernel, statement, names)
        elif variable := _VARIABLE.match(statement):
            _declare(kernel, variable, names)
        elif statement and not statement.startswith(".pragma"):
            kernel.statements.append(Statement(" ".join(statement.split()), line, names))
    raise NotModelledError(f"The simulator cannot read the PTX of {kernel.name} after line {line}.")


def _declare_registers(kernel: Kernel, statement: str, names: ChainMap[str, Name]) -> None:
    found = re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", statement)
    if not found or found[1] == "b128":
        raise NotModelledError(f"The simulator has no registers like `{statement}`.")
    bits = 64 if found[1].endswith(("64", "32x2")) else 32
    for stem, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", found[2]):
        for name in [f"{stem}{index}" for index in range(int(count))] if count else [stem]:
            names[name] = Name(f"r{bits}[{kernel.registers[bits]}]", bits, found[1] == "pred")
            kernel.registers[bits] += 1


def _declare(kernel: Kernel, variable: re.Match[str], names: ChainMap[str, Name]) -> tuple[int, int]:
    """Give `variable` its place. Returns its offset and size."""
    space, element = variable["space"], int(variable["bits"]) // 8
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
    names[variable["name"]] = Name(str(offset))
    return offset, count * element


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
