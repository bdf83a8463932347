"""Checks on an inline PTX template, made before LLVM sees it: LLVM aborts or drops the instruction."""

import re
from collections.abc import Sequence

from cula_core.errors import ArgumentError

MAX_LENGTH = 1 << 20

_REFERENCE = re.compile(r"\$(?:(?P<kept>\$|\{:uid\})|(?P<bare>\d{1,6})|\{(?P<braced>\d{1,6})\}|)")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_FOREIGN = {
    r"\{\$(?:r|w|rw)\d+\}": "uses the syntax of `cute.arch.inline_ptx`; write operands as $0, $1, ...",
    r"(?<![\w%])%\d": "uses the syntax of CUDA C++; write operands as $0, $1, ...",
    r"%%": "doubles a percent sign; write special registers as in PTX, such as %laneid",
    r"[^\t\n\r -~]": "holds a character that is not printable ASCII",
}


def expand(template: str, operands: Sequence[str], optional: range) -> str:
    """`template` without comments and with each `$N` replaced by `operands[N]`.

    Every operand must appear, except those whose number is in `optional`.
    """
    if not isinstance(template, str):
        raise ArgumentError(f"inline_ptx: the template must be a str, not {type(template).__name__}.")
    if len(template) > MAX_LENGTH:
        raise ArgumentError(f"inline_ptx: the template is longer than the limit of {MAX_LENGTH} characters.")
    code = _COMMENT.sub(" ", template).strip()
    _check_syntax(code)
    used = set()

    def replace(match: re.Match[str]) -> str:
        if match["kept"]:
            return match[0]
        if not (digits := match["bare"] or match["braced"]):
            raise _error(code, "has a `$` that is not an operand; write a literal dollar as $$")
        if int(digits) >= len(operands):
            raise _error(
                code,
                f"refers to ${digits}, but there are {len(operands)} operands, numbered from $0: "
                "first the outputs, then `inout`, then the inputs",
            )
        used.add(int(digits))
        return operands[int(digits)]

    text = _REFERENCE.sub(replace, code)
    if unused := [n for n in range(len(operands)) if n not in used and n not in optional]:
        raise _error(code, f"never uses ${unused[0]}; refer to that operand or remove it")
    return text


def instruction_count(text: str) -> int:
    """The statements of an expanded template, not counting declarations."""
    return sum(not statement.lstrip("{} \t\r\n").startswith(".") for statement in text.split(";")[:-1])


def guard(text: str, predicate: str) -> str:
    """`text`, all of it, run only where `predicate` holds."""
    if text.count(";") == 1 and re.match(r"[a-z][\w.]*(?:::[\w.]+)*[\s;]", text) and text.endswith(";"):
        return f"@{predicate} {text}"
    return f"{{\n@!{predicate} bra cula_skip;\n{text}\ncula_skip:\n}}"


def _check_syntax(code: str) -> None:
    for pattern, problem in _FOREIGN.items():
        if re.search(pattern, code):
            raise _error(code, problem)
    depth = 0
    for brace in re.findall(r"[{}]", code):
        depth += 1 if brace == "{" else -1
        if depth < 0:
            break
    if depth:
        raise _error(code, "has unbalanced braces")
    if code and not code.rstrip("} \t\r\n").endswith((";", ":")):
        raise _error(code, "does not end its last statement with `;`")


def _error(code: str, problem: str) -> ArgumentError:
    shown = code if len(code) <= 120 else f"{code[:117]}..."
    return ArgumentError(f"inline_ptx: the template {shown!r} {problem}.")
