"""PTX as a list of statements, free of what differs for no reason: register numbers, names and spacing."""

import re
from collections import Counter
from collections.abc import Iterable

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)")
_STATEMENT = re.compile(r"[$\w]+:(?!:)|\.[^;\n]*|[@a-z][^;]*")  # a label, a directive or an instruction
_REGISTER = re.compile(r"(%(?:p|rs|rd|rq|r|fd|f|hh|h))\d+\b")
# Newer builds keep floats in untyped registers, and move all words as plain bits.
_FLOAT_REGISTER = re.compile(r"%f(?=d?\b)")
_MOVED_TYPE = re.compile(r"\b((?:ld|st|mov|selp)(?:\.[\w:]+)*?)\.[uf](16|32|64)\b")
_LABEL = re.compile(r"\$L__\w+")
_OPCODE = re.compile(r"(?:@\S+ )?([a-z][\w.:]*)(?<!:)(?: |$)")


def entries(ptx: str) -> list[str]:
    """The names of the kernels of `ptx`, in order."""
    return _ENTRY.findall(_COMMENT.sub("", ptx))


def statements(ptx: str) -> list[str]:
    """The labels, directives and instructions of `ptx`. Its kernels are renamed `kernel0`, `kernel1`, ..."""
    text = _COMMENT.sub("", ptx)
    for index, name in sorted(enumerate(_ENTRY.findall(text)), key=lambda entry: -len(entry[1])):
        text = re.sub(rf"(?<![\w$.%]){re.escape(name)}(?=_param_\d|\b)", f"kernel{index}", text)
    text = _LABEL.sub("$L", _REGISTER.sub(r"\1", text))
    text = _MOVED_TYPE.sub(r"\1.b\2", _FLOAT_REGISTER.sub("%r", text))
    tidy = map(_tidy, _STATEMENT.findall(text))
    return [statement for statement in tidy if not statement.startswith((".reg ", ".loc ", ".file "))]


def opcodes(lines: Iterable[str]) -> Counter[str]:
    """How often each instruction, with its modifiers, occurs among the statements `lines`."""
    return Counter(match[1] for line in lines if (match := _OPCODE.match(line)))


def _tidy(statement: str) -> str:
    spaced = " ".join(statement.replace(",", ", ").replace("{", " {").split())
    return re.sub(r"(?<=[{\[]) | (?=[}\],])", "", spaced).rstrip(",(")
