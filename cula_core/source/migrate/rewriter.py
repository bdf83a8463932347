"""Rewrite the expressions of one file.

A rule turns a private call into a `Value`. Where its consumer is converted too, or is a DSL class such as
`Int32(...)`, the value is a DSL one; any other consumer gets the raw value back. A local variable changes from raw
to DSL only if every use allows it: all are tried that way, and those that some use refuses go back, until none does.
"""

import ast
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from cula_core.source.analysis.module import expressions
from cula_core.source.analysis.scopes import imported
from cula_core.source.editing.code import Code, plain
from cula_core.source.editing.patch import Patch
from cula_core.source.editing.text import ATOMS, like
from cula_core.source.migrate.values import WIDTHS, Stays, Type, Value, as_it_is, signed
from cula_core.source.migrate.variables import Variable, changeable
from cula_core.source.private import DIALECTS, REEXPORTS, private

_HOLDERS = "|".join(sorted(REEXPORTS.keys() - {"cute", "math", "cuda"}))
_DEEPEST = 24


@dataclass(frozen=True)
class Keeps:
    """The fact that code still has this private reference."""

    reference: ast.expr


@dataclass(frozen=True)
class Reads:
    """The fact that code reads a variable, and whether it needs the raw value."""

    variable: Variable
    raw: bool


class Rewriting(NamedTuple):
    """The new code of the expressions that may have changed, and the assignments that nothing reads any more."""

    pieces: dict[ast.expr, Code]
    idle: list[ast.stmt]


class Rewriter:
    """`translate(rewriter, node, want)` applies the rules to any expression but a variable."""

    def __init__(
        self, patch: Patch, translate: Callable[["Rewriter", ast.expr, str | None], Value], *, use_ops: bool
    ) -> None:
        self.patch, self.module, self.text = patch, patch.module, patch.text
        self.use_ops, self._translate = use_ops, translate
        self.reasons: dict[ast.expr, str] = {}
        # Each dotted expression that reaches a private module, with the short name of what it reaches.
        self.references = dict(self._references())
        self.sets_insertion_points = bool(self.text.lines_with(r"\bip *= *(?!ip\b|None\b| )"))
        self._variables = changeable(self.module, self.text, self.references)
        self._changed = set(self._variables.values())
        self._spots = sorted(map(self.text.start, [*self.references, *self._variables]))
        self._values: dict[tuple[ast.expr, str | None], Value] = {}
        self._reading: list[ast.Name] = []

    def rewrite(self) -> Rewriting:
        statements = list(dict.fromkeys(map(self.module.statement, [*self.references, *self._variables])))
        while True:
            rewriting, refused = self._attempt(statements)
            if not refused:
                return rewriting
            self._changed -= refused

    def value(self, node: ast.expr, want: str | None = None) -> Value:
        """What a rule gets for an operand. `want` is the class that the consumer would like best."""
        if (node, want) not in self._values:
            try:
                if isinstance(node, ast.Name) and node not in self.references:
                    value = self._variable(node)
                else:
                    value = self._translate(self, node, want)
            except Stays as why:
                self.reasons[_subject(node)] = str(why)
                value = as_it_is(self.untouched(node))
            self._values[node, want] = value
        return self._values[node, want]

    def same(self, node: ast.expr) -> Code:
        """`node`, converted as far as it can be while it gives just what it gave."""
        if not self.is_convertible(node):
            return self.around(node)
        value = self.value(node)
        if value.converted and isinstance(self.module.parents[node], ast.Expr) and not value.static:
            return value.code
        if value.same is None:
            self.reasons[_subject(node)] = "its result is used as a raw MLIR value, which has no public form"
        return value.same or self.untouched(node)

    def around(self, node: ast.expr) -> Code:
        """`node` with its own text, around whatever is converted inside it."""
        if node in self.references or isinstance(node, (ast.JoinedStr, ast.Name)):
            return self.untouched(node)
        parts = []
        for child in expressions(node):
            if child.lineno != child.end_lineno or self._has_spot(child):
                is_listed = isinstance(node, (ast.List, ast.Tuple, ast.Call))
                is_free = is_listed and child is not getattr(node, "func", None)
                code = self.same(child)
                parts.append((child, code.tight if isinstance(child, ATOMS) and not is_free else code))
        return like(node, self.text.piece(node, parts))

    def untouched(self, node: ast.expr) -> Code:
        """`node` exactly as it is."""
        inside = list(ast.walk(node)) if self._has_spot(node) else []
        return self.text.untouched(node).relying_on(
            *(Keeps(each) for each in inside if each in self.references),
            *(Reads(self._variables[each], raw=True) for each in inside if each in self._variables),
        )

    def dtype_named(self, node: ast.AST) -> str | None:
        """The name of the DSL class that `node` spells."""
        package, _, name = (self.module.path(node) or "").rpartition(".")
        return name if name in WIDTHS and package.partition(".")[0] == "cutlass" else None

    def wrapped(self, node: ast.expr) -> ast.expr | None:
        """The raw value that `node` makes a DSL one of, as `Int32(x)` and `TensorSSA(x, ...)` do."""
        if not (isinstance(node, ast.Call) and node.args) or isinstance(node.args[0], ast.Starred):
            return None
        is_vector = re.fullmatch(r"cutlass\.(.*\.)?(TensorSSA|Vector)", self.module.path(node.func) or "")
        return node.args[0] if is_vector or (len(node.args) == 1 and self.dtype_named(node.func)) else None

    def is_convertible(self, node: ast.expr) -> bool:
        """Whether `node` is a private call or reference or a changed variable, perhaps wrapped or indexed."""
        if node in self.references or node in self._variables:
            return True
        if isinstance(node, ast.Call):
            if getattr(node.func, "id", "") == "isinstance":
                return any(each in self.references for each in node.args)
            inner = self.wrapped(node)
            return node.func in self.references or (inner is not None and self.is_convertible(inner))
        return isinstance(node, (ast.Attribute, ast.Subscript)) and self.is_convertible(node.value)

    def _attempt(self, statements: list[ast.stmt]) -> tuple[Rewriting, set[Variable]]:
        """Rewrite `statements` with the variables that are changed so far, and find those that cannot be."""
        self._values.clear()
        self.reasons.clear()
        pieces: dict[ast.expr, Code] = {}
        assigned: dict[ast.Assign, tuple[Variable, Value]] = {}
        for statement in statements:
            if (
                isinstance(statement, ast.Assign)
                and self._variables.get(statement.targets[0]) in self._changed
            ):
                assigned[statement] = (self._variables[statement.targets[0]], self.value(statement.value))
            else:
                pieces |= {node: self.same(node) for node in filter(self._has_spot, expressions(statement))}
        facts = {fact for code in pieces.values() for fact in code.facts}
        # A type or a constant is needed only if something that is needed reads its variable.
        idle = dict(assigned)
        while needed := [
            statement
            for statement, (variable, value) in idle.items()
            if not value.static or Reads(variable, raw=False) in facts or Reads(variable, raw=True) in facts
        ]:
            for statement in needed:
                pieces[statement.value] = idle.pop(statement)[1].code
                facts |= pieces[statement.value].facts
        forms = defaultdict(set)
        for variable, value in assigned.values():
            forms[variable].add((value.kind, value.dtype, value.traced))
        refused = {
            variable
            for statement, (variable, value) in assigned.items()
            if statement not in idle
            and (
                Reads(variable, raw=True) in facts
                or len(forms[variable]) > 1
                or value.code == value.same
                or not (value.converted or Reads(variable, raw=False) in facts)
            )
        }
        return Rewriting(pieces, list(idle)), refused

    def _variable(self, node: ast.Name) -> Value:
        raw, variable, origins = self.untouched(node), self._variables.get(node), self.module.origins(node)
        assigned = [origin for origin in origins if isinstance(origin, ast.expr)]
        if node in self._reading or len(self._reading) > _DEEPEST or not assigned or assigned != origins:
            return as_it_is(raw)
        self._reading.append(node)
        try:
            values = [self.value(origin) for origin in assigned]
        finally:
            self._reading.pop()
        known = {replace(value, code=raw, same=raw) for value in values}
        if len(known) > 1 and all(each.kind == "results" for each in known):
            known = {Value(raw, raw, "results", converted=True)}
        value = known.pop()
        if known or (isinstance(value.static, Type) and not self._is_stable(value.static, assigned[0], node)):
            return as_it_is(raw)
        if variable in self._changed:
            return replace(value, code=plain(node.id).relying_on(Reads(variable, raw=False)))
        if all(each.code == each.same for each in values):
            return replace(value, converted=False)
        if value.kind in ("scalar", "integer", "vector", "elements"):
            return Value(
                raw, raw, value.kind, value.dtype and signed(value.dtype), traced=True, static=value.static
            )
        return Value(raw, raw, static=value.static)

    def _is_stable(self, of: Type, origin: ast.AST, use: ast.Name) -> bool:
        """Whether the code inside a type means at `use` what it meant at `origin`."""
        code = " ".join(each.text for each in (of.computed, of.times, of.align, *of.shape) if each)
        there, here = self.module.scope(origin), self.module.scope(use)
        names = re.findall(r"(?<![\w.])[^\W\d]\w*", code)
        return (
            set(re.findall(r"(\w+)\(", code)) <= {"len", "flat"}
            and all(there.owner(name) is here.owner(name) and len(here.lookup(name)) <= 1 for name in names)
            and all(self._is_stable(member, origin, use) for member in of.members)
        )

    def _has_spot(self, node: ast.expr) -> bool:
        index = bisect_left(self._spots, self.text.start(node))
        return index < len(self._spots) and self._spots[index] < self.text.end(node)

    def _references(self) -> Iterator[tuple[ast.expr, str]]:
        words = {re.escape(each.name) for each in self.module.imports if private(each.path)}
        pattern = rf"\b(?:{'|'.join([*words, '_mlir', '_mlir_helpers'])})\b|\.(?:{_HOLDERS})\."
        for name in list(self.module.names_on(self.text.lines_with(pattern))):
            node = self.module.dotted(name)
            if imported(self.module.scope(name).lookup(name.id)) and (
                reached := private(self.module.path(node) or "")
            ):
                yield node, re.sub(r"^cutlass\.(_mlir\.)?", "", reached.name.removeprefix(DIALECTS))


def _subject(node: ast.expr) -> ast.expr:
    return node.func if isinstance(node, ast.Call) else node
