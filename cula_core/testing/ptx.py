"""Split PTX text into kernels and statements."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_ENTRY = re.compile(
    r"\.entry\s+(\w+)\s*\(.*?\)[^{]*\{(.*?)\n\}\s*?(?=\n\s*\.visible|\n\s*\.\w|\s*\Z)", re.DOTALL
)
_NOISE = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*\.(?:loc|pragma)\b[^\n]*", re.DOTALL | re.MULTILINE)
_STATEMENT = re.compile(r"(?:[\s{}]|[\w$]+:(?!:))*(?:@(!?\S+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")


@dataclass(frozen=True)
class Argument:
    """One comma-separated operand: a register or constant, a `{group}` or an `[address, ...]`."""

    terms: tuple[str, ...]
    is_address: bool


@dataclass(frozen=True)
class Statement:
    """An instruction, or a declaration such as `.reg`."""

    guard: str | None
    opcode: str
    arguments: tuple[Argument, ...]
    rest: str


def kernel_bodies(ptx: str) -> dict[str, str]:
    """The body of each kernel in a module, by name."""
    return dict(_ENTRY.findall(_NOISE.sub("", ptx)))


def statements(body: str) -> Iterator[Statement]:
    """The statements of `body`, in order. Labels and scope braces are skipped."""
    for text in _NOISE.sub("", body).split(";"):
        if match := _STATEMENT.fullmatch(text):
            guard, opcode, rest = match.groups()
            yield Statement(guard, opcode, tuple(map(_argument, _OPERAND.findall(rest))), rest.strip())


def _argument(text: str) -> Argument:
    terms = re.split(r"[,|]", re.sub(r"[\s\[\]{}]", "", text))
    return Argument(tuple(terms), text.startswith("["))
