"""Find the private uses in one file's source."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace

from cula_core.source.lint import advice
from cula_core.source.lint.bindings import INLINE_ASM, ops_of
from cula_core.source.lint.finding import Finding, Kind
from cula_core.source.lint.names import IMPORTERS, Names, argument
from cula_core.source.lint.private import DIALECTS, REEXPORTS, private
from cula_core.source.lint.ptx import HOLE, opcodes
from cula_core.source.lint.scopes import Outline, Scope, parameters
from cula_core.source.lint.screen import may_reach
from cula_core.source.lint.strings import FaithfulStrings

# A longer file is parsed only if it may hold a finding: libraries ship many megabytes of generated kernels.
ALWAYS_PARSED = 32 << 10

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ENTRANCES = {"_mlir", "_mlir_helpers", "modules", "getattr", "vars", "__dict__"} | {
    function.rpartition(".")[2] for function in IMPORTERS
}
# With this table, `translate` and `split` give a line's identifiers several times faster than a pattern.
_SEPARATORS = bytes(code if code > 127 or re.match(r"[\w\n]", chr(code)) else 32 for code in range(256))


def find(source: str) -> list[Finding]:
    """The private uses in `source`, whose lines end in `\\n`. Raises what Python's parser raises."""
    suspect = may_reach(source)
    if len(source) > ALWAYS_PARSED and not suspect:
        return []
    tree = parse(source)
    if not suspect:
        return []
    outline = Outline(tree)
    findings = sorted(set(_Search(outline).findings(source)))
    for scope in outline.scopes:
        scope.bindings.clear()  # these cycles would leave the tree to the much slower garbage collector
    return findings


def parse(source: str) -> ast.Module:
    """The tree of `source`, without the warnings that are its author's business."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


class _Search:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.names = Names(outline)
        self.strings = FaithfulStrings()

    def findings(self, source: str) -> Iterator[Finding]:
        for alias, path, scope in self.outline.imports:
            if reached := private(path):
                yield _at(alias, "re-export" if reached.reexported else "import", reached.name, scope)
        # Walking every expression costs more than parsing, so only lines with a telling word are walked.
        words = {word.encode() for word in self._telling_words()}
        lines = source.encode().translate(_SEPARATORS).split(b"\n")
        telling = {number for number, line in enumerate(lines, 1) if not words.isdisjoint(line.split())}
        everything = any(module.startswith("cutlass") for module in self.names.starred)
        for node, scope in self.outline.parts:
            if everything or not telling.isdisjoint(range(node.lineno, (node.end_lineno or 0) + 1)):
                yield from self._walk(node, scope)

    def _telling_words(self) -> set[str]:
        """Words of which every use has one."""
        words = _ENTRANCES | REEXPORTS.keys() - {"cute"}
        for scope in self.outline.scopes:
            for name in scope.bindings:
                path = self.names.variable(name, scope)
                if path and (private(f"{path}.cute") or path.rpartition(".")[2] in _ENTRANCES):
                    words.add(name)
        # `cute` is on most lines, but is private only after one of these or one of the names just added.
        return words | {"cutlass_dsl", "ffi"}

    def _walk(self, root: ast.AST, outermost: Scope) -> Iterator[Finding]:
        pending = [(root, outermost)]
        while pending:
            node, scope = pending.pop()
            children: list[ast.AST]
            if isinstance(node, (ast.Constant, ast.Name)):
                continue
            if isinstance(node, ast.Call) and (finding := self._call(node, scope)):
                yield finding
                children = [*node.args, *node.keywords]
            elif isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)) and (
                finding := self._reference(node, scope)
            ):
                yield finding
                continue
            else:
                children = list(ast.iter_child_nodes(node))
            if isinstance(node, ast.Lambda):
                scope = scope.child("", parameters(node.args))
            elif isinstance(node, _COMPREHENSIONS):
                targets = (each for loop in node.generators for each in ast.walk(loop.target))
                scope = scope.child("", (each.id for each in targets if isinstance(each, ast.Name)))
            pending += ((child, scope) for child in children)

    def _call(self, call: ast.Call, scope: Scope) -> Finding | None:
        """A call that imports by name, or that builds an operation of a dialect."""
        function = self.names.of(call.func, scope) or ""
        if function in IMPORTERS:
            reached = private(self.names.imported(call, function, scope) or "")
            return reached and _at(call, "dynamic", reached.name, scope)
        reached = private(function)
        if reached is None or not reached.name.startswith(DIALECTS):
            return None
        binding = reached.name.removeprefix(DIALECTS)
        if binding in INLINE_ASM:
            return self._asm(call, reached.name, scope)
        is_operation = re.fullmatch(r"\w+\.([a-z_?][\w?]*|\w+Op)", binding)
        return _at(call, "call", reached.name, scope) if is_operation else None

    def _asm(self, call: ast.Call, name: str, scope: Scope) -> Finding:
        position, keyword = INLINE_ASM[name.removeprefix(DIALECTS)]
        is_llvm = position is not None
        if position is None:  # its place differs between builds, but no other argument is a string
            strings = (i for i, each in enumerate(call.args) if self.names.strings.of(each, scope) != [HOLE])
            position = next(strings, None)
        template = argument(call, position, keyword)
        templates = self.names.strings.of(template, scope)
        found = tuple(dict.fromkeys(opcode for template in templates for opcode in opcodes(template)))
        flag = argument(call, None, "has_side_effects")
        if flag is None and all(each.arg for each in call.keywords):
            effects = [not is_llvm]
        else:
            values = set(self.strings.of(flag, scope))
            effects = [each for each in (False, True) if values - {str(not each), str(int(not each))}]
        constraints = self.strings.of(argument(call, 3, "constraints") if is_llvm else None, scope)
        return replace(
            _at(call, "asm", name, scope),
            instructions=found or ((HOLE,) if any(map(str.strip, templates)) else ()),
            advice=advice.for_asm(self.strings.of(template, scope), constraints, effects),
        )

    def _reference(self, node: ast.expr, scope: Scope) -> Finding | None:
        """An expression that steps from a public name into a private one, or that passes a binding on."""
        reached = private(self.names.of(node, scope) or "")
        if reached is None:
            return None
        step = node
        while (inner := _operand(step)) and private(self.names.of(inner, scope) or ""):
            step = inner
        if isinstance(step, ast.Name) and scope.owner(step.id):
            binding = reached.name.removeprefix(DIALECTS)
            known = ops_of(binding) or binding in INLINE_ASM
            return _at(node, "call", reached.name, scope) if known else None
        if isinstance(step, (ast.BoolOp, ast.IfExp, ast.NamedExpr)):
            return None  # the walk goes on into its branches
        if isinstance(step, (ast.Call, ast.Subscript)):
            return _at(node, "dynamic", reached.name, scope)
        return _at(node, "re-export" if reached.reexported else "attribute", reached.name, scope)


def _operand(node: ast.expr) -> ast.expr | None:
    """What `node` takes a member of."""
    if isinstance(node, (ast.Attribute, ast.Subscript)):
        return node.value
    return node.args[0] if isinstance(node, ast.Call) and node.args else None


def _at(node: ast.expr | ast.alias, kind: Kind, name: str, scope: Scope) -> Finding:
    advised = advice.for_name(name, is_called=kind == "call")
    return Finding(node.lineno, node.col_offset + 1, kind, name, scope.name, advice=advised)
