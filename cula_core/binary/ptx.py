"""The reader of PTX: statements, the kernels that they make up, and a listing that is fit to diff."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, cast

Kind = Literal["instruction", "directive", "label", "open", "close", "header"]

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.MULTILINE)
_PLACE = re.compile(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)")
_TOKEN = re.compile(
    r"""(?P<open>\{) | (?P<close>\})
    | (?P<loc>\.loc\b[^\n]*)
    | (?P<skipped>\.file\b[^\n]* | \.section\b[^}]*\})
    | (?P<label>[\w$%]+\s*:(?!:))
    | (?P<header>(?:\.\w+\s+)?\.(?:entry|func)\b[^{;]*)
    | (?P<directive>\.(?:version|target|address_size)\b[^\n]* | \.[^;]*)
    | (?P<instruction>[^\s;][^;]*)""",
    re.VERBOSE,
)
_PARTS = re.compile(r"(?:@ ?(!? ?[\w$%]+) )?(\.?[\w.:$%]*) ?(.*)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_ENTRY = re.compile(r"\.entry ([\w$]+) ?(?:\(([^)]*)\))?(.*)")

_REGISTER = re.compile(r"(%(?:p|rs|rd|rq|r|fd|f|hh|h))\d+\b")
# Newer builds keep floats in untyped registers, and move all words as plain bits.
_FLOAT_REGISTER = re.compile(r"%f(?=d?\b)")
_MOVED_TYPE = re.compile(r"\b((?:ld|st|mov|selp)(?:\.[\w:]+)*?)\.[uf](16|32|64)\b")
_LABEL = re.compile(r"\$L__\w+")
# Where a function's header breaks into lines: before each parameter, and each directive after them.
_HEADER_BREAK = re.compile(r"[(,]\s*(?=\.param)|\)|\s(?=\.(?:max|req|min|explicit|blocksare))")
# Line information adds these labels and this option, and leaves the code as it is.
_DEBUG_LABEL = re.compile(r"\$L__(?:tmp|func_begin|func_end)\d+")


class Source(NamedTuple):
    """A line of the user's Python."""

    file: str
    line: int


@dataclass(frozen=True)
class Argument:
    """One comma-separated operand: a register or constant, a `{group}` or an `[address, ...]`."""

    terms: tuple[str, ...]
    is_address: bool


@dataclass(frozen=True)
class Statement:
    """One item of PTX, on one line and without its `;`. `open` and `close` are the braces of a scope.

    A `header` is all of a function before its body. `sources` is the `.loc` in force, and then each call that it
    was inlined at.
    """

    kind: Kind
    text: str
    line: int
    sources: tuple[Source, ...] = ()

    @cached_property
    def _parts(self) -> tuple[str, ...]:
        match = _PARTS.fullmatch(self.text)
        assert match is not None
        return match.groups("")

    @property
    def guard(self) -> str | None:
        """The predicate after `@`, with its `!`."""
        return self._parts[0].replace(" ", "") or None

    @property
    def opcode(self) -> str:
        """An instruction with its modifiers, a directive such as `.reg`, or the name of a label."""
        return self._parts[1].removesuffix(":")

    @property
    def rest(self) -> str:
        """All that follows the opcode."""
        return self._parts[2]

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return tuple(
            Argument(tuple(re.split(r"[,|]", re.sub(r"[\s\[\]{}]", "", text))), text.startswith("["))
            for text in _OPERAND.findall(self.rest)
        )


@dataclass(frozen=True)
class Entry:
    """A kernel. `directives` follow its parameters, as `.reqntid 32, 1, 1` does. `body` lacks the outer braces."""

    name: str
    parameters: tuple[str, ...]
    directives: str
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Module:
    """The kernels by name, in order, and the directives outside all functions, the variables among them."""

    entries: dict[str, Entry]
    directives: tuple[Statement, ...]


def statements(ptx: str) -> Iterator[Statement]:
    """The statements of a module, or of any part of one, in order."""
    text = _COMMENT.sub(lambda comment: comment[1] or " " + "\n" * comment[0].count("\n"), ptx)
    files = dict(_FILE.findall(text))
    chains: dict[tuple[str, ...], tuple[Source, ...]] = {}
    sources: tuple[Source, ...] = ()
    line, counted = 1, 0
    for token in _TOKEN.finditer(text):
        line, counted = line + text.count("\n", counted, token.start()), token.start()
        if token.lastgroup == "loc":
            place, *callers = _PLACE.findall(token[0])
            sources = tuple(
                Source(files.get(file, file), int(number)) for file, number, _ in (place, *callers)
            )
            if callers:
                sources = sources[:1] + chains.get(callers[0], sources[1:])
            chains[place] = sources
        elif token.lastgroup != "skipped":
            sources = () if token.lastgroup == "header" else sources
            yield Statement(cast(Kind, token.lastgroup), " ".join(token[0].split()), line, sources)


def read(ptx: str) -> Module:
    """The module `ptx`. The bodies of functions that are not kernels are left out."""
    found, directives = {}, []
    header, depth = "", 0
    body: list[Statement] = []
    for statement in statements(ptx):
        depth -= statement.kind == "close"
        if depth:
            body.append(statement)
        elif statement.kind == "header":
            header, body = statement.text, []
        elif statement.kind == "directive":
            directives.append(statement)
        elif statement.kind == "close" and (entry := _ENTRY.search(header)):
            parameters = tuple(filter(None, map(str.strip, (entry[2] or "").split(","))))
            found[entry[1]] = Entry(entry[1], parameters, entry[3].strip(), tuple(body))
        depth += statement.kind == "open"
    return Module(found, tuple(directives))


def entries(ptx: str) -> list[str]:
    """The names of the kernels of `ptx`, in order."""
    return list(read(ptx).entries)


def kernel_bodies(ptx: str) -> dict[str, str]:
    """The body of each kernel as PTX, with a line for each statement."""
    ends = {"instruction": ";\n", "directive": ";\n"}
    return {
        name: "".join(each.text + ends.get(each.kind, "\n") for each in entry.body)
        for name, entry in read(ptx).entries.items()
    }


def opcodes(body: Iterable[Statement]) -> Counter[str]:
    """How often each instruction, with its modifiers, occurs in `body`."""
    return Counter(statement.opcode for statement in body if statement.kind == "instruction")


def listing(ptx: str) -> list[str]:
    """The lines of `ptx` without what differs for no reason: register numbers, names, spacing and line information.

    Its kernels are renamed `kernel0`, `kernel1`, ...
    """
    lines, names = [], []
    for statement in statements(ptx):
        if statement.kind == "header":
            lines += _HEADER_BREAK.split(statement.text)
            names += [entry[1]] if (entry := _ENTRY.search(statement.text)) else []
        elif statement.kind not in ("open", "close") and not statement.opcode.startswith(".reg"):
            if not (statement.kind == "label" and _DEBUG_LABEL.match(statement.text)):
                lines.append(statement.text.removesuffix(", debug"))
    text = "\n".join(lines)
    for index, name in sorted(enumerate(names), key=lambda entry: -len(entry[1])):
        text = re.sub(rf"(?<![\w$.%]){re.escape(name)}(?=_param_\d|\b)", f"kernel{index}", text)
    text = _LABEL.sub("$L", _REGISTER.sub(r"\1", text))
    text = _MOVED_TYPE.sub(r"\1.b\2", _FLOAT_REGISTER.sub("%r", text))
    return list(filter(None, map(_tidy, text.splitlines())))


def listed_opcodes(lines: Iterable[str]) -> Counter[str]:
    """`opcodes` of a listing."""
    return opcodes(statements(";\n".join(lines)))


def _tidy(line: str) -> str:
    spaced = " ".join(line.replace(",", ", ").replace("{", " {").split())
    return re.sub(r"(?<=[{\[]) | (?=[}\],])", "", spaced).rstrip(",( ")
