"""Inline PTX as statements, and one spelling for the opcodes that PTX defines to mean the same."""

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

# Stands for a part of a template that Python computes at run time.
HOLE = "?"

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
# Braces, labels, a guard and whole lines that the source computes may come before an opcode.
_LEAD = re.compile(r"(?:[\s{}]|[\w$?]+(?:\{:uid\})?:(?!:)|@\S+\s|\?\s*(?=\n|[a-z]\w*\.))*")
_OPCODE = re.compile(r"[a-z?][\w.:?]*")
# An operand as LLVM or the NVVM dialect writes it, a name or number with any offset, or punctuation.
_TOKEN = re.compile(r"\$\{\d+\}|\{\$(?:rw|r|w)\d+\}|(?:\$\w+\[\d+\]|[^\s,{}\[\]|])+|\S")
_NAME = re.compile(r"!?[$a-zA-Z_]")
_INTEGER = re.compile(r"(-?)(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?")

# Stored baselines tell the moves from these registers apart, so the list must not change.
_NAMED_SOURCE = re.compile(
    r",\s*%+(laneid|n?warpid|n?smid|cluster_n?ctarank|lanemask_(?:eq|lt|le|gt|ge)|clock(?:64)?|globaltimer(?:_lo)?"
    r"|(?:dynamic|total)_smem_size|\w+\.[xyz]|envreg\d+|pm\d)\s*$"
)
_MOVE = re.compile(r"mov\.(pred|[bsuf]\d+)|cvt\.[usb]\d+\.[usb]\d+")
_TO_PREDICATE = re.compile(r"setp\.ne\.[bsu]\d+")
_FROM_PREDICATE = re.compile(r"selp\.[bsu]\d+")

_TYPE = re.compile(r"[bsuf]\d+(x\d)?|bf16(x2)?|tf32|u?e\dm\d(x\d)?|pred")
_PLACE = re.compile(r"(global|shared|local|param|const)(::\w+)?|row|col")
# Modifiers that only restate a default, by an instruction's name and kind. The first that fits counts.
_DEFAULTS = {
    "ld": {"weak"},
    "st": {"weak"},
    "atom": {"relaxed", "gpu"},
    "red": {"relaxed", "gpu"},
    "fence": {"acq_rel"},
    "bar": {"cta"},
    "barrier.cluster.arrive": {"release"},
    "barrier.cluster.wait": {"acquire"},
    "barrier": {"cta"},
    "mbarrier.arrive": {"release", "cta"},
    "mbarrier.try_wait": {"acquire", "cta"},
    "mbarrier.test_wait": {"acquire", "cta"},
    "mbarrier.expect_tx": {"relaxed", "cta"},
    "cp.tensor": {"tile", "cta_group::1"},
}
# With one of these modifiers, an instruction gives the same bits for either signedness.
_SIGN_BLIND = {
    **dict.fromkeys(("atom", "red", "redux", "cp"), ("add", "and", "or", "xor", "exch", "cas")),
    **dict.fromkeys(("mul", "mad"), ("lo",)),
    "setp": ("eq", "ne"),
}
_COPIES = ("ld", "ldu", "st", "mov", "selp")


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


class Opcode(NamedTuple):
    """An opcode's parts. PTX takes `modifiers` in any order; only that of the places and of the types counts."""

    name: str
    modifiers: frozenset[str]
    places: tuple[str, ...]
    types: tuple[str, ...]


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


@lru_cache(4096)
def split(opcode: str) -> Opcode:
    """`opcode` in parts, each as it is written."""
    name, *parts = opcode.split(".")
    places, types = tuple(filter(_PLACE.fullmatch, parts)), tuple(filter(_TYPE.fullmatch, parts))
    return Opcode(name, frozenset(parts).difference(places, types), places, types)


def defaults(opcode: Opcode) -> set[str]:
    """The modifiers that `opcode` has whether it writes them or not."""
    for start, names in _DEFAULTS.items():
        name, *modifiers = start.split(".")
        if name == opcode.name and opcode.modifiers.issuperset(modifiers):
            return names
    return set()


@lru_cache(4096)
def meaning(opcode: Opcode) -> Opcode:
    """Equal for two opcodes that differ only in order, in defaults or in types that give the same bits."""
    name, modifiers, places, types = opcode
    if name == "barrier" and "aligned" in modifiers and "cluster" not in modifiers:
        name, modifiers = "bar", modifiers - {"aligned"}
    if name in _COPIES:
        # A narrow signed load extends its sign.
        kept = ("s8", "s16") if name.startswith("ld") else ()
        types = tuple(each if each in kept else re.sub(r"^[suf](\d+)$", r"b\1", each) for each in types)
    elif (name in ("add", "sub") and "sat" not in modifiers) or modifiers.intersection(
        _SIGN_BLIND.get(name, ())
    ):
        types = tuple(re.sub(r"^[su]", "b", each) for each in types)
    elif name == "shr":
        types = tuple(re.sub(r"^u", "b", each) for each in types)
    places = tuple(place.removesuffix("::cta") for place in places)
    return Opcode(name, modifiers - defaults(opcode), places, types)


def _pieces(template: str) -> Iterator[tuple[str, str]]:
    """For each statement, what comes before its opcode, and the rest."""
    for statement in _COMMENT.sub("", template).split(";"):
        text = _LEAD.sub("", statement, count=1)
        yield statement[: len(statement) - len(text)], text
