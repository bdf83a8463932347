"""Whether statements of a template are one of the ops' forms, and which of their operands goes where."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from cula_core.binary import opcodes
from cula_core.source.analysis.strings import HOLE
from cula_core.source.lint import ptx
from cula_core.source.lint.forms import TabledForm, forms_of, vocabulary
from cula_core.source.lint.ptx import Code, Statement

_LONGEST_OPCODE = 256
_MOST_GUESSES = 2000


class Match(NamedTuple):
    """`form` stands for the statements in `span`. `bound` gives the template's token for each of the form's."""

    form: TabledForm
    span: range
    bound: dict[str, str]


def whole_forms(code: Code, index: int) -> Iterator[Match]:
    """The forms whose main instruction is the statement at `index`, with all that they have around it."""
    for form in forms_of(code.statements[index].opcode[:_LONGEST_OPCODE]):
        own, main = form.code
        span = range(index - main, index - main + len(own.statements))
        if span.start >= 0 and span.stop <= len(code.statements):
            given = code.statements[span.start : span.stop]
            if (bound := _bind(form, own.statements, code, given)) is not None:
                yield Match(form, span, bound)


def instruction_forms(code: Code, index: int) -> Iterator[Match]:
    """The forms that have the instruction at `index`, leaving aside the moves of both.

    A part of the opcode that Python computes stands for the rest of a modifier, or for one more.
    """
    for opcode in _spellings(code.statements[index].opcode):
        for form in forms_of(opcode):
            own, main = form.code
            kept = [i for i, each in enumerate(own.statements) if i == main or not own.is_move(each)]
            span = range(index - kept.index(main), index - kept.index(main) + len(kept))
            if span.start >= 0 and span.stop <= len(code.statements):
                given = list(code.statements[span.start : span.stop])
                given[kept.index(main)] = code.statements[index]._replace(opcode=opcode)
                if (bound := _bind(form, [own.statements[i] for i in kept], code, given)) is not None:
                    yield Match(form, span, bound)


def slot_of(token: str) -> str:
    """The name in a form's `$name[i]` or `$=name`."""
    return token.lstrip("$=").partition("[")[0]


def _spellings(opcode: str) -> Iterator[str]:
    name, *parts = opcode.split(".")
    if len(opcode) > _LONGEST_OPCODE:
        return
    words = vocabulary(name)
    choices = [_readings(part, words) if HOLE in part else [part] for part in parts]
    for chosen in islice(product(*choices), _MOST_GUESSES):
        yield ".".join([name, *chosen])


def _readings(part: str, words: list[str]) -> list[str]:
    start, *_, end = part.split(HOLE)
    readings = [word for word in words if word.startswith(start) and word[len(start) :].endswith(end)]
    return readings + [f"{start}.{word}" for word in words if start in words and not end]


def _bind(
    form: TabledForm, own: Sequence[Statement], code: Code, given: Sequence[Statement]
) -> dict[str, str] | None:
    bound: dict[str, str] = {}
    for position, (wanted, found) in enumerate(zip(own, given, strict=True)):
        if len(wanted.operands) != len(found.operands) or (position and found.lead != wanted.lead):
            return None
        if opcodes.meaning(opcodes.split(wanted.opcode)) != opcodes.meaning(opcodes.split(found.opcode)):
            return None
        for pattern, tokens in zip(wanted.operands, found.operands, strict=True):
            if HOLE in "".join(tokens):
                if tokens != (HOLE,) and tokens[:1].count("[") != pattern[:1].count("["):
                    return None
            elif len(pattern) != len(tokens):
                return None
            else:
                for mine, theirs in zip(pattern, tokens, strict=True):
                    if not _accepts(form, mine, code, theirs):
                        return None
                    if form.code[0].is_register(mine) and bound.setdefault(mine, theirs) != theirs:
                        return None
    return bound


def _accepts(form: TabledForm, mine: str, code: Code, theirs: str) -> bool:
    """Whether the template's token may stand where the form has `mine`."""
    constant, slot = ptx.number(theirs), slot_of(mine)
    if mine.startswith("$="):
        return isinstance(constant, int) and form.allows(slot, constant)
    if not form.code[0].is_register(mine):
        literal = ptx.number(mine)
        if isinstance(literal, int) and isinstance(constant, int):
            return literal % (1 << 32) == constant % (1 << 32)
        return mine == theirs if literal is None else literal == constant
    if constant is not None:
        return slot != "result" and (isinstance(constant, float) or form.allows(slot, constant))
    register, _, offset = theirs.partition("+")
    if offset and not re.fullmatch(r"[-+*()\dA-Fa-fxX]+|\$\d+", offset):
        return False
    return theirs == "_" or code.is_register(register)
