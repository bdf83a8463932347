"""Follow concrete values through PTX.

Moves and integer glue are computed. Every other instruction becomes an `Event`, and its results are a hash
of its opcode and inputs. Two kernels that give equal events and stores therefore pass the same operands, in
the same places, to the same instructions, and put each result in the same place.
"""

import hashlib
import operator
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cula_core.binary import opcodes
from cula_core.binary.ptx import Argument, Statement, statements

_INTEGER = re.compile(r"[bsu]\d+|pred")
_GLUE: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": lambda value, count: value << min(count, 64),
    **{f"setp.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "prmt": lambda a, b, pick: sum(
        ((b << 32 | a) >> 8 * (pick >> 4 * i & 7) & 255) << 8 * i for i in range(4)
    ),
}
# The instructions whose leading inputs a compiler may swap, and how many those are.
_COMMUTING = {"add": 2, "mul": 2, "fma": 2, "mad": 2, "min": 3, "max": 3}
_MOST_STEPS = 10_000


@dataclass(frozen=True, order=True)
class Event:
    """An instruction that is not glue: its canonical opcode and the values of its inputs."""

    opcode: str
    inputs: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.opcode}({', '.join(map(hex, self.inputs))})"


class Machine:
    """One thread's registers. `keep` is a canonical opcode that is an event even if it looks like glue."""

    def __init__(self, parameters: Sequence[int] = (), keep: str = "") -> None:
        self.parameters, self.keep = parameters, keep
        self.registers: dict[str, int] = {}
        self.widths: dict[str, int] = {}
        self.events: list[Event] = []
        self._writers: set[Statement] = set()

    def run(self, body: str) -> None:
        """Execute the statements of `body` in order. A branch is an event, and is not followed."""
        for statement in statements(body):
            if statement.opcode == ".reg":
                self._declare(statement)
            elif statement.kind == "instruction" and statement.opcode != "ret":
                if statement.guard or not self._glue(statement):
                    self._event(statement)

    def follow(self, body: str, *, writes: bool) -> None:
        """Execute `body` with its branches, or stop after too many steps.

        A register may then be written twice, so `writes` says whether the events have results.
        """
        program = list(statements(body))
        labels = {each.opcode: i for i, each in enumerate(program) if each.kind == "label"}
        position = 0
        for _ in range(_MOST_STEPS):
            if position == len(program) or (statement := program[position]).opcode == "ret":
                return
            position += 1
            if statement.opcode == ".reg":
                self._declare(statement)
            elif statement.kind == "instruction" and (not statement.guard or self.read(statement.guard)):
                if statement.opcode.partition(".")[0] == "bra":
                    position = labels[statement.rest]
                elif not self._glue(statement):
                    self._event(statement, writes)

    def read(self, term: str) -> int:
        """The value of a register or constant. Anything else, such as `%laneid`, gets a hash of its name."""
        if term in self.registers:
            return self.registers[term]
        if term.startswith("!"):
            return 1 - self.read(term[1:])
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", term):
            return int(term[2:], 16)
        if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|[1-9]\d*|0)U?", term):
            return int(term.rstrip("U"), 0)
        if re.fullmatch(r"-?\d+\.\d*", term):
            return int.from_bytes(struct.pack("<f", float(term)), "little")
        if "+" in term:
            return sum(map(self.read, term.split("+")))
        return _hash(term) % (1 << 31)

    def _declare(self, statement: Statement) -> None:
        ptx_type, names = statement.rest.split(maxsplit=1)
        for name in re.findall(r"[%\w$]+(?:<\d+>)?", names):
            self.widths[name.partition("<")[0]] = opcodes.width(ptx_type.lstrip("."))
            self.registers.pop(name, None)

    def _width(self, register: str) -> int | None:
        return self.widths.get(register) or self.widths.get(register.rstrip("0123456789"))

    def _write(self, destination: Argument, bits: int, each: int | None = None) -> None:
        """Deal `bits` out to the registers of `destination`, the lowest first."""
        for register in destination.terms:
            width = each or self._width(register) or 0
            self.registers[register] = bits % (1 << min(width, self._width(register) or width))
            bits >>= width

    def _glue(self, statement: Statement) -> bool:
        """Compute `statement` if it only moves or masks bits."""
        if len(statement.arguments) < 2:
            return False
        root, *parts = statement.opcode.split(".")
        destination, *sources = statement.arguments
        terms = [term for source in sources for term in source.terms]
        values, width = [self.read(term) for term in terms], opcodes.width(parts[-1]) if parts else 0
        name = ".".join([root, *parts[:-1]])
        if name.startswith("ld.param") and "_param_" in terms[0]:
            index, offset = re.findall(r"_param_(\d+)(?:\+(\d+))?$", terms[0])[0]
            self._write(destination, self.parameters[int(index)] >> 8 * int(offset or 0), width)
        elif root == "mov":
            if any(re.match(r"%[a-z]", term) and self._width(term) is None for term in terms):
                return False
            self._write(destination, _join(values, width // len(values)), width // len(destination.terms))
        elif spelled(statement.opcode) == self.keep:
            return False
        elif root == "cvta":
            self._write(destination, values[0])
        elif root == "selp":
            self._write(destination, values[0] if values[2] else values[1])
        elif statement.opcode == "cvt.f32.bf16":
            self._write(destination, values[0] << 16)
        elif not parts or not _INTEGER.fullmatch(parts[-1]):
            return False
        elif root == "shr":
            self._write(destination, _as_type(values[0], parts[-1]) >> values[1])
        elif root == "cvt" and len(parts) == 2 and _INTEGER.fullmatch(parts[0]):
            self._write(destination, _as_type(_as_type(values[0], parts[1]), parts[0]))
        elif name in _GLUE:
            self._write(destination, int(_GLUE[name](*(_as_type(value, parts[-1]) for value in values))))
        else:
            return False
        return True

    def _event(self, statement: Statement, writes: bool = False) -> None:
        arguments, destination = list(statement.arguments), None
        if arguments and not arguments[0].is_address:
            if writes or statement in self._writers or all(map(self._is_unwritten, arguments[0].terms)):
                self._writers.add(statement)
                destination = arguments.pop(0)
        opcode = ("@" if statement.guard else "") + spelled(statement.opcode)
        is_store = statement.opcode.startswith("st.")
        inputs: list[int] = []
        for position, argument in enumerate(arguments):
            values = [self.read(term) for term in argument.terms]
            if is_store and position == 1:  # the same bits may be stored as elements of any width
                width = opcodes.width(statement.opcode.rpartition(".")[2])
                bits = _join(values, width)
                inputs += [bits >> shift & 0xFFFFFFFF for shift in range(0, width * len(values), 32)]
            else:
                inputs += [value % (1 << (32 if -(1 << 31) <= value < 0 else 64)) for value in values]
        swappable = _COMMUTING.get(statement.opcode.partition(".")[0], 0)
        inputs[:swappable] = sorted(inputs[:swappable])
        self.events.append(event := Event(opcode, tuple(inputs)))
        if destination is not None:
            self._write(destination, _hash(str(event)))

    def _is_unwritten(self, term: str) -> bool:
        return term == "_" or (self._width(term) is not None and term not in self.registers)


def spelled(opcode: str) -> str:
    """What `opcode` means. A copy counts by its bits, since they are followed whatever elements they travel in."""
    meaning = opcodes.meaning(opcodes.split(opcode))
    vector = {each for each in meaning.modifiers if re.fullmatch(r"v\d", each)}
    if meaning.name in ("ld", "st", "mov") and vector:
        bits = int(min(vector)[1]) * opcodes.width(meaning.types[0])
        meaning = meaning._replace(modifiers=meaning.modifiers - vector, types=(f"b{bits}",))
    return str(meaning)


def _as_type(bits: int, ptx_type: str) -> int:
    """The number that the low `bits` stand for in an integer type."""
    width = opcodes.width(ptx_type)
    value = bits % (1 << width)
    return value - (value >> width - 1 << width) if ptx_type[0] == "s" else value


def _join(values: Sequence[int], width: int) -> int:
    return sum(value % (1 << width) << width * i for i, value in enumerate(values))


def _hash(text: str) -> int:
    """Enough pseudo-random bits for the 128 registers of the widest result."""
    return int.from_bytes(hashlib.shake_128(text.encode()).digest(1024), "little")
