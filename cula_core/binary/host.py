"""The reader of a compiled function's host code, which CuTeDSL gives as LLVM-dialect text."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter

_VALUE = re.compile(r'"(?:[^"\\]|\\.)*"|(%\w+)')
_DEFINITION = re.compile(r"(%\w+) = (.*)")
_HEADER = re.compile(r'llvm\.func [^@]*@"?([^("]+)"?\(')
# These depend on their operands alone, so their place among the other operations means nothing.
_PURE = re.compile(
    r"llvm\.(mlir\.\w+|f?(add|sub|mul)|[suf](div|rem)|fneg|and|or|xor|shl|[al]shr|[if]cmp|select|[sz]ext|trunc"
    r"|fp(ext|trunc|to[su]i)|[su]itofp|bitcast|ptrtoint|inttoptr|addrspacecast|getelementptr"
    r"|(insert|extract)(value|element)|shufflevector|intr\.[su](min|max))\b"
)
_BINARY = re.compile(r'\("P\\EDU\\BA.*')
# TVM-FFI's error messages, which quote the names of the function and its parameters.
_MESSAGE = re.compile(r"@__tvm_ffi__str_\d+")
_STRING_TYPE = re.compile(r"!llvm\.array<\d+ x i8>")
_STRING_START = re.compile(r"llvm\.getelementptr (inbounds )?%\w+\[0, 0\] ")
_KERNEL_NAME = re.compile(r'llvm\.mlir\.constant\("kernel\d+\\00"\)')


@dataclass(frozen=True)
class Item:
    """A function or a global: its first line, and the lines of its body."""

    header: str
    body: tuple[str, ...]

    @property
    def name(self) -> str | None:
        """None for a global."""
        return header[1] if (header := _HEADER.match(self.header)) else None

    @property
    def parameters(self) -> list[str]:
        return operands(self.header)

    @cached_property
    def definitions(self) -> dict[str, str]:
        """The operation that gives each value."""
        return {each[1]: each[2] for line in self.body if (each := _DEFINITION.match(line))}


def items(host: str) -> list[Item]:
    """What the module `host` holds, in order."""
    found: list[tuple[str, list[str]]] = []
    for line in host.splitlines():
        if line.startswith(("    ", "  ^")) and found:
            found[-1][1].append(line.strip())
        elif line.strip(" }"):
            found.append((line.strip(), []))
    return [Item(header, tuple(body)) for header, body in found]


def operands(operation: str) -> list[str]:
    """The values that a line names."""
    return list(filter(None, _VALUE.findall(operation)))


def is_pure(operation: str) -> bool:
    return bool(_PURE.match(operation))


def digest(host: str, function: str, kernels: Sequence[str]) -> str:
    """A digest of what `host` does. Names, the order of arithmetic and the kernels' own code do not count."""
    names = {function: "function"} | {name: f"kernel{index}" for index, name in enumerate(kernels)}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    text = re.sub(pattern, lambda name: names[name[0]], _BINARY.sub("(binary)", host))
    kept = (each for each in items(text) if not _MESSAGE.search(each.header))
    return _hash("\n".join(line for each in kept for line in _effects(each)))


def _effects(item: Item) -> Iterator[str]:
    """The lines that do something, in which each pure value is replaced by a digest of how it is computed."""
    finds_kernels = any(map(_KERNEL_NAME.search, item.body))
    pure = {value: text for value, text in item.definitions.items() if is_pure(text)}
    lines = [item.header, *(line for line in item.body if line.partition(" = ")[0] not in pure)]
    others = dict.fromkeys(value for line in lines for value in operands(line) if value not in pure)
    names = {value: f"%{index}" for index, value in enumerate(others)}

    def spelt(line: str) -> str:
        if finds_kernels or _STRING_START.match(line):  # the type holds the length of a name
            line = _STRING_TYPE.sub("string", line)
        return _MESSAGE.sub("@message", _VALUE.sub(lambda each: names.get(each[0], each[0]), line))

    for value in TopologicalSorter({value: operands(text) for value, text in pure.items()}).static_order():
        if value in pure:
            names[value] = _hash(spelt(pure[value]))
    return map(spelt, lines)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
