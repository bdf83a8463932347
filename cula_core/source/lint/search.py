"""Find the private uses in one file's source."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from cula_core.source.analysis.module import Module, argument, expressions, parse
from cula_core.source.analysis.names import IMPORTERS, Names
from cula_core.source.analysis.strings import HOLE, Strings
from cula_core.source.finding import Finding, Kind
from cula_core.source.lint import advice
from cula_core.source.lint.bindings import INLINE_ASM, ops_of
from cula_core.source.lint.ptx import opcodes
from cula_core.source.lint.screen import may_reach
from cula_core.source.private import DIALECTS, REEXPORTS, Private, private

# A longer file is parsed only if it may hold a finding: libraries ship many megabytes of generated kernels.
ALWAYS_PARSED = 32 << 10

_ENTRANCES = {"_mlir", "_mlir_helpers", "modules", "getattr", "vars", "__dict__"} | {
    function.rpartition(".")[2] for function in IMPORTERS
}
# With this table, `translate` and `split` give a line's identifiers several times faster than a pattern.
_SEPARATORS = bytes(code if code > 127 or re.match(r"[\w\n]", chr(code)) else 32 for code in range(256))


def find(source: str) -> list[Finding]:
    """The private uses in `source`. Raises what Python's parser raises."""
    if not may_reach(source):
        if len(source) <= ALWAYS_PARSED:
            parse(source)
        return []
    with closing(Module(source)) as module:
        return find_in(module, source)


def find_in(module: Module, source: str) -> list[Finding]:
    """The same, for a caller that has the analysis of `source` already."""
    return sorted(set(_Search(module).findings(source)))


class _Search:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.strings = Strings(module)
        self.names = Names(module, self.strings, _star_brings)

    def findings(self, source: str) -> Iterator[Finding]:
        for each in self.module.imports:
            if reached := private(each.loaded):
                yield self._at(each.alias, "re-export" if reached.reexported else "import", reached.name)
        # Walking every expression costs more than parsing, so only lines with a telling word are walked.
        words = {word.encode() for word in self._telling_words()}
        everything = any(module.startswith("cutlass") for module in self.names.starred)
        lines = enumerate((line.translate(_SEPARATORS) for line in source.encode().splitlines()), 1)
        telling = [number for number, line in lines if everything or not words.isdisjoint(line.split())]
        for statement in self.module.statements_on(telling):
            yield from self._walk(expressions(statement))

    def _telling_words(self) -> set[str]:
        """Words of which every use has one."""
        words = _ENTRANCES | REEXPORTS.keys() - {"cute"}
        for scope in self.module.scopes:
            for name in scope.bindings:
                paths = self.names.variable(name, scope)
                if any(private(f"{path}.cute") or path.rpartition(".")[2] in _ENTRANCES for path in paths):
                    words.add(name)
        # `cute` is on most lines, but is private only after one of these or one of the names just added.
        return words | {"cutlass_dsl", "ffi"}

    def _walk(self, roots: Iterable[ast.expr]) -> Iterator[Finding]:
        pending = list(roots)
        while pending:
            node = pending.pop()
            if isinstance(node, (ast.Constant, ast.Name)):
                continue
            if isinstance(node, ast.Call) and (finding := self._call(node)):
                yield finding
                pending += [*node.args, *(keyword.value for keyword in node.keywords)]
            elif isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)) and (
                finding := self._reference(node)
            ):
                yield finding
            else:
                pending += expressions(node)

    def _call(self, call: ast.Call) -> Finding | None:
        """A call that imports by name, or that builds an operation of a dialect."""
        functions = self.names.of(call.func)
        if importer := next((each for each in functions if each in IMPORTERS), None):
            reached = _reached(self.names.imported(call, importer))
            return reached and self._at(call, "dynamic", reached.name)
        reached = _reached(functions)
        if reached is None or not reached.name.startswith(DIALECTS):
            return None
        binding = reached.name.removeprefix(DIALECTS)
        if binding in INLINE_ASM:
            return self._asm(call, reached.name)
        is_operation = re.fullmatch(r"\w+\.([a-z_?][\w?]*|\w+Op)", binding)
        return self._at(call, "call", reached.name) if is_operation else None

    def _asm(self, call: ast.Call, name: str) -> Finding:
        position, keyword = INLINE_ASM[name.removeprefix(DIALECTS)]
        is_llvm = position is not None
        if position is None:  # its place differs between builds, but no other argument is a string
            position = next(
                (i for i, each in enumerate(call.args) if self.strings.texts(each) != [HOLE]), None
            )
        template = argument(call, position, keyword)
        templates = self.strings.texts(template)
        found = tuple(dict.fromkeys(opcode for each in templates for opcode in opcodes(each)))
        flag = argument(call, None, "has_side_effects")
        if flag is None and all(each.arg for each in call.keywords):
            effects = [not is_llvm]
        else:
            values = self.strings.values(flag)
            effects = [False, True] if HOLE in values else sorted(set(map(bool, values)))
        constraints = self.strings.texts(argument(call, 3, "constraints") if is_llvm else None)
        return replace(
            self._at(call, "asm", name),
            instructions=found or ((HOLE,) if any(map(str.strip, templates)) else ()),
            is_inferred=not isinstance(template, ast.Constant),
            advice=advice.for_asm(templates, constraints, effects),
        )

    def _reference(self, node: ast.expr) -> Finding | None:
        """An expression that steps from a public name into a private one, or that passes a binding on."""
        reached = _reached(self.names.of(node))
        if reached is None:
            return None
        step = node
        while (inner := _operand(step)) and _reached(self.names.of(inner)):
            step = inner
        if isinstance(step, ast.Name) and self.module.scope(step).owner(step.id):
            is_known = _is_known(reached.name.removeprefix(DIALECTS))
            return replace(self._at(node, "call", reached.name), is_inferred=True) if is_known else None
        if isinstance(step, (ast.BoolOp, ast.IfExp, ast.NamedExpr)):
            return None  # the walk goes on into its branches
        if isinstance(step, (ast.Call, ast.Subscript)):
            return self._at(node, "dynamic", reached.name)
        return self._at(node, "re-export" if reached.reexported else "attribute", reached.name)

    def _at(self, node: ast.expr | ast.alias, kind: Kind, name: str) -> Finding:
        advised = advice.for_name(name, is_called=kind == "call")
        return Finding(
            node.lineno, node.col_offset + 1, kind, name, self.module.scope(node).name, advice=advised
        )


def _reached(paths: Iterable[str]) -> Private | None:
    """Of several possible meanings, the first that is private."""
    return next(filter(None, map(private, paths)), None)


def _is_known(binding: str) -> bool:
    return bool(ops_of(binding)) or binding in INLINE_ASM


def _star_brings(module: str, name: str) -> bool:
    """Whether `from module import *` brings a private `name`: a re-exported module, or a known binding."""
    reached = private(f"{module}.{name}")
    is_dialect = f"{module}." == DIALECTS and name in ("arith", "llvm", "nvvm", "vector")
    return reached is not None and (
        not private(module) or is_dialect or _is_known(reached.name.removeprefix(DIALECTS))
    )


def _operand(node: ast.expr) -> ast.expr | None:
    """What `node` takes a member of."""
    if isinstance(node, (ast.Attribute, ast.Subscript)):
        return node.value
    return node.args[0] if isinstance(node, ast.Call) and node.args else None
