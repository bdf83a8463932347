"""Inline PTX as statements."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from cula_core.source.analysis.strings import HOLE

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
# Braces, labels, a guard and whole lines that the source computes may come before an opcode.
_LEAD = re.compile(r"(?:[\s{}]|[\w$?]+(?:\{:uid\})?:(?!:)|@\S+\s|\?\s*(?=\n|[a-z]\w*\.))*")
_OPCODE = re.compile(r"[a-z?][\w.:?]*")
# An operand as LLVM or the NVVM dialect writes it, a name or number with any offset, or punctuation.
_TOKEN = re.compile(r"\$\{\d+\}|\{\$(?:rw|r|w)\d+\}|(?:\$\w+\[\d+\]|[^\s,{}\[\]|])+|\S")
_NAME = re.compile(r"!?[$a-zA-Z_]")
_INTEGER = re.compile(r"(-?)(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?")

# A move from one of these registers is an instruction of its own, in a finding and in a baseline.
_NAMED_SOURCE = re.compile(
    r",\s*%+(laneid|n?warpid|n?smid|cluster_n?ctarank|lanemask_(?:eq|lt|le|gt|ge)|clock(?:64)?|globaltimer(?:_lo)?"
    r"|(?:dynamic|total)_smem_size|\w+\.[xyz]|envreg\d+|pm\d)\s*$"
)
_MOVE = re.compile(r"mov\.(pred|[bsuf]\d+)|cvt\.[usb]\d+\.[usb]\d+")
_TO_PREDICATE = re.compile(r"setp\.ne\.[bsu]\d+")
_FROM_PREDICATE = re.compile(r"selp\.[bsu]\d+")


class Statement(NamedTuple):
    """An instruction. Each operand is its tokens, and `lead` holds the labels and the guard before it."""

    opcode: str
    operands: tuple[tuple[str, ...], ...]
    lead: str = ""


class Code(NamedTuple):
    """A template's instructions, and the registers with a `%` that it declares: `%a<4>` as `%a<`."""

    statements: tuple[Statement, ...]
    declared: frozenset[str]

    def is_register(self, token: str) -> bool:
        """Whether `token` names an operand or a register of the template, and not a special register."""
        if token.startswith("%"):
            return token in self.declared or f"{token.rstrip('0123456789')}<" in self.declared
        return token != "_" and _NAME.match(token) is not None

    def is_move(self, statement: Statement) -> bool:
        """Whether `statement` only carries bits: between registers of any width, or in and out of a predicate."""
        opcode, operands = statement.opcode, statement.operands
        if _MOVE.fullmatch(opcode):
            names = (token for operand in operands[1:] for token in operand if token[0] == "%")
            return all(map(self.is_register, names))
        constants = [number("".join(operand)) for operand in operands]
        if _TO_PREDICATE.fullmatch(opcode):
            return constants[2:] == [0]
        return _FROM_PREDICATE.fullmatch(opcode) is not None and constants[1:3] == [1, 0]


def parse(template: str) -> Code:
    """The code in `template`. What is neither an instruction nor a declaration gets the opcode `?`."""
    statements, declared = [], set()
    for lead, text in _pieces(template):
        lead = lead.strip("{} \t\r\n")
        if HOLE in lead:
            statements.append(Statement(HOLE, ()))
        if text.startswith(".reg"):
            declared.update(re.findall(r"%\w+<?", text))
        elif match := _OPCODE.match(text):
            statements.append(Statement(match[0], operands_of(text[match.end() :]), lead))
        elif text:
            statements.append(Statement(HOLE, ()))
    return Code(tuple(statements), frozenset(declared))


def operands_of(text: str) -> tuple[tuple[str, ...], ...]:
    """The tokens of each operand in `text`, without the commas between them or the braces around a single one."""
    operands: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall("+".join(part.strip() for part in text.split("+"))):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        if token == "," and not depth:
            operands.append([])
        elif token == "}" and operands[-1][-2:-1] == ["{"]:
            del operands[-1][-2]
        elif token != ",":
            operands[-1].append(f"${token.strip('${}')}" if token.startswith(("${", "{$")) else token)
    return tuple(map(tuple, operands)) if operands != [[]] else ()


def opcodes(template: str) -> Iterator[str]:
    """The opcode of each instruction as it is written. A move keeps a special register: `mov.u32 %laneid`."""
    for _, text in _pieces(template):
        if match := _OPCODE.match(text):
            register = _NAMED_SOURCE.search(text) if match[0].startswith("mov.") else None
            yield f"{match[0]} %{register[1]}" if register else match[0]


def number(token: str) -> int | float | None:
    """The value of a PTX constant."""
    if match := _INTEGER.fullmatch(token):
        return int(match[1] + match[2], 8 if re.fullmatch(r"0\d+", match[2]) else 0)
    if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", token):
        return float(struct.unpack(f">{token[1].lower()}", bytes.fromhex(token[2:]))[0])
    return float(token) if re.fullmatch(r"-?\d+\.\d*([eE]-?\d+)?", token) else None


def _pieces(template: str) -> Iterator[tuple[str, str]]:
    """For each statement, what comes before its opcode, and the rest."""
    for statement in _COMMENT.sub("", template).split(";"):
        text = _LEAD.sub("", statement, count=1)
        yield statement[: len(statement) - len(text)], text
